"""Tokenizers that only their class can put together: one of transformers', or one that comes as code."""

from pathlib import Path
from typing import Any

import tokenizers

from primus_hybrid.data.tokenizer.core import SAMPLE_TEXT, Settings, added_around, set_start
from primus_hybrid.data.tokenizer.pieces import pipeline_of_pieces
from primus_hybrid.data.tokenizer.ranks import pipeline_of_ranks
from primus_hybrid.data.tokenizer.settings import apply_settings
from primus_hybrid.errors import UserError


def through_transformers(folder: Path, name: str, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # Its own code may raise anything.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        cause = f"its own code failed with {cause}" if trust_remote_code else "it holds no usable tokenizer"
        raise UserError(
            f"Cannot load the tokenizer {name}: {cause}.\nGive `bytes`, a Hugging Face name, or a folder with a "
            "tokenizer.json, a SentencePiece model or a tiktoken vocabulary."
        ) from error
    if len(loaded) <= len(loaded.all_special_ids):
        raise UserError(f"{name} holds no tokenizer vocabulary. Give a folder with tokenizer.json.")
    return loaded


def special_tokens(loaded: Any) -> Settings:
    return {role: str(token) for role, token in loaded.special_tokens_map.items() if role.endswith("_token")}


def _pipeline_inside(loaded: Any, name: str) -> tokenizers.Tokenizer:
    for part in vars(loaded).values():
        if hasattr(part, "_mergeable_ranks"):
            special = {index: token for token, index in part._special_tokens.items()}
            return pipeline_of_ranks(part._mergeable_ranks, part._pat_str, special)
        if hasattr(part, "serialized_model_proto"):
            backend, _ = pipeline_of_pieces(part.serialized_model_proto(), {}, name)
            added = {index: token.__getstate__() for index, token in loaded.added_tokens_decoder.items()}
            apply_settings(backend, {"added_tokens_decoder": added}, name)
            return backend
    raise UserError(f"The tokenizer {name} is built on none of tokenizers, tiktoken and SentencePiece. Choose another.")


def pipeline_of_class(loaded: Any, name: str) -> tokenizers.Tokenizer:
    """The same tokenizer without its code, so that no run or export needs that code again."""
    if hasattr(loaded, "backend_tokenizer"):
        backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    else:
        backend = _pipeline_inside(loaded, name)
    backend.no_truncation()
    backend.no_padding()
    # Many classes compose accents before they look a text up.
    composed, decomposed = (loaded(text, add_special_tokens=False)["input_ids"] for text in ("\xe9", "e\u0301"))
    if composed == decomposed and backend.normalizer is None:
        backend.normalizer = tokenizers.normalizers.NFC()
    bare = loaded(SAMPLE_TEXT, add_special_tokens=False)["input_ids"]
    if backend.encode(SAMPLE_TEXT, add_special_tokens=False).ids != bare:
        raise UserError(f"The code of the tokenizer {name} changes ids in a way that tokenizer.json cannot hold.")
    whole = loaded(SAMPLE_TEXT)["input_ids"]
    start: list[int] = next((whole[:at] for at in range(len(whole)) if whole[at : at + len(bare)] == bare), [])
    if start != added_around(backend)[0]:
        set_start(backend, start)
    return backend
