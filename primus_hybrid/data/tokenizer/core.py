"""A tokenizer, whole: its pipeline, its special tokens and its settings."""

import copy
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

BYTES = "bytes"
BYTES_EOD_TOKEN = "<|endoftext|>"
# The class that takes tokenizer.json as it is. A model's own class may rebuild the pipeline differently.
GENERIC_CLASS = "PreTrainedTokenizerFast"
FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
"""All that `Tokenizer.save` may write."""
SAMPLE_TEXT = "It's 2048 now: the quick brown fox,  who'd naïvely jumped 1,234.5 m,\n\n\tsaid 你好 to the lazy dog."
"""Two implementations of one tokenizer are compared on this."""
SPLIT_IN_PLAIN_TEXT = "split_special_tokens_in_plain_text"
"""Our own `split_special_tokens`, which transformers does not apply to the tokens of a chat template."""

Settings = dict[str, Any]


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def added_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the pipeline puts before a text, and those that it puts after."""
    encoding = backend.encode("a")
    first = next((at for at, text in enumerate(encoding.sequence_ids) if text is not None), len(encoding))
    added = [token for token, text in zip(encoding.ids, encoding.sequence_ids, strict=True) if text is None]
    return added[:first], added[first:]


def set_start(backend: tokenizers.Tokenizer, start: list[int]) -> None:
    after = added_around(backend)[1]
    # The template names each token by its id, because its text may hold a colon or a space.
    single, second = ([*map(str, start), text, *map(str, after)] for text in ("$A", "$B"))
    special = [{"id": str(token), "ids": [token], "tokens": [backend.id_to_token(token)]} for token in {*start, *after}]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single, single + second, special)


class Tokenizer:
    """A document is `start`, the ids of its text, and `eod`. A prompt lacks the last."""

    def __init__(
        self,
        name: str,
        backend: tokenizers.Tokenizer,
        eod_token: str,
        settings: Settings | None = None,
        generation: Settings | None = None,
    ) -> None:
        """`settings` and `generation` are what tokenizer_config.json and generation_config.json are to keep."""
        backend.no_truncation()
        backend.no_padding()
        self.name, self.backend, self.eod_token = name, backend, eod_token
        self.settings, self.generation = settings or {}, generation or {}
        vocabulary = backend.get_vocab()
        self.eod: int = vocabulary[eod_token]
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.start, self.appended = added_around(backend)

    def special_id(self, role: str) -> int | None:
        """The id of the `bos`, `pad` or `unk` token."""
        token = self.settings.get(f"{role}_token")
        return self.backend.token_to_id(token) if token else None

    @property
    def bos(self) -> int | None:
        """A tokenizer may name one that it never adds."""
        return self.start[0] if self.start else self.special_id("bos")

    @property
    def stops(self) -> list[int]:
        """The ids that end a generation."""
        ids = self.generation.get("eos_token_id")
        if not isinstance(ids, list):
            # A lone id is often the default of a model's class, which means nothing in another vocabulary.
            ids = [ids] if ids in self.backend.get_added_tokens_decoder() else []
        return list(dict.fromkeys(token for token in (*ids, self.eod) if token in range(self.vocab_size)))

    @cached_property
    def _added(self) -> set[int]:
        return set(self.backend.get_added_tokens_decoder())

    def is_added(self, token: int) -> bool:
        return token in self._added

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """Those of the vocabulary proper: no special or added token is among them."""
        added = {*self._added, self.eod, *self.start}
        return np.array(sorted(set(self.backend.get_vocab().values()) - added), np.int64)

    @property
    def generation_settings(self) -> Settings:
        pad = next(token for token in (self.special_id("pad"), self.eod) if token is not None)
        stops = self.stops if len(self.stops) > 1 else self.eod
        return {"pad_token_id": pad} | self.generation | {"bos_token_id": self.bos, "eos_token_id": stops}

    def with_settings(self, settings: Settings, generation: Settings | None = None) -> Self:
        changed = copy.copy(self)
        changed.settings, changed.generation = self.settings | settings, generation or self.generation
        return changed

    def with_tokens(self, tokens: Sequence[str], special: bool = True) -> "Tokenizer":
        """Each token that it lacks gets the next id."""
        backend = self._copied_backend()
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        new = [token for token in tokens if token not in known]
        backend.add_tokens([tokenizers.AddedToken(token, special=special, normalized=False) for token in new])
        return Tokenizer(self.name, backend, self.eod_token, self.settings, self.generation)

    def _copied_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = self.backend.encode_special_tokens
        return backend

    def chat_backend(self) -> tokenizers.Tokenizer:
        """The pipeline for a filled-in chat template, whose special tokens are never plain text."""
        if not self.backend.encode_special_tokens:
            return self.backend
        backend = self._copied_backend()
        backend.encode_special_tokens = False
        return backend

    def for_chat(self) -> Self:
        """The same ids here, and files from which transformers builds the pipeline of `chat_backend`."""
        return self.with_settings({SPLIT_IN_PLAIN_TEXT: True}) if self.backend.encode_special_tokens else self

    def without_start(self) -> "Tokenizer":
        if not self.start:
            return self
        backend = self._copied_backend()
        set_start(backend, [])
        return Tokenizer(self.name, backend, self.eod_token, self.settings, self.generation)

    @cached_property
    def definition(self) -> dict:
        """The content of tokenizer.json."""
        return json.loads(self.backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give the same documents the same ids, whatever their names."""
        definition = self.definition
        options = {name: value for name, value in definition["model"].items() if name not in ("vocab", "merges")}
        flags = ["lstrip", "rstrip", "single_word"]
        if definition["normalizer"]:
            flags.append("normalized")
        if self.backend.encode_special_tokens:
            flags.append("special")
        return _digest(
            [
                self.fingerprint_1,
                {name: value for name, value in options.items() if value},
                sorted((token["id"], flag) for token in definition["added_tokens"] for flag in flags if token[flag]),
                self.backend.encode_special_tokens,
                self.start,
            ]
        )

    @cached_property
    def fingerprint_1(self) -> str:
        """As format 1 recorded it. That had no start token, and left out some settings which change ids."""
        definition, model = self.definition, self.definition["model"]
        added = sorted((token["id"], token["content"]) for token in definition["added_tokens"])
        steps = definition["normalizer"], definition["pre_tokenizer"]
        return _digest([*steps, model["vocab"], model.get("merges"), added, self.eod])

    def made(self, fingerprint: str | None) -> bool:
        """Whether this is the tokenizer that data or a checkpoint has recorded."""
        return fingerprint == self.fingerprint or (fingerprint == self.fingerprint_1 and not self.start)

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """A text that spells out the start token, as a filled-in chat template does, gets no second one."""
        ids = self.encode(text)
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, with nothing added. Runs on all cores."""
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def files(self) -> dict[str, str]:
        """The text of each file of a folder that both `load_tokenizer` and transformers' `AutoTokenizer` read."""
        usual: Settings = {"pad_token": self.eod_token, "model_input_names": ["input_ids", "attention_mask"]}
        usual |= {"bos_token": self.backend.id_to_token(self.start[0])} if self.start else {}
        fixed = {
            "tokenizer_class": GENERIC_CLASS,
            "eos_token": self.eod_token,
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": self.backend.encode_special_tokens and not self.settings.get(SPLIT_IN_PLAIN_TEXT),
        }
        documents = [usual | self.settings | fixed]
        if self.generation:
            documents.append(self.generation)
        texts = [self.backend.to_str(), *(json.dumps(document, indent=2) + "\n" for document in documents)]
        return dict(zip(FILES, texts, strict=False))

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in self.files().items():
            Path(folder, name).write_text(text, encoding="utf-8")


