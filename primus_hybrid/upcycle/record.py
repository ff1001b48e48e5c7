"""`recipe.json`: what each stage of the recipe was made from, so that a second attempt goes on only with the same."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus_hybrid.convert.source import Source
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.files import write_atomically
from primus_hybrid.shapes import ModelShape
from primus_hybrid.training.teacher import deciding_settings, tensor_digest

RECORD = "recipe.json"
_BY_CONTENT = {"source": "source_content", "data": "data_content"}
"""These are known by their content, wherever they lie, if the record has it."""

Arguments = dict[str, Any]


def source_content(source: Source) -> str:
    """A digest of the model's settings, weights and tokenizer."""
    weights = source.weights
    digests = [tensor_digest(weights.read(name)) for name in ModelShape.from_model(weights.model).tensors()]
    facts = [deciding_settings(weights.model), digests, source.tokenizer and source.tokenizer.fingerprint]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _difference(old: Arguments, new: Arguments) -> str | None:
    """An argument that the old record lacks is not compared."""
    compared = dict(old)
    for name, content in _BY_CONTENT.items():
        if content in old:
            compared.pop(name, None)
            compared.pop(content)
    for name, value in compared.items():
        if value != new.get(name):
            return f"{name}={value}, and now it would be {new.get(name)}"
    for name, content in _BY_CONTENT.items():
        if content in old and old[content] != new.get(content):
            return f"the {name} {old.get(name)} as it was then, and {new.get(name)} has other content now"
    return None


@dataclass
class Record:
    stages: dict[str, Arguments]
    sha256: dict[str, str] = field(default_factory=dict)
    """Of the results that are single files, which have no marker of their own."""

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        path = folder / RECORD
        if not path.exists():
            return None
        try:
            written = json.loads(path.read_bytes())
            stages = {name: dict(arguments) for name, arguments in written["stages"].items()}
            return cls(stages, dict(written.get("sha256", {})))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{path} is not a record of this recipe. Choose another --out.") from None

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / RECORD, json.dumps(vars(self), indent=1) + "\n")

    def refuse_other_arguments(self, folder: Path, stages: dict[str, Arguments]) -> None:
        """A stage's arguments are fixed once it has saved something, or a later stage that was made from it has."""
        stages = json.loads(json.dumps(stages))  # As they would be read back.
        names = list(self.stages)
        for index, (name, old) in enumerate(self.stages.items()):
            left_out = old | {"tokens": 0}
            difference = _difference(old, stages.get(name, left_out))
            saved = [later for later in names[index:] if RunFolder(folder / later).saved_steps()]
            if difference and saved:
                raise UserError(
                    f"{folder / saved[0]} was made with {difference}. Give what the first attempt had, or another "
                    "--out."
                )
