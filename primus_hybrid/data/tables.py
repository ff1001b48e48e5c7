"""The rows of Parquet and Arrow files, as records."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from primus_hybrid.data.chat.records import FIELDS
from primus_hybrid.data.formats import BadRecord

BATCH_ROWS = 256

type Batch = pa.RecordBatch | pa.Table
Choice = Callable[[pa.Schema, int], tuple[list[str], range]]
"""The columns and the rows to read, given the schema and the number of rows."""


def parquet_batches(path: str, choose: Choice) -> Iterator[tuple[int, range, Batch]]:
    """The first row of each batch, the chosen rows, and the batch, which may hold others too."""
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        (columns, own), row = choose(file.schema_arrow, file.metadata.num_rows), 0
        for group in range(file.num_row_groups):
            first, row = row, row + file.metadata.row_group(group).num_rows
            if first < own.stop and own.start < row:
                for batch in file.iter_batches(BATCH_ROWS, [group], columns):
                    yield first, own, batch
                    first += len(batch)


def arrow_batches(path: str, choose: Choice) -> Iterator[tuple[int, range, Batch]]:
    with pa.memory_map(path) as file:
        # `datasets` writes Arrow's stream format, and most other programs its file format.
        table = (pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(file).read_all()
        columns, own = choose(table.schema, len(table))
        for first in own[::BATCH_ROWS]:
            yield first, own, table.select(columns).slice(first, BATCH_ROWS)


def texts_of(batch: Batch, field: str) -> list[bytes | None]:
    """As bytes: Arrow does not check that text is UTF-8, and Python's error would not say in which row it is not."""
    kind = batch[field].type if field in batch.schema.names else pa.null()
    is_text = ("string" in str(kind) or "binary" in str(kind)) and not pa.types.is_nested(kind)
    return batch[field].cast(pa.large_binary()).to_pylist() if is_text else [None] * len(batch)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column all the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def record_of(batch: Batch, at: int, field: str, text: bytes | None) -> dict:
    """Where the row has text, a conversation's columns are only noted to be there."""
    if text is not None:
        names = batch.schema.names if batch.num_columns > 1 else ()
        others = {name: True for name in names if name in FIELDS and batch[name][at].is_valid}
        return others | {field: text.decode(errors="surrogateescape")}
    try:
        (record,) = batch.slice(at, 1).to_pylist()
    except UnicodeDecodeError:
        raise BadRecord("its text is not valid UTF-8. Mend or remove that record") from None
    return {name: _without_nulls(value) for name, value in record.items()}
