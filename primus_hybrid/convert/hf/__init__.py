"""transformers' folders, written and read."""
