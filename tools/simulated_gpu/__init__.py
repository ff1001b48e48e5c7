"""The parts of `tools/simulate_gpu`. They are no part of the installed package."""
