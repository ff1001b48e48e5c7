"""Where everything lies in a run's folder, and what `RUN@STEP` means."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.bucket import Location, is_url
from primus_hybrid.errors import UserError
from primus_hybrid.run.metrics import MetricsFile
from primus_hybrid.run.remote import copy_of, fetch_step, refresh_copy

CONFIG_BEGINS = b"model:\n  preset:"
"""Every config that we write begins so, in every release."""
DAMAGED = ".damaged"
_URL_AND_STEP = re.compile(r"(.*?)(?:@(\d+)|/checkpoints/step_(\d+)/?)?", re.S)


def _numbered(folder: Path, ending: str) -> list[int]:
    names = (re.fullmatch(rf"step_(\d{{8,}}){ending}", path.name) for path in folder.glob("step_*"))
    return sorted(int(name[1]) for name in names if name)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    place: Location | None = None
    """Of a run in a bucket. `path` is then its copy in the cache, which gets a step's tensors only by `fetch`."""

    @classmethod
    def parse(cls, reference: str | Path) -> tuple["RunFolder", int | None]:
        """`RUN`, `RUN@STEP` or the path of one checkpoint, ready to be read."""
        run, step = cls.named(reference)
        if run.place:
            refresh_copy(run.place, run.path)
        return run, step

    @classmethod
    def named(cls, reference: str | Path) -> tuple["RunFolder", int | None]:
        """As `parse`, but only to compare or show it, so no bucket is asked."""
        reference = str(reference)
        if is_url(reference):
            url, at_step, in_folder = _URL_AND_STEP.fullmatch(reference).groups()  # type: ignore[union-attr]
            place, step = Location.parse(url), at_step or in_folder
            return cls(copy_of(place), place), int(step) if step else None
        folder, at, step = reference.rpartition("@")
        if at and step.isdecimal() and not Path(reference).is_dir():
            return cls(Path(folder).expanduser()), int(step)
        path = Path(reference).expanduser()
        if path.parent.name == "checkpoints" and path.name.removeprefix("step_").isdecimal():
            return cls(path.parent.parent), int(path.name.removeprefix("step_"))
        return cls(path), None

    @classmethod
    def locate(cls, reference: str | Path) -> tuple["RunFolder", list[int]]:
        """The run that a reference names, and the saved steps that it may mean, newest first."""
        run, step = cls.parse(reference)
        steps = run.saved_steps()
        if not steps:
            raise UserError(f"{run} holds no checkpoint. Give the folder of a run that has saved one.")
        if step is not None and step not in steps:
            raise UserError(f"{run} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}.")
        return run, steps[::-1] if step is None else [step]

    @classmethod
    def locate_step(cls, reference: str | Path) -> tuple["RunFolder", int]:
        """The one step that a reference means. `RUN` never means an older one because its newest was damaged."""
        run, (step, *_) = cls.locate(reference)
        newest = max([step, *_numbered(run.checkpoints_folder, f"{re.escape(DAMAGED)}_*")])
        if newest > step and cls.named(reference)[1] is None:
            raise UserError(
                f"The newest checkpoint of {run}, of step {newest}, is damaged. {run.recovery_advice(newest)}"
            )
        return run, step

    def recovery_advice(self, damaged_step: int) -> str:
        """The remedy for a command that was given a damaged checkpoint."""
        earlier = [step for step in self.saved_steps() if step < damaged_step]
        if not earlier:
            return "Restore it from a backup."
        return f"Restore it from a backup, or name the step before: {shlex.quote(f'{self}@{earlier[-1]}')}."

    def __str__(self) -> str:
        return str(self.place or self.path)

    def fetch(self, step: int) -> None:
        if self.place:
            fetch_step(self.place, self.path, step)

    def is_same(self, other: "RunFolder") -> bool:
        return self.path.resolve() == other.path.resolve()

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def tokenizer_folder(self) -> Path:
        return self.path / "tokenizer"

    @property
    def data_file(self) -> Path:
        return self.path / "data_sources.txt"

    @property
    def checkpoints_folder(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics_file(self) -> MetricsFile:
        return MetricsFile(self.path / "metrics.jsonl")

    @property
    def last_save_file(self) -> Path:
        """Names the step that was saved last. It stays behind when the checkpoints are moved away."""
        return self.path / ".last-save"

    @property
    def requeue_file(self) -> Path:
        """Is there when the last launch stopped at a limit of its own, and the same command would go on."""
        return self.path / ".requeue"

    @property
    def bad_nodes_file(self) -> Path:
        """A line `HOST<TAB>reason` each time that a node failed or was slow. A Slurm job's next turn avoids them."""
        return self.path / "bad_nodes.txt"

    def note_bad_node(self, host: str, reason: str) -> None:
        with self.bad_nodes_file.open("a", encoding="utf-8") as file:
            file.write(f"{host}\t{reason}\n")

    @property
    def remote_id_file(self) -> Path:
        """Is there once the folder has had a `remote_run_dir`, whose lease knows it by this."""
        return self.path / ".remote-id"

    def attempt_file(self, number: int) -> Path:
        return self.path / "attempts" / f"attempt_{number:06d}.json"

    def step_folder(self, step: int, suffix: str = "") -> Path:
        return self.checkpoints_folder / f"step_{step:08d}{suffix}"

    def saved_steps(self) -> list[int]:
        return _numbered(self.checkpoints_folder, "")

    def earlier_config_file(self, step: int) -> Path:
        """The config that held up to and including this step, if another one held after it."""
        return self.path / "earlier_configs" / f"step_{step:08d}.yaml"

    def config_changes(self) -> list[int]:
        """The steps after which the config changed."""
        return _numbered(self.earlier_config_file(0).parent, r"\.yaml")

    def config_file_of(self, step: int) -> Path:
        """The config under which a step ran, or will run."""
        return next((self.earlier_config_file(end) for end in self.config_changes() if end >= step), self.config_file)

    def has_own_config(self) -> bool:
        if not self.config_file.is_file():
            return False
        with self.config_file.open("rb") as file:
            return file.read(len(CONFIG_BEGINS)) == CONFIG_BEGINS
