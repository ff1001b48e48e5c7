"""Streams documents out of text, JSON, CSV, Parquet and Arrow files."""

import contextlib
import io
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from primus_hybrid.data import tables
from primus_hybrid.data.chat import replies
from primus_hybrid.data.chat.records import FIELDS, form_in, holds_messages, read_conversation
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.files import list_files
from primus_hybrid.data.formats import BadRecord, compression, decompressed, file_format
from primus_hybrid.data.multiline import HEAD_CHARS, BrokenFile, csv_records, json_prefix, json_values
from primus_hybrid.data.storage import Place, open_binary, size_of
from primus_hybrid.errors import UserError

TEXT_FIELD = "text"
MAX_DOCUMENT_CHARS = 32 * 2**20
MAX_UNDIVIDED_BYTES = 2 * 2**20
"""The limit for a conversation, or a text that cannot be parted. Tokenizing takes up to 300 times its size."""
PIECE_CHARS = 2**16


class TextPiece(NamedTuple):
    """A document, or a part of a long text file, which is read in parts to keep memory flat."""

    text: str
    ends_document: bool = True
    conversation: replies.Rendered | None = None


class FileRange(NamedTuple):
    """The records of a file that begin within these bytes. The rows of a table count as evenly spread over it."""

    path: Place
    start: int
    stop: int

    @classmethod
    def whole(cls, path: Place) -> "FileRange":
        return cls(path, 0, size_of(path))


def _as_text(raw: IO[bytes], path: Place) -> IO[str]:
    # Bad bytes are let through here so that the check can name their line.
    return io.TextIOWrapper(decompressed(raw, path.name), encoding="utf-8-sig", errors="surrogateescape")


def _json_prefix(path: Place) -> str | None:
    with open_binary(path) as file:
        return json_prefix(_as_text(file, path).read(HEAD_CHARS))


def is_divisible(path: Place) -> bool:
    kind = file_format(path.name)
    if kind == "jsonl":
        return not compression(path.name) and _json_prefix(path) is None
    return kind in ("parquet", "arrow")


def find_files(inputs: Sequence[str | Path]) -> list[Place]:
    return [entry.path for entry in list_files(inputs, "prepare").entries]


def read_texts(inputs: Sequence[str | Path], text_field: str | None = None) -> Iterator[str]:
    """The documents of these files, folders or globs. A long text file comes in parts."""
    for path in find_files(inputs):
        for piece in CorpusReader(FileRange.whole(path), text_field, lambda _: None).pieces():
            yield piece.text


def _cut_in(line: str, force: bool) -> int:
    """Where a text may be parted, or 0. Few tokenizers merge a word with the space after it."""
    if match := re.search(r"\w(?= \S)", line):
        return match.end()
    return len(line.rstrip()) - 1 if force and line.strip() else 0


def in_pieces(piece: TextPiece) -> Iterator[TextPiece]:
    """A record or a line that would be too much for the tokenizer at once, in parts."""
    text, start = piece.text, 0
    if not piece.conversation and len(text) > MAX_UNDIVIDED_BYTES // 4:
        while len(text) - start > 2 * PIECE_CHARS:
            stop = start + PIECE_CHARS
            stop += _cut_in(text[stop : stop + PIECE_CHARS], force=False)
            yield TextPiece(text[start:stop], ends_document=False)
            start = stop
    yield piece._replace(text=text[start:])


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


class _Unskippable(Exception):
    """Whatever stops a conversation that is no fault of its record."""


class _Limited(io.RawIOBase):
    """So many more bytes of a file. `advance` hears of each read."""

    def __init__(self, file: io.BufferedReader, size: int, advance: Callable[[int], object]) -> None:
        self._file, self._left, self._advance = file, size, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        self._advance(count)
        return count


