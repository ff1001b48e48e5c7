"""Tokenizers: raw bytes, or any that the `tokenizers` library can run, behind one small class."""

from primus_hybrid.data.tokenizer.core import BYTES, FILES, Tokenizer
from primus_hybrid.data.tokenizer.loading import load_tokenizer

__all__ = ["BYTES", "FILES", "Tokenizer", "load_tokenizer"]
