"""Prepares one job's share of a corpus, in parts that a second attempt does not repeat.

The input files lie end to end, and each part takes the records that begin within an equal stretch of those bytes. So
the jobs need not talk to each other, and the parts in order hold the tokens that one `prepare` would write.
"""

import contextlib
import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from filelock import FileLock

from primus_hybrid import log
from primus_hybrid.data.chat.account import note_left_out, summed
from primus_hybrid.data.chat.template import template_digest
from primus_hybrid.data.corpus import FileRange, is_divisible
from primus_hybrid.data.indexed import COMPANIONS, PARTS_LOCK, SIDECAR_SUFFIX, read_sidecar, with_suffix
from primus_hybrid.data.memo import digest
from primus_hybrid.data.prepare import list_inputs, refuse_broken_url, relative_inputs
from primus_hybrid.data.ranges import at_once
from primus_hybrid.data.storage import (
    Place,
    forget_listings,
    is_file,
    is_there,
    names_in,
    object_stat,
    place_of,
    remove,
    size_of,
)
from primus_hybrid.data.tokenizing import Reading, write_shard
from primus_hybrid.errors import UserError
from primus_hybrid.units import some

PART_BYTES = 2**30
_ENDINGS = (".idx", ".bin", *reversed(COMPANIONS))
_SUMMED = ("documents", "tokens", "blank_records", "skipped_records")


def parse_job(text: str) -> tuple[int, int]:
    """N/N is 0/N, so that an array may count from 0 or from 1."""
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or not 0 <= int(found[1]) <= int(found[2]) > 0:
        raise UserError(f"--shard {text} is not I/N, which is job I of N. I runs from 0 to N-1, or from 1 to N.")
    return int(found[1]) % int(found[2]), int(found[2])


def _prefix(folder: Place, number: int, parts: int) -> Place:
    return folder / f"part-{number:05}-of-{parts:05}"


def _is_finished(prefix: Place, sidecar: dict | None) -> bool:
    return bool(sidecar and (not sidecar["documents"] or is_there(with_suffix(prefix, ".idx"))))


def _stretches(files: list[Place], ends: list[int], start: int, stop: int) -> list[FileRange]:
    """`ends` are where the files end. One that cannot be read from its middle goes to the part that it begins in."""
    stretches = []
    for at in range(bisect_right(ends, start), len(files)):
        begin = ends[at - 1] if at else 0
        if begin >= stop:
            break
        if ends[at] > begin and is_divisible(files[at]):
            stretches.append(FileRange(files[at], max(start, begin) - begin, min(stop, ends[at]) - begin))
        elif begin >= start:
            stretches.append(FileRange.whole(files[at]))
    return stretches


def _version(file: Place) -> int | str:
    return file.stat().st_mtime_ns if isinstance(file, Path) else object_stat(file).e_tag


def _corpus_of(prefix: Place) -> str | None:
    return (read_sidecar(prefix) or {}).get("corpus")


def _shards_in(folder: Place) -> set[Place]:
    names = [name for name, _ in names_in(folder)]
    return {folder / name.removesuffix(end) for name in names for end in (".idx", SIDECAR_SUFFIX) if name.endswith(end)}


def _remove_if_stale(prefix: Place, corpus: str) -> None:
    if _corpus_of(prefix) not in (None, corpus):
        for ending in _ENDINGS:
            remove(with_suffix(prefix, ending))


def _make_room(folder: Place, corpus: str, overwrite: bool) -> None:
    """The folder is to train as one source, so it may hold no shard of anything else.

    A bucket has no lock, so other jobs may be removing the same parts, and writing new ones under their names.
    """
    shards = list(_shards_in(folder))
    others = {it: found for it, found in zip(shards, at_once(_corpus_of, shards), strict=True) if found != corpus}
    if not all(others.values()):
        forget_listings()
        others = {it: found for it in others.keys() & _shards_in(folder) if (found := _corpus_of(it)) != corpus}
    if foreign := sorted(prefix for prefix, found in others.items() if not found):
        raise UserError(f"{folder} holds other data, such as {foreign[0].name}. Give --out a folder of its own.")
    if others and not overwrite:
        raise UserError(
            f"{folder} holds parts that were made from other inputs, with other settings or by another number of "
            "jobs. Choose another --out, or add --overwrite."
        )
    if others:
        at_once(lambda prefix: _remove_if_stale(prefix, corpus), others)
        forget_listings()


