"""Which files a source's paths mean. Each file below them is used, or left out for a reason that is told."""

import functools
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from primus_hybrid import log
from primus_hybrid.bucket import Location, is_url
from primus_hybrid.data.blend import PYDOC, is_glob, matches, root_place
from primus_hybrid.data.doubts import Doubt
from primus_hybrid.data.formats import INDEXED, KNOWN_ENDINGS, file_format
from primus_hybrid.data.indexed import COMPANIONS, PARTS_LOCK, TOKENIZER_COPY, as_prefix, read_sidecar, with_suffix
from primus_hybrid.data.splits import HELD_OUT, in_usual_words, split_of, splits_of
from primus_hybrid.data.storage import (
    Place,
    absolute,
    canonical,
    folders_below,
    from_relative_name,
    is_file,
    is_folder,
    is_there,
    names_in,
    place_of,
    read_bytes,
    size_of,
)
from primus_hybrid.errors import UserError
from primus_hybrid.units import some

Purpose = Literal["train", "validate", "prepare"]

_ABOUT = re.compile(
    r"(readme|licen[cs]e)([-_.].*)?|(copying|notice|citation|changelog|authors|\w*sums)(\..*)?", re.I | re.S
)
_METADATA = re.compile(r"(state|dataset_(infos?|dict)|tokenizer(_config)?|special_tokens_map)\.json|cache-\w+\.arrow")
_DESCRIBES, _UNKNOWN, _BESIDE = "about the data", "of no known format", "beside files of another kind"
MOST_HELD_OUT = 0.9
"""The largest share of a folder that may be held out by name where no file is named as a training split."""
MOST_UNREAD_CSV = 10
"""CSV files that have so many times the bytes of the data beside them do not merely describe it."""


class Entry(NamedTuple):
    path: Place
    """For indexed data, its prefix."""
    kind: str


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By reason."""
    doubts: list[Doubt] = field(default_factory=list)
    is_corrected: bool = False
    """Whether version 0.1.0 read other files."""

    def note_left_out(self) -> None:
        for reason, paths in self.left_out.items():
            log.note(f"Left out, as {reason}: {some(paths)}.")


def real_path(entry: Entry) -> str:
    return canonical(f"{entry.path}.bin" if entry.kind == INDEXED else entry.path)


def _walk(folder: str, listing: Listing, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Follows links."""
    real = canonical(folder)
    if real in above:
        listing.left_out["a link to a folder above it"].append(folder)
        return
    try:
        names = names_in(_place(folder))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    for name, is_inner_folder in names:
        path = os.path.join(folder, name)
        if name == PARTS_LOCK:
            continue
        if name.startswith("."):
            listing.left_out["hidden"].append(path)
        elif not is_inner_folder:
            yield path
        elif not TOKENIZER_COPY.fullmatch(name):
            yield from _walk(path, listing, (*above, real))


def _place(file: str) -> Place:
    """Of a file that was found, in whose name `~` is a plain character."""
    return place_of(file) if is_url(file) else Path(file)


