"""Streams documents out of text, JSON Lines, Parquet and Arrow files."""

import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from primus_hybrid.data.files import list_files
from primus_hybrid.data.formats import compression, decompressed, file_format
from primus_hybrid.errors import UserError

MAX_DOCUMENT_CHARS = 32 * 2**20
PIECE_CHARS = 2**16
BATCH_ROWS = 256


class Piece(NamedTuple):
    """A document, or a part of a long text file, which is read in parts to keep memory flat."""

    text: str
    ends_document: bool = True


class Stretch(NamedTuple):
    """The records of a file that begin within these bytes. The rows of a table count as evenly spread over it."""

    path: Path
    start: int
    stop: int

    @classmethod
    def whole(cls, path: Path) -> "Stretch":
        return cls(path, 0, path.stat().st_size)


def is_divisible(path: Path) -> bool:
    kind = file_format(path)
    return kind in ("parquet", "arrow") or (kind == "jsonl" and not compression(path.name))


def find_files(inputs: Sequence[str | Path]) -> list[Path]:
    return [entry.path for entry in list_files(inputs, "prepare").entries]


def read_pieces(path: Path, text_field: str, advance: Callable[[int], object]) -> Iterator[Piece]:
    return Reader(Stretch.whole(path), text_field, advance).pieces()


def _cut_in(line: str, force: bool) -> int:
    """Where a text may be parted, or 0. Few tokenizers merge a word with the space after it."""
    if match := re.search(r"\w(?= \S)", line):
        return match.end()
    return len(line.rstrip()) - 1 if force and line.strip() else 0


class _BadRecord(Exception):
    pass


