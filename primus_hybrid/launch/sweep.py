"""The runs of a sweep, one after another, each in a process of its own."""

import multiprocessing
import os
import signal
import statistics
import sys

from primus_hybrid import bucket, log
from primus_hybrid.config import Config
from primus_hybrid.config.layers import Layers
from primus_hybrid.config.sweep import Combination
from primus_hybrid.errors import MISTAKE, TERMINATED, RunError, Terminated, UserError, status_of
from primus_hybrid.launch.children import child_function
from primus_hybrid.launch.prepare import AssumedMachine, ThisMachine, prepare_run
from primus_hybrid.launch.start import launch
from primus_hybrid.planning.machine import requested_topology
from primus_hybrid.training.signals import on_stop_signal, stopping_at_once

RECENT_STEPS = 20


def _child(layers: Layers, machine: ThisMachine) -> None:
    try:
        with stopping_at_once(may_exit=True):
            launch(layers, machine)
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(status_of(error))


def _row(name: str, config: Config, code: int | None) -> list[str]:
    metrics = config.run.metrics_file
    step = (metrics.last() or {}).get("step", 0)
    recent = list(metrics.read(after=step - RECENT_STEPS))
    losses = [record["loss"] for record in recent if record.get("loss") is not None and not record.get("skipped")]
    val_loss = recent[-1].get("val_loss") if recent else None
    state = "done" if step >= (config.training.train_iters or 0) else "stopped" if step else "not begun"
    if code and code != TERMINATED:
        return [name, "refused" if code == MISTAKE else "failed", str(step), "", ""]
    loss = f"{statistics.mean(losses):.4f}" if losses else ""
    return [name, state, str(step), loss, "" if val_loss is None else f"{val_loss:.4f}"]


def _table(rows: list[list[str]]) -> str:
    rows = [["run", "state", "step", "loss", "val_loss"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _checked(run: Combination, machine: ThisMachine) -> Config:
    """Memory is left to the run itself, because one that does not fit must not end the sweep."""
    ranks = AssumedMachine(lambda config: requested_topology(config, machine.nproc).ranks, may_download=True)
    try:
        with log.captured():  # The run says its notes when it starts.
            config = prepare_run(run.layers, ranks).config
    except UserError as error:
        raise UserError(f"{run.name}: {error}") from None
    topology = requested_topology(config, machine.nproc)
    if topology.launched or topology.nodes > 1:
        raise UserError("-m runs on one node, with our own launcher. `primus-cli slurm -m` makes a job for each run.")
    return config


def run_sweep(runs: list[Combination], machine: ThisMachine) -> None:
    """A run that fails does not end the sweep, and a stop signal does. The same command resumes it."""
    configs = {run.name: _checked(run, machine) for run in runs}
    codes: dict[str, int | None] = {}
    stops: list[signal.Signals] = []

    def pass_on(number: signal.Signals) -> None:
        stops.append(number)
        for child in multiprocessing.active_children():
            os.kill(child.pid or 0, number)

    with on_stop_signal(pass_on):
        for number, run in enumerate(runs, start=1):
            if not stops:
                print(f"\nRun {number} of {len(runs)}: {run.name}", flush=True)
                with child_function(_child, run.layers, machine, spawn=bucket.was_used()) as child:
                    child.join()
                codes[run.name] = child.exitcode
                if child.exitcode == TERMINATED:
                    stops.append(signal.SIGTERM)
    print(f"\n{_table([_row(name, config, codes.get(name)) for name, config in configs.items()])}")
    folder = configs[runs[0].name].run.path.parent
    print(f"The loss is the mean of the last {RECENT_STEPS} steps. The runs are in {folder}.")
    if signal.SIGTERM in stops:
        raise Terminated
    if failed := [name for name, code in codes.items() if code]:
        kind = UserError if all(codes[name] == MISTAKE for name in failed) else RunError
        raise kind(f"{len(failed)} of {len(runs)} runs did not train, for the reasons above: {', '.join(failed)}.")
