"""The reference of all settings, written from the schema."""

import dataclasses
import json

from primus_hybrid.config.schema import SECTIONS, SETTINGS


def key_reference() -> str:
    lines = []
    for section in SECTIONS:
        lines += [f"### {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, setting in SETTINGS.items():
            if name.startswith(f"{section}."):
                default = (
                    setting.default if setting.default_factory is dataclasses.MISSING else setting.default_factory()
                )
                choices = ", ".join(f"`{choice}`" for choice in setting.metadata["choices"])
                meaning = setting.metadata["doc"] + (f" Values: {choices}." if choices else "")
                lines.append(f"| `{setting.name}` | `{json.dumps(default)}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)
