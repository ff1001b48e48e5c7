"""Prepares a corpus as one shard in Megatron's indexed format."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from primus_hybrid.data.chat.account import left_out
from primus_hybrid.data.corpus import Stretch
from primus_hybrid.data.files import Listing, list_files
from primus_hybrid.data.indexed import COMPANIONS, as_prefix, read_sidecar, with_suffix
from primus_hybrid.data.paths import expanded
from primus_hybrid.data.released import list_released_files
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.data.tokenizer.released import as_recorded, difference
from primus_hybrid.data.tokenizing import Reading, write_shard
from primus_hybrid.errors import UserError
from primus_hybrid.units import some


def relative_inputs(inputs: Sequence[str | Path], folder: Path) -> list[str]:
    return [os.path.relpath(expanded(name), folder) for name in inputs]


def list_inputs(inputs: Sequence[str | Path], out: Path) -> Listing:
    """Without our own output, where that lies among the inputs."""
    listing, own = list_files(inputs, "prepare"), os.path.abspath(out)
    for reason, paths in list(listing.left_out.items()):
        paths[:] = [path for path in paths if not os.path.abspath(path).startswith((f"{own}.", f"{own}/"))]
        if not paths:
            del listing.left_out[reason]
    return listing


def _earlier_reading(prefix: Path, inputs: list[str], reading: Reading) -> Reading:
    """The same command again only brings its own output up to date; anything else there may be the only copy."""
    there = [path for end in (".bin", ".idx", *COMPANIONS) if (path := with_suffix(prefix, end)).exists()]
    if not there:
        return reading
    try:
        earlier = read_sidecar(prefix) or {}
    except UserError:
        raise UserError(f"{there[-1]} exists, and is not ours. Choose another --out, or add --overwrite.") from None
    if (earlier.get("inputs"), earlier.get("text_field")) == (inputs, reading.text_field):
        recorded = earlier.get("tokenizer_fingerprint", "")
        if earlier["format_version"] == 1 and (then := as_recorded(reading.tokenizer, recorded)):
            return replace(reading, tokenizer=then, is_released=True)
        if recorded == reading.tokenizer.fingerprint:
            return reading
    raise UserError(
        f"{there[0]} exists and was made from other inputs or settings. Choose another --out, or add --overwrite."
    )


def prepare(
    inputs: Sequence[str | Path],
    out: str | Path,
    tokenizer: Tokenizer,
    *,
    text_field: str | None = None,
    overwrite: bool = False,
    skip_bad_records: bool = False,
) -> dict:
    """Writes OUT.bin, OUT.idx and OUT.meta.json, all or nothing. Gives the last one's content, and `notes`."""
    prefix = as_prefix(out)
    if not prefix.name or str(out).endswith("/"):
        raise UserError(
            f"--out {out} is a folder. Give a file prefix, such as {prefix / 'corpus'}, or add --shard 0/1."
        )
    names, reading = relative_inputs(inputs, prefix.parent), Reading(tokenizer, text_field, skip_bad_records)
    reading, notes = reading if overwrite else _earlier_reading(prefix, names, reading), []
    if reading.is_released:
        listing, otherwise = list_released_files(inputs, "prepare")
        if changes := " and ".join(filter(None, [otherwise, difference(tokenizer, reading.tokenizer)])):
            notes.append(f"{prefix} is of format 1, and keeps its files and ids. With --overwrite it would {changes}.")
    else:
        listing = list_inputs(inputs, prefix)
    stretches = [Stretch.whole(path) for path, _ in listing.entries]
    facts = {"inputs": names, "input_bytes": sum(stretch.stop for stretch in stretches), "left_out": listing.left_out}
    sidecar = write_shard(prefix, stretches, reading, facts, some(inputs))
    return sidecar | {"notes": tokenizer.notes + listing.notes() + notes + left_out(sidecar)}
