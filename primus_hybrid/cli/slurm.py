"""Write a Slurm batch script for a run, and submit it if asked.

The job requeues itself at its time limit, and after a pre-emption or a failure, until the run is done. This command
makes the run folder and freezes the config there. The log is slurm-JOBID.log beside it, or in the current folder
for a run with a remote_run_dir. With -m, each run gets a job.

    primus-cli slurm --config ling_3_flash_BF16-pretrain.yaml --nodes 8 --out job.sh train_data_path=data/web
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from primus_hybrid import log
from primus_hybrid.cli.options import (
    add_config,
    add_job_output,
    add_job_size,
    add_multirun,
    positive,
    refuse_to_replace,
)
from primus_hybrid.errors import RunError, UserError

if TYPE_CHECKING:
    from primus_hybrid.config import Config
    from primus_hybrid.config.sweep import Combination


@dataclass(frozen=True)
class PreparedJob:
    """Nothing of it is written yet."""

    frozen: dict[Path, str]
    """The text of each run's config, by its file."""
    script: str
    out: Path | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_multirun(parser)
    add_job_arguments(parser)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_size(parser)
    parser.add_argument("--time", default="24:00:00", help="time limit of one turn in the queue (default: 24:00:00)")
    parser.add_argument("--partition", "-p", help="default: the cluster's")
    parser.add_argument("--account", help="default: yours")
    parser.add_argument("--job-name", help="default: the run folder's name")
    parser.add_argument(
        "--warn-seconds", type=positive, default=600, metavar="S", help="time to finish a step and save (default: 600)"
    )
    parser.add_argument("--sbatch", action="append", default=[], metavar="NAME=VALUE", help="any other sbatch option")
    parser.add_argument(
        "--setup", action="append", default=[], metavar="SHELL", help="commands, or a file of them, to run before srun"
    )
    parser.add_argument("--container", metavar="IMAGE", help="train in this image: a registry's name, .sqsh or .sif")
    parser.add_argument(
        "--container-engine",
        choices=["pyxis", "apptainer"],
        help="default: apptainer for a .sif, a folder or a URL, and pyxis otherwise",
    )
    parser.add_argument(
        "--mount", action="append", default=[], metavar="PATH[:INSIDE][:ro]", help="mount this besides the run's files"
    )
    parser.add_argument(
        "--python", metavar="PATH", help="the nodes' Python (default: this one, or the image's python3)"
    )
    add_job_output(parser, "script")
    parser.add_argument("--submit", action="store_true", help="hand the script to sbatch")


def _has_own_log(args: argparse.Namespace) -> bool:
    return any(option.lstrip("-").startswith("output=") for option in args.sbatch)


def _log_folder(config: "Config") -> Path:
    """Slurm may not start a turn whose log has no folder, and a run with a bucket can outlive its own."""
    if config.checkpoint.remote_run_dir and os.access(".", os.W_OK):
        return Path.cwd()
    return config.run.path.absolute()


def _sbatch_options(args: argparse.Namespace, config: "Config") -> list[str]:
    from primus_hybrid.launch.slurm import log_pattern

    run_dir, own = Path(config.checkpoint.run_dir), [f"--{option.lstrip('-')}" for option in args.sbatch]
    options = {
        "job-name": args.job_name or re.sub(r"[^\w.-]", "_", run_dir.name),
        "nodes": args.nodes,
        "gpus-per-node": args.gpus_per_node if config.hardware.profile != "cpu" or config.hardware.detected else None,
        "time": args.time,
        "partition": args.partition,
        "account": args.account,
        "signal": f"B:USR1@{args.warn_seconds}",
        "output": None if _has_own_log(args) else log_pattern(_log_folder(config)),
    }
    return [f"--{name}={value}" for name, value in options.items() if value] + own


def _make(folders: list[Path]) -> None:
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot make {folder}, which the job needs before it starts: {error.strerror}. Give another folder, "
                "or write the script on the cluster."
            ) from None


