"""Training on the stand-in driver, through `tools/simulate_gpu`."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from support import ROOT, Result

from primus_hybrid import load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.planning.machine import profile_budget
from primus_hybrid.planning.plan import make_plan
from primus_hybrid.planning.vocabulary import with_expected_vocabulary

MARKS = [pytest.mark.slow, pytest.mark.simulated]
TOOL = [sys.executable, ROOT / "tools/simulate_gpu"]
TINY = ["quickstart", "precision=bf16", "mock_data=true", "seq_length=128", "micro_batch_size=2"]
STEP_WAITS = {"step.train": 1, "trainer._step": 1}
"""For the loss and the gradient's norm, and for the clock. Both come after the backward pass."""
ROUTING_WAIT, PIPELINE_WAIT = "token_dispatcher._maybe_dtoh_and_synchronize", "p2p_communication._communicate"


def environment(*packages):
    """Without what conftest.py sets for the CPU's sake."""
    variables = {name: value for name, value in os.environ.items() if name != "TORCHDYNAMO_DISABLE"}
    return variables | {"PYTHONPATH": os.pathsep.join(map(str, [*packages, ROOT]))}


def simulate(*words, packages=(), **options):
    command = [*TOOL, *map(str, words)]
    done = subprocess.run(command, env=environment(*packages), capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def read_report(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@cache
def _server(options, packages):
    command = [*TOOL, *options, sys.executable, ROOT / "tests/simulated/fork_server.py"]
    server = subprocess.Popen(command, env=environment(*packages), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server


@dataclass
class Run:
    result: Result
    steps: list[dict]

    @property
    def peak(self):
        return self.steps[-1]["peak_bytes"]

    def assert_sound(self, expert_layers=0, exchanges=0):
        """Two steps ran on checked kernels, and the host waited in the second only where Megatron-Core makes it."""
        self.result.ok
        assert [step["unchecked"] for step in self.steps] == [[], []], self.result.out
        assert all(step["kernels"] for step in self.steps)
        inside = {ROUTING_WAIT: expert_layers, PIPELINE_WAIT: exchanges}
        assert self.steps[1]["waits"] == STEP_WAITS | {place: count for place, count in inside.items() if count}
        return self


def forked(words=(), first="", alone=None, packages=()):
    """`primus-cli WORDS` after the Python code `first`, in a process that has its imports behind it."""
    if list(words[:1]) == ["train"]:
        words = [*words, "max_restarts=0"]  # A launcher would spawn a new process.
    server = _server(("--alone", str(alone)) if alone else (), tuple(packages))
    with tempfile.TemporaryDirectory() as folder:
        report, output = Path(folder, "report"), Path(folder, "output")
        request = {"words": list(map(str, words)), "first": first, "report": str(report), "output": str(output)}
        server.stdin.write(json.dumps(request).encode() + b"\n")
        server.stdin.flush()
        code = int(server.stdout.readline())
        return Run(Result(code, output.read_text(), output.read_text()), read_report(report))


def two_steps(config, *words, **options):
    with tempfile.TemporaryDirectory() as run_dir:
        defaults = ["train_iters=2", "save_checkpoints=false", f"run_dir={run_dir}"]
        return forked(["train", "--config", config, *defaults, *words], **options)


def plan(config, *words, ranks=1):
    config = with_expected_vocabulary(finish(load_config(config, ["hardware=h100", *words])))
    return make_plan(config, ranks, profile_budget(config), gpu=True)


def planned_over_allocated(run, config, *words, ranks=1):
    return plan(config, *words, ranks=ranks).memory.total / run.peak