class ByteTokenizer(Tokenizer):
    """One id for each byte of UTF-8, and 256 for the end of a document."""

    fingerprint = fingerprint_1 = BYTES

    def __init__(self) -> None:
        vocabulary = {letter: byte for byte, letter in enumerate(byte_letters())}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([BYTES_EOD_TOKEN])
        backend.encode_special_tokens = True
        super().__init__(BYTES, backend, BYTES_EOD_TOKEN)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]


def byte_letters() -> list[str]:
    """Byte-level BPE spells a visible byte as itself, and the others as the code points from 256 up."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


def difference(now: Tokenizer, then: Tokenizer) -> str:
    """What a tokenizer's files do that an earlier reading of them did not. Empty if nothing."""
    if now.start != then.start:
        return f"begin each document with {now.decode(now.start)}" if now.start else "add no start token"
    return "" if now.fingerprint == then.fingerprint else "give some texts other ids"


def only_adds_tokens(now: Tokenizer, then: Tokenizer) -> bool:
    """Whether `now` has further tokens, and keeps each earlier one's id and each earlier rule for cutting text."""
    merges, earlier_merges = (it.definition["model"].get("merges", []) for it in (now, then))
    return (
        then.backend.get_vocab().items() < now.backend.get_vocab().items()
        and all(now.definition[step] == then.definition[step] for step in ("normalizer", "pre_tokenizer"))
        and now.definition["model"]["type"] == then.definition["model"]["type"]
        and merges[: len(earlier_merges)] == earlier_merges
    )
