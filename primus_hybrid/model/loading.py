"""A model from a config or a checkpoint. Importing this is light; torch loads with the first model."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.config import Config
from primus_hybrid.config.compose import detected_hardware
from primus_hybrid.config.resolve import editable, finish, with_values
from primus_hybrid.config.schema import HardwareConfig, ParallelConfig
from primus_hybrid.planning.layout import check_layout
from primus_hybrid.planning.machine import apply_environment, check_back_ends, runs_on_gpu

if TYPE_CHECKING:
    from torch import Tensor

    from primus_hybrid.checkpoint import Checkpoint
    from primus_hybrid.model.model import ParallelModel


def _finished(config: Config) -> Config:
    """With the vocabulary that it has now, because no tokenizer is read."""
    return editable(with_values(finish(config, resume=False), {"model.vocab_size": config.model.vocab_size}))


def build_model(config: Config, *, meta: bool = False) -> "ParallelModel":
    """This rank's part of the model, with its initial weights, or with none on the meta device."""
    config = _finished(config)
    check_layout(config, int(os.environ.get("WORLD_SIZE", 1)))
    model = _empty_model(config, meta)
    if not meta:
        model.fill(model.initial_values)
    return model


def _empty_model(config: Config, meta: bool = False) -> "ParallelModel":
    check_back_ends(config)
    apply_environment(config)
    import_megatron(cpu=not runs_on_gpu(config))
    import torch

    from primus_hybrid.model.model import ParallelModel
    from primus_hybrid.model.runtime import start_runtime

    return ParallelModel(config, start_runtime(config), torch.device("meta") if meta else None)


def _whole_model(config: Config, precision: str, cpu: bool) -> "ParallelModel":
    """In this one process and ready to score, with its weights unset."""
    config = copy.deepcopy(config)
    config.parallel = ParallelConfig()
    config.hardware = HardwareConfig() if cpu else detected_hardware()
    training = config.training
    training.precision, training.recompute_granularity, training.transformer_impl = precision, None, "local"
    training.recompute_modules, training.recompute_first_layers = [], None
    # FLA's kernels round fp32 products to fewer bits.
    training.kernel_backend = "chunked" if precision == "fp32" else "auto"
    model = _empty_model(config)
    for chunk in model.chunks:
        chunk.eval()
    return model


def model_with_tensors(config: Config, read: Callable[[str], "Tensor"], precision: str) -> "ParallelModel":
    """The whole model in this one process. `read` gives each tensor by its name."""
    config = _finished(config)
    model = _whole_model(config, precision, cpu=False)
    model.fill(lambda part: read(part.name)[part.region.slices])
    return model


def load_model(run: str | Path, *, precision: str = "fp32", cpu: bool = False) -> "ParallelModel":
    """The whole model of `RUN` or `RUN@STEP` in this one process, whatever layout trained it."""
    from primus_hybrid.checkpoint import open_checkpoint

    return model_of(open_checkpoint(run), precision, cpu)


def model_of(checkpoint: "Checkpoint", precision: str = "fp32", cpu: bool = False) -> "ParallelModel":
    model = _whole_model(checkpoint.config, precision, cpu)
    model.fill(model.values_in(checkpoint))
    return model
