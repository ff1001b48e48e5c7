"""From a config to process groups, the parallel model and its optimizer."""
