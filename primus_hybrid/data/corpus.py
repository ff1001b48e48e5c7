"""Streams documents out of text, JSON Lines and Parquet files."""

import glob
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from primus_hybrid.data.indexed import SIDECAR_SUFFIX
from primus_hybrid.errors import UserError

MAX_DOCUMENT_CHARS = 32 * 2**20
PIECE_CHARS = 2**16
PARQUET_BATCH_ROWS = 256

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    ".parquet": "parquet",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
KNOWN_SUFFIXES = f"{', '.join(FORMATS)}; text and JSON Lines also with .gz or .zst"


class Piece(NamedTuple):
    """A document, or a part of a long text file, which is read in parts to keep memory flat."""

    text: str
    ends_document: bool = True


def file_format(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get(Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix)


def find_files(inputs: Sequence[str | Path]) -> list[Path]:
    """The files that the inputs name: in the order given, and sorted by path within a folder."""
    files = []
    for path in (Path(name).expanduser() for name in inputs):
        if path.is_dir():
            files += _files_in(path)
        elif not path.exists():
            raise UserError(f"{path} does not exist. Give a corpus file or a folder of them.")
        elif file_format(path) is None:
            raise UserError(f"Cannot tell the format of {path} from its name. Known endings: {KNOWN_SUFFIXES}.")
        else:
            files.append(path)
    for path in files:
        if not path.is_file() or not os.access(path, os.R_OK):
            raise UserError(f"{path} is not a readable file. Check its permissions, or where it links to.")
    return files


def _files_in(folder: Path) -> list[Path]:
    # Unlike Path.rglob, glob leaves out hidden names and follows links to folders.
    paths = sorted(folder / name for name in glob.iglob("**", root_dir=folder, recursive=True))
    files = [
        path for path in paths if file_format(path) and not path.is_dir() and not path.name.endswith(SIDECAR_SUFFIX)
    ]
    if any(file_format(path) != "text" for path in files):
        # Beside records, a README describes the data set and is no part of it.
        files = [path for path in files if path.stem.upper() != "README"]
    if not files:
        raise UserError(f"{folder} holds no corpus files ({KNOWN_SUFFIXES}). For .bin/.idx files, give their prefix.")
    return files


def read_pieces(path: Path, text_field: str, advance: Callable[[int], object]) -> Iterator[Piece]:
    """Yields the file's documents, blank ones left out. `advance` is told how many more bytes of it are done."""
    read = {"text": _read_text, "jsonl": _read_jsonl, "parquet": _read_parquet}[file_format(path) or "text"]
    try:
        yield from read(path, text_field, advance)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}. If it is damaged or cut short, copy it again.") from error


def _lines(path: Path, advance: Callable[[int], object]) -> Iterator[tuple[int, str]]:
    with pa.OSFile(str(path)) as raw:
        stream = pa.input_stream(raw, compression=COMPRESSIONS.get(path.suffix.lower()))
        # Bad bytes are let through here so that the check below can name their line.
        text = io.TextIOWrapper(io.BufferedReader(stream, 2**18), encoding="utf-8-sig", errors="surrogateescape")
        done = 0
        for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARS + 1), ""), start=1):
            _check_text(line, path, f"line {number}")
            yield number, line
            if number % 16 == 0:
                advance(raw.tell() - done)
                done = raw.tell()
        advance(raw.tell() - done)


def _check_text(text: str, path: Path, place: str) -> None:
    if len(text) > MAX_DOCUMENT_CHARS:
        raise UserError(f"{path}, {place}: longer than the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it.")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{path}, {place}: character {error.start + 1} is not valid UTF-8. Save the file as UTF-8."
            ) from error


def _read_text(path: Path, text_field: str, advance: Callable[[int], object]) -> Iterator[Piece]:
    """A text file is one document, less the blank lines at its two ends."""
    lines: list[str] = []
    size = 0
    for number, line in _lines(path, advance):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: a NUL byte, so this is not UTF-8 text. Save the file as UTF-8.")
        if not lines and line.isspace():
            continue
        if size >= PIECE_CHARS and (cut := _cut_in(line, force=size >= 16 * PIECE_CHARS)):
            yield Piece("".join(lines) + line[:cut], ends_document=False)
            lines, size, line = [], 0, line[cut:]
        lines.append(line)
        size += len(line)
    while lines and lines[-1].isspace():
        lines.pop()
    if lines:
        yield Piece("".join(lines).removesuffix("\n"))


def _cut_in(line: str, force: bool) -> int:
    """Where to part a text, or 0. No usual tokenizer merges a word with the space after it, so no id changes."""
    if match := re.search(r"\w(?= \S)", line):
        return match.end()
    return len(line.rstrip()) - 1 if force and line.strip() else 0


def _read_jsonl(path: Path, text_field: str, advance: Callable[[int], object]) -> Iterator[Piece]:
    for number, line in _lines(path, advance):
        if line.isspace():
            continue
        place = f"line {number}"
        try:
            # Files joined with `cat` keep their byte-order marks, at the start of any line.
            record = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(f"{path}, {place}: not valid JSON ({cause}). Put one JSON object on each line.") from error
        if not isinstance(record, dict):
            raise UserError(f'{path}, {place}: not a JSON object. Each line must look like {{"{text_field}": "..."}}.')
        if text_field not in record:
            raise _missing_field(f"{path}, {place}", text_field, list(record))
        yield from _field_document(record[text_field], text_field, path, place)


def _read_parquet(path: Path, text_field: str, advance: Callable[[int], object]) -> Iterator[Piece]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        if text_field not in file.schema_arrow.names:
            raise _missing_field(str(path), text_field, file.schema_arrow.names)
        row = 0
        for batch in file.iter_batches(PARQUET_BATCH_ROWS, columns=[text_field]):
            for value in batch.column(0).to_pylist():
                row += 1
                yield from _field_document(value, text_field, path, f"row {row}")
            advance(path.stat().st_size * batch.num_rows // file.metadata.num_rows)


def _field_document(value: object, text_field: str, path: Path, place: str) -> Iterator[Piece]:
    if not isinstance(value, str):
        found = "null" if value is None else type(value).__name__
        raise UserError(f"{path}, {place}: field '{text_field}' holds {found}, not text. Mend or remove that record.")
    _check_text(value, path, place)
    if value and not value.isspace():
        yield Piece(value)


def _missing_field(place: str, text_field: str, fields: list[str]) -> UserError:
    return UserError(
        f"{place}: no field '{text_field}' (found: {', '.join(fields[:20]) or 'none'}). "
        "Name the right one with --text-field, or text_field= when training."
    )
