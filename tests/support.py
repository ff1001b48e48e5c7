"""Running the real command, or a function on several ranks, in processes forked after the slow imports."""

import json
import logging
import multiprocessing
import os
import pickle
import pkgutil
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

FAMILIES = [
    "kda_tiny",
    "gdn_tiny",
    "mamba_tiny",
    "hylo_llama_kda_tiny",
    "hylo_llama_gdn_tiny",
    "hylo_llama_mamba_tiny",
    "kimi_linear_tiny",
    "ling_tiny",
]
PUBLIC_FAMILIES = ["qwen3_5_tiny", "qwen3_next_tiny", "nemotron_h_tiny", "olmo_hybrid_tiny", "granite_hybrid_tiny"]
"""Each is tested as the others are, but in the slow tier alone."""
ROOT = Path(__file__).parent.parent
SHORT = ["seq_length=32", "global_batch_size=4", "micro_batch_size=2", "lr_warmup_iters=2", "tensorboard=false"]
"""Overrides that make a step of the quickstart take a moment."""

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["preload"])


def _start(target, *args):
    before = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), before]))
    try:
        process = _forks.Process(target=target, args=args)
        process.start()
        return process
    finally:
        os.environ.pop("PYTHONPATH") if before is None else os.environ.update(PYTHONPATH=before)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Result:
    code: int
    out: str
    err: str

    def refused(self, *words, code=2):
        """Asserts a clear error: the exit status, the words, and no traceback."""
        assert self.code == code, self
        assert "Traceback" not in self.err + self.out, self
        assert all(word in self.err for word in words), self
        return self

    @property
    def ok(self):
        assert self.code == 0, f"{self.out}\n{self.err}"
        return self


def _command(words, cwd, environment, output, prepare):
    from primus_hybrid.cli import main

    multiprocessing.current_process()._config["daemon"] = False
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(output) / name, os.O_WRONLY | os.O_APPEND), number)
    if prepare:
        prepare()
    code = main(words)
    sys.stdout.flush()
    os._exit(code)


class Command:
    """`primus-cli WORDS` in the background. `prepare` runs first in its process, to plant a fault."""

    def __init__(self, *words, cwd=None, env=None, prepare=None):
        self._folder = tempfile.TemporaryDirectory()
        self.output = Path(self._folder.name)
        for name in ("out", "err"):
            (self.output / name).touch()
        environment = dict(os.environ) | {name: str(value) for name, value in (env or {}).items()}
        self.process = _start(_command, [str(w) for w in words], cwd or os.getcwd(), environment, self.output, prepare)
        self.pid = self.process.pid

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert (self.process.is_alive() and time.monotonic() < deadline) or condition(), self.result(0)
            time.sleep(0.005)

    def result(self, seconds=300):
        self.process.join(seconds)
        self.process.kill()
        self.process.join()
        return Result(self.process.exitcode, *((self.output / name).read_text() for name in ("out", "err")))


def cli(*words, **options):
    return Command(*words, **options).result()


def training(run_dir, *words):
    return ["train", "--config", "quickstart", *SHORT, f"run_dir={run_dir}", *words]


def train(run_dir, *words, **options):
    return cli(*training(run_dir, *words), **options)


def notes_of(source, *words):
    """What a run with these settings is told before any rank starts."""
    from primus_hybrid import log
    from primus_hybrid.config.compose import read_layers
    from primus_hybrid.launch.prepare import prepare_config

    with log.captured() as notes:
        prepare_config(read_layers(source, words))
    return notes.texts


def records(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def losses(run_dir):
    return [record["loss"] for record in records(run_dir)]


def plant(place, when, fault):
    """Runs `fault` before each call of the function at `place` whose arguments satisfy `when`."""
    owner, _, name = place.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    real = getattr(owner, name)

    def faulty(*args, **kwargs):
        if when(*args):
            fault(*args)
        return real(*args, **kwargs)

    setattr(owner, name, faulty)


def _rank(function, args, rank, ranks, port, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        import torch

        value = function(*args)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        (folder / f"value{rank}").write_bytes(pickle.dumps(value))
    except BaseException:
        (folder / f"error{time.time_ns()}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def on_ranks(ranks, function, *args, seconds=300):
    """What `function(*args)` returns on each of `ranks` gloo ranks."""
    with tempfile.TemporaryDirectory() as name:
        folder, port, deadline = Path(name), free_port(), time.monotonic() + seconds
        processes = [_start(_rank, function, args, rank, ranks, port, folder) for rank in range(ranks)]
        while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        for process in processes:
            process.kill()
            process.join()
        errors = sorted(folder.glob("error*"))
        assert not errors, errors[0].read_text()
        return [pickle.loads((folder / f"value{rank}").read_bytes()) for rank in range(ranks)]


def messages_of(function, *args, level=logging.INFO, **options):
    """The notes and warnings of a call."""
    from primus_hybrid import log

    with log.captured() as said:
        function(*args, **options)
    return [record.getMessage() for record in said.records if record.levelno >= level]


def warnings_of(function, *args, **options):
    return messages_of(function, *args, level=logging.WARNING, **options)
