"""The rows of Parquet and Arrow files, as records."""

import datetime
import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from primus_hybrid.bucket import Location
from primus_hybrid.data.formats import BadRecord
from primus_hybrid.data.ranges import ObjectFile
from primus_hybrid.data.storage import Place, object_stat

BATCH_ROWS = 256
_MESSAGE_TEXTS = ("content", "value")

type Batch = pa.RecordBatch
Choice = Callable[[pa.Schema, int], tuple[list[str], range]]
"""The columns and the rows to read, given the schema and the number of rows."""


def _native(path: Location) -> pa.NativeFile:
    return pa.PythonFile(ObjectFile(path, object_stat(path)), mode="r")


def parquet_batches(path: Place, choose: Choice) -> Iterator[tuple[int, range, Batch]]:
    """The first row of each batch, the chosen rows, and the batch, which may hold others too."""
    source = _native(path) if isinstance(path, Location) else str(path)
    with pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
        (columns, own), row = choose(file.schema_arrow, file.metadata.num_rows), 0
        for group in range(file.num_row_groups):
            first, row = row, row + file.metadata.row_group(group).num_rows
            if first < own.stop and own.start < row:
                for batch in file.iter_batches(BATCH_ROWS, [group], columns):
                    yield first, own, batch
                    first += len(batch)


def _arrow_file(file: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    start = file.read_at(6, 0)
    file.seek(0)
    # `datasets` writes Arrow's stream format, and most other programs its file format.
    if start != b"ARROW1":
        stream = pa.ipc.open_stream(file)
        return stream.schema, iter(stream)
    reader = pa.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def arrow_batches(path: Place, choose: Choice) -> Iterator[tuple[int, range, Batch]]:
    with _native(path) if isinstance(path, Location) else pa.memory_map(str(path)) as file:
        schema, batches = _arrow_file(file)
        (columns, own), row = choose(schema, sum(map(len, batches))), 0
        for batch in _arrow_file(file)[1]:
            for first in range(max(row, own.start), min(row + len(batch), own.stop), BATCH_ROWS):
                yield first, own, batch.select(columns).slice(first - row, BATCH_ROWS)
            row += len(batch)


def is_text(kind: pa.DataType) -> bool:
    return ("string" in str(kind) or "binary" in str(kind)) and not pa.types.is_nested(kind)


def texts_of(batch: Batch, field: str) -> list[bytes | None]:
    """As bytes: Arrow does not check that text is UTF-8, and Python's error would not say in which row it is not."""
    kind = batch[field].type if field in batch.schema.names else pa.null()
    return batch[field].cast(pa.large_binary()).to_pylist() if is_text(kind) else [None] * len(batch)


def _is_content(value: Any) -> bool:
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    return isinstance(value, str) or is_parts


def _as_written(value: Any, kind: pa.DataType, name: str) -> Any:
    """A value as the JSON that the table was made from had it."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        decoded = json.loads(value)
        # `datasets` stores a text that happens to be JSON, such as 42 or a tool's result, without quotes.
        return value if name in _MESSAGE_TEXTS and not _is_content(decoded) else decoded
    if pa.types.is_struct(kind):
        # Arrow gives each object in a column all the keys that any of them has. A key that is null in all was written.
        given = (it for it in kind if value[it.name] is not None or pa.types.is_null(it.type))
        return {it.name: _as_written(value[it.name], it.type, it.name) for it in given}
    if pa.types.is_map(kind):
        return {key: _as_written(item, kind.item_type, key) for key, item in value}
    if isinstance(value, list):
        return [_as_written(item, kind.value_type, name) for item in value]
    if isinstance(value, datetime.date):  # Arrow's JSON reader turns each text that spells a date into a time.
        return value.isoformat().removesuffix("T00:00:00")
    return value


def record_of(batch: Batch, at: int, field: str, text: bytes | None) -> dict:
    """`text` is that of the row's `field`."""
    record: dict[str, Any] = {} if text is None else {field: text.decode(errors="surrogateescape")}
    for column, values in zip(batch.schema, batch.columns, strict=True):
        if column.name in record:
            continue
        try:
            record[column.name] = _as_written(values[at].as_py(), column.type, column.name)
        except UnicodeDecodeError:
            raise BadRecord("its text is not valid UTF-8. Mend or remove that record") from None
        except (ValueError, RecursionError):
            raise BadRecord(f"field '{column.name}' is not valid JSON. Mend or remove that record") from None
    return record
