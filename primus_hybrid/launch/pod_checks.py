"""What is refused before a manifest is written, on a machine that may lack the pods' volumes."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid import log
from primus_hybrid.bucket import is_url
from primus_hybrid.config import Config
from primus_hybrid.config.layers import Layers
from primus_hybrid.data.blend import PYDOC, leads_to_data, name_and_path
from primus_hybrid.errors import UserError
from primus_hybrid.launch.kubernetes import Volume, volume_of
from primus_hybrid.launch.prepare import AssumedMachine, prepare_run
from primus_hybrid.launch.submission import ONLY_THERE, data_paths, refuse_synthetic_tokens, refuse_what_cannot_fit
from primus_hybrid.planning.machine import environment_of, exports_of


@dataclass(frozen=True)
class PodFiles:
    folder: Path | None
    """Where the pods start, unless the image decides."""
    volumes: Sequence[Volume]

    def volume_of(self, path: str) -> Volume | None:
        return volume_of((self.folder or Path()) / os.path.expanduser(path), self.volumes)

    def is_out_of_sight(self, path: str) -> bool:
        """Whether the path is on a volume that this machine lacks."""
        volume = None if is_url(path) else self.volume_of(path)
        return bool(volume and not volume.path.is_dir())


@contextlib.contextmanager
def _in_the_pods_folder(folder: Path | None) -> Iterator[None]:
    """So that no run or corpus in the current folder is taken for one of the pods'."""
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(folder if folder and folder.is_dir() else empty):
        yield


def _refuse_a_start_out_of_sight(layers: Layers, files: PodFiles) -> None:
    for key in ("load", "branch"):
        run = layers.values.get(f"checkpoint.{key}")
        if isinstance(run, str) and files.is_out_of_sight(run):
            raise UserError(
                f"The config takes its model from {key}={run}, whose volume is not mounted here. "
                "Write the manifest where it is, or give the run's URL in a bucket."
            )


def _refuse_a_folder_that_dies(config: Config, nodes: int, files: PodFiles) -> None:
    run_dir = config.checkpoint.run_dir
    volume = files.volume_of(run_dir)
    if volume and volume.read_only:
        raise UserError(f"run_dir {run_dir} is on {volume.claim}, which is mounted read-only. Give another run_dir.")
    if not volume and nodes > 1:
        raise UserError(f"run_dir {run_dir} is on no --volume, so the nodes would not share it. Put it on one.")
    if not volume and not config.checkpoint.remote_run_dir:
        raise UserError(
            f"run_dir {run_dir} is on no --volume, so it would be lost with its pod. "
            "Put it on one, or give remote_run_dir=s3://BUCKET/RUN."
        )


def _refuse_an_early_exit(config: Config) -> None:
    for key in ("exit_interval", "exit_duration_in_mins"):
        if getattr(config.training, key):
            raise UserError(f"{key} would complete the Job with its run unfinished. Give {key}=null.")


def _refuse_missing_files(config: Config, files: PodFiles) -> None:
    paths = [name_and_path(word)[1] for word in data_paths(config)]
    if config.data.tokenizer_model.startswith(("/", ".")) and not (config.start or config.data.mock_data):
        paths.append(config.data.tokenizer_model)
    unchecked = []
    for path in paths:
        if path == PYDOC:
            continue
        # The credentials for a bucket may be in the pods' Secret alone.
        if is_url(path) or files.is_out_of_sight(path):
            unchecked.append(path)
        elif not files.volume_of(path):
            raise UserError(f"{path} is on no --volume, so the pods would not find it. {ONLY_THERE}")
        elif not leads_to_data(path):
            raise UserError(f"There is nothing at {path}. {ONLY_THERE}")
    if unchecked:
        others = f" and {len(unchecked) - 1} more" if unchecked[1:] else ""
        log.note(f"Only the pods will check {unchecked[0]}{others}.")


def _refuse_missing_variables(config: Config, variables: Mapping[str, str]) -> None:
    """The pods inherit nothing from this shell."""
    ours = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        exports_of(config)
        environment_of(config)
    except UserError as error:
        raise UserError(f"{error} The pods have only what --env, --secret and the image set. {ONLY_THERE}") from None
    finally:
        os.environ.clear()
        os.environ.update(ours)


def prepare_for_pods(
    layers: Layers, nodes: int, gpus: int, files: PodFiles, variables: Mapping[str, str] | None, force: bool
) -> Config:
    """The config as the pods will have it. `variables` are all of theirs, or None if a Secret adds unknown ones."""
    _refuse_a_start_out_of_sight(layers, files)
    with _in_the_pods_folder(files.folder):
        config = prepare_run(layers, AssumedMachine(lambda config: nodes * gpus)).config
        _refuse_a_folder_that_dies(config, nodes, files)
        _refuse_an_early_exit(config)
        if not force:
            refuse_synthetic_tokens(config)
            _refuse_missing_files(config, files)
            refuse_what_cannot_fit(config, nodes * gpus)
            if variables is not None:
                _refuse_missing_variables(config, variables)
    return config