class CorpusReader:
    def __init__(
        self,
        stretch: FileRange,
        text_field: str | None,
        advance: Callable[[int], object],
        skip: Callable[[str], object] | None = None,
        template: Callable[[], ChatTemplate] = _no_template,
    ) -> None:
        """`advance` is told how many more bytes are done. `skip` is told of each bad record, which then is no error."""
        self.stretch, self.path = stretch, stretch.path
        self.field, self._is_chosen = text_field or TEXT_FIELD, bool(text_field)
        self._advance, self._skip = advance, skip
        self.documents = self.blank = self.skipped = self.beside_text = 0
        self.fields_left_out, self._template = Counter[str](), template
        self._first_fault, self._first_byte = "", 0

    def pieces(self) -> Iterator[TextPiece]:
        from backports.zstd import ZstdError

        read = {"text": self._text, "jsonl": self._json, "csv": self._csv}.get(
            str(file_format(self.path.name)), self._rows
        )
        try:
            for piece in read():
                if piece.ends_document:
                    self.documents += 1
                yield piece
        except (OSError, EOFError, pa.ArrowException, zlib.error, lzma.LZMAError, ZstdError) as error:
            raise UserError(
                f"Cannot read {self.path}: {error}. If it is damaged or cut short, copy it again."
            ) from error
        if self.skipped > 1 and not self.documents and self.stretch == FileRange.whole(self.path):
            raise UserError(f"{self._first_fault} No record of that file is good, so it is not skipped.")

    def _bad(self, place: str, cause: BadRecord | _Unskippable) -> None:
        if isinstance(cause, _Unskippable):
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
        with open_binary(self.path) as file:
            blocks = range(0, self._first_byte, 2**20)
            return sum(file.read(min(2**20, self._first_byte - at)).count(b"\n") for at in blocks)

    def _line_start(self, byte: int) -> int:
        """Where the first line from this byte on begins."""
        if byte in (0, size_of(self.path)):
            return byte
        with open_binary(self.path) as file:
            file.seek(byte - 1)
            while (part := file.readline(2**20)) and not part.endswith(b"\n"):
                pass
            return file.tell()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[str]]:
        self._first_byte, stop = self._line_start(self.stretch.start), self._line_start(self.stretch.stop)
        with open_binary(self.path) as file:
            file.seek(self._first_byte)
            yield _as_text(io.BufferedReader(_Limited(file, stop - self._first_byte, self._advance), 2**18), self.path)

    def _lines[Parsed](self, parse: Callable[[str], Parsed]) -> Iterator[Parsed]:
        with self._opened() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARS + 1), ""), start=1):
                try:
                    yield parse(_checked(line))
                except (BadRecord, _Unskippable) as cause:
                    self._bad(f"line {self._lines_before + number}", cause)
                    while line and not line.endswith("\n"):
                        line = text.readline(2**20)

    def _text(self) -> Iterator[TextPiece]:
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
                yield TextPiece("".join(lines) + line[:cut], ends_document=False)
                lines, size, line = [], 0, line[cut:]
            lines.append(line)
            size += len(line)
        while lines and lines[-1].isspace():
            lines.pop()
        if lines:
            yield TextPiece("".join(lines).removesuffix("\n"))
        else:
            self.blank += 1

    def _no_field(self, fields: list[str]) -> str:
        return (
            f"no field '{self.field}' (found: {', '.join(fields[:20])[:300] or 'none'}). "
            "Name the right one with --text-field, or text_field= when training. A conversation needs messages, "
            "conversations, or a pair such as prompt and completion"
        )

    def _conversation(self, record: dict, form: tuple[str, ...]) -> list[TextPiece]:
        try:
            rendered = replies.render(read_conversation(record, form), self._template())
        except UserError as error:
            raise _Unskippable(error) from None
        if any(len(document.text.encode(errors="replace")) > MAX_UNDIVIDED_BYTES for document in rendered):
            raise BadRecord(f"the conversation is longer than the limit of {MAX_UNDIVIDED_BYTES:,} bytes. Split it")
        pieces = [TextPiece(_checked(document.text), conversation=document) for document in rendered]
        self.fields_left_out.update({name for document in rendered for name in document.left_out})
        return pieces

    def _suffice(self, fields: list[str]) -> bool:
        return self.field in fields or bool(form_in(fields))

    def _holds_a_list(self, record: dict) -> bool:
        """Whether the chosen field holds messages. As JSON text, they count only in a field other than `text`."""
        value = record.get(self.field)
        if isinstance(value, str):
            return self.field != TEXT_FIELD and holds_messages(record, self.field)
        return isinstance(value, list) and bool(value) and isinstance(value[0], dict)

    def _document(self, record: object) -> list[TextPiece]:
        """Nothing for a blank one."""
        if not isinstance(record, dict):
            raise BadRecord(f'not a JSON object. Each record must look like {{"{self.field}": "..."}}')
        value = record.get(self.field)
        absent = (None, "") if value else (None,)  # A table gives a row of plain text empty cells.
        form = form_in([name for name, cell in record.items() if cell not in absent])
        if self._holds_a_list(record) and self.field not in form:
            return self._conversation(record, (self.field,))
        if form and (not isinstance(value, str) or form == (self.field.lower(),)):
            return self._conversation(record, form)
        if form and not self._is_chosen:
            if not str(value).strip():
                return self._conversation(record, form)
            raise _Unskippable(
                "It has a field 'text' too. Say which to read: --text-field messages for the conversation, or "
                "--text-field text. When training, that is text_field=."
            )
        if self.field not in record:
            raise BadRecord(self._no_field(list(record)))
        if form:
            self.beside_text += 1
        if not isinstance(value, str):
            found = "null" if value is None else type(value).__name__
            raise BadRecord(f"field '{self.field}' holds {found}, not text. Mend or remove that record")
        if _checked(value) and not value.isspace():
            return [TextPiece(value)]
        self.blank += 1
        return []

    def _json_line(self, line: str) -> list[TextPiece]:
        if line.isspace():
            return []
        try:
            # Files joined with `cat` keep their byte-order marks, at the start of any line.
            record = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise BadRecord(f"not valid JSON ({cause}). Put one JSON object on each line") from None
        return self._document(record)

    def _numbered(self, records: Iterator[object]) -> Iterator[TextPiece]:
        number = 0
        try:
            for number, record in enumerate(records, start=1):
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    yield from self._document(record)
                except (BadRecord, _Unskippable) as cause:
                    self._bad(f"record {number}", cause)
        except BrokenFile as cause:
            raise UserError(f"{self.path}, record {number + 1}: {cause}.") from None

    def _json(self) -> Iterator[TextPiece]:
        prefix = _json_prefix(self.path)
        if prefix is None:
            yield from (piece for pieces in self._lines(self._json_line) for piece in pieces)
            return
        with self._opened() as text:
            yield from self._numbered(json_values(text, prefix, MAX_DOCUMENT_CHARS))

    def _csv(self) -> Iterator[TextPiece]:
        with self._opened() as text:
            yield from self._numbered(csv_records(text, (self.field, *FIELDS), self._suffice, MAX_DOCUMENT_CHARS))

    def _choose(self, schema: pa.Schema, rows: int) -> tuple[list[str], range]:
        """This stretch's columns and rows. Of plain text, no other column is read."""
        if not self._suffice(schema.names):
            raise UserError(f"{self.path}: {self._no_field(schema.names)}.")
        may_converse = form_in(schema.names) or not tables.is_text(schema.field(self.field).type)
        own = range(*(rows * byte // size_of(self.path) for byte in self.stretch[1:]))
        return schema.names if may_converse else [self.field], own

    def _rows(self) -> Iterator[TextPiece]:
        batches = tables.parquet_batches if file_format(self.path.name) == "parquet" else tables.arrow_batches
        for first, own, batch in batches(self.path, self._choose):
            rows = range(max(first, own.start), min(first + len(batch), own.stop))
            batch = batch.slice(rows.start - first, len(rows))
            for at, text in enumerate(tables.texts_of(batch, self.field)):
                try:
                    yield from self._document(tables.record_of(batch, at, self.field, text))
                except (BadRecord, _Unskippable) as cause:
                    self._bad(f"row {rows[at] + 1}", cause)
            self._advance((self.stretch.stop - self.stretch.start) * len(rows) // max(len(own), 1))
