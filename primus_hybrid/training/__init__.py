"""The training loop of one rank, with its objective, callbacks, saving and metrics."""
