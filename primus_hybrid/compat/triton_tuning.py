"""Process-wide settings that keep Triton's autotuner quick and safe, and ranks from racing on its cache."""

import copy
import inspect
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton
from triton import Config
from triton.runtime.autotuner import Autotuner

_prune_configs = Autotuner.prune_configs


def use_one_cache_a_rank() -> None:
    """The global rank names the folder, because nodes often share a home directory."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return
    own = f"rank-{os.environ.get('RANK', '0')}"
    default = Path(os.environ.get("TRITON_HOME", "~")).expanduser() / ".triton" / "cache"
    cache = Path(os.environ.get("TRITON_CACHE_DIR", default))
    os.environ["TRITON_CACHE_DIR"] = str(cache if cache.name == own else cache / own)


def _with_stages(config: Config, stages: int) -> Config:
    config = copy.copy(config)
    config.num_stages = stages
    return config


def _within(configs: list[Config], stages: int) -> list[Config]:
    # Lowering a count is the last resort: a kernel's authors leave out some combinations because they are wrong.
    listed = [config for config in configs if config.num_stages <= stages]
    return listed or list(dict.fromkeys(_with_stages(config, stages) for config in configs))


def _compile_together(autotuner: Autotuner, configs: list[Config], arguments: dict[str, Any]) -> None:
    """The autotuner compiles one candidate after another, which is nearly all of a first step's minutes."""
    threads = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    mode = getattr(triton, "AsyncCompileMode", None)
    if min(threads, len(configs)) < 2 or mode is None or "ignore_errors" not in inspect.signature(mode).parameters:
        return
    # A candidate that does not compile raises again when the autotuner tries it, and is then passed over.
    with ThreadPoolExecutor(min(threads, 32)) as pool, mode(pool, ignore_errors=True):
        for config in configs:
            autotuner.fn.run(*autotuner.nargs.values(), **(arguments | config.all_kwargs() | {"warmup": True}))


def configure_autotuning(max_stages: int | None) -> None:
    """Tries no configuration with more than `max_stages` pipeline stages: on an MI300X three or more can hang.

    With `PRIMUS_AUTOTUNE=0` in the environment each kernel takes its first candidate, for a quick start.
    """

    def prune_configs(autotuner: Autotuner, arguments: dict[str, Any]) -> list[Config]:
        configs = _prune_configs(autotuner, arguments)
        if max_stages is not None:
            configs = _within(configs, max_stages)
        if os.environ.get("PRIMUS_AUTOTUNE") == "0":
            return configs[:1]
        _compile_together(autotuner, configs, arguments)
        return configs

    Autotuner.prune_configs = prune_configs
