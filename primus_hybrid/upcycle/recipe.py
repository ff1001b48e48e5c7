"""All stages from a Transformer to an exported hybrid, in one folder that a second attempt goes on in."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus_hybrid import log
from primus_hybrid.api import export, open_run, train
from primus_hybrid.config import Config, load_config
from primus_hybrid.config.catalog import QUICKSTART
from primus_hybrid.config.resolve import load_with_values
from primus_hybrid.config.schema import dotted
from primus_hybrid.convert.destination import check_destination
from primus_hybrid.convert.source import ModelSource
from primus_hybrid.data.storage import sha256_of
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.files import write_atomically
from primus_hybrid.shapes import ModelShape
from primus_hybrid.training.teacher import deciding_settings, tensor_digest
from primus_hybrid.upcycle.comparison import compare
from primus_hybrid.upcycle.design import Design, attention_places
from primus_hybrid.upcycle.hybrid import open_teacher, upcycle
from primus_hybrid.upcycle.result import RESULT_FILE, UpcycleOptions, side_by_side
from primus_hybrid.upcycle.stages import TokenBudget, TrainingStage, stages
from primus_hybrid.upcycle.text import Text

RECORD = "recipe.json"
_BY_CONTENT = {"source": "source_content", "data": "data_content"}
"""These are known by their content, wherever they lie, if the record has it."""

Arguments = dict[str, Any]


def source_content(source: ModelSource) -> str:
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
class RecipeRecord:
    """What each stage was made from, so that a second attempt goes on only with the same."""

    stages: dict[str, Arguments]
    sha256: dict[str, str] = field(default_factory=dict)
    """Of the results that are single files, which have no marker of their own."""

    @classmethod
    def read(cls, folder: Path) -> "RecipeRecord | None":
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


CALIBRATED, GGUF, TABLE = "calibrated", "model.gguf", "comparison.json"
_OURS = (CALIBRATED, *(stage.name for stage in stages(TokenBudget(), 1)), "hf", GGUF, TABLE)
_DECIDED = dotted(
    "run_dir load branch objective teacher train_iters train_tokens seq_length train_data_path split text_field "
    "valid_data_path mock_data trust_shards train_on_held_out tokenizer_model save_checkpoints"
)
SPLIT = (95.0, 5.0)


@dataclass(frozen=True)
class Recipe:
    source: str
    data: str
    out: Path
    request: UpcycleOptions
    budget: TokenBudget
    held_out: str | None = None
    nproc: int = 1
    overrides: Sequence[str] = ()

    def _check_overrides(self) -> None:
        """Now, and not after the calibration."""
        for name in sorted(load_config(QUICKSTART, self.overrides).provenance.layers.user):
            if name in _DECIDED or name.startswith("model."):
                raise UserError(f"The recipe decides {name.partition('.')[2]}. --help shows the options that it has.")
        if min(dataclasses.astuple(self.budget)) < 0:
            raise UserError("A stage's number of tokens is 0 or more.")

    def _claim(self, arguments: dict[str, Arguments]) -> RecipeRecord:
        """Refuses to replace what is not ours, and other arguments for a stage that has begun."""
        before = RecipeRecord.read(self.out)
        if before:
            before.refuse_other_arguments(self.out, arguments)
        elif taken := [name for name in _OURS if (self.out / name).exists()]:
            raise UserError(f"{self.out} holds {taken[0]}, which this recipe did not write. Choose another --out.")
        record = RecipeRecord(arguments, before.sha256 if before else {})
        for name, digest in record.sha256.items():
            path = self.out / name
            if path.is_file() and sha256_of(path) != digest:
                raise UserError(f"{path} has changed since we wrote it. Move it, or choose another --out.")
        check_destination(self.out / "hf", "hf", overwrite=True)
        record.write(self.out)
        return record

    def _arguments(
        self, source: ModelSource, teacher: str, text: Text, planned: list[TrainingStage]
    ) -> dict[str, Arguments]:
        """What each stage is made from."""
        assert source.tokenizer
        first = {"source": teacher, "data": self.data, **dataclasses.asdict(text.request)}
        first["text_field"] = first["text_field"] or "text"
        first["source_content"] = source_content(source)
        first["data_content"] = text.to_learn(source.tokenizer).fingerprint
        del first["trust_shards"], first["train_on_held_out"]
        starts = [CALIBRATED, *(stage.name for stage in planned)]
        later = {it.name: dataclasses.asdict(it) | {"start": start} for it, start in zip(planned, starts, strict=False)}
        return {CALIBRATED: first, **later}

    def _config(
        self, stage: TrainingStage, number: int, start: str, teacher: str, design: Design, text: Text
    ) -> Config:
        model, request = open_run(self.out / start).config.model, text.request
        sinks = json.loads((self.out / CALIBRATED / RESULT_FILE).read_bytes())["sinks"]
        places = attention_places(design.teacher)
        settings = stage.settings(model, design.new_symbols, [places[layer] for layer in sinks], self.nproc)
        words = [f"{name}={json.dumps(value)}" for name, value in (settings | {"seed": request.seed + number}).items()]
        values = {name: getattr(request, name) for name in ("split", "text_field", "trust_shards", "train_on_held_out")}
        values |= {"load": str(self.out / start), "run_dir": str(self.out / stage.name), "teacher": teacher}
        values["train_data_path"] = self.data
        if self.held_out and not request.split:
            values["valid_data_path"] = self.held_out
        return load_with_values(QUICKSTART, [*words, *self.overrides], values)

    def _text(self, tokenizer: Tokenizer) -> Text:
        """The text, with a part of it held out unless other text is. Opening it now finds faults early."""
        text = Text(self.data, self.request, self.held_out)
        text.to_learn(tokenizer)
        if self.held_out:
            text.to_judge(tokenizer, self.request.seq_length)
            return text
        split = Text(self.data, dataclasses.replace(self.request, split=self.request.split or SPLIT))
        try:
            split.to_judge(tokenizer, self.request.seq_length)
        except UserError as error:  # Such as for one text file, which is one document.
            if not self.request.train_on_held_out:
                raise UserError(
                    f"No text can be held out of {self.data} for the table, so give other text as --held-out FILE, "
                    f"or --train-on-held-out for a table of trained text.\n{error}"
                ) from None
            return Text(self.data, dataclasses.replace(self.request, split=()))
        return split

    def _train(self, config: Config) -> None:
        if train(config, nproc=self.nproc).saved_steps[-1:] != [config.training.train_iters]:
            raise RunError(f"The stage in {config.run} has stopped before its end. The same command goes on.")

    @contextlib.contextmanager
    def _replacing(self, name: str, record: RecipeRecord) -> Iterator[Path]:
        """Records the file that is written there. After a kill in between, it has no checksum, and not a wrong one."""
        record.sha256.pop(name, None)
        record.write(self.out)
        yield self.out / name
        if (self.out / name).is_file():
            record.sha256[name] = sha256_of(self.out / name)
            record.write(self.out)

    def _export(self, run: Path, record: RecipeRecord) -> None:
        targets = {"hf": "hf", "gguf": GGUF} if self.request.stock else {"hf": "hf"}
        for to, name in targets.items():
            with self._replacing(name, record) as path:
                result = export(run, path, to=to, overwrite=True)
            print(f"Wrote {result.out} ({result.kind}, {result.dtype}). {result.verification}")
            result.print_notes()

    def run(self) -> None:
        self._check_overrides()
        with log.captured():  # Calibration says the notes on the teacher and the text.
            source, tokenizer = open_teacher(self.source, self.request)
            # A run that is still training must be the same teacher in every stage.
            teacher = str(source) if source.checkpoint else self.source
            text = self._text(tokenizer)
            planned = stages(self.budget, text.request.seq_length)
            record = self._claim(self._arguments(source, teacher, text, planned))
        request, names = text.request, [CALIBRATED, *(stage.name for stage in planned)]

        if not (self.out / CALIBRATED / RESULT_FILE).exists():
            print(f"Calibrating {teacher}.", flush=True)
            print(upcycle(teacher, self.data, self.out / CALIBRATED, request, held_out=self.held_out), flush=True)
        for number, (stage, start) in enumerate(zip(planned, names, strict=False), 1):
            print(f"\nStage {number} of {len(planned)}: {stage.name}", flush=True)
            self._train(self._config(stage, number, start, teacher, request.design(source.weights.model), text))
        print()
        self._export(self.out / names[-1], record)
        lengths = [request.seq_length, self.budget.distill_length, 4 * self.budget.distill_length]
        longest = max(source.weights.model.max_position_embeddings, *lengths[:2])
        with log.captured() as notes:
            if not (text.held_out or request.split):
                log.note("No documents can be held out of the data, so the table is of text that was trained on.")
            lines = compare(teacher, str(self.out / "hf"), text, [min(it, longest) for it in lengths])
        table = {"lines": [dataclasses.asdict(line) for line in lines], "notes": notes.texts}
        with self._replacing(TABLE, record) as path:
            write_atomically(path, json.dumps(table, indent=1) + "\n")
        print(f"\n{side_by_side(lines)}")
        with log.on_stdout():
            notes.show()
