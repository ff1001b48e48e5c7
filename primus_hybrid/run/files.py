"""Writing files so that a kill or a power cut never leaves half of one."""

import hashlib
import os
import sys
from pathlib import Path

UNFINISHED = ".partial"


def flush(path: Path) -> None:
    """Makes a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_all(path: Path) -> None:
    """Flushes a file, or a folder with all that it holds."""
    for part in (*path.rglob("*"), path):
        flush(part)


def sha256_of(path: Path, size: int = sys.maxsize) -> str:
    """Of the file's first `size` bytes."""
    content = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(2**20, size - file.tell())):
            content.update(block)
    return content.hexdigest()


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(path.name + UNFINISHED)
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)
    flush(path.parent)
