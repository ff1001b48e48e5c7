"""Making a run's folder ready for a launch, without losing what earlier launches left there."""

import itertools
import shlex
import shutil

from primus_hybrid import log
from primus_hybrid.config import Config, config_yaml, read_run_config
from primus_hybrid.config.changes import changes_between
from primus_hybrid.config.saved import trained_config
from primus_hybrid.config.schema import Start
from primus_hybrid.data.tokenizer import FILES, Tokenizer
from primus_hybrid.data.tokenizer.loading import run_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.primus_format import holds_checkpoints
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import Manifest, remove_unfinished
from primus_hybrid.run.files import write_atomically
from primus_hybrid.run.ladder import EXPERIMENT_RUN, RECORD_FILE
from primus_hybrid.run.migrate import has_saved
from primus_hybrid.simulation import is_simulated


def _check_for_foreign_files(run: RunFolder) -> None:
    """A config of our form proves nothing alone, because `--dry-run` prints one. A launch leaves its metrics too."""
    if run.has_own_config() and run.metrics_file.path.exists():
        return
    taken = [path for path in (run.config_file, run.tokenizer_folder) if path.exists()]
    if run.metrics_file.size:
        taken.append(run.metrics_file.path)
    if taken:
        raise UserError(f"run_dir {run} holds a {taken[0].name} that the run would replace. Give another run_dir.")


def check_run_dir(config: Config) -> None:
    """Refuses a folder in which this launch would replace something that it cannot make again."""
    run, steps = config.run, config.start.saved_steps if config.start else ()
    if not config.start and holds_checkpoints(run.path) and "checkpoint.branch" not in config.stated:
        raise UserError(
            f"run_dir {run} holds checkpoints of Primus's. To go on from them, give "
            f"{shlex.quote(f'branch={run.checkpoints_folder}')}; to start afresh, another run_dir or branch=null."
        )
    if not steps:
        if (run.path / RECORD_FILE).exists():
            raise UserError(f"run_dir {run} holds a ladder. Give another, such as {run.path / EXPERIMENT_RUN}.")
        _check_for_foreign_files(run)
        if run.has_own_config() and has_saved(run, read_run_config(run).values()):
            raise UserError(
                f"{run} holds a run whose checkpoints are gone, and starting would replace its config and metrics. "
                f"Put them back into {run.checkpoints_folder}, or give another run_dir."
            )
    # A simulation would replace a real run's figures with zeros, and prune its checkpoints in favour of empty ones.
    if is_simulated() and (
        any(not Manifest.read(run.step_folder(step)).simulated for step in steps)
        or any(not record.get("simulated") for record in run.metrics_file.read())
    ):
        raise UserError(f"{run} holds a real run, which a simulated one would spoil. Give another run_dir.")


def _set_attempt_aside(run: RunFolder) -> None:
    """An earlier launch that ended before its first checkpoint."""
    if run.metrics_file.size:
        places = (run.path / "earlier_attempts" / str(number) for number in itertools.count(1))
        aside = RunFolder(next(place for place in places if not place.exists()))
        aside.path.mkdir(parents=True)
        aside.config_file.write_bytes(run.config_file.read_bytes())
        shutil.copyfile(run.metrics_file.path, aside.metrics_file.path)
        log.note(f"An earlier launch saved no checkpoint. Its config and metrics are now in {aside}.")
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
    kept = run.earlier_config_file(step)
    kept.parent.mkdir(exist_ok=True)
    write_atomically(kept, text)


def _update_tokenizer(run: RunFolder, tokenizer: Tokenizer) -> None:
    """A resume can find more tokens that end a turn, and exports take them from the run's copy."""
    saved = run_tokenizer(run).files()
    for name, text in tokenizer.files().items():
        if text != saved.get(name):
            write_atomically(run.tokenizer_folder / name, text)


def _begin_a_resume(config: Config, tokenizer: Tokenizer | None, step: int, trained: Config) -> None:
    run, has_changed = config.run, bool(changes_between(trained, config))
    if has_changed:
        _keep_config(run, step, run, trained)
    write_atomically(run.config_file, config_yaml(config))
    first_undone = step + 1 if has_changed else step
    for change in run.config_changes():
        if change >= first_undone:
            run.earlier_config_file(change).unlink()
    if tokenizer and run.tokenizer_folder.is_dir():
        _update_tokenizer(run, tokenizer)


def _begin_a_new_folder(config: Config, tokenizer: Tokenizer | None) -> None:
    run = config.run
    _set_attempt_aside(run)
    # First, because these two files are what marks the folder as a run's.
    run.metrics_file.cut_after(0)
    write_atomically(run.config_file, config_yaml(config))
    if tokenizer:
        tokenizer.save(run.tokenizer_folder)


def _copy_history(parent: RunFolder, step: int, trained: Config, run: RunFolder) -> None:
    for change in parent.config_changes():
        if change < step:
            _keep_config(parent, change, run)
    _keep_config(parent, step, run, trained)
    run.metrics_file.copy_from(parent.metrics_file, step)


def begin(config: Config, tokenizer: Tokenizer | None, start: Start | None, last_logged: int) -> None:
    """Makes the folder that of a run which has done exactly the steps of `start`."""
    run = config.run
    remove_unfinished(run)
    run.requeue_file.unlink(missing_ok=True)
    if start and start.kind == "resume":
        _begin_a_resume(config, tokenizer, start.step, trained_config(start))
    else:
        _begin_a_new_folder(config, tokenizer)
    if start and start.kind == "branch" and not start.reads_primus_files:
        _copy_history(start.run, start.step, trained_config(start), run)
    run.metrics_file.cut_after(last_logged)


def write_account(run: RunFolder, lines: list[str]) -> None:
    heading = "The data of this run's latest launch.\n\n"
    if lines and (not run.data_file.exists() or run.data_file.read_bytes().startswith(heading.encode())):
        run.data_file.write_text(heading + "\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
