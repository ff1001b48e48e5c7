"""Finding a run's teacher before any rank starts, so that the planner knows its model."""

import dataclasses

from primus_hybrid import log
from primus_hybrid.config import Config, ModelConfig, read_run_config
from primus_hybrid.config.resolve import with_values
from primus_hybrid.errors import UserError
from primus_hybrid.planning.machine import apply_environment
from primus_hybrid.planning.teacher import ASSUMED
from primus_hybrid.run import RunFolder


def _with_step(config: Config, name: str) -> str:
    """A run goes on with the step that it began with, although its teacher may have saved later ones since."""
    run, step = RunFolder.parse(name)
    start = config.start
    before = start.config.training.teacher if start and start.continues else None
    if step is None and before:
        other, pinned = RunFolder.named(before)
        name = f"{run}@{pinned}" if other.is_same(run) and pinned is not None else name
    return f"{run}@{RunFolder.locate_step(name)[1]}"


def _imported_model(config: Config, name: str, may_download: bool) -> ModelConfig:
    apply_environment(config)
    import torch

    from primus_hybrid.training.imported_teacher import imported_model

    # CPU ranks are forked from this process, and would hang in a pool of threads that it had started.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return imported_model(name, may_download)
    finally:
        torch.set_num_threads(threads)


def with_teacher(config: Config, may_download: bool = True) -> Config:
    """The finished config with its teacher's model, and with the step of a teacher that is a run."""
    name = config.training.teacher
    if not name:
        return config
    run, step = RunFolder.parse(name)
    if run.is_same(config.run):
        raise UserError(f"teacher={name} is the run's own folder. Give another run_dir.")
    try:
        if step is not None or run.saved_steps():
            name = _with_step(config, name)
            model = read_run_config(*RunFolder.parse(name)).model
        else:
            model = _imported_model(config, name, may_download)
    except UserError as error:
        raise UserError(f"teacher={name}: {error}") from None
    config = with_values(config, {"training.teacher": name})
    config.provenance = dataclasses.replace(config.provenance, teacher=model)
    return config


def with_teacher_if_here(config: Config) -> Config:
    """For a plan, which may be for another machine, so no weights are downloaded."""
    try:
        return with_teacher(config, may_download=False)
    except UserError as error:
        if RunFolder.named(config.training.teacher or "")[0].path.exists():
            raise
        cause = str(error).splitlines()[0]
        log.note(f"A launch here would be refused: {cause} This takes the teacher to be {ASSUMED}.")
        return config
