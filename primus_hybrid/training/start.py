"""Where a launch starts from: nothing, its own checkpoint, a step of another run, or another run's weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch.distributed as dist

from primus_hybrid.checkpoint import Checkpoint
from primus_hybrid.config import Config
from primus_hybrid.errors import UserError
from primus_hybrid.run import Record, RunFolder
from primus_hybrid.run.checkpoints import DamagedCheckpoint, set_aside
from primus_hybrid.training.agreement import from_all_ranks, raise_together, require_the_same
from primus_hybrid.training.guard import steps_remembered
from primus_hybrid.training.resume import unsuited_state

SAME_FILES = "All nodes must see the same checkpoint."


@dataclass
class Start:
    kind: Literal["new", "resume", "branch", "load"]
    checkpoint: Checkpoint | None = None
    recent: list[Record] = field(default_factory=list)
    """The records of the last steps."""
    unlogged: Record | None = None
    """The checkpoint's own record, if its line, its validation or its evaluation is still to come."""

    @property
    def done(self) -> int:
        return self.checkpoint.step if self.checkpoint and self.kind != "load" else 0

    @property
    def trained(self) -> Config:
        """The config under which the checkpoint's step ran."""
        assert self.checkpoint
        saved = self.checkpoint.config
        trained = Config.of(saved.values() | self.checkpoint.manifest.settings)
        trained.provenance = saved.provenance
        return trained

    @property
    def origins(self) -> list[str]:
        if not self.checkpoint:
            return []
        return self.checkpoint.history if self.kind == "load" else self.checkpoint.origins

    def takes_state(self, config: Config) -> bool:
        """Whether the optimizer's state comes along with the weights."""
        if self.checkpoint is None or self.checkpoint.manifest.optimizer_steps is None:
            return False
        is_declined = self.kind == "load" and config.checkpoint.no_load_optim
        return not (is_declined or unsuited_state(self.trained, config))

    def described(self, config: Config) -> str:
        state = "weights and optimizer" if self.takes_state(config) else "weights"
        return {
            "new": "new",
            "resume": f"resuming after step {self.done}",
            "branch": f"a branch of {self.checkpoint}",
            "load": f"new, from the {state} of {self.checkpoint}",
        }[self.kind]


def _verified(run: RunFolder, step: int, cpu_group: dist.ProcessGroup) -> Checkpoint | str:
    """The checkpoint, or what is wrong with it. The ranks share the work of verifying and listing its files."""
    require_the_same(
        {f"whether {run.step_folder(step).name} is there": run.step_folder(step).is_dir()}, cpu_group, SAME_FILES
    )
    try:
        checkpoint, own = Checkpoint(run, step), ""
        checkpoint.manifest.verify(checkpoint.folder, cpu_group.rank(), cpu_group.size())
    except DamagedCheckpoint as error:
        own = str(error)
    if damage := next(filter(None, from_all_ranks(own, cpu_group)), None):
        return damage
    require_the_same({f"the checkpoint of step {step}": checkpoint.manifest.digest}, cpu_group, SAME_FILES)
    shares = from_all_ranks(checkpoint.contents(cpu_group.rank(), cpu_group.size()), cpu_group)
    checkpoint.use_contents(stored for share in shares for stored in share)
    return checkpoint


def named_checkpoint(reference: str, cpu_group: dist.ProcessGroup) -> Checkpoint:
    """`RUN@STEP`, or the newest of `RUN`, which is another run than this one."""
    try:
        (run, step), mistake = RunFolder.locate_step(reference), None
    except UserError as error:
        mistake = error
    raise_together(mistake, cpu_group)
    require_the_same({"the step that is named": RunFolder.parse(reference)[1]}, cpu_group, SAME_FILES)
    # The source may be saving meanwhile, so one rank's step holds for all.
    step = from_all_ranks(step, cpu_group)[0]
    found = _verified(run, step, cpu_group)
    if not isinstance(found, Checkpoint):
        raise UserError(f"{found} {run.way_past(step)}")
    return found


def _newest_whole(run: RunFolder, cpu_group: dist.ProcessGroup, say: Callable[[str], None]) -> Checkpoint:
    """A run does the steps after it again, so its damaged checkpoints make way for new ones."""
    damaged: list[tuple[int, str]] = []
    for step in from_all_ranks(run.saved_steps()[::-1], cpu_group)[0]:
        if isinstance(found := _verified(run, step, cpu_group), Checkpoint):
            for bad_step, message in damaged:
                moved = f" It is now {set_aside(run, bad_step).name}." if cpu_group.rank() == 0 else ""
                say(f"warning: {message}{moved} Using step {step} instead.")
            return found
        damaged.append((step, found))
    raise UserError(f"{damaged[0][1]} No earlier one is whole. Restore it from a backup, or give another run_dir.")


def find_start(config: Config, cpu_group: dist.ProcessGroup, say: Callable[[str], None]) -> Start:
    settings = config.checkpoint
    if config.run.saved_steps():
        return Start("resume", _newest_whole(config.run, cpu_group, say))
    if source := settings.branch or settings.load:
        return Start("branch" if settings.branch else "load", named_checkpoint(source, cpu_group))
    return Start("new")


def recall_records(start: Start, config: Config, due: list[str], cpu_group: dist.ProcessGroup) -> None:
    """Fills in `recent` and `unlogged`, as the leading rank finds them. `due` begin the step's metrics' names."""
    if not (start.checkpoint and (done := start.done)):
        return
    metrics = start.checkpoint.run.metrics_file
    own = list(metrics.read(done - steps_remembered(config.training), done)) if cpu_group.rank() == 0 else []
    start.recent = from_all_ranks(own, cpu_group)[0]
    if start.recent and start.recent[-1]["step"] == done:
        if not all(any(name.startswith(prefix) for name in start.recent[-1]) for prefix in due):
            start.unlogged = start.recent[-1]
    elif saved := start.checkpoint.manifest.record:
        start.recent.append(saved)
        start.unlogged = saved
