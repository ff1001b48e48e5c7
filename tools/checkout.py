"""Importing this makes a tool, and each process that it starts, use the package beside it, installed or not."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

sys.path.insert(0, str(ROOT))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
# `python -m` would otherwise prefer a copy in the working directory.
os.environ["PYTHONSAFEPATH"] = "1"
