"""Using a trained model: its loss, recall, lm-eval's tasks and sampling. The training loop uses some of them too."""