def _shell_code(setup: str) -> str:
    file = os.path.expanduser(setup)
    if os.path.isfile(file):
        if b"\r\n" in Path(file).read_bytes():
            raise UserError(f"--setup {setup} has Windows line ends, which bash misreads. Save it with LF.")
        return f"source {shlex.quote(os.path.abspath(file))}"
    if re.fullmatch(r"[\w~./-]+\.(ba)?sh", setup):
        raise UserError(f"--setup {setup} names no file. If only the nodes have it, give --setup 'source {setup}'.")
    return setup


def _script(
    args: argparse.Namespace, runs: Sequence["Combination"], configs: Sequence["Config"], frozen: dict[Path, str]
) -> str:
    from primus_hybrid.launch.container import Container, folders_to_write, paths_to_read
    from primus_hybrid.launch.slurm import QueuedRun, batch_script
    from primus_hybrid.launch.submission import train_command

    config = configs[0]
    options, container = _sbatch_options(args, config), None
    python = os.path.expanduser(args.python or (sys.executable if args.container is None else "python3"))
    if args.container is not None:
        folders = list(dict.fromkeys(folder for each in configs for folder in folders_to_write(each)))
        _make(folders)
        paths = [*folders, *paths_to_read(config, python)]
        container = Container.around(config, args.container, args.container_engine, paths, args.mount)
        for path in (container.image, *(mount.partition(":")[0] for mount in container.mounts)):
            if path.startswith("/") and not os.path.exists(path):
                log.note(f"{path} does not exist here. The job fails unless the nodes have it.")
    elif args.container_engine or args.mount:
        raise UserError("--container-engine and --mount belong to --container. Give --container IMAGE too.")
    queued = []
    for run, each, (file, text) in zip(runs, configs, frozen.items(), strict=True):
        arguments = ["--config", str(file.absolute()), *([f"branch={run.branch}"] if run.branch else [])]
        spare = text if each.checkpoint.remote_run_dir else ""
        queued.append(QueuedRun(each.run, args.gpus_per_node, file, spare, arguments, each.training.train_iters or 0))
    command = train_command(config, python, os.environ, args.force)
    return batch_script(command, options, queued, [_shell_code(text) for text in args.setup], container)


def _submit(script: str) -> None:
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Submit from a login node of the cluster.")
    if subprocess.run(["sbatch"], input=script, text=True).returncode:
        raise RunError("sbatch refused the job, for the reason above.")


def prepare_job(args: argparse.Namespace, runs: Sequence["Combination"], name: str) -> PreparedJob:
    """One job that trains the runs in turn. A `name` tells its file from those of other jobs."""
    from primus_hybrid.launch.submission import frozen_config, prepare_for_a_queue

    configs = [prepare_for_a_queue(run.layers, args.nodes * args.gpus_per_node, args.force) for run in runs]
    frozen = dict(map(frozen_config, configs))
    script = _script(args, runs, configs, frozen)
    out = args.out.with_name(f"{args.out.stem}-{name}{args.out.suffix}") if args.out and name else args.out
    refuse_to_replace(out, script, args.overwrite)
    return PreparedJob(frozen, script, out)


def hand_over(args: argparse.Namespace, jobs: Sequence[PreparedJob]) -> None:
    """Freezes the configs, and then writes, prints or submits each script."""
    for job in jobs:
        for file, text in job.frozen.items():
            _make([file.parent])
            file.write_text(text, encoding="utf-8")
        if job.out:
            job.out.write_text(job.script, encoding="utf-8")
            print(f"Wrote {job.out}.", flush=True)
        elif not args.submit:
            print(job.script, end="")
        if args.submit:
            _submit(job.script)


def _runs(args: argparse.Namespace) -> list["Combination"]:
    from primus_hybrid.config.compose import read_layers
    from primus_hybrid.config.sweep import Combination, combinations

    if not args.multirun:
        return [Combination("", read_layers(args.config, args.overrides, args.config_dir))]
    if not (args.out or args.submit):
        raise UserError("-m makes a script for each run. Add --submit, or --out job.sh to write them as job-NAME.sh.")
    return combinations(args.config, args.overrides, args.config_dir)


def run(args: argparse.Namespace) -> None:
    with log.each_once():
        jobs = [prepare_job(args, [run], run.name) for run in _runs(args)]
    hand_over(args, jobs)
