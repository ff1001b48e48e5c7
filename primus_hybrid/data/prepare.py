"""Prepares a corpus as one shard in Megatron's indexed format: where the user says, or in the cache on first use."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from primus_hybrid.bucket import is_url
from primus_hybrid.data import format_1
from primus_hybrid.data.blend import PYDOC
from primus_hybrid.data.chat.account import note_left_out
from primus_hybrid.data.corpus import FileRange
from primus_hybrid.data.doubts import TRAIN_ON_HELD_OUT, refuse_unless_meant
from primus_hybrid.data.files import Entry, Listing, list_files
from primus_hybrid.data.indexed import COMPANIONS, as_prefix, read_sidecar, with_suffix
from primus_hybrid.data.memo import cached, digest, stamp
from primus_hybrid.data.splits import named_beside_training
from primus_hybrid.data.storage import (
    Place,
    absolute,
    forget_listings,
    from_relative_name,
    is_there,
    place_of,
    relative_name,
    sha256_of,
    size_of,
)
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.data.tokenizing import RECORDS_VERSION, Reading, write_shard
from primus_hybrid.errors import UserError
from primus_hybrid.run.files import write_atomically
from primus_hybrid.units import some

_KEEP_OR_OVERWRITE = "Choose another --out, or add --overwrite."


def refuse_broken_url(out: str | Path) -> None:
    """`Path` makes one slash of a URL's two."""
    if not is_url(out) and (scheme := re.match(r"[A-Za-z][A-Za-z0-9+.-]+:(?=/)", str(out))):
        raise UserError(f"--out needs two slashes after {scheme[0]}. In Python, give a URL as a str and not as a Path.")


def relative_inputs(inputs: Sequence[str | Path], folder: Place) -> list[str]:
    return [relative_name(place_of(name), folder) for name in inputs]


def list_inputs(inputs: Sequence[str | Path], out: Place, train_on_held_out: bool) -> Listing:
    """Without our own output, where that lies among the inputs."""
    listing, own = list_files(inputs, "prepare"), absolute(out)
    doubts = named_beside_training(inputs) + listing.doubts
    refuse_unless_meant(doubts, {TRAIN_ON_HELD_OUT: train_on_held_out}, as_flag=True)
    for reason, paths in list(listing.left_out.items()):
        paths[:] = [path for path in paths if not absolute(path).startswith((f"{own}.", f"{own}/"))]
        if not paths:
            del listing.left_out[reason]
    return listing


def _earlier_output(prefix: Place, inputs: list[str], reading: Reading) -> tuple[dict, Reading]:
    """The record of what the same command wrote before, if anything, and how that read its text."""
    there = [path for end in (".bin", ".idx", *COMPANIONS) if is_there(path := with_suffix(prefix, end))]
    if not there:
        return {}, reading
    try:
        earlier = read_sidecar(prefix) or {}
    except UserError:
        raise UserError(f"{there[-1]} exists, and is not ours. {_KEEP_OR_OVERWRITE}") from None
    if (earlier.get("inputs"), earlier.get("text_field")) == (inputs, reading.facts["text_field"]):
        if old_reading := format_1.reading_of(earlier, reading):
            return earlier, old_reading
        if earlier.get("tokenizer_fingerprint") == reading.tokenizer.fingerprint:
            return earlier, reading
    raise UserError(f"{there[0]} exists and was made from other inputs or settings. {_KEEP_OR_OVERWRITE}")


def _contents(files: Sequence[Place], folder: Place) -> list[tuple[str, int, str]]:
    """The name, size and digest of each."""
    return [(relative_name(path, folder), size_of(path), sha256_of(path)[:16]) for path in files]


def _require_earlier_text(prefix: Place, earlier: dict, contents: list[tuple[str, int, str]]) -> None:
    """The same command replaces its tokens only while all their text is still read. A file may have grown."""
    names, digests = {name for name, _, _ in contents}, {content for _, _, content in contents}
    for name, size, content in earlier.get("contents", []):
        path = from_relative_name(name, prefix.parent)
        if content not in digests and not (name in names and sha256_of(path, size)[:16] == content):
            raise UserError(
                f"{prefix}.bin holds the text of {path}, which is gone or has changed, so it may be the only copy. "
                f"{_KEEP_OR_OVERWRITE}"
            )


