"""QK-clip: shrinks the query and key weights of each attention head whose logits have grown past a threshold."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from primus_hybrid.layers.attention import SoftmaxMixer
from primus_hybrid.layers.sublayer import Sublayer
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.optimizer import Optimizer


class QKClip:
    def __init__(self, model: ParallelModel) -> None:
        self.settings, self.runtime = model.config.optimizer, model.runtime
        self.layers = {
            module.label: module.layer
            for module in model.modules()
            if isinstance(module, Sublayer) and isinstance(module.layer, SoftmaxMixer)
        }
        self.heads = model.config.model.num_attention_heads
        self.is_on = self.settings.clips_logits and model.config.model.pattern.has_attention
        self.logits: Tensor | None = None
        """[this rank's layers, heads], if the last step measured them."""

    @contextlib.contextmanager
    def measuring(self, update: int) -> Iterator[None]:
        """Around the forward passes for this update. After a step that was not applied, it is still the same one."""
        self.logits = None
        if not self.is_on or update % self.settings.qk_clip_interval:
            yield
            return
        logits = torch.full((len(self.layers), self.heads), -torch.inf, device=self.runtime.device)
        for layer, row in zip(self.layers.values(), logits, strict=True):
            layer.largest_logits = row
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer.largest_logits = None
        if self.layers:
            dist.all_reduce(logits, dist.ReduceOp.MAX, self.runtime.groups.tp_dp_cp)
        self.logits = logits

    def largest(self) -> Tensor:
        """[1] over the whole model, or [0] if the step did not measure."""
        if self.logits is None:
            return torch.empty(0, device=self.runtime.device)
        largest = self.logits.amax()[None] if self.layers else self.logits.new_full((1,), -torch.inf)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.runtime.groups.pp)
        return largest

    def apply(self, optimizer: Optimizer) -> None:
        """Before the update, so that it scales the very weights that gave those logits."""
        if self.logits is not None:
            threshold = self.settings.qk_clip_threshold
            factors = threshold / self.logits.clamp(min=threshold)
            scaled: dict[str, Tensor] = {}
            for (label, layer), of_heads in zip(self.layers.items(), factors, strict=True):
                own = {f"{label}.{name}": rows for name, rows in layer.row_factors(of_heads).items()}
                # The queries come first. Without them, the keys could shrink to nothing and the logit stay too large.
                if next(iter(own), None) not in optimizer.frozen:
                    scaled |= own
            optimizer.scale_rows(scaled)
