"""Speeds that `tune` has measured. They lie in the user's cache and in its overlay, named by what decides them."""

import contextlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.config import Config
from primus_hybrid.config.changes import comparable
from primus_hybrid.config.schema import dotted
from primus_hybrid.data.memo import digest
from primus_hybrid.planning.machine import device_name
from primus_hybrid.run.files import write_atomically
from primus_hybrid.scratch import default_cache_dir

_DECIDE_THE_SPEED = dotted(
    "seq_length precision recompute_granularity recompute_modules recompute_first_layers kernel_backend unfused "
    "keep_scan_states transformer_impl objective teacher optimizer freeze reset_at_documents profile"
)
"""With the model, the layout and the number of ranks."""
_IRRELEVANT_TO_SPEED = dotted("distributed_timeout_minutes min_hang_seconds max_restarts")


@dataclass(frozen=True)
class Measurement:
    micro_batch_size: int
    global_batch_size: int
    tokens_per_s: float
    """Per device."""


def _device(config: Config) -> str:
    """The device's name, if the profile serves many kinds of device."""
    if config.hardware.profile == "generic":
        return device_name(config)
    if config.hardware.profile != "cpu":
        return ""
    about = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", about.read_text()) if about.exists() else []
    return f"{os.cpu_count()} x {names[0] if names else 'CPU'}"


def _settings_digest(config: Config, ranks: int) -> str:
    settings = {
        name: value
        for name, value in comparable(config).items()
        if name in _DECIDE_THE_SPEED or (name.startswith(("model.", "parallel.")) and name not in _IRRELEVANT_TO_SPEED)
    }
    return digest([settings, ranks, _device(config)])[:16]


def trial_name(config: Config, ranks: int, measured: Measurement) -> str:
    return f"{_settings_digest(config, ranks)}-{measured.micro_batch_size}-{measured.global_batch_size}"


def _folder() -> Path:
    return default_cache_dir() / "speeds"


def remember(config: Config, ranks: int, measured: Measurement) -> None:
    """A cache that cannot be written loses nothing that the overlay does not hold."""
    with contextlib.suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        write_atomically(_folder() / trial_name(config, ranks, measured), str(measured.tokens_per_s))


def nearest_measurement(config: Config, ranks: int, micro_batch_size: int) -> Measurement | None:
    """Of these settings on such devices, at the nearest micro-batch that was tried."""
    own, speeds = _settings_digest(config, ranks), {}
    for path in _folder().glob(f"{own}-*"):
        with contextlib.suppress(OSError, ValueError):
            speeds[path.name] = float(path.read_text())
    if config.annotation.trial and config.annotation.tokens_per_s:
        speeds[config.annotation.trial] = config.annotation.tokens_per_s
    found = [
        Measurement(int(named[1]), int(named[2]), speed)
        for name, speed in speeds.items()
        if (named := re.fullmatch(rf"{own}-([1-9]\d*)-([1-9]\d*)", name)) and 0 < speed < math.inf
    ]
    return min(found, key=lambda it: abs(math.log(it.micro_batch_size / micro_batch_size)), default=None)