def prepare(
    inputs: Sequence[str | Path],
    out: str | Path,
    tokenizer: str | Tokenizer,
    *,
    text_field: str | None = None,
    overwrite: bool = False,
    skip_bad_records: bool = False,
    train_on_held_out: bool = False,
) -> dict:
    """Writes a shard's files, all or nothing. Gives the content of OUT.meta.json."""
    if isinstance(tokenizer, str):
        tokenizer = load_tokenizer(tokenizer)
    refuse_broken_url(out)
    forget_listings()
    prefix = as_prefix(out)
    if not prefix.name or str(out).endswith("/"):
        raise UserError(
            f"--out {out} is a folder. Give a file prefix, such as {prefix / 'corpus'}, or add --shard 0/1."
        )
    names, reading = relative_inputs(inputs, prefix.parent), Reading(tokenizer, text_field, skip_bad_records)
    earlier, reading = ({}, reading) if overwrite else _earlier_output(prefix, names, reading)
    if isinstance(reading, format_1.Format1Reading):
        listing = format_1.list_inputs_again(inputs, prefix, tokenizer, reading.tokenizer)
    else:
        listing = list_inputs(inputs, prefix, train_on_held_out)
    files = [path for path, _ in listing.entries]
    contents = _contents(files, prefix.parent)
    _require_earlier_text(prefix, earlier, contents)
    facts: dict = {"inputs": names, "input_bytes": sum(size for _, size, _ in contents), "contents": contents}
    facts["left_out"] = listing.left_out
    # Version 0.1.0 did not record its texts, so only the tokens themselves can show that none is lost.
    may_differ = not earlier or "contents" in earlier
    sidecar = write_shard(prefix, list(map(FileRange.whole, files)), reading, facts, some(inputs), may_differ)
    listing.note_left_out()
    note_left_out(sidecar)
    return sidecar


def prepared_prefix(name: str, entries: Sequence[Entry], reading: Reading, cache: Path) -> Path:
    """The prefix of these files in indexed form. Of many processes that ask at once, one does the work."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        files = [_pydoc_corpus(cache) if str(path) == PYDOC else path for path, _ in entries]
        reading = replace(reading, text_field="text") if str(entries[0].path) == PYDOC else reading
        questions = [(str(path), [stamp(path)], "sha256") for path in files]
        digests = cached(cache, questions, lambda at: sha256_of(files[at]))
        contents, facts = [(kind, own) for (_, kind), own in zip(entries, digests, strict=True)], reading.facts
        key = [facts["format_version"], contents, facts["tokenizer_fingerprint"], reading.text_field]
        plain = cache / digest([*key, "skipping", RECORDS_VERSION] if reading.skip_bad_records else key)
        # Whether the chat template matters shows only once the files have been read.
        for prefix in (plain, cache / digest([plain.name, reading.chat_facts])):
            with FileLock(with_suffix(prefix, ".lock")):
                if not all(with_suffix(prefix, suffix).exists() for suffix in (".bin", ".idx")):
                    write_shard(prefix, [FileRange.whole(path) for path in files], reading, {}, name)
            if reading.has_the_template_of(read_sidecar(prefix) or {}):
                break
    except OSError as error:
        raise UserError(
            f"Cannot prepare {name} in {cache}: {error}. Check the permissions, or move the cache with XDG_CACHE_HOME."
        ) from error
    return prefix


def _pydoc_corpus(folder: Path) -> Path:
    """The English help text that ships with Python, one topic a document."""
    from pydoc_data.topics import topics

    texts = sorted(set(topics.values()))
    path = folder / f"pydoc-{digest(texts)}.jsonl"
    with FileLock(with_suffix(path, ".lock")):
        if not path.exists():
            write_atomically(path, "".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
