"""Tokenizers, corpus preparation, and the samples that a run reads."""
