"""Recall and lm-eval's tasks, on a model in any layout. `eval` and the training loop both use them."""
