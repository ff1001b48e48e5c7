"""The training loop and what surrounds it: launch, run folders, checkpoints and metrics."""
