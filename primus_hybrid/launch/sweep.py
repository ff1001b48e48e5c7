"""The runs of a sweep, one after another, each in a process of its own."""

import multiprocessing
import os
import signal
import statistics
import sys
from collections.abc import Callable

from primus_hybrid.config import Config
from primus_hybrid.config.sweep import Combination
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.launch.preflight import launchable
from primus_hybrid.launch.teacher import with_teacher
from primus_hybrid.planning.checks import check_run
from primus_hybrid.planning.machine import requested_topology
from primus_hybrid.training.signals import die_with_parent, on_stop_signal

RECENT_STEPS = 20


def _child(train: Callable[[Config], object], config: Config) -> None:
    # A killed sweep must not leave its run behind.
    die_with_parent()
    signal.set_wakeup_fd(-1)
    try:
        train(config)
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _row(run: Combination, code: int | None) -> list[str]:
    metrics = run.config.run.metrics_file
    step = (metrics.last() or {}).get("step", 0)
    recent = list(metrics.read(after=step - RECENT_STEPS))
    losses = [record["loss"] for record in recent if record.get("loss") is not None and not record.get("skipped")]
    val_loss = recent[-1].get("val_loss") if recent else None
    state = "done" if step >= (run.config.training.train_iters or 0) else "stopped" if step else "not begun"
    if code:
        return [run.name, "refused" if code == 2 else "failed", str(step), "", ""]
    loss = f"{statistics.mean(losses):.4f}" if losses else ""
    return [run.name, state, str(step), loss, "" if val_loss is None else f"{val_loss:.4f}"]


def _table(rows: list[list[str]]) -> str:
    rows = [["run", "state", "step", "loss", "val_loss"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def run_sweep(runs: list[Combination], nproc: int | None, train: Callable[[Config], object]) -> None:
    """A run that fails does not end the sweep, and a stop signal does. The same command resumes it."""
    for run in runs:
        topology = requested_topology(run.config, nproc)
        if topology.launched or topology.nodes > 1:
            raise UserError(
                "-m runs on one node, with our own launcher. `primus-cli slurm -m` makes a job for each run."
            )
        try:
            check_run(with_teacher(launchable(run.config)), topology.ranks)
        except UserError as error:
            raise UserError(f"{run.name}: {error}") from None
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
                (child := multiprocessing.get_context("fork").Process(target=_child, args=(train, run.config))).start()
                child.join()
                codes[run.name] = child.exitcode
    print(f"\n{_table([_row(run, codes.get(run.name)) for run in runs])}")
    print(f"The loss is the mean of the last {RECENT_STEPS} steps. The runs are in {runs[0].config.run.path.parent}.")
    if failed := [name for name, code in codes.items() if code]:
        kind = UserError if all(codes[name] == 2 for name in failed) else RunError
        raise kind(f"{len(failed)} of {len(runs)} runs did not train, for the reasons above: {', '.join(failed)}.")
