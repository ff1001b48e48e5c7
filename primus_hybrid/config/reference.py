"""The reference of all settings, written from the schema."""

import json

from primus_hybrid.config.schema import REGISTERED, SECTIONS, SETTINGS, default_value


def key_reference() -> str:
    lines = []
    for section in SECTIONS:
        lines += [f"### {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, setting in SETTINGS.items():
            if name.startswith(f"{section}.") and name not in REGISTERED:
                choices = ", ".join(f"`{choice}`" for choice in setting.metadata["choices"])
                meaning = setting.metadata["doc"] + (f" Values: {choices}." if choices else "")
                lines.append(f"| `{setting.name}` | `{json.dumps(default_value(name))}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)
