"""How many bytes of text tokens stand for, which makes the losses of different tokenizers comparable."""

import json
import re

import numpy as np

from primus_hybrid.data.tokenizer.core import Tokenizer


class TextSizes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_byte_level = '"ByteLevel"' in json.dumps(tokenizer.definition["decoder"])
        self._added = tokenizer.backend.get_added_tokens_decoder()
        self._sizes = np.full(tokenizer.vocab_size, -1)

    def _size(self, token: int, begins_text: bool = False) -> int:
        tokenizer, spelling = self._tokenizer, self._tokenizer.backend.id_to_token(token) or ""
        if token == tokenizer.eod or token in tokenizer.start:
            return 0
        if token in self._added:
            return len(spelling.replace("▁", " ").encode())
        if self._is_byte_level:
            return len(spelling)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
            return 1
        # A decoder takes away the space that was put before the first word.
        alone, twice = (len(tokenizer.decode([token] * count).encode()) for count in (1, 2))
        return alone if begins_text else twice - alone

    def of_targets(self, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """[rows, length] for samples [rows, length + 1]. The tokens that begin and end a document have none."""
        for token in np.unique(tokens[self._sizes[tokens] < 0]).tolist():
            self._sizes[token] = self._size(token)
        sizes, lead = self._sizes[tokens], len(self._tokenizer.start)
        for row, at in np.argwhere(starts[:, : tokens.shape[1] - lead]):
            sizes[row, at + lead] = self._size(int(tokens[row, at + lead]), begins_text=True)
        return sizes[:, 1:]
