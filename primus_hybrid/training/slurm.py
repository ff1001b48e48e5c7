"""A Slurm batch script that runs one launcher a node, and requeues the job before its time runs out."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from primus_hybrid.errors import UserError

_BODY = """
cd {folder} || exit 1
export NNODES="$SLURM_JOB_NUM_NODES" GPUS_PER_NODE={gpus}
MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export MASTER_ADDR MASTER_PORT="$((20000 + SLURM_JOB_ID % 10000))"
unset NODE_RANK  # Each launcher takes its own from Slurm.

# Slurm warns this script. The ranks then save and exit, and the job goes back into the queue.
warned=0
trap 'warned=1; kill -USR1 "$step"' USR1
srun --kill-on-bad-exit=1 {command} &
step=$!
wait "$step"
status=$?
if [ "$warned" = 1 ]; then
    wait "$step"
    status=$?
    if [ "$status" = 0 ]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
"""


def batch_script(command: Sequence[str], gpus_per_node: int, options: Sequence[str]) -> str:
    """`options` are sbatch's, each as `--name=value` or `--name`. A later one wins."""
    lines = ["#!/bin/bash"]
    for option in ("--ntasks-per-node=1", "--exclusive", "--requeue", "--open-mode=append", *options):
        # sbatch reads these lines by its own rules, in which nothing can be escaped.
        match = re.fullmatch(r"(--[a-z-]+)(?:=([^\"'\\\x00-\x1f]+))?", option)
        if not match:
            raise UserError(
                f"{option!r} cannot stand in a batch script. Write --name=value, with no quote or line break."
            )
        value = match[2] and (match[2] if re.fullmatch(r"[\w%@:,./+-]+", match[2]) else f'"{match[2]}"')
        lines.append(f"#SBATCH {match[1]}" + (f"={value}" if value else ""))
    body = _BODY.format(folder=shlex.quote(str(Path.cwd())), gpus=gpus_per_node, command=shlex.join(command))
    return "\n".join(lines) + "\n" + body
