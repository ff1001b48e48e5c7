"""Tokenizers: raw bytes, or any Hugging Face tokenizer, behind one small class."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers

from primus_hybrid.errors import UserError

BYTES = "bytes"
BYTES_EOD_TOKEN = "<|endoftext|>"
# The class that takes tokenizer.json as it is. A model's own class may rebuild the pipeline differently.
GENERIC_CLASS = "PreTrainedTokenizerFast"


class Tokenizer:
    """Maps text to ids without adding special tokens. `eod` is the id that ends each document."""

    def __init__(self, name: str, backend: tokenizers.Tokenizer, eod_token: str) -> None:
        # Training never adds a start token, so a saved or exported tokenizer must not add one either.
        backend.post_processor = None
        backend.no_truncation()
        backend.no_padding()
        self.name = name
        self.backend = backend
        self.eod_token = eod_token
        vocabulary = backend.get_vocab()
        self.eod: int = vocabulary[eod_token]
        self.vocab_size: int = max(vocabulary.values()) + 1

    @cached_property
    def definition(self) -> dict:
        """The content of tokenizer.json."""
        return json.loads(self.backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give the same ids, whatever their names."""
        model = self.definition["model"]
        content = [
            self.definition["normalizer"],
            self.definition["pre_tokenizer"],
            model["vocab"],
            model.get("merges"),
            sorted((token["id"], token["content"]) for token in self.definition["added_tokens"]),
            self.eod,
        ]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text. Runs on all cores."""
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def save(self, folder: str | Path) -> None:
        """Writes files that both `load_tokenizer` and transformers' `AutoTokenizer` read."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "tokenizer_class": GENERIC_CLASS,
            "eos_token": self.eod_token,
            "pad_token": self.eod_token,
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": self.backend.encode_special_tokens,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


class ByteTokenizer(Tokenizer):
    """One id for each byte of UTF-8, and 256 for the end of a document."""

    fingerprint = BYTES

    def __init__(self) -> None:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(_byte_vocabulary(), merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([BYTES_EOD_TOKEN])
        backend.encode_special_tokens = True
        super().__init__(BYTES, backend, BYTES_EOD_TOKEN)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]


def _byte_vocabulary() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others as the code points from 256 up."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte if byte in visible else 256 + hidden.index(byte)): byte for byte in range(256)}


def load_tokenizer(name: str) -> Tokenizer:
    """Loads `bytes`, a folder, or a tokenizer from the Hugging Face Hub."""
    if name == BYTES:
        return ByteTokenizer()
    folder = Path(name).expanduser()
    if folder.is_file():
        raise UserError(f"Tokenizer {name} is a file. Give the folder that holds tokenizer.json.")
    if not folder.is_dir():
        if name.startswith(("/", ".", "~")):
            raise UserError(f"The tokenizer folder {name} does not exist.")
        return _load_with_transformers(name)
    tokenizer = _load_saved(folder) or _load_with_transformers(str(folder))
    if tokenizer.vocab_size == 257 and tokenizer.definition == ByteTokenizer().definition:
        return ByteTokenizer()
    return tokenizer


def _load_saved(folder: Path) -> Tokenizer | None:
    """Reads a folder in the form that `Tokenizer.save` writes, which spares the import of transformers and torch."""
    settings_file = folder / "tokenizer_config.json"
    if not settings_file.is_file():
        return None
    try:
        settings = json.loads(settings_file.read_text(encoding="utf-8-sig"))
        if settings.get("tokenizer_class") != GENERIC_CLASS or not isinstance(settings.get("eos_token"), str):
            return None
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise UserError(f"The tokenizer in {folder} is damaged: {error}. Copy or download it again.") from error
    if backend.token_to_id(settings["eos_token"]) is None:
        return None
    return Tokenizer(str(folder), backend, settings["eos_token"])


def _load_with_transformers(name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        cause = "it holds no usable tokenizer." if Path(name).is_dir() else str(error).strip().splitlines()[0]
        raise UserError(
            f"Cannot load the tokenizer {name}: {cause}\n"
            "Give `bytes`, a folder with tokenizer.json, or a Hugging Face name. "
            "For a gated name, accept its licence on huggingface.co and run `hf auth login`."
        ) from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise UserError(f"Tokenizer {name} has no tokenizer.json form. Convert it, or choose another.")
    if loaded.eos_token is None:
        raise UserError(f"Tokenizer {name} has no token to end documents with. Set eos_token in tokenizer_config.json.")
    if len(loaded) <= len(loaded.all_special_ids):
        raise UserError(f"{name} holds no tokenizer vocabulary. Give a folder with tokenizer.json.")
    return Tokenizer(name, loaded.backend_tokenizer, loaded.eos_token)
