"""Using a trained model: its loss on a text, and sampling."""
