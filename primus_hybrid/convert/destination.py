"""Where a result may go. Only what we wrote is ever replaced, and a result appears whole or not at all."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from primus_hybrid.errors import RunError, UserError
from primus_hybrid.scratch import scratch_beside

MARKER = ".primus-hybrid.json"
"""In a folder that we wrote, it lists the files that we put there."""
_TOKENIZER = r"tokenizer(_config)?\.json"
_UNMARKED = {
    "hf": (
        (r"README\.md", r"config\.json", r"generation_config\.json", r"model(-\d{5}-of-\d{5})?\.safetensors"),
        (_TOKENIZER, r"model\.safetensors\.index\.json", r"modeling_primus_hybrid\.py"),
    ),
    "checkpoint": (
        (r"config\.yaml", r"checkpoints/step_0{8}/manifest\.json"),
        (f"tokenizer/{_TOKENIZER}", r"checkpoints/step_0{8}/part_\d+\.safetensors"),
    ),
}
"""The first release left no marker. These are the names that it always wrote, and those that it sometimes did."""


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def _own_files(folder: Path, kind: str, names: list[str]) -> set[str]:
    if MARKER in names:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            marker = json.loads((folder / MARKER).read_bytes())
            return {MARKER, *marker["files"]} if marker["kind"] == kind else set()
    always, sometimes = _UNMARKED[kind]
    if not all(any(re.fullmatch(pattern, name) for name in names) for pattern in always):
        return set()
    return {name for name in names if re.fullmatch("|".join((*always, *sometimes)), name)}


def check_destination(out: Path, kind: str, overwrite: bool) -> None:
    """A slip in `--out` must not cost a trained run or anyone's files, even with `--overwrite`."""
    if kind == "gguf" and out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file, such as {out / 'model.gguf'}.")
    if out.resolve() == Path.cwd():
        raise UserError("--out is the current folder. Name a new one.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if kind == "gguf":
        with out.open("rb") as file:
            is_ours = file.read(4) in (b"GGUF", b"")
    else:
        names = _files(out)
        is_ours = bool(own := _own_files(out, kind, names))
        if own and (others := [name for name in names if name not in own]):
            listed = ", ".join(others[:5]) + f" and {len(others) - 5} more" * (len(others) > 5)
            raise UserError(
                f"{out} also holds files that we did not write: {listed}. Move them, or choose another --out."
            )
    if not is_ours:
        raise UserError(f"{out} exists and is not an earlier result of this kind ({kind}). Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} exists. Choose another --out, or add --overwrite.")


@contextlib.contextmanager
def drafting(out: Path, kind: str, overwrite: bool) -> Iterator[Path]:
    """Gives a path beside `out` to write the result to, and afterwards moves it into place."""
    destination = out.resolve()
    try:
        with scratch_beside(destination) as scratch:
            yield (result := Path(scratch, "result"))
            if result.is_dir():
                (result / MARKER).write_text(json.dumps({"kind": kind, "files": _files(result)}, indent=1) + "\n")
            check_destination(out, kind, overwrite)  # Again, because writing may have taken an hour.
            if destination.is_dir():
                destination.rename(Path(scratch, "replaced"))
            result.replace(destination)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {out}: {error}. Free some space or choose another place.") from error
