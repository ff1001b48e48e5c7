"""Slurm batch scripts. A run's starts one launcher per node, and requeues the job until the run is done."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.errors import JOB_ID, UserError
from primus_hybrid.launch.container import Container
from primus_hybrid.run import RunFolder

_MEETING_PLACE = """
cd {folder} || exit 1
MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export MASTER_ADDR MASTER_PORT="${{MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}}"
"""
_TOPOLOGY = """export NNODES="$SLURM_JOB_NUM_NODES" GPUS_PER_NODE={gpus} {job_id}="slurm-$SLURM_JOB_ID"
unset NODE_RANK  # Each launcher takes its own from Slurm.
export SLURM_EXPORT_ENV=ALL  # srun passes all this on, even under sbatch --export=NONE.
"""
_SETUP = """
# The commands of --setup.
trap 'echo "error: --setup failed with status $? at: $BASH_COMMAND" >&2; exit 1' ERR
{commands}
trap - ERR
set +eu
cd {folder} || exit 1
"""
_TURN = Path(__file__).with_name("slurm_turn.sh")


@dataclass(frozen=True)
class QueuedRun:
    folder: RunFolder
    gpus_per_node: int
    config_file: Path
    spare_config: str = ""
    """That file's text, for a run that can go on after its folder is lost."""
    arguments: Sequence[str] = ()
    """Its own part of the job's command."""
    last_step: int = 0


def _directive(option: str) -> str:
    match = re.fullmatch(r"(--[a-z-]+)(?:=([^\x00-\x1f]+))?", option)
    if not match:
        raise UserError(f"{option!r} cannot stand in a batch script. Write --name=value, with no line break.")
    name, value = match.groups()
    # sbatch reads these lines by its own rules, and expands nothing.
    if value and not re.fullmatch(r"[\w%@:,./+-]+", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}" + (f"={value}" if value else "")


def _preamble(options: Sequence[str]) -> str:
    """The start of any job of ours. `options` are sbatch's, each as `--name=value` or `--name`. A later one wins."""
    whole_nodes = ["--ntasks-per-node=1", "--exclusive"]
    # --exclusive gives no memory beyond the cluster's default, and sbatch refuses two ways of asking for it.
    if not any(re.match(r"--mem(-per-[cg]pu)?=", option) for option in options):
        whole_nodes.append("--mem=0")
    lines = ["#!/bin/bash", *map(_directive, (*whole_nodes, *options))]
    return "\n".join(lines) + "\n" + _MEETING_PLACE.format(folder=shlex.quote(str(Path.cwd())))


def log_pattern(folder: Path) -> str:
    """The value of sbatch's `--output` for a log in the folder. A requeued job keeps its id, and so its log."""
    if re.search(r"[\\\x00-\x1f]", str(folder)):
        raise UserError(f"Slurm cannot open a log in {str(folder)!r}. Use another folder, or --sbatch output=FILE.")
    return str(folder).replace("%", "%%") + "/slurm-%j.log"


def _prologue(setup: Sequence[str]) -> str:
    commands = []
    for text in setup:
        check = subprocess.run(["bash", "-n"], input=text, capture_output=True, text=True)
        # Also a warning: a here-document with no end would swallow the rest of the script.
        if check.stderr or text.endswith("\\"):
            cause = check.stderr.partition("\n")[0].removeprefix("bash: ") or "it ends with a backslash"
            raise UserError(f"--setup {text!r} is not whole shell code: {cause}. Correct it.")
        commands.append(text)
    return _SETUP.format(commands="\n".join(commands), folder=shlex.quote(str(Path.cwd()))) if commands else ""


def _turn_variables(run: QueuedRun, is_last: bool) -> str:
    files = {
        "run_dir": run.folder.path,
        "config_file": run.config_file,
        "requeue_file": run.folder.requeue_file,
        "last_save_file": run.folder.last_save_file,
        "bad_nodes_file": run.folder.bad_nodes_file,
    }
    values = {name: str(path.absolute()) for name, path in files.items()} | {"spare_config": run.spare_config}
    values["last_checkpoint"] = "" if is_last else str(run.folder.step_folder(run.last_step).absolute())
    return "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items())


def batch_script(
    command: Sequence[str],
    options: Sequence[str],
    runs: Sequence[QueuedRun] = (),
    setup: Sequence[str] = (),
    container: Container | None = None,
) -> str:
    """Runs the command on the first node or, for each of the `runs` in turn, on every node.

    `setup` is shell code for the first node, outside the container. All else stays text.
    """
    if not runs:
        return f"{_preamble(options)}exec {shlex.join(command)}\n"
    parts = [
        _preamble(["--requeue", "--open-mode=append", *options]),
        _TOPOLOGY.format(gpus=runs[0].gpus_per_node, job_id=JOB_ID),
    ]
    parts += [container.exports(), _prologue(setup), container.preparation()] if container else [_prologue(setup)]
    parts += ["\n", _TURN.read_text("utf-8")]
    entry = f"{container.entry()} \\\n    " if container else ""
    for run in runs:
        words = shlex.join([*command, *run.arguments])
        parts += ["\n", _turn_variables(run, is_last=run is runs[-1]), f"take_turn {entry}{words}\n"]
    return "".join(parts)
