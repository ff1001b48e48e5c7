"""Prepares text on first use, and finds the result again by the text's content."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from primus_hybrid.data.blend import PYDOC
from primus_hybrid.data.corpus import Stretch
from primus_hybrid.data.files import Entry
from primus_hybrid.data.indexed import read_sidecar, with_suffix
from primus_hybrid.data.memo import digest, file_digest, remembered, stamp
from primus_hybrid.data.tokenizing import RECORDS_VERSION, Reading, write_shard
from primus_hybrid.errors import UserError
from primus_hybrid.run.files import write_atomically


def prepared_prefix(name: str, entries: Sequence[Entry], reading: Reading, cache: Path) -> Path:
    """The prefix of these files in indexed form. Of many processes that ask at once, one does the work."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        files = [_pydoc_corpus(cache) if str(path) == PYDOC else path for path, _ in entries]
        reading = replace(reading, text_field="text") if str(entries[0].path) == PYDOC else reading
        questions = [(str(path), [stamp(path)], "sha256") for path in files]
        digests = remembered(cache, questions, lambda at: file_digest(files[at]))
        contents, facts = [(kind, own) for (_, kind), own in zip(entries, digests, strict=True)], reading.facts
        key = [facts["format_version"], contents, facts["tokenizer_fingerprint"], reading.text_field]
        plain = cache / digest([*key, "skipping", RECORDS_VERSION] if reading.skip_bad_records else key)
        # Whether the chat template matters shows only once the files have been read.
        for prefix in (plain, cache / digest([plain.name, reading.chat_facts])):
            with FileLock(with_suffix(prefix, ".lock")):
                if not all(with_suffix(prefix, suffix).exists() for suffix in (".bin", ".idx")):
                    write_shard(prefix, [Stretch.whole(path) for path in files], reading, {}, name)
            if reading.has_the_template_of(read_sidecar(prefix) or {}):
                break
    except OSError as error:
        raise UserError(
            f"Cannot prepare {name} in {cache}: {error}. Check the permissions, or move the cache with XDG_CACHE_HOME."
        ) from error
    return prefix


def _pydoc_corpus(folder: Path) -> Path:
    """The English help text that ships with Python, one topic a document."""
    from pydoc_data.topics import topics

    texts = sorted(set(topics.values()))
    path = folder / f"pydoc-{digest(texts)}.jsonl"
    with FileLock(with_suffix(path, ".lock")):
        if not path.exists():
            write_atomically(path, "".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
