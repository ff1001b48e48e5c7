"""Writing files so that a kill or a power cut never leaves half of one."""

import errno
import os
from pathlib import Path

from primus_hybrid.errors import RunError, TransientError

UNFINISHED = ".partial"
_NEEDS_A_PERSON = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)


def needs_a_person(error: Exception) -> bool:
    """As a full disk does, unlike a file server's passing fault. safetensors keeps only the text of the cause."""
    return any(os.strerror(number) in str(error) for number in _NEEDS_A_PERSON)


def write_error(error: Exception, message: str) -> RunError:
    return (RunError if needs_a_person(error) else TransientError)(message)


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


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(path.name + UNFINISHED)
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)
    flush(path.parent)
