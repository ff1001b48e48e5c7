"""The keys that tell llama.cpp a model's tokenizer."""

import json
import re

import gguf

from primus_hybrid import log
from primus_hybrid.data.tokenizer import BYTES, Tokenizer
from primus_hybrid.data.tokenizer.ranks import PATTERNS
from primus_hybrid.errors import UserError

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
SPLITS = PATTERNS | {
    # Qwen3.5 counts combining marks as letters.
    "qwen35": PATTERNS["qwen2"].replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),
    # Mistral's, which Nemotron has too.
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
# llama.cpp has its pre-tokenizers built in, and a file can only name one.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("ByteLevel with its pattern",): "gpt-2",
    ("Digits", "ByteLevel with its pattern"): "smollm",
    **{(pattern, "ByteLevel"): name for name, pattern in SPLITS.items()},
}
MOST_STOPS = 3
"""A file has keys for the end of the text, of a turn and of a message."""


def _steps(stage: dict | None) -> list[dict]:
    if not stage or stage["type"] != "Sequence":
        return [stage] if stage else []
    return [step for part in stage.get("normalizers", stage.get("pretokenizers", [])) for step in _steps(part)]


def split_name(tokenizer: Tokenizer) -> str | None:
    """llama.cpp's name for the way in which byte-level BPE splits a text into words."""
    if tokenizer.fingerprint == BYTES:
        return "gpt-2"  # Without merges, where the text is split makes no difference.

    def describe(step: dict) -> str:
        if step["type"] == "Split":
            return step["pattern"].get("Regex", "")
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            return ""
        return f"{step['type']} with its pattern" if step.get("use_regex") else step["type"]

    definition = tokenizer.definition
    if definition["model"]["type"] != "BPE" or any(step["type"] != "NFC" for step in _steps(definition["normalizer"])):
        return None
    return _PRE_TOKENIZERS.get(tuple(map(describe, _steps(definition["pre_tokenizer"]))))


def _is_sentencepiece(tokenizer: Tokenizer) -> bool:
    """BPE that falls back to bytes, and does nothing to a text but mark its spaces."""

    def marks_spaces(step: dict) -> bool:
        if step["type"] == "Replace":
            return step["content"] in ("▁", "▁▁")
        return step["type"] in ("Prepend", "Metaspace")

    definition = tokenizer.definition
    steps = _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"])
    is_bpe = definition["model"]["type"] == "BPE" and definition["model"].get("byte_fallback")
    return bool(is_bpe and "▁" in json.dumps(steps, ensure_ascii=False) and all(map(marks_spaces, steps)))


def _add_tokens(writer: gguf.GGUFWriter, tokenizer: Tokenizer, vocab_size: int, has_bytes: bool) -> list[str]:
    tokens = [f"[PAD{index}]" for index in range(vocab_size)]
    kinds = [gguf.TokenType.UNUSED] * vocab_size
    for token, index in tokenizer.definition["model"]["vocab"].items():
        is_byte = has_bytes and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        tokens[index], kinds[index] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in tokenizer.definition["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    return tokens


def _add_model(writer: gguf.GGUFWriter, tokenizer: Tokenizer, vocab_size: int) -> None:
    if pre_tokenizer := split_name(tokenizer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        _add_tokens(writer, tokenizer, vocab_size, has_bytes=False)
        # llama.cpp insists on a list of merges, so `bytes` gets one that never applies.
        merges = tokenizer.definition["model"]["merges"] or [[tokenizer.eod_token] * 2]
        writer.add_token_merges([" ".join(pair) for pair in merges])
    elif _is_sentencepiece(tokenizer):
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        # llama.cpp joins the two neighbours that give the token with the highest score.
        ranks = {
            "".join(pair): rank for rank, pair in reversed(list(enumerate(tokenizer.definition["model"]["merges"])))
        }
        tokens = _add_tokens(writer, tokenizer, vocab_size, has_bytes=True)
        writer.add_token_scores([-float(ranks.get(token, 1e9)) for token in tokens])
        writer.add_add_space_prefix(tokens[tokenizer.encode("a")[0]].startswith("▁"))
    else:
        raise UserError(
            f"GGUF export does not know how llama.cpp splits text for the tokenizer {tokenizer.name}. It knows "
            "`bytes`, byte-level BPE in the manner of GPT-2, SmolLM, Llama 3, Qwen2, Qwen3.5, Nemotron or Kimi, and "
            "SentencePiece in that of Llama 2. Use --to hf for this model."
        )


def _stops(tokenizer: Tokenizer) -> list[int]:
    return list(dict.fromkeys([tokenizer.eod, *tokenizer.stops]))


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer | None, vocab_size: int) -> None:
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        return
    if len(tokenizer.start) > 1:
        raise UserError(f"{tokenizer.name} begins a text with several tokens, and a GGUF has one. Use --to hf.")
    _add_model(writer, tokenizer, vocab_size)
    writer.add_bos_token_id(tokenizer.eod if tokenizer.bos is None else tokenizer.bos)
    writer.add_add_bos_token(bool(tokenizer.start))
    writer.add_add_eos_token(False)
    stop_keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(stop_keys, _stops(tokenizer), strict=False):
        add(token)
    if beyond := " ".join(tokenizer.decode([token]) for token in _stops(tokenizer)[MOST_STOPS:]):
        log.note(f"A GGUF names {MOST_STOPS} stop tokens. Give llama.cpp these others yourself: {beyond}")
    for add, role in ((writer.add_pad_token_id, "pad"), (writer.add_unk_token_id, "unk")):
        special = tokenizer.special_id(role)
        if special is not None:
            add(special)
    if template := tokenizer.settings.get("chat_template"):
        writer.add_chat_template(template)