def prepare_parts(
    inputs: Sequence[str | Path],
    out: str | Path,
    reading: Reading,
    job: int,
    jobs: int,
    overwrite: bool = False,
    train_on_held_out: bool = False,
) -> dict:
    """Gives the sums of this job's parts."""
    refuse_broken_url(out)
    forget_listings()
    folder = place_of(out)
    if is_file(folder):
        raise UserError(f"--out {out} is a file. With --shard, give a folder.")
    if folder.name and is_there(with_suffix(folder, ".idx")):
        raise UserError(f"{folder}.idx exists, and a run would read that instead of the folder. Choose another --out.")
    listing, names = list_inputs(inputs, folder, train_on_held_out), relative_inputs(inputs, folder)
    files = [entry.path for entry in listing.entries]
    ends = list(accumulate(size_of(path) for path in files))
    if not ends[-1]:
        raise UserError(f"The corpus {some(inputs)} is empty: it has no document with text.")
    each = math.ceil(ends[-1] / jobs / PART_BYTES)
    settings = reading.tokenizer.fingerprint, reading.facts["text_field"]
    corpus = digest([[path.name for path in files], ends, jobs, *settings])
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / PARTS_LOCK) if isinstance(folder, Path) else contextlib.nullcontext():
        _make_room(folder, corpus, overwrite)
    parts, sidecars, kept, read = jobs * each, {}, 0, set[Place]()
    for number in range(job * each, (job + 1) * each):
        prefix = _prefix(folder, number, parts)
        stretches = _stretches(files, ends, ends[-1] * number // parts, ends[-1] * (number + 1) // parts)
        own: dict = {"corpus": corpus, "times": digest([_version(path) for path, *_ in stretches])}
        earlier = read_sidecar(prefix)
        if earlier and earlier.get("conversations"):
            own["chat_template"] = template_digest(reading.tokenizer)
        if earlier and _is_finished(prefix, earlier) and own.items() <= earlier.items():
            sidecars[prefix], kept = earlier, kept + 1
        else:
            own |= {"part": number, "parts": parts, "jobs": jobs} | ({} if number else {"left_out": listing.left_out})
            own |= {"inputs": names, "input_files": len(files), "input_bytes": ends[-1]}
            # A file with a new time may hold other text, and the part may then be the only copy of the old.
            may_differ = overwrite or not earlier or earlier.get("times") == own["times"]
            sidecars[prefix] = write_shard(prefix, stretches, reading, own, may_differ=may_differ)
        read |= {path for path, *_ in stretches}
    sums = {name: sum(sidecar[name] for sidecar in sidecars.values()) for name in _SUMMED}
    sums |= summed(list(sidecars.values()))
    listing.note_left_out()
    note_left_out(sums)
    if kept:
        log.note(f"{kept} of this job's {each} parts were finished already.")
    if not read:
        log.note("This job had nothing to do: only Parquet, Arrow and plain JSON Lines are divided.")
    prefixes = {"prefixes": [str(prefix) for prefix in sidecars], "left_out": listing.left_out}
    return reading.facts | prefixes | {"files": len(read), **sums}


def require_all_parts(sidecars: Iterable[tuple[Place, dict]]) -> None:
    """Refuses a folder whose jobs have not all finished. `sidecars` are those of the shards that were found in it."""
    found: dict[tuple[Place, str, int, int], set[int]] = {}
    for prefix, sidecar in sidecars:
        if "part" in sidecar:
            key = prefix.parent, sidecar["corpus"], sidecar["parts"], sidecar["jobs"]
            found.setdefault(key, set()).add(sidecar["part"])
    for (folder, corpus, parts, jobs), numbers in found.items():
        unfinished = set()
        for number in set(range(parts)) - numbers:
            prefix = _prefix(folder, number, parts)
            other = read_sidecar(prefix)
            if not (other and other.get("corpus") == corpus and _is_finished(prefix, other)):
                unfinished.add(number * jobs // parts)
        if unfinished:
            shards = some([f"{job}/{jobs}" for job in sorted(unfinished)])
            raise UserError(f"{folder} is not wholly prepared. Run prepare again with --shard {shards}.")
