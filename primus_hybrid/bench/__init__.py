"""Benchmarks. Every measurement runs in a process of its own; the one that directs them never imports torch."""
