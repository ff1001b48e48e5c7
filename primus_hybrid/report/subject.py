"""What the folders on a command line are: runs, sweeps or ladders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid import log
from primus_hybrid.bucket import is_url
from primus_hybrid.report.study import Study
from primus_hybrid.report.sweep import sweep_folders, sweep_study
from primus_hybrid.run import RunFolder
from primus_hybrid.run.ladder import LadderRecord


@dataclass(frozen=True)
class Subject:
    runs: list[str]
    study: Study | None = None


def _with_steps(folders: Sequence[Path]) -> list[str]:
    return [str(folder) for folder in folders if RunFolder(folder).metrics_file.last()]


def _read(name: str) -> Subject:
    if is_url(name):
        return Subject([name])
    folder = Path(name).expanduser()
    if record := LadderRecord.read(folder):
        from primus_hybrid.report.ladder import ladder_study  # Only this needs SciPy.

        names = [*record.stable_runs, *(rung.name for rung in (*record.rungs, record.experiment))]
        return Subject(_with_steps([folder / run for run in names]), ladder_study(folder, record))
    if folders := sweep_folders(folder):
        return Subject(_with_steps(folders), sweep_study(folder))
    return Subject([name])


def read_subject(names: Sequence[str]) -> Subject:
    """Among other folders, a sweep's or a ladder's stands for its runs."""
    subjects = [_read(name) for name in names]
    if len(subjects) == 1:
        return subjects[0]
    for name, subject in zip(names, subjects, strict=True):
        if subject.study:
            log.note(f"{name} adds only its runs. Give it alone for its {subject.study.title.lower()}'s results.")
    return Subject([run for subject in subjects for run in subject.runs])
