"""SentencePiece models that come without a tokenizer.json."""

import re
from itertools import pairwise
from typing import Any

import tokenizers

from primus_hybrid.data.tokenizer.core import SAMPLE_TEXT, Settings
from primus_hybrid.errors import UserError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_BPE = 2
PLAIN_CLASSES = tuple(f"{family}Tokenizer{fast}" for family in ("Llama", "Gemma") for fast in ("", "Fast"))
"""They keep the model's ids, and begin a text with the start token unless told otherwise. Others may move the ids."""


def _hide_markup(backend: tokenizers.Tokenizer, pieces: Any) -> None:
    """Unigram would find "</s>" or "<0x41>" in a text, which SentencePiece never does.

    So the text is parted within each, between two letters that no real piece has side by side.
    """
    real = {entry.piece for entry in pieces if entry.type in (_NORMAL, _USER_DEFINED)}
    pairs, patterns = {pair for piece in real for pair in pairwise(piece)}, []
    for markup in (entry.piece for entry in pieces if entry.piece not in real):
        # Unknown letters in a row are one token, so one of the two must be known.
        free = [at for at, pair in enumerate(pairwise(markup), 1) if pair not in pairs and real & set(pair)]
        patterns += [f"{re.escape(markup[:at])}(?={re.escape(markup[at:])})" for at in free[:1]]
    if patterns:
        steps = tokenizers.pre_tokenizers
        apart = steps.Split(tokenizers.Regex("|".join(patterns)), "merged_with_previous")
        backend.pre_tokenizer = steps.Sequence([step for step in (backend.pre_tokenizer, apart) if step is not None])


def pipeline_of_pieces(model: bytes, settings: Settings, name: str) -> tuple[tokenizers.Tokenizer, Settings]:
    """The pipeline, and the settings that the model itself implies."""
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from transformers.convert_slow_tokenizer import SpmConverter

    try:
        theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
        expected = theirs.encode(SAMPLE_TEXT)
    except RuntimeError as error:
        raise UserError(f"{name} is damaged: neither SentencePiece nor tiktoken reads it. Copy it again.") from error
    proto = ModelProto.FromString(model)
    vocabulary: Any = [(entry.piece, entry.score) for entry in proto.pieces]
    if proto.trainer_spec.model_type == _BPE:
        vocabulary = {entry.piece: index for index, entry in enumerate(proto.pieces)}
    backend = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary)
    if backend.encode(SAMPLE_TEXT).ids != expected:
        raise UserError(f"{name} uses a setting of SentencePiece that tokenizer.json cannot hold. Choose another.")
    if settings.get("legacy") is False:
        backend = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary, legacy=False)
    if proto.trainer_spec.model_type != _BPE:
        _hide_markup(backend, proto.pieces)
    backend.add_special_tokens([entry.piece for entry in proto.pieces if entry.type in (_UNKNOWN, _CONTROL)])
    ids = {"bos_token": theirs.bos_id(), "eos_token": theirs.eos_id(), "unk_token": theirs.unk_id()}
    implied: Settings = {role: theirs.id_to_piece(index) for role, index in ids.items() if index >= 0}
    # To SentencePiece itself, "</s>" in a text is four letters. The classes of transformers read it as one token.
    implied["split_special_tokens"] = "tokenizer_class" not in settings
    return backend, implied | ({"add_bos_token": True} if settings.get("tokenizer_class") in PLAIN_CLASSES else {})
