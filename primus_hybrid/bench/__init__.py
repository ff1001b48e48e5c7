"""Benchmarks. Every measurement runs in a process of its own, and the one that directs them leaves the GPU alone."""
