"""Pretraining of hybrid language models on Megatron-Core."""
