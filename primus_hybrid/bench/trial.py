"""A short run of the real trainer in a child process, in a folder that is thrown away."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from primus_hybrid.bench.process import Children
from primus_hybrid.run import RunFolder


def train_command(words: Sequence[str], devices: int, nodes: int) -> list[str]:
    command = [sys.executable, "-m", "primus_hybrid", "train", "--nproc", str(devices), *words]
    if nodes == 1:
        return ["env", "NNODES=1", "NODE_RANK=0", *command]
    on_each_node = f'NNODES={nodes} NODE_RANK="$SLURM_NODEID" exec "$@"'
    return ["srun", f"--nodes={nodes}", "--ntasks-per-node=1", "sh", "-c", on_each_node, "sh", *command]


@contextlib.contextmanager
def trial(children: Children, words: Sequence[str], devices: int, nodes: int = 1) -> Iterator[RunFolder]:
    """Gives the folder of `train WORDS` once that has ended, or raises `Failure`."""
    # Several nodes need a folder that all of them see.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=Path.cwd() if nodes > 1 else None) as folder:
        run = RunFolder(Path(folder) / "run")
        children.run(train_command([*words, f"run_dir={run}"], devices, nodes))
        yield run
