"""The records of a small file, such as one of prompts, read as those of a corpus are."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from primus_hybrid.data.corpus import CorpusReader, FileRange, TextPiece
from primus_hybrid.data.formats import file_format
from primus_hybrid.data.paths import expanded
from primus_hybrid.errors import UserError


class _JsonReader(CorpusReader):
    """Hands each record to `take`, which may raise `BadRecord`, and makes no document of it."""

    def __init__(self, path: Path, take: Callable[[Any], None]) -> None:
        super().__init__(FileRange.whole(path), None, lambda _: None)
        self._take = take

    def _document(self, record: object) -> list[TextPiece]:
        self._take(record)
        return []

    def _bad(self, place: str, cause: Exception) -> None:
        raise UserError(f"{self.path}, {place}: {cause}.") from None

    def _rows(self) -> Iterator[TextPiece]:
        """The file is JSON whatever its ending."""
        return self._json()

    _text = _rows


def read_records[Item](name: str | Path, read: Callable[[Any], Item]) -> list[Item]:
    """What `read` makes of each record of JSON Lines, a JSON array or indented JSON. The file may be compressed."""
    path, items = expanded(str(name)), list[Item]()
    if not path.is_file():
        raise UserError(
            f"Cannot read {name}: {'it is not a plain file' if path.exists() else 'there is no such file'}."
        )
    if (kind := file_format(path.name)) in ("csv", "parquet", "arrow"):
        raise UserError(f"{name} is named as a table ({kind}), and JSON is read here. Save it as JSON Lines.")
    for _ in _JsonReader(path, lambda record: items.append(read(record))).pieces():
        pass
    return items
