"""How format 1, of the first builds of 0.1.0, read data. Its runs and its prepared data go on by these rules.

It chose a folder's files by simpler rules, and parted a long text without asking the tokenizer. A tokenizer was rebuilt
by its class in transformers, and never had a start token.
"""

import functools
import glob
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tokenizers

from primus_hybrid import log
from primus_hybrid.bucket import Location
from primus_hybrid.data.blend import Source, parse_blend
from primus_hybrid.data.corpus import PIECE_CHARS, TextPiece
from primus_hybrid.data.files import Entry, Listing, Purpose, check_readable, list_files, named_entry
from primus_hybrid.data.formats import FORMATS
from primus_hybrid.data.indexed import SIDECAR_SUFFIX, TOKENIZER_COPY
from primus_hybrid.data.paths import expanded
from primus_hybrid.data.shards import Shard
from primus_hybrid.data.storage import Place, place_of, size_of
from primus_hybrid.data.tokenizer.classes import through_transformers
from primus_hybrid.data.tokenizer.core import BYTES, GENERIC_CLASS, Tokenizer, difference
from primus_hybrid.data.tokenizer.loading import locate
from primus_hybrid.data.tokenizer.settings import read_json
from primus_hybrid.data.tokenizing import Chunk, Reading
from primus_hybrid.errors import UserError
from primus_hybrid.units import some


def _files_in(folder: Place) -> list[Entry]:
    if isinstance(folder, Location):
        raise UserError(f"Format 1 read {folder} as a folder of text, which must stay on a disk. Copy it to one.")
    entries = []
    for path in sorted(folder / name for name in glob.iglob("**", root_dir=folder, recursive=True)):
        name = Path(path.name.lower())
        kind = FORMATS.get(Path(name.stem).suffix if name.suffix in (".gz", ".zst", ".zstd") else name.suffix)
        is_ours = path.name.endswith(SIDECAR_SUFFIX) or TOKENIZER_COPY.fullmatch(path.parent.name)
        if kind and kind not in ("arrow", "csv") and not (is_ours or path.is_dir()):
            entries.append(Entry(path, kind))
    if any(kind != "text" for _, kind in entries):
        entries = [entry for entry in entries if Path(entry.path.name).stem.upper() != "README"]
    if not entries:
        raise UserError(f"{folder} no longer holds the corpus files that were read from it. Restore them.")
    return entries


def _listings(names: Sequence[str | Path], purpose: Purpose) -> tuple[Listing, str]:
    """The files, and what would now be done otherwise, if anything."""
    listing = Listing()
    for name in map(str, names):
        entry = named_entry(name, purpose)
        listing.entries += [entry] if entry else _files_in(place_of(name))
    check_readable(listing.entries)
    try:
        now = list_files(names, purpose).entries
    except UserError as error:
        return listing, f"refuse them ({error})"
    changes = [("leave out", set(listing.entries) - set(now)), ("read", set(now) - set(listing.entries))]
    return listing, " and ".join(f"{verb} {some(sorted(p for p, _ in found))}" for verb, found in changes if found)


def list_source(source: Source, purpose: Purpose) -> Listing:
    listing, otherwise = _listings(source.paths, purpose)
    if otherwise:
        log.note(f"{source} keeps the files that the run began with. A new run would {otherwise}.")
    return listing


def list_inputs_again(inputs: Sequence[str | Path], prefix: Place, now: Tokenizer, then: Tokenizer) -> Listing:
    """For a second `prepare` of the shard at `prefix`."""
    listing, otherwise = _listings(inputs, "prepare")
    if changes := " and ".join(filter(None, [otherwise, difference(now, then)])):
        log.note(f"{prefix} is of format 1, and keeps its files and ids. With --overwrite it would {changes}.")
    return listing


def recorded_inputs(names: Sequence[str], format_version: int) -> Listing:
    """The files that a sidecar's `inputs` meant to the release that wrote it."""
    return _listings(names, "prepare")[0] if format_version == 1 else list_files(names, "prepare")


def source_paths(words: Sequence[str]) -> list[str]:
    """Format 1 had one path for each source of a blend."""
    return [source.paths[0] for source in parse_blend(words) if source.weight != 0] if words else []


class Format1Reading(Reading):
    @property
    def facts(self) -> dict:
        return super().facts | {"format_version": 1, "tokenizer_fingerprint": self.tokenizer.fingerprint_1}

    def chunks(self, pieces: Iterable[TextPiece]) -> Iterator[Chunk]:
        return (Chunk(*piece) for piece in pieces)


