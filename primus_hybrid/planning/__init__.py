"""Answers before launch, without torch: layouts, memory, batch sizes and time."""
