"""Keeps Triton's autotuner from hanging, and ranks from racing on its cache. Both settings hold for the process."""

import copy
import os
from pathlib import Path
from typing import Any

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


def limit_stages(limit: int) -> None:
    """Tries no configuration with more than `limit` pipeline stages. On an MI300X three or more can hang."""

    def prune_configs(autotuner: Autotuner, arguments: dict[str, Any]) -> list[Config]:
        configs = _prune_configs(autotuner, arguments)
        # Lowering a count is the last resort: a kernel's authors leave out some combinations because they are wrong.
        within = [config for config in configs if config.num_stages <= limit]
        return within or list(dict.fromkeys(_with_stages(config, limit) for config in configs))

    Autotuner.prune_configs = prune_configs
