"""Streams documents out of text, JSON Lines, Parquet and Arrow files."""

import io
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from primus_hybrid.data import tables
from primus_hybrid.data.chat import replies
from primus_hybrid.data.chat.records import FIELDS, form_in, read_conversation
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.files import list_files
from primus_hybrid.data.formats import BadRecord, compression, decompressed, file_format
from primus_hybrid.errors import UserError

MAX_DOCUMENT_CHARS = 32 * 2**20
PIECE_CHARS = 2**16


class Piece(NamedTuple):
    """A document, or a part of a long text file, which is read in parts to keep memory flat."""

    text: str
    ends_document: bool = True
    conversation: replies.Rendered | None = None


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


def read_pieces(path: Path, text_field: str | None, advance: Callable[[int], object]) -> Iterator[Piece]:
    return Reader(Stretch.whole(path), text_field, advance).pieces()


def _cut_in(line: str, force: bool) -> int:
    """Where a text may be parted, or 0. Few tokenizers merge a word with the space after it."""
    if match := re.search(r"\w(?= \S)", line):
        return match.end()
    return len(line.rstrip()) - 1 if force and line.strip() else 0


def _no_template() -> ChatTemplate:
    raise UserError("Only plain text can be read here.")


def _checked(text: str) -> str:
    if len(text) > MAX_DOCUMENT_CHARS:
        raise BadRecord(f"longer than the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"character {error.start + 1} is not valid UTF-8. Save the file as UTF-8") from None
    return text


class _NoTemplate(Exception):
    """No fault of one record, so it is never skipped."""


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
        text_field: str | None,
        advance: Callable[[int], object],
        skip: Callable[[str], object] | None = None,
        template: Callable[[], ChatTemplate] = _no_template,
    ) -> None:
        """`advance` is told how many more bytes are done. `skip` is told of each bad record, which then is no error."""
        self.stretch, self.path, self.field, self._advance, self._skip = (
            stretch,
            stretch.path,
            text_field or "text",
            advance,
            skip,
        )
        self.documents = self.blank = self.skipped = self.beside_text = 0
        self.fields_left_out, self._template = Counter[str](), template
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

    def _bad(self, place: str, cause: BadRecord | _NoTemplate) -> None:
        if isinstance(cause, _NoTemplate):
            raise UserError(f"{self.path}, {place} is a conversation. {cause}") from None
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

    def _lines[Parsed](self, parse: Callable[[str], Parsed]) -> Iterator[Parsed]:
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
                except (BadRecord, _NoTemplate) as cause:
                    self._bad(f"line {self._lines_before + number}", cause)
                    while line and not line.endswith("\n"):
                        line = text.readline(2**20)

    def _text(self) -> Iterator[Piece]:
        """A text file is one document, less the blank lines at its two ends."""

        def plain(line: str) -> str:
            if "\0" in line:
                raise BadRecord("a NUL byte, so this is not UTF-8 text. Save the file as UTF-8")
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
            "Name the right one with --text-field, or text_field= when training. A conversation needs messages, "
            "conversations, or prompt and completion"
        )

    def _conversation(self, record: dict, form: tuple[str, ...]) -> list[Piece]:
        try:
            rendered = replies.render(read_conversation(record, form), self._template())
        except UserError as error:
            raise _NoTemplate(error) from None
        pieces = [Piece(_checked(document.text), conversation=document) for document in rendered]
        self.fields_left_out.update({name for document in rendered for name in document.left_out})
        return pieces

    def _document(self, record: dict) -> list[Piece]:
        """Nothing for a blank one. Text in the text field beats a conversation beside it."""
        value, form = record.get(self.field), form_in([name for name in FIELDS if record.get(name) is not None])
        if isinstance(value, list) and value and isinstance(value[0], dict) and self.field not in form:
            form = (self.field,)
        if form and not isinstance(value, str):
            return self._conversation(record, form)
        if self.field not in record:
            raise BadRecord(self._no_field(list(record)))
        self.beside_text += bool(form)
        if not isinstance(value, str):
            found = "null" if value is None else type(value).__name__
            raise BadRecord(f"field '{self.field}' holds {found}, not text. Mend or remove that record")
        if _checked(value) and not value.isspace():
            return [Piece(value)]
        self.blank += 1
        return []

    def _record(self, line: str) -> list[Piece]:
        if line.isspace():
            return []
        array = ". `jq -c '.[]'` does that to an array" * line.lstrip("\ufeff \t").startswith("[")
        try:
            # Files joined with `cat` keep their byte-order marks, at the start of any line.
            record = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise BadRecord(f"not valid JSON ({cause}). Put one JSON object on each line{array}") from None
        if not isinstance(record, dict):
            raise BadRecord(f'not a JSON object. Put one such as {{"{self.field}": "..."}} on each line{array}')
        return self._document(record)

    def _records(self) -> Iterator[Piece]:
        return (piece for pieces in self._lines(self._record) for piece in pieces)

    def _choose(self, schema: pa.Schema, rows: int) -> tuple[list[str], range]:
        """This stretch's columns and rows. Of plain text, no other column is read."""
        if not (self.field in schema.names or form_in(schema.names)):
            raise UserError(f"{self.path}: {self._no_field(schema.names)}.")
        may_converse = form_in(schema.names) or pa.types.is_nested(schema.field(self.field).type)
        own = range(*(rows * byte // self.path.stat().st_size for byte in self.stretch[1:]))
        return schema.names if may_converse else [self.field], own

    def _rows(self) -> Iterator[Piece]:
        batches = tables.parquet_batches if file_format(self.path) == "parquet" else tables.arrow_batches
        for first, own, batch in batches(str(self.path), self._choose):
            rows = range(max(first, own.start), min(first + len(batch), own.stop))
            batch = batch.slice(rows.start - first, len(rows))
            for at, text in enumerate(tables.texts_of(batch, self.field)):
                try:
                    yield from self._document(tables.record_of(batch, at, self.field, text))
                except (BadRecord, _NoTemplate) as cause:
                    self._bad(f"row {rows[at] + 1}", cause)
            self._advance((self.stretch.stop - self.stretch.start) * len(rows) // max(len(own), 1))
