"""The runs of a sweep, one after another, each in a process of its own."""

import multiprocessing
import os
import signal
import sys
from dataclasses import replace

from primus_hybrid import bucket, log
from primus_hybrid.config import Config
from primus_hybrid.config.layers import Layers
from primus_hybrid.config.sweep import Combination
from primus_hybrid.errors import MISTAKE, TERMINATED, RunError, Terminated, UserError, status_of
from primus_hybrid.launch.children import child_function
from primus_hybrid.launch.prepare import AssumedMachine, ThisMachine, prepare_run
from primus_hybrid.launch.start import launch
from primus_hybrid.planning.machine import requested_topology
from primus_hybrid.run.curves import RECENT_STEPS, Ending
from primus_hybrid.training.signals import on_stop_signal, stopping_at_once
from primus_hybrid.units import aligned

_COLUMNS = ["run", "state", "step", "loss", "val_loss"]


def _child(layers: Layers, machine: ThisMachine) -> None:
    try:
        with stopping_at_once(may_exit=True):
            launch(layers, machine)
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(status_of(error))


def _row(name: str, config: Config, code: int | None) -> list[str]:
    ending = Ending.read(config.run.metrics_file, config.training.train_iters or 0)
    if code and code != TERMINATED:
        return [name, "refused" if code == MISTAKE else "failed", str(ending.step), "", ""]
    losses = ("" if loss is None else f"{loss:.4f}" for loss in (ending.loss, ending.val_loss))
    return [name, ending.state, str(ending.step), *losses]


def _machine_of(run: Combination, machine: ThisMachine) -> ThisMachine:
    return replace(machine, nproc=run.nproc or machine.nproc)


def _checked(run: Combination, machine: ThisMachine, on_several_nodes: str) -> Config:
    """Memory is left to the run itself, because one that does not fit must not end the sweep."""
    ranks = AssumedMachine(lambda config: requested_topology(config, machine.nproc).ranks, may_download=True)
    try:
        with log.captured():  # The run says its notes when it starts.
            config = prepare_run(run.layers, ranks).config
    except UserError as error:
        raise UserError(f"{run.name}: {error}") from None
    topology = requested_topology(config, machine.nproc)
    if topology.launched or topology.nodes > 1:
        raise UserError(on_several_nodes)
    return config


def check_sweep(runs: list[Combination], machine: ThisMachine, on_several_nodes: str) -> dict[str, Config]:
    """The config of each run by its name. The text is the refusal of a job on several nodes."""
    return {run.name: _checked(run, _machine_of(run, machine), on_several_nodes) for run in runs}


def _waits_for_its_parent(run: Combination, config: Config) -> bool:
    if not run.parent or config.start:
        return False
    parent, step = run.parent
    return max(parent.saved_steps(), default=0) < step


def run_sweep(runs: list[Combination], configs: dict[str, Config], machine: ThisMachine) -> None:
    """A run that fails does not end the sweep, and a stop signal does. The same command resumes it."""
    codes: dict[str, int | None] = {}
    stops: list[signal.Signals] = []

    def pass_on(number: signal.Signals) -> None:
        stops.append(number)
        for child in multiprocessing.active_children():
            os.kill(child.pid or 0, number)

    with on_stop_signal(pass_on):
        for number, run in enumerate(runs, start=1):
            if stops or _waits_for_its_parent(run, configs[run.name]):
                continue
            print(f"\nRun {number} of {len(runs)}: {run.name}", flush=True)
            layers = run.layers.then(Layers(user={"checkpoint.branch": run.branch})) if run.branch else run.layers
            with child_function(_child, layers, _machine_of(run, machine), spawn=bucket.was_used()) as child:
                child.join()
            codes[run.name] = child.exitcode
            if child.exitcode == TERMINATED:
                stops.append(signal.SIGTERM)
    rows = [_row(name, config, codes.get(name)) for name, config in configs.items()]
    print("", *aligned([_COLUMNS, *rows]), sep="\n")
    folder = configs[runs[0].name].run.path.parent
    print(f"The loss is the mean of the last {RECENT_STEPS} steps. The runs are in {folder}.")
    if signal.SIGTERM in stops:
        raise Terminated
    if failed := [name for name, code in codes.items() if code]:
        kind = UserError if all(codes[name] == MISTAKE for name in failed) else RunError
        raise kind(f"{len(failed)} of {len(runs)} runs did not train, for the reasons above: {', '.join(failed)}.")
