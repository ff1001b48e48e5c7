"""Which candidates Triton's autotuner tries, and which one it takes untried. The settings are process-wide."""

import copy
import inspect
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton import Config
from triton.runtime.autotuner import Autotuner

from primus_hybrid.compat.vendor import takes_amd_kernels

LARGER_TILES = {
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": [
        Config({"BV": 64}, num_warps=4, num_stages=1),
        Config({"BV": 64}, num_warps=4, num_stages=2),
        Config({"BV": 128}, num_warps=4, num_stages=1),
    ],
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": [Config({"BV": 64}, num_warps=4, num_stages=1)],
    "chunk_kda_bwd_kernel_wy_dqkg": [
        Config({"BK": 64, "BV": 64}, num_warps=4, num_stages=1),
        Config({"BK": 128, "BV": 64}, num_warps=8, num_stages=1),
    ],
    "chunk_fwd_kernel_h": [Config({"BK": size, "BV": 64}, num_warps=4, num_stages=2) for size in (16, 64)],
    "chunk_bwd_kernel_dh": [Config({"BK": size, "BV": 64}, num_warps=4, num_stages=2) for size in (16, 64)],
}
"""FLA sizes its tiles by the shared memory, and so gives an Instinct GPU those of a small card. These fit there too."""

_prune_configs = Autotuner.prune_configs


def _offer_larger_tiles(autotuner: Autotuner) -> None:
    larger = LARGER_TILES.get(autotuner.base_fn.__name__, [])
    autotuner.configs = list(dict.fromkeys([*autotuner.configs, *larger]))


def _distance_from_usual(config: Config) -> tuple[float, ...]:
    """Four warps come first, since Hopper's matrix instructions need them. Then come tiles near 64.

    Last come few stages, each of which takes shared memory: no other candidate is tried if this one does not fit.
    """
    sides = [side for side in config.kwargs.values() if type(side) is int and side > 0]
    return abs(math.log2(config.num_warps / 4)), sum(abs(side - 64) for side in sides), config.num_stages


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

    With `PRIMUS_AUTOTUNE=0` in the environment each kernel takes its most usual candidate, for a quick start.
    """

    def prune_configs(autotuner: Autotuner, arguments: dict[str, Any]) -> list[Config]:
        tunes = os.environ.get("PRIMUS_AUTOTUNE") != "0"
        if tunes and takes_amd_kernels():
            _offer_larger_tiles(autotuner)
        configs = _prune_configs(autotuner, arguments)
        if max_stages is not None:
            configs = _within(configs, max_stages)
        if not tunes:
            return [min(configs, key=_distance_from_usual)]
        _compile_together(autotuner, configs, arguments)
        return configs

    Autotuner.prune_configs = prune_configs
