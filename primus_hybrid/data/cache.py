"""Prepares text on first use, and finds the result again by the text's content."""

import hashlib
import json
import os
import shutil
from pathlib import Path

from filelock import FileLock

from primus_hybrid.data.corpus import file_format, find_files
from primus_hybrid.data.indexed import FORMAT_VERSION, with_suffix
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError

PYDOC = "builtin:pydoc"
# Smaller files are hashed at every start. Larger ones are hashed again only when their size or times change.
ALWAYS_HASH_BYTES = 2**24


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "primus-hybrid"


def prepared_prefix(name: str, tokenizer: Tokenizer, text_field: str, cache_dir: Path | None) -> Path:
    """The prefix of the corpus `name` in indexed form. Of many processes that ask at once, one does the work."""
    folder = Path(cache_dir or default_cache_dir()).expanduser() / "data"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if name == PYDOC:
            name, text_field = str(_pydoc_corpus(folder)), "text"
        contents = [(file_format(path), _file_digest(path, folder)) for path in find_files([name])]
        prefix = folder / _digest([FORMAT_VERSION, contents, tokenizer.fingerprint, text_field])
        with FileLock(with_suffix(prefix, ".lock")):
            if not all(with_suffix(prefix, suffix).exists() for suffix in (".bin", ".idx")):
                for left_by_a_kill in folder.glob(f".{prefix.name}.partial-*"):
                    shutil.rmtree(left_by_a_kill)
                prepare([name], prefix, tokenizer, text_field=text_field, overwrite=True)
    except OSError as error:
        raise UserError(
            f"Cannot prepare {name} in {folder}: {error}. Check the permissions, or move the cache with XDG_CACHE_HOME."
        ) from error
    return prefix


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def _file_digest(path: Path, folder: Path) -> str:
    def read_and_hash() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    if stat.st_size <= ALWAYS_HASH_BYTES:
        return read_and_hash()
    note = folder / f"{_digest([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])}.sha256"
    with FileLock(with_suffix(note, ".lock")):
        if not note.exists():
            _write_whole(note, read_and_hash())
        return note.read_text()


def _pydoc_corpus(folder: Path) -> Path:
    """The English help text that ships with Python, one topic a document."""
    from pydoc_data.topics import topics

    texts = sorted(set(topics.values()))
    path = folder / f"pydoc-{_digest(texts)}.jsonl"
    with FileLock(with_suffix(path, ".lock")):
        if not path.exists():
            _write_whole(path, "".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def _write_whole(path: Path, text: str) -> None:
    partial = with_suffix(path, ".partial")
    partial.write_text(text)
    partial.replace(path)
