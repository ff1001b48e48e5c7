"""Opening the checkpoint that a launch starts from, on all ranks together."""

from dataclasses import dataclass, field

import torch.distributed as dist

from primus_hybrid import log
from primus_hybrid.checkpoint import Checkpoint
from primus_hybrid.checkpoint.primus import PrimusCheckpoint
from primus_hybrid.config import Config
from primus_hybrid.config.schema import Start
from primus_hybrid.errors import UserError
from primus_hybrid.run import Record, RunFolder
from primus_hybrid.run.checkpoints import DamagedCheckpoint, set_aside
from primus_hybrid.training.agreement import from_all_ranks, raise_together, require_the_same
from primus_hybrid.training.guard import steps_remembered

SAME_FILES = "All nodes must see the same checkpoint."


@dataclass(frozen=True)
class Progress:
    """How far the run has come before this launch."""

    step: int = 0
    recent: list[Record] = field(default_factory=list)
    """The records of the last steps."""
    pending_record: Record | None = None
    """The checkpoint's own record, if its line, its validation or its evaluation is still to come."""

    @property
    def last_logged(self) -> int:
        return self.step - 1 if self.pending_record else self.step


def _verified(run: RunFolder, step: int, cpu_group: dist.ProcessGroup) -> Checkpoint | str:
    """The checkpoint, or what is wrong with it. The ranks share the work of verifying and listing its files."""
    require_the_same(
        {f"whether {run.step_folder(step).name} is there": run.step_folder(step).is_dir()}, cpu_group, SAME_FILES
    )
    try:
        checkpoint, own = Checkpoint(run, step), ""
        checkpoint.verify(cpu_group.rank(), cpu_group.size())
    except DamagedCheckpoint as error:
        own = str(error)
    if damage := next(filter(None, from_all_ranks(own, cpu_group)), None):
        return damage
    require_the_same({f"the checkpoint of step {step}": checkpoint.manifest.digest}, cpu_group, SAME_FILES)
    shares = from_all_ranks(checkpoint.contents(cpu_group.rank(), cpu_group.size()), cpu_group)
    checkpoint.use_contents(stored for share in shares for stored in share)
    return checkpoint


def _named_step(run: RunFolder, step: int, cpu_group: dist.ProcessGroup) -> Checkpoint:
    found = _verified(run, step, cpu_group)
    if not isinstance(found, Checkpoint):
        raise UserError(f"{found} {run.recovery_advice(step)}")
    return found


def named_checkpoint(reference: str, cpu_group: dist.ProcessGroup) -> Checkpoint:
    """`RUN@STEP`, or the newest of `RUN`, which is another run than this one."""
    try:
        (run, step), mistake = RunFolder.locate_step(reference), None
    except UserError as error:
        mistake = error
    raise_together(mistake, cpu_group)
    require_the_same({"the step that is named": RunFolder.named(reference)[1]}, cpu_group, SAME_FILES)
    return _named_step(run, from_all_ranks(step, cpu_group)[0], cpu_group)


def _newest_whole(start: Start, cpu_group: dist.ProcessGroup) -> Checkpoint:
    """A run does the steps after it again, so its damaged checkpoints make way for new ones."""
    damaged: list[tuple[int, str]] = []
    for step in reversed(start.saved_steps):
        found = _verified(start.run, step, cpu_group)
        if isinstance(found, Checkpoint):
            if cpu_group.rank() == 0:
                for bad_step, message in damaged:
                    log.warn(f"{message} It is now {set_aside(start.run, bad_step).name}. Using step {step} instead.")
            return found
        damaged.append((step, found))
    raise UserError(f"{damaged[0][1]} No earlier one is whole. Restore it from a backup, or give another run_dir.")


def _of_primus(config: Config, start: Start, cpu_group: dist.ProcessGroup) -> Checkpoint:
    """Each rank maps the files, and later reads its own share from them."""
    step, mistake = from_all_ranks(start.step, cpu_group)[0], None
    with_optimizer = not config.declines_optimizer_state
    try:
        checkpoint = PrimusCheckpoint(start.run, step, config.provenance.layers, with_optimizer)
        checkpoint.verify(cpu_group.rank(), cpu_group.size())
    except UserError as error:
        mistake = error
    raise_together(mistake, cpu_group)
    require_the_same({f"the checkpoint of step {step}": checkpoint.manifest.digest}, cpu_group, SAME_FILES)
    return checkpoint


def open_checkpoint_of(config: Config, cpu_group: dist.ProcessGroup) -> Checkpoint | None:
    """The checkpoint of the config's start, verified. Its step may differ from the one that was found before."""
    start = config.start
    if not start:
        return None
    if start.kind == "resume":
        return _newest_whole(start, cpu_group)
    named_step = RunFolder.named(config[f"checkpoint.{start.kind}"])[1]
    require_the_same({"the step that is named": named_step}, cpu_group, SAME_FILES)
    if start.reads_primus_files:
        return _of_primus(config, start, cpu_group)
    # The source may be saving meanwhile, so one rank's step holds for all.
    return _named_step(start.run, from_all_ranks(start.step, cpu_group)[0], cpu_group)


def read_progress(checkpoint: Checkpoint, config: Config, due: list[str], cpu_group: dist.ProcessGroup) -> Progress:
    """As the leading rank finds it. `due` are the beginnings of the metrics' names that the step must have."""
    step, metrics = checkpoint.step, checkpoint.run.metrics_file
    own = list(metrics.read(step - steps_remembered(config.training), step)) if cpu_group.rank() == 0 else []
    recent = from_all_ranks(own, cpu_group)[0]
    if recent and recent[-1]["step"] == step:
        is_whole = all(any(name.startswith(prefix) for name in recent[-1]) for prefix in due)
        return Progress(step, recent, None if is_whole else recent[-1])
    saved = checkpoint.manifest.record
    return Progress(step, [*recent, saved], saved) if saved else Progress(step, recent)
