"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, leaves an unknown user's name as it is, so that the path is simply not found."""
    return Path(os.path.expanduser(path))
