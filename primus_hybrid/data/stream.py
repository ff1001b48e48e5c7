"""An indexed dataset, checked, and seen as one long stream of tokens."""

import hashlib
import struct
from bisect import bisect_left, bisect_right
from pathlib import Path

import numpy as np

from primus_hybrid.data.indexed import read_sidecar, with_suffix
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError

# Opening reads this many evenly spaced blocks: all of a small dataset, and a fixed amount of a huge one.
PROBE_BLOCKS = 64
PROBE_TOKENS = 2**17


class TokenStream:
    """Random access to tokens and document starts. Nothing is built or loaded that grows with the dataset."""

    def __init__(self, prefix: Path, tokenizer: Tokenizer) -> None:
        from megatron.core.datasets.indexed_dataset import IndexedDataset

        self._bin, index_file = with_suffix(prefix, ".bin"), with_suffix(prefix, ".idx")
        self._tokenizer = tokenizer
        for path in (self._bin, index_file):
            if not path.is_file():
                raise UserError(f"{path} is missing. Indexed data needs both its .bin and its .idx; prepare it again.")
            if path.stat().st_size == 0:
                raise UserError(f"{path} is empty. Copy or prepare the data again.")
        self._check_tokenizer(prefix)
        try:
            self._dataset = IndexedDataset(str(prefix))
        except (AssertionError, ValueError, IndexError, OverflowError, struct.error) as error:
            raise UserError(f"{index_file} is cut short or is no Megatron index. Copy or prepare it again.") from error
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
        self._index = self._dataset.index
        self.num_documents = len(self._index.document_indices) - 1
        self.num_tokens = self._count_tokens()
        self.fingerprint = self._probe()

    def read(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens `first` to `first + count`, and for each whether it starts a document."""
        tokens = self._tokens(first, count)
        starts = np.zeros(count, dtype=bool)
        starts[[start - first for start in self.document_starts(first, count)]] = True
        return tokens, starts

    def document_starts(self, first: int, count: int) -> list[int]:
        # bisect and not np.searchsorted: the mapped index is unaligned, so NumPy would copy all of it.
        documents = range(self.num_documents)
        low = bisect_left(documents, first, key=self._document_start)
        high = bisect_left(documents, first + count, lo=low, key=self._document_start)
        return [self._document_start(document) for document in range(low, high)]

    def document_at(self, position: int) -> int:
        """Counted from 1."""
        return bisect_right(range(self.num_documents), position, key=self._document_start)

    def _document_start(self, document: int) -> int:
        sequence = self._index.document_indices[document]
        if sequence == self._index.sequence_count:  # An empty document at the very end.
            return self.num_tokens
        return int(self._index.sequence_pointers[sequence]) // self._index.dtype_size

    def _tokens(self, first: int, count: int) -> np.ndarray:
        # Sequences lie end to end, so an offset into the first one reaches any token.
        tokens = self._dataset.get(0, offset=first, length=count).astype(np.int64)
        invalid = (tokens < 0) | (tokens >= self._tokenizer.vocab_size)
        if invalid.any():
            at = int(invalid.argmax())
            document = self.document_at(first + at)
            raise UserError(
                f"{self._bin}, document {document}: token id {tokens[at]} is beyond the {self._tokenizer.vocab_size} "
                f"ids of tokenizer {self._tokenizer.name}. Set tokenizer_model to the one that made this file."
            )
        return tokens

    def _check_tokenizer(self, prefix: Path) -> None:
        sidecar = read_sidecar(prefix)
        if sidecar and sidecar.get("tokenizer_fingerprint") != self._tokenizer.fingerprint:
            made_with = sidecar.get("tokenizer")
            raise UserError(
                f"{self._bin} was made with tokenizer {made_with}, which differs from {self._tokenizer.name}. "
                f"Set tokenizer_model={made_with}, or prepare the corpus again."
            )

    def _count_tokens(self) -> int:
        index, size = self._index, self._bin.stat().st_size
        if index.sequence_count == 0:
            raise UserError(f"The index of {self._bin} lists no documents. Prepare the corpus again.")
        expected = int(index.sequence_pointers[-1]) + int(index.sequence_lengths[-1]) * index.dtype_size
        if size != expected:
            cause = "is truncated" if size < expected else "does not belong to its .idx"
            raise UserError(
                f"{self._bin} {cause}: it has {size:,} bytes and the index expects {expected:,}. "
                "Copy or prepare it again."
            )
        return size // index.dtype_size

    def _probe(self) -> str:
        """Hashes blocks from all over the data, which also meets a wrong vocabulary before step 1."""
        digest = hashlib.sha256(f"{self.num_tokens} {self.num_documents}".encode())
        for first in range(0, self.num_tokens, max(PROBE_TOKENS, self.num_tokens // PROBE_BLOCKS)):
            digest.update(self._tokens(first, min(PROBE_TOKENS, self.num_tokens - first)).data)
        for document in range(0, self.num_documents, max(1, self.num_documents // 1024)):
            digest.update(self._document_start(document).to_bytes(8, "little"))
        return digest.hexdigest()[:16]
