"""On ROCm, torch's TunableOp chooses a kernel for each shape of GEMM, and a file keeps its choices.

A second file keeps the quicker form of each weight gradient, which is timed in the same step.
"""

import contextlib
import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.cuda import tunable

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.kernels.gemm_accumulation import CHOICES
from primus_hybrid.planning.machine import kernel_backend, runs_on_gpu
from primus_hybrid.run import Record
from primus_hybrid.run.files import write_atomically
from primus_hybrid.scratch import default_cache_dir
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.state import Training

ENABLED, TUNING, FILENAME = (f"PYTORCH_TUNABLEOP_{name}" for name in ("ENABLED", "TUNING", "FILENAME"))
SHARE_OF_TIMEOUT = 1 / 3
TOLERANCES = {"atol": 1e-3, "rtol": 2e-2}
"""A candidate whose result is further than this from the default kernel's is passed over."""


def results_file() -> Path:
    """torch refuses a file from other library versions, yet goes on adding to it. So each set has its own."""
    versions = hashlib.sha256(repr(sorted(tunable.get_validators())).encode()).hexdigest()[:12]
    gpu = re.sub(r"\W+", "-", torch.cuda.get_device_name()).strip("-")
    return default_cache_dir() / "tunableop" / f"{gpu}-{versions}" / f"rank-{os.environ.get('RANK', '0')}.csv"


def forms_file() -> Path:
    return results_file().with_suffix(".weight-gradients.json")


def _read_forms() -> None:
    with contextlib.suppress(OSError, ValueError):  # They are then timed again.
        CHOICES.one_call |= json.loads(forms_file().read_text())


def _write_forms() -> None:
    with contextlib.suppress(OSError):  # The start has said that the folder cannot be written.
        forms_file().parent.mkdir(parents=True, exist_ok=True)
        write_atomically(forms_file(), json.dumps(CHOICES.one_call, indent=1))


def _set_tuning(on: bool) -> None:
    tunable.tuning_enable(on)
    CHOICES.is_timing = on


def _has_fixed_shapes(config: Config) -> bool:
    """One product for each expert has new shapes all the time, and so may the other back ends."""
    by_expert = "E" in config.model.pattern.symbols and "experts" in config.training.unfused
    return kernel_backend(config) == "fla" and not by_expert


class GemmTuning(Callback):
    """Tunes in the first step alone, and stops well before that step would be taken for a hang."""

    def __init__(self, config: Config) -> None:
        self.is_due = _has_fixed_shapes(config) and os.environ.get("PRIMUS_AUTOTUNE") != "0"
        self.seconds = config.parallel.timeout_seconds * SHARE_OF_TIMEOUT
        self._timer: threading.Timer | None = None

    def begin(self) -> None:
        if self.is_due and not self._timer:
            _set_tuning(True)
            self._timer = threading.Timer(self.seconds, _set_tuning, [False])
            self._timer.start()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
            self._timer, self.is_due = None, False
            _set_tuning(False)
            _write_forms()
            if hasattr(tunable, "write_file"):  # Older releases of torch write only on a clean exit.
                tunable.write_file()

    def before_step(self, training: Training) -> None:
        if self.is_due and training.step not in training.config.training.iterations_to_skip:
            training.say(f"TunableOp: tuning products that are not in {tunable.get_filename() or 'its file'} yet.")
            self.begin()

    def after_update(self, training: Training, record: Record) -> None:
        self.end()


@contextlib.contextmanager
def tuned_gemms(config: Config) -> Iterator[list[GemmTuning]]:
    """Inside, GEMMs take the kept choices. Gives the callback that adds to them, if there is to be one."""
    if not (runs_on_gpu(config) and torch.version.hip and os.environ.get(ENABLED, "1") == "1"):
        yield []
        return
    _read_forms()
    with contextlib.ExitStack() as undo:
        if FILENAME not in os.environ:
            path = results_file()
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                log.warn(f"TunableOp's choices will not be kept: {error}. Move the cache with XDG_CACHE_HOME.")
            undo.callback(tunable.set_filename, tunable.get_filename())
            tunable.set_filename(str(path))
            if os.path.exists(path):
                tunable.read_file()  # torch does so by itself only once in a process.
        undo.callback(tunable.enable, tunable.is_enabled())
        tunable.enable(True)
        if hasattr(tunable, "set_numerical_check_tolerances"):
            undo.callback(tunable.set_numerical_check_tolerances, False)
            tunable.set_numerical_check_tolerances(True, **TOLERANCES)
        if TUNING in os.environ:
            yield []
            return
        undo.callback(tunable.tuning_enable, tunable.tuning_is_enabled())
        tunable.tuning_enable(False)
        tuning = GemmTuning(config)
        undo.callback(tuning.end)
        yield [tuning]
