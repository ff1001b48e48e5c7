"""Text that both training and validation would read, as far as paths and the records of `prepare` show it."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

from primus_hybrid.data.files import list_files, real_path
from primus_hybrid.data.released import list_released_files
from primus_hybrid.data.sources import OpenSource
from primus_hybrid.errors import UserError
from primus_hybrid.units import some


def _inputs(names: tuple[str, ...], version: int) -> list[str]:
    with contextlib.suppress(UserError):  # The text may be long gone.
        listing = list_released_files(names, "prepare")[0] if version == 1 else list_files(names, "prepare")
        return [real_path(entry) for entry in listing.entries]
    return []


def _texts(source: OpenSource) -> Iterator[tuple[str, str]]:
    """Each file whose text the source holds, and what holds it: itself, a shard, or the parts of a job array."""
    yield from ((real_path(entry),) * 2 for entry in source.listing.entries)
    held = {}
    for shard in source.shards:
        names = tuple(os.path.abspath(shard.prefix.parent / name) for name in shard.sidecar.get("inputs", []))
        if names:
            holder = (
                f"parts {shard.sidecar['corpus']}"
                if "corpus" in shard.sidecar
                else os.path.realpath(f"{shard.prefix}.bin")
            )
            held[holder] = names, shard.sidecar["format_version"]
    listed = functools.cache(_inputs)
    yield from ((path, holder) for holder, origin in held.items() for path in listed(*origin))


def read_by_both(train: Sequence[OpenSource], valid: Sequence[OpenSource]) -> list[str]:
    """Gives a warning, or none. Two parts of one corpus share their inputs and no document."""
    validated = dict(pair for source in valid for pair in _texts(source))
    trained = (pair for source in train for pair in _texts(source))
    both = {
        path for path, by in trained if path in validated and not (by.startswith("parts ") and by == validated[path])
    }
    identities = {shard.identity for source in train for shard in source.shards}
    copies = [source.stated.name for source in valid if any(shard.identity in identities for shard in source.shards)]
    named = sorted(both) or copies
    return [f"Training reads the text of {some(named, 3)} too, so val_loss is not that of unseen text."] * bool(named)


def cut_twice(train: Sequence[OpenSource]) -> list[str]:
    """The same under a split, which cuts a file at one place and a shard that was made from it at another."""
    holders: dict[str, set[str]] = {}
    for path, holder in (pair for source in train for pair in _texts(source)):
        holders.setdefault(path, set()).add(holder)
    twice = [path for path, found in holders.items() if len(found) > 1]
    return [
        f"The text of {some(twice, 3)} is in the blend in two forms, so split may validate on trained text."
    ] * bool(twice)
