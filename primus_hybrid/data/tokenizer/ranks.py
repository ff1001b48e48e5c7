"""Vocabularies in tiktoken's form: a token's bytes and its rank on each line."""

import ast
import base64
import re
from pathlib import Path
from typing import Any

import tokenizers

from primus_hybrid import log
from primus_hybrid.data.tokenizer.core import Settings, byte_letters
from primus_hybrid.errors import UserError

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_OTHER_TEXT = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD = r"[^\r\n\p{L}\p{N}]?"
PATTERNS = {
    "llama-bpe": rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_OTHER_TEXT}",
    "qwen2": rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_OTHER_TEXT}",
    "kimi-k2": rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
    rf"|\p{{N}}{{1,3}}|{_OTHER_TEXT}",
}
"""How well-known tokenizers split a text into words, under llama.cpp's names."""
KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"


def holds_ranks(path: Path) -> bool:
    """A `tokenizer.model` is SentencePiece's in Llama 2, and tiktoken's in Llama 3."""
    with path.open("rb") as file:
        return bool(re.fullmatch(rb"[A-Za-z0-9+/=]+ \d+\s*", file.readline(200)))


def pipeline_of_ranks(ranks: dict[bytes, int], pattern: str, special: dict[int, str]) -> tokenizers.Tokenizer:
    """tiktoken joins the two neighbours whose bytes together have the lowest rank, so every such pair is a merge."""
    letters = dict(enumerate(byte_letters()))
    vocabulary = {token.decode("latin-1").translate(letters): rank for token, rank in ranks.items()}
    merges = [
        (token[:at], token[at:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for at in range(1, len(token))
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
    unranked = set(range(max([*ranks.values(), *special]) + 1)) - set(ranks.values())
    added = {special.get(index, f"<|reserved_token_{index}|>"): index for index in sorted(unranked)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | added, merges, ignore_merges=True))
    # To the engine of `tokenizers`, {1,3}+ is a repeat and not possessive, and $ is the end of any line.
    pattern = re.sub(r"(?<!\\)\$(?=\||$)", r"\\z", re.sub(r"(\d\})\+", r"\1", pattern))
    steps = tokenizers.pre_tokenizers
    words = steps.Split(tokenizers.Regex(pattern), "isolated")
    backend.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(added))
    return backend


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(glue)), attr="join"), args=[parts]):
            return glue.join(ast.literal_eval(parts))
    return ast.literal_eval(node)


def _kimi_constants(path: Path) -> tuple[str, int]:
    """The pattern and the number of special ids, which Kimi's class states as constants. Nothing is run."""
    values: dict[str, Any] = {"pat_str": PATTERNS["kimi-k2"], "num_reserved_special_tokens": 256}
    try:
        for node in ast.walk(ast.parse(path.read_bytes() if path.exists() else "")):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    values |= {name: _constant(value)} if name in values else {}
    except (ValueError, SyntaxError, TypeError) as error:
        raise UserError(
            f"{path} works out its pattern in code, which runs only with trust_remote_code=true or --trust-remote-code."
        ) from error
    return values["pat_str"], values["num_reserved_special_tokens"]


def read_ranks(path: Path, settings: Settings, is_kimi: bool) -> tokenizers.Tokenizer:
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. Copy or download it again.") from error
    special = {int(index): entry["content"] for index, entry in settings["added_tokens_decoder"].items()}
    if is_kimi:
        pattern, reserved = _kimi_constants(path.with_name("tokenization_kimi.py"))
        last = len(ranks) + reserved - 1
        return pipeline_of_ranks(ranks, pattern, {last: f"<|reserved_token_{last}|>"} | special)
    if not settings.get("pat_str"):
        log.note(
            f"{path.name} does not say how text is split into words, so it is split as transformers would, by "
            "Llama 3's pattern. pat_str in tokenizer_config.json gives another."
        )
    return pipeline_of_ranks(ranks, settings.get("pat_str") or PATTERNS["llama-bpe"], special)
