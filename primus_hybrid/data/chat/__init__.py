"""Conversations: their records, the chat template, the tokens that carry loss, and packing."""
