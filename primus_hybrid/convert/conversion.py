"""`convert`: write beside the destination, verify, and only then move into place."""

import copy
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from primus_hybrid import log
from primus_hybrid.bucket import refuse_url
from primus_hybrid.checkpoint import write_imported_run
from primus_hybrid.checkpoint.opening import open_primus_checkpoint
from primus_hybrid.checkpoint.primus import PrimusCheckpoint
from primus_hybrid.checkpoint.writer import write_copy
from primus_hybrid.config import Config
from primus_hybrid.config.compose import read_layers
from primus_hybrid.config.primus_run import is_primus_folder
from primus_hybrid.convert.destination import check_destination, drafting
from primus_hybrid.convert.gguf import export as gguf_export
from primus_hybrid.convert.hf import export as hf_export
from primus_hybrid.convert.hf.card import about_serving, serve_commands
from primus_hybrid.convert.hf.configs import quiet_transformers
from primus_hybrid.convert.source import ModelSource, open_source
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.convert.verify import verify as compare_logits
from primus_hybrid.data.paths import is_hub_name
from primus_hybrid.data.tokenizer import BYTES
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.shapes import ModelShape

DTYPES = {"hf": tuple(hf_export.DTYPES), "gguf": tuple(gguf_export.STORAGES), "checkpoint": ("fp32",)}


@dataclass(frozen=True)
class Conversion:
    source: str
    out: str
    kind: str
    """The transformers model type, the llama.cpp architecture, or `checkpoint`."""
    dtype: str
    has_tokenizer: bool
    max_logit_difference: float | None
    verification: str
    notes: tuple[str, ...] = ()
    serve: tuple[str, ...] = ()
    """The commands that serve a transformers folder."""
    about_serving: tuple[str, ...] = ()
    step: int = 0
    """That of a run which came from Primus, and can go on."""

    def print_notes(self) -> None:
        with log.on_stdout():
            for note in self.notes:
                log.note(note)
        if self.kind == REMOTE_CODE:
            print("The folder brings its own modeling file: load it with trust_remote_code=True.")
        for sentence in self.about_serving:
            print(sentence)
        if self.serve:
            print("Serve it with:", *self.serve, sep="\n  ")


def convert(
    source: str | Path,
    to: str,
    out: str | Path,
    *,
    native: bool = False,
    dtype: str | None = None,
    tokenizer: str | None = None,
    verify: bool = True,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    config: str | Path | None = None,
    weights_only: bool = False,
) -> Conversion:
    """Converts a run, a checkpoint of Primus's, a transformers folder or a Hub name. `dtype` defaults to the run's."""
    refuse_url(out, "--out")
    out = Path(out).expanduser()
    if to not in DTYPES:
        raise UserError(f"There is no format {to!r}. The formats are {', '.join(DTYPES)}.")
    if dtype not in (None, *DTYPES[to]):
        raise UserError(f"--to {to} has no --dtype {dtype}. It has {', '.join(DTYPES[to])}.")
    if native and to != "hf":
        raise UserError(f"--native is a form of --to hf. Leave it out with --to {to}.")
    check_destination(out, to, overwrite)
    quiet_transformers()
    with log.captured() as notes:
        from_primus = _primus_checkpoint(source, config, weights_only)
        opened = open_source(from_primus or source, tokenizer, trust_remote_code)
        destination = out.resolve()
        if opened.folder.resolve().is_relative_to(destination):
            raise UserError(f"--out {out} holds the source. Choose another place.")
        dtype = dtype or ("fp32" if to == "checkpoint" else opened.dtype)
        with drafting(out, to, overwrite) as result:
            kind = _write(opened, to, result, dtype, destination, native)
            difference, verification = None, "Not verified."
            if from_primus and to == "checkpoint":  # The same code would compute both logits.
                verification = _verification_of(from_primus)
            elif verify:
                difference, verification = compare_logits(opened, to, result, dtype)
    form = hf_export.form_of(opened.weights.model, opened.tokenizer, native) if to == "hf" else None
    return Conversion(
        source=str(source) if is_hub_name(source) else str(opened),
        out=str(out),
        kind=kind,
        dtype=dtype,
        has_tokenizer=opened.tokenizer is not None,
        max_logit_difference=difference,
        verification=verification,
        notes=tuple(notes.texts),
        serve=tuple(serve_commands(form, str(out), opened.tokenizer)) if form else (),
        about_serving=tuple(about_serving(form)) if form else (),
        step=from_primus.step if from_primus and to == "checkpoint" else 0,
    )


def _primus_checkpoint(source: str | Path, config: str | Path | None, weights_only: bool) -> PrimusCheckpoint | None:
    if not is_primus_folder(RunFolder.named(source)[0]):
        if config or weights_only:
            raise UserError(f"--config and --weights-only are for a checkpoint of Primus's, which {source} is not.")
        return None
    with log.captured():  # Its notes are about training.
        layers = read_layers(config) if config else None
    checkpoint = open_primus_checkpoint(source, layers, with_optimizer=not weights_only)
    if config and checkpoint.has_arguments:
        log.note(f"{config} is left out, because the checkpoint has saved its own arguments.")
    return checkpoint


def _verification_of(checkpoint: PrimusCheckpoint) -> str:
    if checkpoint.manifest.optimizer_steps is None:
        return "Verified: the files' checksums are right. The result has the weights, and no optimizer."
    return "Verified: the files' checksums are right, and each of the optimizer's masters rounds to its weight."


def _write(source: ModelSource, to: str, result: Path, dtype: str, destination: Path, native: bool) -> str:
    """Writes into `result`, and returns the `kind` of the `Conversion`."""
    if to == "hf":
        length = source.trained_length
        history = [*source.history, f"Its last training samples had {length:,} tokens."] if length else source.history
        return hf_export.write_hf(source.weights, source.tokenizer, result, dtype, history, native=native)
    if to == "gguf":
        return gguf_export.write_gguf(source.weights, source.tokenizer, result, dtype, source.history)
    write_checkpoint(source, result, destination)
    return "checkpoint"


def write_checkpoint(source: ModelSource, result: Path, destination: Path) -> None:
    """Makes `result` a run folder, which will move to `destination`."""
    primus = source.checkpoint if isinstance(source.checkpoint, PrimusCheckpoint) else None
    config = copy.deepcopy(primus.config) if primus else Config(model=source.weights.model)
    result.mkdir(exist_ok=True)
    if source.tokenizer:
        source.tokenizer.save(result / "tokenizer")
        config.data.tokenizer_model = BYTES if source.tokenizer.fingerprint == BYTES else str(destination / "tokenizer")
    if primus:
        write_copy(result, config, primus)
        return
    names = tqdm(ModelShape.from_model(config.model).tensors(), "Writing", unit="tensor", disable=None, leave=False)
    write_imported_run(result, config, ((name, source.weights.read(name)) for name in names), source.history)
