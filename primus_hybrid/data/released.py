"""The files of a source as format 1 chose them. Runs and prepared data of that format go on with these."""

import glob
from collections.abc import Sequence
from pathlib import Path

from primus_hybrid.data.files import Entry, Listing, Purpose, check_readable, list_files, named_entry
from primus_hybrid.data.formats import FORMATS
from primus_hybrid.data.indexed import SIDECAR_SUFFIX, TOKENIZER_COPY
from primus_hybrid.data.paths import expanded
from primus_hybrid.errors import UserError
from primus_hybrid.units import some


def _files_in(folder: Path) -> list[Entry]:
    entries = []
    for path in sorted(folder / name for name in glob.iglob("**", root_dir=folder, recursive=True)):
        name = Path(path.name.lower())
        kind = FORMATS.get(Path(name.stem).suffix if name.suffix in (".gz", ".zst", ".zstd") else name.suffix)
        is_ours = path.name.endswith(SIDECAR_SUFFIX) or TOKENIZER_COPY.fullmatch(path.parent.name)
        if kind and kind not in ("arrow", "csv") and not (is_ours or path.is_dir()):
            entries.append(Entry(path, kind))
    if any(kind != "text" for _, kind in entries):
        entries = [entry for entry in entries if entry.path.stem.upper() != "README"]
    if not entries:
        raise UserError(f"{folder} no longer holds the corpus files that were read from it. Restore them.")
    return entries


def list_released_files(names: Sequence[str | Path], purpose: Purpose) -> tuple[Listing, str]:
    """The files, and what would now be done otherwise, if anything."""
    listing = Listing()
    for name in map(str, names):
        entry = named_entry(name, purpose)
        listing.entries += [entry] if entry else _files_in(expanded(name))
    check_readable(listing.entries)
    try:
        now = list_files(names, purpose).entries
    except UserError as error:
        return listing, f"refuse them ({error})"
    changes = [("leave out", set(listing.entries) - set(now)), ("read", set(now) - set(listing.entries))]
    return listing, " and ".join(f"{verb} {some(sorted(p for p, _ in found))}" for verb, found in changes if found)
