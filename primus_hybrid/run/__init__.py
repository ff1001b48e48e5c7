"""A run's folder: its paths, its saved steps, its metrics and who may write to it. Nothing here imports torch."""

from primus_hybrid.run.folder import RunFolder
from primus_hybrid.run.metrics import MetricsFile, Record

__all__ = ["MetricsFile", "Record", "RunFolder"]
