"""Streams the records of JSON arrays, indented JSON and CSV, where a record may take several lines."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import IO, Any

from primus_hybrid.data.formats import BadRecord

HEAD_CHARS = 2**16
_ARRAY = re.compile(r"\s*\[\s*[{\]]")
_INDENTED = re.compile(r"\s*\{([^\n]*\[)?[ \t]*\n")
_BUFFER_CHARS = 2**20
_DELIMITERS = ",;\t"


class BrokenFile(Exception):
    """A fault after which no later record can be found, so it is never skipped."""


def json_prefix(head: str) -> str | None:
    """Where ijson finds the records of a file that begins so. None for JSON Lines."""
    if _ARRAY.match(head):
        return "item"
    return "" if _INDENTED.match(head) else None


class _RecordLimit:
    """Gives a text to ijson as UTF-8, and stops it before one record fills the memory."""

    def __init__(self, text: IO[str], most_chars: int) -> None:
        self._text, self._most_chars = text, most_chars
        self.chars = 0

    def read(self, size: int) -> bytes:
        if self.chars > self._most_chars + _BUFFER_CHARS:
            raise BrokenFile(f"longer than the limit of {self._most_chars:,} characters. Split it")
        part = self._text.read(size)
        self.chars += len(part)
        return part.encode()


def json_values(text: IO[str], prefix: str, most_chars: int) -> Iterator[Any]:
    import ijson

    source = _RecordLimit(text, most_chars)
    try:
        # Several indented objects may follow each other, as jq writes them.
        for value in ijson.items(source, prefix, buf_size=_BUFFER_CHARS, multiple_values=not prefix):
            source.chars = 0
            # ijson gives fractions as Decimal. Its option for floats would refuse ids of 64 bits.
            yield json.loads(json.dumps(value, default=float))
    except UnicodeError:
        raise BrokenFile("this record or one soon after is not valid UTF-8. Save the file as UTF-8") from None
    except (ijson.JSONError, RecursionError) as error:
        cause = " ".join(" ".join(str(error).splitlines()[:2]).split())
        raise BrokenFile(f"not valid JSON ({cause}). Mend the file, or copy it again") from None


def _lines(text: IO[str], most_chars: int) -> Iterator[str]:
    while line := text.readline(most_chars + 1):
        if len(line) > most_chars:
            raise BrokenFile(f"longer than the limit of {most_chars:,} characters. Split it")
        if "\0" in line:
            raise BrokenFile("a NUL byte, so this is not UTF-8 text. Save the file as UTF-8")
        yield line.removeprefix("\ufeff")


def _column_names(cells: list[str], known: Sequence[str]) -> list[str]:
    """A spreadsheet's `Text` is our `text`, unless another column is spelt so. The first known spelling counts."""
    names = [cell.strip() for cell in cells]
    spellings = {name.lower(): name for name in reversed(known)}
    usual_names = [spellings.get(name.lower(), name) for name in names]
    return [name if usual in names else usual for name, usual in zip(names, usual_names, strict=True)]


def csv_records(
    text: IO[str], known: Sequence[str], suffice: Callable[[list[str]], bool], most_chars: int
) -> Iterator[dict[str, str] | BadRecord]:
    """One for each row below the header. `known` are the fields that we read, and begin with that of the text."""
    lines = _lines(text, most_chars)
    header = next((line for line in lines if line.strip(f"{_DELIMITERS} \n")), None)
    if header is None:
        return
    csv.field_size_limit(most_chars)
    choices = {
        it: _column_names(next(csv.reader([header], delimiter=it, skipinitialspace=True)), known) for it in _DELIMITERS
    }
    widest = sorted(choices, key=lambda it: -len(choices[it]))
    delimiter = next((it for it in widest if suffice(choices[it])), widest[0])
    names = choices[delimiter]
    if twice := [name for name in known if names.count(name) > 1]:
        raise BrokenFile(f"two columns are named {twice[0]}. Rename one")
    if not suffice(names):
        raise BrokenFile(
            f"the first row must name the columns, and has no '{known[0]}' (found: {', '.join(names)[:200]}). "
            "Name the right one with --text-field, or text_field= when training"
        )
    is_spaced = f"{delimiter} " in header
    try:
        rows = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        cells = next(rows)
        for row in rows:
            if not any(cell.strip() for cell in row) or row == cells:
                continue  # An empty row, or the header of a file that was joined on.
            if len(row) < len(names) or any(row[len(names) :]):
                yield BadRecord(
                    f"the header has {len(names)} columns, and this row {len(row)}. Put double quotes around a text "
                    f"that holds {delimiter!r} or a line break"
                )
            else:
                yield dict(zip(names, row, strict=False))
    except csv.Error as error:
        raise BrokenFile(f"not valid CSV ({error}). Quote a text that holds quotes, and double those") from None
