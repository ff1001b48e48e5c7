"""Where Primus keeps a run's checkpoints: `EXPERIMENT/checkpoints/iter_N`, and a file that names the last one."""

import re
from pathlib import Path

from primus_hybrid.errors import UserError
from primus_hybrid.units import some

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"


def _is_iteration(path: Path) -> bool:
    return any(path.glob("mp_rank_*")) or any((path / name).exists() for name in (".metadata", "common.pt"))


def _iterations(path: Path) -> dict[int, Path]:
    names = ((re.fullmatch(r"iter_(\d+)", folder.name), folder) for folder in sorted(path.glob("iter_*")))
    return {int(name[1]): folder for name, folder in names if name}


def _checkpoints_folder(path: Path) -> Path | None:
    places = (path, path / "checkpoints")
    return next((place for place in places if (place / TRACKER).exists() or _iterations(place)), None)


def _last_named(folder: Path) -> str:
    tracker = folder / TRACKER
    return tracker.read_text("utf-8-sig", errors="replace").strip() if tracker.is_file() else ""


def holds_checkpoints(path: Path) -> bool:
    """Whether this is one of the three folders. What it holds may still be damaged."""
    return bool(_checkpoints_folder(path)) or _is_iteration(path)


def holds_weights_only(path: Path) -> bool:
    """Whether its last checkpoint is no step of a run, as those of Primus's converters are. It may be gone."""
    folder = _checkpoints_folder(path)
    if not folder:
        return path.name in (RELEASE, "iter_0000000")
    return _last_named(folder) in (RELEASE, "0")


def find_iteration(path: Path, step: int | None) -> Path:
    """The folder of this step, or of the last one that Primus finished saving."""
    folder = _checkpoints_folder(path)
    if not folder:
        return path
    saved = _iterations(folder)
    if step is None:
        named = _last_named(folder)
        if named != RELEASE and not named.isdecimal():
            raise UserError(
                f"{folder / TRACKER} is missing or names no iteration, so the last whole checkpoint is not known. "
                f"Name one as {path}@STEP. It has {some(list(saved)) or 'none'}."
            )
        step = 0 if named == RELEASE else int(named)
    if not step and (folder / RELEASE).is_dir():
        return folder / RELEASE
    if step not in saved:
        raise UserError(f"{folder} has no checkpoint of iteration {step}. It has {some(list(saved)) or 'none'}.")
    return saved[step]
