"""Making a run's folder ready for a launch, without losing what earlier launches left there."""

import itertools
import shutil
from collections.abc import Callable

from primus_hybrid.config import Config, config_yaml, read_run_config
from primus_hybrid.config.changes import changes_between
from primus_hybrid.data.tokenizer import FILES, Tokenizer
from primus_hybrid.data.tokenizer.loading import run_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import Manifest, remove_unfinished
from primus_hybrid.run.files import UNFINISHED, write_atomically
from primus_hybrid.simulation import is_simulated
from primus_hybrid.training.start import Start


def _has_saved(run: RunFolder) -> bool:
    """Format 1 left no note of its saves, but its metrics show whether it went past one."""
    if run.last_save_file.exists():
        return True
    if not (run.has_own_config() and (last := run.metrics_file.last())):
        return False
    saved, step = read_run_config(run), last["step"]
    if b"\norigin:" in run.config_file.read_bytes() or any(run.checkpoints_folder.glob(f"*{UNFINISHED}")):
        return False
    ends = step == saved.training.train_iters or step % (saved.training.exit_interval or step + 1) == 0
    return saved.checkpoint.save_checkpoints and (ends or step >= saved.checkpoint.save_interval)


def refuse_to_spoil(run: RunFolder) -> None:
    steps = run.saved_steps()
    if not steps and _has_saved(run):
        raise UserError(
            f"{run} holds a run whose checkpoints are gone, and starting would replace its config and metrics. Put "
            f"them back into {run.checkpoints_folder}, or give another run_dir."
        )
    # A simulation would replace a real run's figures with zeros, and prune its checkpoints in favour of empty ones.
    if is_simulated() and (
        any(not Manifest.read(run.step_folder(step)).simulated for step in steps)
        or any(not record.get("simulated") for record in run.metrics_file.read())
    ):
        raise UserError(f"{run} holds a real run, which a simulated one would spoil. Give another run_dir.")


def _set_attempt_aside(run: RunFolder, say: Callable[[str], None]) -> None:
    """An earlier launch that ended before its first checkpoint."""
    if run.metrics_file.size:
        places = (run.path / "earlier_attempts" / str(number) for number in itertools.count(1))
        aside = RunFolder(next(place for place in places if not place.exists()))
        aside.path.mkdir(parents=True)
        aside.config_file.write_bytes(run.config_file.read_bytes())
        shutil.copyfile(run.metrics_file.path, aside.metrics_file.path)
        say(f"note: An earlier launch saved no checkpoint. Its config and metrics are now in {aside}.")
    for step in run.config_changes():
        run.earlier_config_file(step).unlink()
    for name in FILES:
        (run.tokenizer_folder / name).unlink(missing_ok=True)
    if run.tokenizer_folder.is_dir() and not any(run.tokenizer_folder.iterdir()):
        run.tokenizer_folder.rmdir()


def _keep_config(source: RunFolder, step: int, run: RunFolder, trained: Config | None = None) -> None:
    """`trained` is what the step's checkpoint says, and replaces a file that has been edited since."""
    is_edited = trained and changes_between(read_run_config(source, step), trained)
    text = config_yaml(trained) if trained and is_edited else source.config_file_of(step).read_text("utf-8-sig")
    (kept := run.earlier_config_file(step)).parent.mkdir(exist_ok=True)
    write_atomically(kept, text)


def _update_tokenizer(run: RunFolder, tokenizer: Tokenizer) -> None:
    """A resume can find more tokens that end a turn, and exports take them from the run's copy."""
    saved = run_tokenizer(run).files()
    for name, text in tokenizer.files().items():
        if text != saved.get(name):
            write_atomically(run.tokenizer_folder / name, text)


def begin(
    run: RunFolder, config: Config, tokenizer: Tokenizer | None, start: Start, say: Callable[[str], None]
) -> None:
    """Makes the folder that of a run which has done exactly the steps of `start`."""
    text, done = config_yaml(config), start.done
    remove_unfinished(run)
    run.requeue_file.unlink(missing_ok=True)
    if start.kind == "resume":
        if changed := bool(changes_between(start.trained, config)):
            _keep_config(run, done, run, start.trained)
        write_atomically(run.config_file, text)
        for step in run.config_changes():
            if step >= done + changed:
                run.earlier_config_file(step).unlink()
        if tokenizer and run.tokenizer_folder.is_dir():
            _update_tokenizer(run, tokenizer)
    else:
        _set_attempt_aside(run, say)
        # First, because these two files are what marks the folder as a run's.
        run.metrics_file.cut_after(0)
        write_atomically(run.config_file, text)
        if tokenizer:
            tokenizer.save(run.tokenizer_folder)
        if start.kind == "branch" and start.checkpoint:
            parent = start.checkpoint.run
            for step in [step for step in parent.config_changes() if step < done]:
                _keep_config(parent, step, run)
            _keep_config(parent, done, run, start.trained)
            run.metrics_file.copy_from(parent.metrics_file, done)
    run.metrics_file.cut_after(done - bool(start.unlogged))


def write_account(run: RunFolder, lines: list[str]) -> None:
    heading = "The data of this run's latest launch.\n\n"
    if lines and (not run.data_file.exists() or run.data_file.read_bytes().startswith(heading.encode())):
        run.data_file.write_text(heading + "\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
