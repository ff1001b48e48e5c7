"""Which checkpoint a launch starts from. Nothing else looks for an earlier run."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Literal

from primus_hybrid import log
from primus_hybrid.bucket import Location, Outage, is_url
from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.layers import PRESET, REMOTE_RUN_DIR, RUN_DIR, Layers
from primus_hybrid.config.primus_run import earlier_run, is_primus_folder, open_saved_run
from primus_hybrid.config.saved import read_run_config
from primus_hybrid.config.schema import Config, Start
from primus_hybrid.errors import JOB_ID, UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import DamagedCheckpoint, Manifest


def _manifest(run: RunFolder, step: int) -> Manifest | None:
    try:
        return Manifest.read(run.step_folder(step))
    except DamagedCheckpoint:
        return None


def _resume(run: RunFolder, steps: list[int]) -> Start:
    readable = (manifest for step in reversed(steps) if (manifest := _manifest(run, step)))
    manifest = next(readable, None)
    step = manifest.step if manifest else steps[-1]
    return Start("resume", run, step, read_run_config(run), manifest, tuple(steps))


def _in_the_bucket(url: str) -> tuple[RunFolder, list[int]]:
    """The run and its saved steps. A plan may be made where the bucket is out of reach, and a launch asks again."""
    run, _ = RunFolder.named(str(Location.parse(url)))
    try:
        return run, RunFolder.parse(url)[0].saved_steps()
    except (Outage, UserError) as error:
        if JOB_ID in os.environ and isinstance(error, Outage):
            raise  # A scheduler's job waits for it.
        log.note(f"Whether {run} holds a run is not known. {error}")
        return run, []


def _from_primus(kind: Literal["branch", "load"], reference: str, layers: Layers) -> Start:
    run, step = RunFolder.named(reference)
    saved = open_saved_run(run, step)
    config, manifest = earlier_run(saved, layers)
    return Start(kind, run, saved.iteration, config, manifest, reads_primus_files=True)


def _branch(reference: str) -> Start:
    parent, step = RunFolder.locate_step(reference)
    # The config under which the parent took its next step, so that an unchanged branch logs the same losses.
    return Start("branch", parent, step, read_run_config(parent, step + 1), _manifest(parent, step))


def _load(reference: str) -> Start:
    if not RunFolder.parse(reference)[0].config_file.is_file():
        raise UserError(f"load={reference}: there is no run with a checkpoint there. Give a run folder, or RUN@STEP.")
    source, step = RunFolder.locate_step(reference)
    return Start("load", source, step, read_run_config(source, step), _manifest(source, step))


def _from_another_run(kind: Literal["branch", "load"], reference: str, layers: Layers) -> Start:
    if is_primus_folder(RunFolder.named(reference)[0]):
        start = _from_primus(kind, reference, layers)
    else:
        start = _branch(reference) if kind == "branch" else _load(reference)
    if kind == "branch" and not start.step:
        load = shlex.quote(f"load={start.run}")
        raise UserError(f"branch={reference}: those are weights, and not a step of a run. Use {load} instead.")
    if start.is_primus_step:
        # Primus builds other models than ours of the same names, so a preset gives this one nothing but its name.
        start.config.model.preset = layers.user.get(PRESET, start.config.model.preset)
    return start


def find_start(layers: Layers, may_resume: bool = True) -> Start | None:
    """The run's own newest checkpoint, in its folder or its bucket, or else that of `branch` or `load`, if any.

    A run that has saved no longer needs the one that it began from. So with either key, it is resumed in any case.
    """
    given = Resolver(layers.values)
    if is_url(given["run_dir"]):
        raise UserError("run_dir must be on a disk. Give the bucket as remote_run_dir, which keeps a copy of the run.")
    run, branch, load = RunFolder(Path(given["run_dir"])), given["branch"], given["load"]
    if may_resume or branch or load:
        steps = run.saved_steps()
        if not steps and given["remote_run_dir"]:
            run, steps = _in_the_bucket(given["remote_run_dir"])
        if steps:
            return _resume(run, steps)
    if branch:
        return _from_another_run("branch", branch, layers)
    if load:
        return _from_another_run("load", load, layers)
    return None


def config_at(run: RunFolder, step: int | None = None) -> Config:
    """The saved config of a step, as that of a launch which resumes the run. It is for reading the run's data again."""
    config = read_run_config(run, step)
    own = {RUN_DIR: str(run.path), REMOTE_RUN_DIR: None}
    config.provenance = replace(config.provenance, start=find_start(config.provenance.layers.then(Layers(user=own))))
    return config