def note_long_texts(source: Source, entries: Sequence[Entry], tokenizer: Tokenizer) -> None:
    """The parts of a long text get other ids than the whole where the tokenizer marks a text's first word."""
    if any(kind == "text" and size_of(path) > PIECE_CHARS for path, kind in entries):
        whole, *halves = tokenizer.encode_batch(["one two", "one", " two"])
        if len(whole) != sum(map(len, halves)):
            log.note(f"{source} keeps its ids. A new run would give its long text files others.")


def _pipeline(folder: Path, name: str) -> tuple[tokenizers.Tokenizer, str] | None:
    settings = read_json(folder / "tokenizer_config.json")
    eos = settings.get("eos_token")
    if settings.get("tokenizer_class") == GENERIC_CLASS and isinstance(eos, str):
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if expanded(name).is_dir() and backend.token_to_id(eos) is not None:
            return backend, eos
    loaded = through_transformers(folder, name)
    return (loaded.backend_tokenizer, loaded.eos_token) if hasattr(loaded, "backend_tokenizer") else None


@functools.lru_cache(4)
def _rebuilt(name: str, fingerprint: str) -> Tokenizer | None:
    try:
        found = _pipeline(locate(name), name)
    except UserError:
        return None
    if not (found and found[1]):
        return None
    found[0].post_processor = None
    rebuilt = Tokenizer(name, *found)
    return rebuilt if rebuilt.made(fingerprint) else None


def _as_recorded(tokenizer: Tokenizer, fingerprint: str, *other_names: str) -> Tokenizer | None:
    """The reading of this tokenizer that has the recorded fingerprint, or None if that is another tokenizer's."""
    if tokenizer.made(fingerprint):
        return tokenizer
    bare = tokenizer.without_start()
    if bare.made(fingerprint):
        return bare
    if BYTES in (fingerprint, tokenizer.fingerprint):
        return None
    vocabulary = tokenizer.backend.get_vocab().items()
    for name in dict.fromkeys((tokenizer.name, *other_names)):
        rebuilt = _rebuilt(name, fingerprint)
        if rebuilt and rebuilt.backend.get_vocab().items() <= vocabulary:
            return rebuilt.with_settings(tokenizer.settings, tokenizer.generation)
    return None


def with_ids_of(tokenizer: Tokenizer, saved: Tokenizer) -> Tokenizer | None:
    """`tokenizer` as it was read for a run that saved this copy, or None if the copy is of another tokenizer."""
    return _as_recorded(tokenizer, saved.fingerprint) or _as_recorded(tokenizer, saved.fingerprint_1)


def as_in_shard(tokenizer: Tokenizer, sidecar: dict) -> Tokenizer | None:
    """`tokenizer` as it was read for a shard of any format, or None if another tokenizer made that."""
    fingerprint = str(sidecar.get("tokenizer_fingerprint"))
    if sidecar["format_version"] > 1:
        return tokenizer if tokenizer.fingerprint == fingerprint else None
    return _as_recorded(tokenizer, fingerprint, *filter(None, [sidecar.get("tokenizer")]))


def reading_of(sidecar: dict, reading: Reading) -> Format1Reading | None:
    """What writes this shard again, if it is of format 1 and has this reading's tokenizer."""
    if sidecar["format_version"] > 1:
        return None
    then = _as_recorded(reading.tokenizer, sidecar.get("tokenizer_fingerprint", ""))
    return Format1Reading(then, reading.text_field, reading.skip_bad_records, reading.day) if then else None


def adopted_tokenizer(shard: Shard, tokenizer: Tokenizer) -> Tokenizer | None:
    """What a new model takes in place of `tokenizer`, if this shard has other ids of the same files."""
    then = as_in_shard(tokenizer, shard.sidecar)
    change = difference(tokenizer, then) if then else ""
    if not change:
        return None
    log.note(
        f"{shard.prefix} is of format 1, and the run tokenizes as that did. Prepared again, with --overwrite, it would "
        f"{change}."
    )
    return then


def warn_of_other_ids(shard: Shard, now: Tokenizer, then: Tokenizer) -> None:
    change = difference(now, then)
    if change and then.start == now.start:
        log.warn(f"{shard.prefix} is of format 1, and keeps its ids. {now.name} would {change}.")