class _Sorter:
    """Narrows the files below one folder or glob down to those that are data of the wanted split."""

    def __init__(self, name: str, listing: Listing) -> None:
        self.name, self.root, self.listing = name, root_place(name), listing
        self.unread: list[Entry] = []
        self._inputs = functools.cache(self._find_inputs)
        files: list[str] = []
        if isinstance(self.root, Location) and not is_glob(name):
            folders_below([self.root])  # Lists them all at once, before the walk asks for each.
        for match in sorted(matches(name), key=lambda path: path.split("/")) if is_glob(name) else [str(self.root)]:
            if not TOKENIZER_COPY.search(match):
                files += _walk(match, listing) if is_folder(_place(match)) else [match]
        found = dict.fromkeys(entry for file in files if (entry := self._entry(file)))
        self.entries = list(found)

    @staticmethod
    def _entry(file: str) -> Entry | None:
        if file.endswith((".bin", ".idx")):
            return Entry(_place(file[:-4]), INDEXED)
        for ending in COMPANIONS:
            if file.endswith(ending) and (is_there(_place(f"{file.removesuffix(ending)}.idx")) or _is_part(file)):
                return None
        name = os.path.basename(file)
        if _METADATA.fullmatch(name) or name.endswith(COMPANIONS):
            return Entry(_place(file), _DESCRIBES)
        kind = file_format(name) or _UNKNOWN
        return Entry(_place(file), _DESCRIBES if kind in ("text", _UNKNOWN) and _ABOUT.fullmatch(name) else kind)

    def leave_out(self, reason: str, applies: Callable[[Entry], object]) -> list[Entry]:
        gone = {entry: None for entry in self.entries if applies(entry)}
        if gone:
            self.listing.left_out[reason] += [str(file) for entry in gone for file in _files_of(entry)]
            self.entries = [entry for entry in self.entries if entry not in gone]
        return list(gone)

    def has(self, *kinds: str) -> bool:
        return any(entry.kind in kinds for entry in self.entries)

    def by_kind(self, purpose: Purpose) -> None:
        self.leave_out(_DESCRIBES, lambda entry: entry.kind == _DESCRIBES)
        self.unread = self.leave_out(_UNKNOWN, lambda entry: entry.kind == _UNKNOWN)
        if self.has("text", "jsonl", "parquet", "arrow"):  # Beside those, a table mostly describes them.
            self.unread += self.leave_out(_BESIDE, lambda entry: entry.kind == "csv")
        if purpose == "prepare":
            self.leave_out("tokenized already", lambda entry: entry.kind == INDEXED)
        elif self.has("text", "jsonl", "csv", "parquet", "arrow"):
            self.leave_out("prepared from the text beside it", lambda it: it.kind == INDEXED and self._made(it))
            if not any(entry.kind == INDEXED and len(_files_of(entry)) == 2 for entry in self.entries):
                self.unread += self.leave_out(_UNKNOWN, lambda entry: entry.kind == INDEXED)
        if self.has(INDEXED, "parquet", "arrow"):
            self.unread += self.leave_out(_BESIDE, lambda it: it.kind in ("text", "csv") or it.path.suffix == ".json")
        elif self.has("jsonl"):
            self.unread += self.leave_out(_BESIDE, lambda entry: entry.path.suffix.lower() in (".md", ".rst"))
        if self.has(INDEXED) and (records := [entry.path for entry in self.entries if entry.kind != INDEXED]):
            raise UserError(
                f"{self.name} holds both tokenized shards and records such as {records[0]}, which may be the same "
                f"text. Name the one or the other with a glob, such as '{self.root}/**/*.idx'."
            )

    @functools.cached_property
    def _texts(self) -> set[str]:
        return {absolute(entry.path) for entry in self.entries if entry.kind != INDEXED}

    @functools.cached_property
    def _folders_of_texts(self) -> set[str]:
        folders = set()
        for path in self._texts:
            while (path := os.path.dirname(path)) and path not in folders:
                folders.add(path)
        return folders

    def _find_inputs(self, names: tuple[str, ...]) -> tuple[int, int]:
        """The number and bytes of the files that these names mean, if all are among the texts here."""
        roots = [str(root_place(name)) for name in names]
        if not any(root in self._texts or root in self._folders_of_texts for root in roots):
            return 0, 0
        try:
            entries = list_files(names, "prepare").entries
        except UserError:
            return 0, 0
        return (len(entries), _bytes(entries)) if all(str(path) in self._texts for path, _ in entries) else (0, 0)

    def _made(self, shard: Entry) -> bool:
        """Whether the very files that the shard was made from are among these."""
        sidecar = read_sidecar(shard.path) or {}
        names = tuple(absolute(from_relative_name(name, shard.path.parent)) for name in sidecar.get("inputs", []))
        count, size = self._inputs(names)
        recorded = sidecar.get("input_files", sidecar.get("files")), sidecar.get("input_bytes", size)
        return count > 0 and (count, size) == recorded

    def by_last_save(self) -> None:
        stale: set[Place] = set()
        by_folder: dict[Place, set[str]] = defaultdict(set)
        for path, kind in self.entries:
            if kind == "arrow":
                by_folder[path.parent].add(path.name)
        for folder, names in by_folder.items():
            saved = _saved_names(folder, "state.json", "_data_files")
            splits = _saved_names(folder.parent, "dataset_dict.json", "splits")
            if splits is not None and folder.name not in splits and folder != self.root:
                saved = frozenset()
            if saved is None:
                continue
            stale |= {folder / name for name in names - saved}
            if missing := sorted(name for name in saved if not is_there(folder / name)):
                raise UserError(f"{folder / missing[0]} is missing, although state.json lists it. Copy it again.")
        if self.leave_out("left by an earlier save_to_disk", lambda entry: entry.path in stale):
            self.listing.is_corrected = True

    def _doubt_the_names(self, held_out: list[Entry]) -> None:
        if held_out and _bytes(held_out) > MOST_HELD_OUT * _bytes(self.entries):
            finding = (
                f"Nearly all of {self.name} is held out by its name, such as {held_out[0].path}, although no file is "
                "named as a training split."
            )
            self.listing.doubts.append(Doubt(finding, "Name the files or folders to read, or rename them."))

    def by_split(self, purpose: Purpose, is_trained_on: bool) -> None:
        skipped = len(str(self.root)) if self.root != Path() else 0
        written = [str(entry.path)[skipped:] for entry in self.entries]
        names = list(map(in_usual_words, written))
        # To validate on a folder that also trains is to say that it has splits.
        splits = dict(zip(self.entries, map(split_of, names) if is_trained_on else splits_of(names), strict=True))
        there = set(splits.values())
        wanted: set[str | None] = {"train", None}
        pattern = str(place_of(self.name))[skipped:].removeprefix("/") if is_glob(self.name) else ""
        if spelt := split_of(in_usual_words(pattern)):
            wanted = {spelt, None}
        elif purpose != "train" and len(there) == 1:
            wanted = there
        elif purpose == "validate" and there - {None}:
            wanted = {"validation"}
        if there and not there & wanted:
            example = next(entry.path for entry, split in splits.items() if split != "train")
            raise UserError(
                f"{self.name} holds no {'validation' if purpose == 'validate' else 'training'} files, but "
                f"{example} and its like. To use those, name them or give a glob that spells their split."
            )
        if "train" in wanted and "train" not in there:
            self._doubt_the_names([entry for entry, split in splits.items() if split in HELD_OUT])
        if list(splits.values()) != list(map(split_of, written)):
            self.listing.is_corrected = True
        for split in sorted(there - wanted, key=str):
            reason = f"the {split} split" if split else "not of the validation split"
            self.leave_out(reason, lambda entry: splits[entry] == split)  # noqa: B023

    def _is_mostly_unread(self) -> bool:
        read = _bytes(self.entries)
        tables = [entry for entry in self.unread if entry.kind == "csv"]
        return _bytes(self.unread) > max(read, 2**20) or _bytes(tables) > MOST_UNREAD_CSV * read

    def checked(self) -> list[Entry]:
        if not self.entries:
            seen = [path for paths in self.listing.left_out.values() for path in paths]
            found = f" It holds {some(seen, 3)}." if seen else ""
            raise UserError(f"{self.name} holds no corpus files.{found} Known endings: {KNOWN_ENDINGS}.")
        if self.unread and self._is_mostly_unread():
            largest = max(self.unread, key=lambda entry: _bytes([entry]))
            raise UserError(
                f"Most of {self.name} would be left out, such as {_files_of(largest)[0]}. Name the files to read "
                f"with a glob, or convert the others. Known endings: {KNOWN_ENDINGS}."
            )
        return self.entries


