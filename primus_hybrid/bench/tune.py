"""Measuring micro-batch sizes. Each trial is a short run in its own process, so running out of memory is survived."""

import copy
import dataclasses
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.bench.process import Children, Failure, trial
from primus_hybrid.config import Config, config_yaml
from primus_hybrid.config.schema import CheckpointConfig, LoggingConfig
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.planning.layout import data_parallel_size, micro_batch_sizes
from primus_hybrid.planning.machine import Budget, plans_for_transformer_engine, runs_on_gpu
from primus_hybrid.planning.plan import USABLE_SHARE, make_plan, with_training

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Trial:
    micro_batch_size: int
    memory_bytes: int = 0
    tokens_per_s: float = 0
    """Per device."""
    failure: str = ""
    keep_scan_states: bool | str = "auto"


def trial_batch(config: Config, ranks: int, size: int) -> int:
    """Enough micro-batches to fill a pipeline and to share the optimizer's time, but not a whole large batch."""
    rows = 2 * config.parallel.pipeline_model_parallel_size * size * data_parallel_size(config, ranks)
    return min(rows, config.training.global_batch_size)


def run_trial(config: Config, ranks: int, size: int, steps: int) -> Trial:
    words = [f"micro_batch_size={size}", f"global_batch_size={trial_batch(config, ranks, size)}", "--force"]
    # The config may have these two from a stored run, which the trial does not resume.
    words += [f"transformer_impl={'transformer_engine' if plans_for_transformer_engine(config) else 'local'}"]
    words += [f"keep_scan_states={str(config.training.keep_scan_states).lower()}"]
    words += [f"train_iters={WARM_UP_STEPS + steps}", "exit_interval=null", "exit_duration_in_mins=null"]
    words += ["mock_data=true", "max_restarts=0", "iterations_to_skip=[]"]
    quiet = dataclasses.replace(
        config, checkpoint=CheckpointConfig(save_checkpoints=False), logging=LoggingConfig(tensorboard=False)
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trial.yaml"
        path.write_text(config_yaml(quiet), encoding="utf-8")
        try:
            with trial(Children(Path(folder)), ["--config", str(path), *words], ranks) as run:
                records = list(run.metrics_file.read())
        except Failure as failure:
            return Trial(size, failure=str(failure).rpartition(" (output in")[0].removeprefix("error: "))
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

    def attempt(size: int) -> Trial:
        tried = run_trial(config, ranks, size, steps)
        too_large = tried.memory_bytes > USABLE_SHARE * budget.bytes
        failure = f"over {USABLE_SHARE:.0%} of {budget}" if too_large else tried.failure
        return dataclasses.replace(tried, failure=failure, keep_scan_states=config.training.keep_scan_states)

    def auto_keeps_states(size: int) -> bool:
        sized = with_training(config, micro_batch_size=size)
        return config.training.keep_scan_states == "auto" and make_plan(sized, ranks, budget, gpu).keep_scan_states

    good: list[Trial] = []
    bracketed = False
    while untried:
        last = good[-1].micro_batch_size if good else 0
        size = untried[len(untried) // 2] if bracketed else next((s for s in untried if s >= 2 * last), untried[-1])
        tried = attempt(size)
        if tried.failure and auto_keeps_states(size):  # The states must not cost batch size.
            config.training.keep_scan_states = False
            tried = attempt(size)
        show(tried)
        if tried.failure and not good:
            raise RunError(f"The smallest trial failed: {tried.failure}")
        if tried.failure:
            untried, bracketed = [s for s in untried if s < size], True
        else:
            good.append(tried)
            untried = [s for s in untried if s > size]
    return max(good, key=lambda tried: tried.tokens_per_s)
