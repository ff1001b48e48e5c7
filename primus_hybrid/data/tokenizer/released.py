"""A tokenizer as format 1 read it: rebuilt by its class in transformers, and never with a start token."""

import functools
from pathlib import Path

import tokenizers

from primus_hybrid.data.paths import expanded
from primus_hybrid.data.tokenizer.classes import through_transformers
from primus_hybrid.data.tokenizer.core import BYTES, GENERIC_CLASS, Tokenizer
from primus_hybrid.data.tokenizer.loading import locate
from primus_hybrid.data.tokenizer.settings import read_json
from primus_hybrid.errors import UserError


def _pipeline(folder: Path, name: str) -> tuple[tokenizers.Tokenizer, str] | None:
    settings = read_json(folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") == GENERIC_CLASS and isinstance(eos := settings.get("eos_token"), str):
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if expanded(name).is_dir() and backend.token_to_id(eos) is not None:
            return backend, eos
    loaded = through_transformers(folder, name)
    return (loaded.backend_tokenizer, loaded.eos_token) if hasattr(loaded, "backend_tokenizer") else None


@functools.lru_cache(4)
def _rebuilt(name: str, fingerprint: str) -> Tokenizer | None:
    try:
        found = _pipeline(locate(name), name)
    except UserError:
        return None
    if not (found and found[1]):
        return None
    found[0].post_processor = None
    return rebuilt if (rebuilt := Tokenizer(name, *found)).made(fingerprint) else None


def as_recorded(tokenizer: Tokenizer, fingerprint: str, *other_names: str) -> Tokenizer | None:
    """The reading of this tokenizer that has the recorded fingerprint, or None if that is another tokenizer's."""
    if tokenizer.made(fingerprint):
        return tokenizer
    if (bare := tokenizer.without_start()).made(fingerprint):
        return bare
    if BYTES in (fingerprint, tokenizer.fingerprint):
        return None
    vocabulary = tokenizer.backend.get_vocab().items()
    for name in dict.fromkeys((tokenizer.name, *other_names)):
        if (rebuilt := _rebuilt(name, fingerprint)) and rebuilt.backend.get_vocab().items() <= vocabulary:
            return rebuilt.with_settings(tokenizer.settings, tokenizer.generation)
    return None


def difference(now: Tokenizer, then: Tokenizer) -> str:
    """What a tokenizer's files do that an earlier reading of them did not. Empty if nothing."""
    if now.start != then.start:
        return f"begin each document with {now.decode(now.start)}" if now.start else "add no start token"
    return "give some texts other ids" * (now.fingerprint != then.fingerprint)