def _saved_names(folder: Place, file: str, key: str) -> frozenset[str] | None:
    """The shards or the splits that `save_to_disk` last wrote into this folder. It leaves those of earlier saves."""
    try:
        listed = json.loads(read_bytes(folder / file))[key]
        return frozenset(it["filename"] if isinstance(it, dict) else it for it in listed)
    except (FileNotFoundError, KeyError, TypeError):  # Other programs write a state.json too.
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {folder / file}: {error}. Copy or save the dataset again.") from error


def _is_part(sidecar: str) -> bool:
    """A part with no documents has no other file."""
    return bool(re.fullmatch(r"part-\d+-of-\d+\..*", os.path.basename(sidecar)))


def _files_of(entry: Entry) -> list[Place]:
    if entry.kind != INDEXED:
        return [entry.path]
    paths = [with_suffix(entry.path, ending) for ending in (".bin", ".idx")]
    return [path for path in paths if is_there(path) or (isinstance(path, Path) and path.is_symlink())]


def _bytes(entries: list[Entry]) -> int:
    return sum(size_of(file) for entry in entries for file in _files_of(entry) if is_there(file))


def named_entry(name: str, purpose: Purpose) -> Entry | None:
    """None for a folder or a glob."""
    path, prefix = place_of(name), as_prefix(name)
    if name == PYDOC:
        return Entry(Path(name), "jsonl")
    may_be_prefix = (
        purpose != "prepare" and prefix.name and not (is_file(path) and path == prefix) and not is_glob(name)
    )
    if may_be_prefix and (path != prefix or _files_of(Entry(prefix, INDEXED))):
        return Entry(prefix, INDEXED)
    if is_folder(path) or (is_glob(name) and matches(name)):
        return None
    if not is_there(path):
        cause = "no file matches it" if glob.has_magic(name) else "it is not a file or a folder"
        prefixed = f", and there is no {name}.bin" if purpose != "prepare" and not glob.has_magic(name) else ""
        raise UserError(f"No data at {name}: {cause}{prefixed}.")
    if kind := file_format(path.name):
        return Entry(path, kind)
    raise UserError(f"Cannot tell the format of {path} from its name. Known endings: {KNOWN_ENDINGS}.")


def check_readable(entries: list[Entry]) -> None:
    for path, kind in entries:
        is_local_text = isinstance(path, Path) and kind != INDEXED and str(path) != PYDOC
        if is_local_text and not (is_file(path) and os.access(str(path), os.R_OK)):
            raise UserError(f"{path} is not a readable file. Check its permissions, or where it links to.")


def list_files(
    names: Sequence[str | Path], purpose: Purpose, validated: Collection[str] = (), trained: Collection[str] = ()
) -> Listing:
    """In the order given, and sorted by path below a folder.

    For training, `validated` are the real paths of the files that validation reads. For validation, `trained` are
    those of the folders that training is given.
    """
    listing = Listing()
    for name in map(str, names):
        if entry := named_entry(name, purpose):
            listing.entries.append(entry)
            if entry.kind == INDEXED and is_folder(place_of(name)):
                listing.left_out[f"a folder with the name of the shard {entry.path}.bin"].append(f"{entry.path}/")
            continue
        sorter = _Sorter(name, listing)
        sorter.by_kind(purpose)
        sorter.by_last_save()
        sorter.by_split(purpose, canonical(place_of(name)) in trained)
        if validated and not all(real_path(entry) in validated for entry in sorter.entries):
            sorter.leave_out("named by valid_data_path", lambda entry: real_path(entry) in validated)
        listing.entries += sorter.checked()
    check_readable(listing.entries)
    return listing
