"""All stages from a Transformer to an exported hybrid, in one folder that a second attempt goes on in."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_hybrid.api import export, open_run, train
from primus_hybrid.config import Config, load_config
from primus_hybrid.config.changes import dotted
from primus_hybrid.convert.destination import check_destination
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.files import write_atomically
from primus_hybrid.upcycle.comparison import compare
from primus_hybrid.upcycle.design import Design, attention_places
from primus_hybrid.upcycle.hybrid import open_teacher, upcycle
from primus_hybrid.upcycle.result import RESULT_FILE, Request, side_by_side
from primus_hybrid.upcycle.stages import Budget, Stage, stages
from primus_hybrid.upcycle.text import Text

RECORD, CALIBRATED, TABLE = "recipe.json", "calibrated", "comparison.json"
_OURS = (CALIBRATED, *(stage.name for stage in stages(Budget(), 1)), "hf", "model.gguf", TABLE)
_DECIDED = dotted(
    "run_dir load branch objective teacher train_iters train_tokens seq_length train_data_path split text_field "
    "tokenizer_model save_checkpoints"
)
SPLIT = (95.0, 5.0)


@dataclass(frozen=True)
class Recipe:
    source: str
    data: str
    out: Path
    request: Request
    budget: Budget
    held_out: str | None = None
    nproc: int = 1
    overrides: Sequence[str] = ()

    def _check_overrides(self) -> None:
        """Now, and not after the calibration."""
        provenance = load_config("quickstart", self.overrides).provenance
        assert provenance
        for name in sorted(provenance.origin.typed):
            if name in _DECIDED or name.startswith("model."):
                raise UserError(f"The recipe decides {name.partition('.')[2]}. --help shows the options that it has.")
        if min(dataclasses.astuple(self.budget)) < 0:
            raise UserError("A stage's number of tokens is 0 or more.")

    def _record(self, steps: dict[str, dict[str, Any]]) -> None:
        """Refuses a folder that is not ours, and other arguments for a stage that has begun."""
        path, steps = self.out / RECORD, json.loads(json.dumps(steps))
        try:
            before = json.loads(path.read_bytes())["stages"] if path.exists() else None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is not a record of this recipe. Choose another --out.") from None
        if before is None and (taken := [name for name in _OURS if (self.out / name).exists()]):
            raise UserError(f"{self.out} holds {taken[0]}, which this recipe did not write. Choose another --out.")
        for name, old in (before or {}).items():
            new = steps.get(name, {"tokens": 0})
            if RunFolder(self.out / name).saved_steps() and new != old:
                key = next(key for key in new if new[key] != old.get(key))
                raise UserError(
                    f"{self.out / name} was made with {key}={old.get(key)}, and now it would be {new[key]}. Give the "
                    "arguments of the first attempt, or another --out."
                )
        self.out.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"stages": steps}, indent=1) + "\n")

    def _config(self, stage: Stage, number: int, start: str, teacher: str, design: Design, text: Text) -> Config:
        model = open_run(self.out / start).config.model
        sinks = json.loads((self.out / CALIBRATED / RESULT_FILE).read_bytes())["sinks"]
        places = attention_places(design.teacher)
        settings = stage.settings(model, design.new_symbols, [places[layer] for layer in sinks], self.nproc)
        settings |= {"split": list(text.split), "seed": self.request.seed + number, "text_field": text.text_field}
        words = [f"{name}={json.dumps(value)}" for name, value in settings.items()]
        paths = {"load": self.out / start, "run_dir": self.out / stage.name, "teacher": teacher}
        words += [f"{name}='{value}'" for name, value in paths.items()]
        words += [f"valid_data_path={self.held_out}"] * bool(self.held_out and not text.split)
        return load_config("quickstart", [*words, f"train_data_path={self.data}", *self.overrides])

    def _texts(self, tokenizer: Tokenizer) -> tuple[Text, Text, list[str]]:
        """The text to learn from, the text to judge on, and notes."""
        own = Text(self.data, self.request.text_field, self.request.split)
        own.open(tokenizer, self.request.seq_length)
        if self.held_out:
            judged = Text(self.held_out, own.text_field, held_out=True)
            judged.open(tokenizer, self.request.seq_length)
            return own, judged, []
        split = dataclasses.replace(own, split=own.split or SPLIT)
        try:
            (judged := dataclasses.replace(split, held_out=True)).open(tokenizer, self.request.seq_length)
        except UserError:  # Such as one text file, which is one document.
            note = "No documents can be held out of the data, so the table is of text that was trained on."
            return own, own, [f"{note} --held-out names other text."]
        return split, judged, []

    def _train(self, config: Config) -> None:
        if train(config, nproc=self.nproc).saved_steps[-1:] != [config.training.train_iters]:
            raise RunError(f"The stage in {config.run} has stopped before its end. The same command goes on.")

    def _export(self, run: Path) -> None:
        for to, name in (("hf", "hf"), *[("gguf", "model.gguf")] * self.request.stock):
            result = export(run, self.out / name, to=to, overwrite=True)
            print(f"Wrote {result.out} ({result.kind}, {result.dtype}). {result.verification}")
            print(*(f"note: {note}\n" for note in result.notes), sep="", end="")
            if result.kind == REMOTE_CODE:
                print("transformers has no class for this mix of layers: load it with trust_remote_code=True.")

    def run(self) -> None:
        self._check_overrides()
        source, tokenizer = open_teacher(self.source, self.request)
        # A run that is still training must be the same teacher in every stage.
        teacher = self.source if source.step is None else str(source)
        text, judged, notes = self._texts(tokenizer)
        request = dataclasses.replace(self.request, split=text.split)
        planned = stages(self.budget, request.seq_length)
        names = [CALIBRATED, *(stage.name for stage in planned)]
        first = {"source": teacher, "data": self.data, **dataclasses.asdict(request)}
        later = {it.name: dataclasses.asdict(it) | {"start": start} for it, start in zip(planned, names, strict=False)}
        self._record({CALIBRATED: first, **later})
        check_destination(self.out / "hf", "hf", overwrite=True)

        if not (self.out / CALIBRATED / RESULT_FILE).exists():
            print(f"Calibrating {teacher}.", flush=True)
            print(upcycle(teacher, self.data, self.out / CALIBRATED, request), flush=True)
        for number, (stage, start) in enumerate(zip(planned, names, strict=False), 1):
            print(f"\nStage {number} of {len(planned)}: {stage.name}", flush=True)
            self._train(self._config(stage, number, start, teacher, request.design(source.weights.model), text))
        print()
        self._export(self.out / names[-1])
        lengths = [request.seq_length, self.budget.distill_length, 4 * self.budget.distill_length]
        longest = max(source.weights.model.max_position_embeddings, *lengths[:2])
        lines, said = compare(teacher, str(self.out / "hf"), judged, [min(it, longest) for it in lengths])
        table = {"lines": [dataclasses.asdict(line) for line in lines], "notes": (notes := notes + said)}
        write_atomically(self.out / TABLE, json.dumps(table, indent=1) + "\n")
        print("", side_by_side(lines), *(f"note: {note}" for note in notes), sep="\n")