def _checked(text: str) -> str:
    if len(text) > MAX_DOCUMENT_CHARS:
        raise _BadRecord(f"longer than the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise _BadRecord(f"character {error.start + 1} is not valid UTF-8. Save the file as UTF-8") from None
    return text


class _Limited(io.RawIOBase):
    """So many more bytes of a file. `advance` hears of each read."""

    def __init__(self, file: io.FileIO, size: int, advance: Callable[[int], object]) -> None:
        self._file, self._left, self._advance = file, size, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        self._advance(count)
        return count


class Reader:
    def __init__(
        self,
        stretch: Stretch,
        text_field: str,
        advance: Callable[[int], object],
        skip: Callable[[str], object] | None = None,
    ) -> None:
        """`advance` is told how many more bytes are done. `skip` is told of each bad record, which then is no error."""
        self.stretch, self.path, self.field, self._advance, self._skip = (
            stretch,
            stretch.path,
            text_field,
            advance,
            skip,
        )
        self.documents = self.blank = self.skipped = 0
        self._first_fault, self._first_byte = "", 0

    def pieces(self) -> Iterator[Piece]:
        from backports.zstd import ZstdError

        kind = file_format(self.path)
        read = self._text if kind == "text" else self._records if kind == "jsonl" else self._rows
        try:
            for piece in read():
                self.documents += piece.ends_document
                yield piece
        except (OSError, EOFError, pa.ArrowException, zlib.error, lzma.LZMAError, ZstdError) as error:
            raise UserError(
                f"Cannot read {self.path}: {error}. If it is damaged or cut short, copy it again."
            ) from error
        if self.skipped > 1 and not self.documents and self.stretch == Stretch.whole(self.path):
            raise UserError(f"{self._first_fault} No record of that file is good, so it is not skipped.")

    def _bad(self, place: str, cause: _BadRecord) -> None:
        fault = f"{self.path}, {place}: {cause}."
        if not self._skip:
            raise UserError(
                f"{fault}\nTo pass over such records, give --skip-bad-records, or skip_bad_records=true when training."
            ) from None
        self._skip(fault)
        self.skipped, self._first_fault = self.skipped + 1, self._first_fault or fault

    @cached_property
    def _lines_before(self) -> int:
        with self.path.open("rb") as file:
            blocks = range(0, self._first_byte, 2**20)
            return sum(file.read(min(2**20, self._first_byte - at)).count(b"\n") for at in blocks)

    def _line_start(self, byte: int) -> int:
        """Where the first line from this byte on begins."""
        if byte in (0, self.path.stat().st_size):
            return byte
        with self.path.open("rb") as file:
            file.seek(byte - 1)
            while (part := file.readline(2**20)) and not part.endswith(b"\n"):
                pass
            return file.tell()

    def _lines(self, parse: Callable[[str], str]) -> Iterator[str]:
        self._first_byte, stop = self._line_start(self.stretch.start), self._line_start(self.stretch.stop)
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._first_byte)
            raw = io.BufferedReader(_Limited(file, stop - self._first_byte, self._advance), 2**18)
            stream = decompressed(raw, self.path.name)
            # Bad bytes are let through here so that the check can name their line.
            text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARS + 1), ""), start=1):
                try:
                    yield parse(_checked(line))
                except _BadRecord as cause:
                    self._bad(f"line {self._lines_before + number}", cause)
                    while line and not line.endswith("\n"):
                        line = text.readline(2**20)

    def _text(self) -> Iterator[Piece]:
        """A text file is one document, less the blank lines at its two ends."""

        def plain(line: str) -> str:
            if "\0" in line:
                raise _BadRecord("a NUL byte, so this is not UTF-8 text. Save the file as UTF-8")
            return line

        lines: list[str] = []
        size = 0
        for line in self._lines(plain):
            if not lines and line.isspace():
                continue
            if size >= PIECE_CHARS and (cut := _cut_in(line, force=size >= 16 * PIECE_CHARS)):
                yield Piece("".join(lines) + line[:cut], ends_document=False)
                lines, size, line = [], 0, line[cut:]
            lines.append(line)
            size += len(line)
        while lines and lines[-1].isspace():
            lines.pop()
        self.blank += not lines
        if lines:
            yield Piece("".join(lines).removesuffix("\n"))

    def _no_field(self, fields: list[str]) -> str:
        return (
            f"no field '{self.field}' (found: {', '.join(fields[:20]) or 'none'}). "
            "Name the right one with --text-field, or text_field= when training"
        )

    def _document(self, value: object) -> str:
        """Empty for a blank one."""
        if not isinstance(value, str):
            found = "null" if value is None else type(value).__name__
            raise _BadRecord(f"field '{self.field}' holds {found}, not text. Mend or remove that record")
        if _checked(value) and not value.isspace():
            return value
        self.blank += 1
        return ""

    def _record(self, line: str) -> str:
        if line.isspace():
            return ""
        try:
            # Files joined with `cat` keep their byte-order marks, at the start of any line.
            record = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise _BadRecord(f"not valid JSON ({cause}). Put one JSON object on each line") from None
        if not isinstance(record, dict):
            raise _BadRecord(f'not a JSON object. Each line must look like {{"{self.field}": "..."}}')
        if self.field not in record:
            raise _BadRecord(self._no_field(list(record)))
        return self._document(record[self.field])

    def _records(self) -> Iterator[Piece]:
        return (Piece(text) for text in self._lines(self._record) if text)

    def _own_rows(self, rows: int, names: list[str]) -> range:
        if self.field not in names:
            raise UserError(f"{self.path}: {self._no_field(names)}.")
        return range(*(rows * byte // self.path.stat().st_size for byte in self.stretch[1:]))

    def _parquet(self) -> Iterator[tuple[int, range, pa.Array]]:
        """Batches: the first row of each, this stretch's rows, and the values."""
        with pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
            own, row = self._own_rows(file.metadata.num_rows, file.schema_arrow.names), 0
            for group in range(file.num_row_groups):
                first, row = row, row + file.metadata.row_group(group).num_rows
                if first < own.stop and own.start < row:
                    for batch in file.iter_batches(BATCH_ROWS, [group], [self.field]):
                        yield first, own, batch.column(0)
                        first += len(batch)

    def _arrow(self) -> Iterator[tuple[int, range, pa.Array]]:
        with pa.memory_map(str(self.path)) as file:
            # `datasets` writes Arrow's stream format, and most other programs its file format.
            table = (pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(file).read_all()
            own = self._own_rows(len(table), table.column_names)
            for first in own[::BATCH_ROWS]:
                yield first, own, table.column(self.field).slice(first, BATCH_ROWS)

    def _rows(self) -> Iterator[Piece]:
        for first, own, values in self._parquet() if file_format(self.path) == "parquet" else self._arrow():
            rows = range(max(first, own.start), min(first + len(values), own.stop))
            values = values.slice(rows.start - first, len(rows))
            if "string" in str(values.type) and not pa.types.is_nested(values.type):
                # Arrow does not check that text is UTF-8, and Python's error would not say in which row it is not.
                values = values.cast(pa.large_binary())
            for row, value in zip(rows, values.to_pylist(), strict=True):
                try:
                    decoded = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
                    if text := self._document(decoded):
                        yield Piece(text)
                except _BadRecord as cause:
                    self._bad(f"row {row + 1}", cause)
            self._advance((self.stretch.stop - self.stretch.start) * len(rows) // max(len(own), 1))
