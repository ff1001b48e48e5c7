"""A teacher's weights, and this rank's part of its model."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.config import Config, ModelConfig
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.runtime import Runtime, kernels_for
from primus_hybrid.model.slices import ParamSlice
from primus_hybrid.planning.teacher import teacher_config

Read = Callable[[str], Tensor]


@dataclass(frozen=True)
class Teacher:
    model: ModelConfig
    read: Read
    fingerprint: str
    """Of its settings and weights, wherever they are stored."""

    def setting(self, config: Config, runtime: Runtime) -> tuple[Config, Runtime]:
        """The student's layout and groups, with kernels that never round to FP8."""
        own = teacher_config(config)
        return own, dataclasses.replace(runtime, kernels=kernels_for(own, runtime.device, runtime.transformer_engine))

    def build(self, config: Config, runtime: Runtime) -> ParallelModel:
        """Frozen, and in the layout of the student, whose config and runtime these are."""
        model = ParallelModel(*self.setting(config, runtime))

        def values(part: ParamSlice) -> Tensor:
            whole = self.read(part.name)
            missing = model.specs[part.name].shape[0] - len(whole)
            if missing > 0:
                whole = F.pad(whole, (0, 0, 0, missing))  # The student's vocabulary is the larger one.
            return whole[part.region.slices]

        model.fill(values)
        for chunk in model.chunks:
            chunk.requires_grad_(False).eval()
        return model
