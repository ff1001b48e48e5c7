"""What a file's ending says about its content."""

import os
import re
from typing import Any

INDEXED = "indexed"
FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
KNOWN_ENDINGS = f".bin with .idx, {', '.join(FORMATS)}; text, JSON and CSV also with .gz, .zst, .bz2 or .xz"
_ENDINGS = re.compile(rf"(\.({'|'.join(end[1:] for end in FORMATS)}|bin|idx|gz|zstd?|bz2|xz|lzma))+$", re.I)
ZSTD_WINDOW_BITS = 31
"""What `zstd --long=31` writes. Memory is taken only for the window that a file has."""


def compression(name: str) -> str | None:
    if name.lower().endswith((".zst", ".zstd")):
        return "zstd"
    if name.lower().endswith(tuple(FORMATS)):
        return None
    from fsspec.utils import infer_compression

    # A zip may hold several files, of which fsspec would read the first.
    found = infer_compression(name)
    return None if found == "zip" else found


def without_ending(name: str) -> str:
    return _ENDINGS.sub("", name)


def file_format(name: str | os.PathLike) -> str | None:
    name = os.fspath(name).lower()
    stem, ending = os.path.splitext(name)
    return FORMATS.get(os.path.splitext(stem)[1] if compression(name) else ending)


def decompressed(raw: Any, name: str) -> Any:
    kind = compression(name)
    if not kind:
        return raw
    if kind == "zstd":
        from backports import zstd

        return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_BITS})
    from fsspec.compression import compr

    return compr[kind](raw, mode="rb")


class BadRecord(Exception):
    """What is wrong with a record, and the remedy. The reader adds the file and the line."""
