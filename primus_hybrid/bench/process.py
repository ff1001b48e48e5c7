"""Running one measurement in a child process, so that a crash, a hang or a full GPU ends that measurement only."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from primus_hybrid.launch.children import child_command
from primus_hybrid.run import RunFolder


class Failure(Exception):
    """A measurement that gave no result. The message is the reason, in a line."""


class Refused(Failure):
    """A command that ended with the exit status of a user's mistake."""


class Simulated(Failure):
    """A measurement that ran to its end on the stand-in driver, where no value and no time means anything."""


def _cause(output: str) -> str:
    """The command's own error, or else its last line. On a GPU, torch's warnings about its exit follow either."""
    lines = [line for line in output.splitlines() if line.strip() and not re.search(r"\[W\d{3,4} [\d:.]+ ", line)]
    errors = [index for index, line in enumerate(lines) if line.startswith("error: ")]
    return " ".join(lines[errors[-1] if errors else -1 :])[:400]


def _append(log: Path, text: str) -> None:
    """In one write, so that children which run side by side do not mix their lines."""
    with log.open("ab", buffering=0) as file:
        file.write(text.encode(errors="replace"))


@dataclass(frozen=True)
class Children:
    """How child processes are run."""

    logs: Path
    """Keeps the output of each child that fails."""
    deadline: float = float("inf")
    """On `time.monotonic`'s clock."""
    environment: Mapping[str, str] = field(default_factory=dict)
    log_name: str | None = None
    """A file in `logs` that gathers the output of every child instead, whether it fails or not."""
    launcher: Sequence[str] = ()
    """The words before each command, such as a debugger's."""

    def within(self, seconds: float) -> "Children":
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))

    def with_variables(self, **variables: str) -> "Children":
        return replace(self, environment={**self.environment, **variables})

    def _output_file(self) -> IO[str]:
        """With a log, it lies beside that, so that a running child's output is there even if we are killed."""
        if not self.log_name:
            return tempfile.TemporaryFile("w+", errors="replace")
        self.logs.mkdir(parents=True, exist_ok=True)
        return tempfile.NamedTemporaryFile("w+", errors="replace", dir=self.logs, prefix="running-", suffix=".log")

    def _keep_failure(self, text: str) -> str:
        self.logs.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self.logs, prefix="failed-", suffix=".log", delete=False) as log:
            log.write(text)
        return log.name

    def run(self, command: Sequence[str]) -> None:
        began, command = time.monotonic(), [*self.launcher, *command]
        seconds = min(self.deadline - began, 1e6)
        if seconds <= 0:
            raise Failure("no time was left to start")
        log = self.logs / self.log_name if self.log_name else None
        with self._output_file() as output, contextlib.ExitStack() as running:
            environment = {**os.environ, "PYTHONUNBUFFERED": "1", **self.environment}
            process = running.enter_context(child_command(command, stdout=output, stderr=output, env=environment))
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                running.close()
                output.seek(0)
                text = output.read()
                if log:
                    ending = f"exit status {process.returncode} after {time.monotonic() - began:.0f} s"
                    _append(log, f"$ {shlex.join(command)}\n{text}[{ending}]\n\n")
        if status == 0:
            return
        cause = _cause(text) or f"exit status {status}"
        if status is None or status < 0:
            cause = f"stopped after {seconds:.0f} s" if status is None else f"killed by signal {-status}"
        raise (Refused if status == 2 else Failure)(f"{cause} (output in {log or self._keep_failure(text)})")

    def call(self, task: str, **arguments: Any) -> Any:
        """The result of one of `worker.TASKS`. Arguments and result travel as JSON."""
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder) / "result.json"
            self.run([sys.executable, "-m", "primus_hybrid.bench.worker", task, json.dumps(arguments), str(result)])
            return json.loads(result.read_text())


def train_command(words: Sequence[str], devices: int, nodes: int) -> list[str]:
    command = [sys.executable, "-m", "primus_hybrid", "train", "--nproc", str(devices), *words]
    if nodes == 1:
        return ["env", "NNODES=1", "NODE_RANK=0", *command]
    on_each_node = f'NNODES={nodes} NODE_RANK="$SLURM_NODEID" exec "$@"'
    return ["srun", f"--nodes={nodes}", "--ntasks-per-node=1", "sh", "-c", on_each_node, "sh", *command]


@contextlib.contextmanager
def trial(children: Children, words: Sequence[str], devices: int, nodes: int = 1) -> Iterator[RunFolder]:
    """Gives the folder of `train WORDS` once that has ended, or raises `Failure`."""
    # Several nodes need a folder that all of them see.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=Path.cwd() if nodes > 1 else None) as folder:
        run = RunFolder(Path(folder) / "run")
        children.run(train_command([*words, f"run_dir={run}"], devices, nodes))
        yield run
