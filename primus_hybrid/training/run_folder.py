"""A run's folder: who may write to it, and what it holds when training starts."""

import contextlib
import errno
import fcntl
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from primus_hybrid.checkpoint.folder import Manifest, remove_unfinished, saved_steps, step_folder, write_atomically
from primus_hybrid.config import Config, config_yaml
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.simulation import is_simulated

LOCK_GRACE_SECONDS = 3
"""The ranks of a job that was just killed need a moment to go."""


def _refuse_a_real_run(run_dir: Path) -> None:
    """A simulation would replace its figures with zeros, and prune its checkpoints in favour of empty ones."""
    metrics = run_dir / "metrics.jsonl"
    logged = metrics.exists() and any(b'"simulated": true' not in line for line in metrics.read_bytes().splitlines())
    saved = any(not Manifest.read(step_folder(run_dir, step)).simulated for step in saved_steps(run_dir))
    if saved or logged:
        raise UserError(f"{run_dir} holds a real run, which a simulated one would spoil. Give another run_dir.")


@contextlib.contextmanager
def claim(run_dir: Path) -> Iterator[None]:
    """Tries the folder, and holds it against other jobs. The hold ends with the process, however that ends."""
    if is_simulated():
        _refuse_a_real_run(run_dir)
    if not (run_dir / "metrics.jsonl").exists() and not saved_steps(run_dir):
        for name in ("config.yaml", "tokenizer"):
            if (run_dir / name).exists():
                raise UserError(f"run_dir {run_dir} holds a {name} that the run would replace. Give another run_dir.")
    try:
        (run_dir / "checkpoints").mkdir(parents=True, exist_ok=True)
        probe = run_dir / "checkpoints" / ".probe"
        probe.write_bytes(b"\0")
        probe.unlink(missing_ok=True)
        lock = (run_dir / ".lock").open("a")
    except OSError as error:
        raise UserError(f"Cannot write to run_dir {run_dir}: {error.strerror}. Mend that, or give another.") from None
    with lock:
        deadline = time.monotonic() + LOCK_GRACE_SECONDS
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UserError(f"Another job is using {run_dir}. Stop it, or give another run_dir.") from None
                time.sleep(0.1)
            except OSError as error:
                # Lustre without its flock option. Better to train unguarded than not at all.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                print(f"note: {run_dir} is on a file system without locks, so a second job on it would go unnoticed.")
                break
        yield


def _lines_up_to(path: Path, step: int) -> str:
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        # A kill may have cut the last line short.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if json.loads(line)["step"] <= step:
                kept.append(line.decode() + "\n")
    return "".join(kept)


def begin(config: Config, tokenizer: Tokenizer | None, step: int) -> None:
    """Makes the folder that of a run which has done exactly `step` steps."""
    run_dir = Path(config.checkpoint.run_dir)
    remove_unfinished(run_dir)
    # First, because this file is what marks the folder as a run's.
    write_atomically(run_dir / "metrics.jsonl", _lines_up_to(run_dir / "metrics.jsonl", step))
    if step == 0:
        shutil.rmtree(run_dir / "tokenizer", ignore_errors=True)
        if tokenizer:
            tokenizer.save(run_dir / "tokenizer")
    write_atomically(run_dir / "config.yaml", config_yaml(config))
