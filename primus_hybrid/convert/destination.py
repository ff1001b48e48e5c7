"""Where a result may go. Only what we wrote is ever replaced, and a result appears whole or not at all."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from primus_hybrid.data.storage import sha256_of
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.run.checkpoints import DamagedCheckpoint, Manifest, file_record
from primus_hybrid.run.files import flush, flush_all
from primus_hybrid.scratch import scratch_beside
from primus_hybrid.units import some

MARKER = ".primus-hybrid.json"
"""In a folder that we wrote, it lists the files that we put there, with their checksums."""


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def _own_files(folder: Path, kind: str) -> set[str]:
    """Empty unless the folder has our marker for this kind."""
    try:
        marker = json.loads((folder / MARKER).read_bytes())
        return {MARKER, *marker["files"]} if marker["kind"] == kind else set()
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return set()


def _has_own_checksum(name: str) -> bool:
    """A checkpoint's manifest has those of its tensors, which are too large to hash twice."""
    return name.startswith("checkpoints/") and name.endswith(".safetensors")


def _is_as_its_manifest_says(path: Path) -> bool:
    try:
        return Manifest.read(path.parent).files.get(path.name) == file_record(path)
    except DamagedCheckpoint:
        return False


def _edited_files(folder: Path, names: list[str]) -> list[str]:
    """Those that have changed since the marker was written. One without checksums tells that by its own time."""
    marker = folder / MARKER
    checksums = json.loads(marker.read_bytes()).get("sha256")

    def is_edited(name: str) -> bool:
        if _has_own_checksum(name):
            return not _is_as_its_manifest_says(folder / name)
        if isinstance(checksums, dict):
            return sha256_of(folder / name) != checksums.get(name)
        return (folder / name).stat().st_mtime > marker.stat().st_mtime

    return [name for name in names if name != MARKER and is_edited(name)]


def _refuse_the_users_files(out: Path, names: list[str], what: str) -> None:
    if names:
        raise UserError(f"{out} {what}: {some(names, 5)}. Move them, or choose another --out.")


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
        names, own = _files(out), _own_files(out, kind)
        is_ours = bool(own)
        if own:
            foreign = [name for name in names if name not in own]
            _refuse_the_users_files(out, foreign, "also holds files that we did not write")
        if own and overwrite:
            _refuse_the_users_files(out, _edited_files(out, names), "holds files that have changed since we wrote them")
    if not is_ours:
        raise UserError(f"{out} exists and is not an earlier result of this kind ({kind}). Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} exists. Choose another --out, or add --overwrite.")


def _mark(folder: Path, kind: str) -> None:
    names = _files(folder)
    checksums = {name: sha256_of(folder / name) for name in names if not _has_own_checksum(name)}
    marker = {"kind": kind, "files": names, "sha256": checksums}
    (folder / MARKER).write_text(json.dumps(marker, indent=1) + "\n")


def _move_into_place(result: Path, destination: Path) -> None:
    """An earlier result waits beside the draft, which is removed only once the new one would survive a power cut."""
    earlier = result.with_name("replaced")
    if destination.is_dir():
        destination.rename(earlier)
    try:
        result.replace(destination)
    except BaseException:
        if earlier.exists():
            earlier.rename(destination)
        raise
    flush(destination.parent)


@contextlib.contextmanager
def drafting(out: Path, kind: str, overwrite: bool) -> Iterator[Path]:
    """Gives a path beside `out` to write the result to, and afterwards moves it into place."""
    destination = out.resolve()
    try:
        with scratch_beside(destination) as scratch:
            result = Path(scratch, "result")
            yield result
            if result.is_dir():
                _mark(result, kind)
            flush_all(result)
            check_destination(out, kind, overwrite)  # Again, because writing may have taken an hour.
            _move_into_place(result, destination)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {out}: {error}. Free some space or choose another place.") from error
