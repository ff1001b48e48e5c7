"""One Slurm job a case. The job runs `bench` on its first node, which starts the trainer on the others."""

import hashlib
import re
import sys
from pathlib import Path

from primus_hybrid.bench.matrix import Case
from primus_hybrid.errors import UserError
from primus_hybrid.launch.slurm import batch_script


def job_script(case: Case, matrix: Path, result: Path, profile: bool) -> str:
    command = [sys.executable, "-m", "primus_hybrid", "bench", str(matrix), f"--only={case.name}", f"--out={result}"]
    gpus = [f"gpus-per-node={case.devices}"] if case.config().hardware.profile != "cpu" else []
    # The extra minutes let `bench` record that a case ran out of time.
    options = [f"job-name={result.stem}", f"nodes={case.nodes}", *gpus, f"time={case.minutes + 5}", "output=%x-%j.log"]
    if profile:
        command.append("--profile")
    return batch_script(command, [f"--{option}" for option in options])


def write_jobs(cases: list[Case], matrix: Path, folder: Path, profile: bool) -> list[Path]:
    """Each job leaves its result beside its script."""
    paths = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for case in cases:
            digest = hashlib.sha256(case.name.encode()).hexdigest()[:6]
            stem = f"{re.sub(r'[^A-Za-z0-9_]+', '-', case.name)[:100].strip('-')}-{digest}"
            paths.append(folder / f"{stem}.sbatch")
            paths[-1].write_text(job_script(case, matrix, folder.resolve() / f"{stem}.json", profile))
    except OSError as error:
        raise UserError(f"Cannot write jobs to {folder}: {error.strerror}. Give --slurm another folder.") from None
    return paths
