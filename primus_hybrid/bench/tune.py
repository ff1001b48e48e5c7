"""Measuring micro-batch sizes. Each trial is a short run in its own process, so running out of memory is survived."""

import copy
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.config import Config, config_yaml
from primus_hybrid.config.schema import CheckpointConfig, LoggingConfig
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.planning.layout import data_parallel_size, micro_batch_sizes
from primus_hybrid.planning.machine import Budget, runs_on_gpu
from primus_hybrid.planning.plan import USABLE_SHARE, make_plan

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Trial:
    micro_batch_size: int
    memory_bytes: int = 0
    tokens_per_s: float = 0
    """A device."""
    failure: str = ""


def run_trial(config: Config, ranks: int, size: int, steps: int) -> Trial:
    trial = copy.deepcopy(config)
    training, pp = trial.training, config.parallel.pipeline_model_parallel_size
    # Enough micro-batches to fill a pipeline and to share the optimizer's time, but not a whole large batch.
    rows = 2 * pp * size * data_parallel_size(config, ranks)
    training.micro_batch_size, training.global_batch_size = size, min(rows, training.global_batch_size)
    training.train_iters, training.exit_interval, training.exit_duration_in_mins = WARM_UP_STEPS + steps, None, None
    trial.data.mock_data, trial.logging, trial.parallel.max_restarts = True, LoggingConfig(tensorboard=False), 0
    with tempfile.TemporaryDirectory() as folder:
        trial.checkpoint = CheckpointConfig(run_dir=folder, save_checkpoints=False)
        path = Path(folder) / "trial.yaml"
        path.write_text(config_yaml(trial), encoding="utf-8")
        command = [sys.executable, "-m", "primus_hybrid", "train", "--config", str(path), f"--nproc={ranks}", "--force"]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            said = finished.stderr.strip().splitlines()
            killed = finished.returncode < 0
            return Trial(
                size,
                failure="killed, probably out of memory" if killed else " ".join(said[-1:]).removeprefix("error: "),
            )
        records = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    speed = statistics.median(record["tokens_per_s_per_device"] for record in records[WARM_UP_STEPS:])
    return Trial(size, records[-1]["memory_bytes"], speed)


def tune(config: Config, ranks: int, budget: Budget, steps: int, show: Callable[[Trial], None]) -> Trial:
    """Doubles the micro-batch until a trial fails, then bisects. Gives the fastest that fits."""
    config, gpu = copy.deepcopy(config), runs_on_gpu(config)
    config.training.micro_batch_size = "auto"
    predicted = make_plan(config, ranks, budget, gpu).max_micro_batch_size
    # A GPU refuses what does not fit. A CPU's system may swap, or kill another program, so stay within the prediction.
    limit = config.training.max_micro_batch_size or config.training.global_batch_size
    untried = [size for size in micro_batch_sizes(config, ranks) if size <= limit and (gpu or size <= predicted)]
    if not untried:
        raise UserError(
            f"Not even micro_batch_size=1 is predicted to fit in {budget}. `primus-cli plan` tells what would."
        )
    good: list[Trial] = []
    bracketed = False
    while untried:
        last = good[-1].micro_batch_size if good else 0
        size = untried[len(untried) // 2] if bracketed else next((s for s in untried if s >= 2 * last), untried[-1])
        trial = run_trial(config, ranks, size, steps)
        if trial.memory_bytes > USABLE_SHARE * budget.bytes:
            trial = Trial(size, trial.memory_bytes, trial.tokens_per_s, f"over {USABLE_SHARE:.0%} of {budget}")
        show(trial)
        if trial.failure and not good:
            raise RunError(f"The smallest trial failed: {trial.failure}")
        if trial.failure:
            untried, bracketed = [s for s in untried if s < size], True
        else:
            good.append(trial)
            untried = [s for s in untried if s > size]
    return max(good, key=lambda trial: trial.tokens_per_s)
