"""`objective=distill`: the KL divergence from the teacher's prediction of the next token to the student's."""

from typing import Any

import torch
from torch import Tensor, nn

from primus_hybrid.config import Config
from primus_hybrid.config.objectives import DISTILL
from primus_hybrid.kernels.divergence import Projection
from primus_hybrid.model.batch import MicroBatch
from primus_hybrid.model.head import Head
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.objectives import TaughtObjective, with_mtp_losses
from primus_hybrid.planning.teacher import teacher_model


class Distill(TaughtObjective):
    name = DISTILL
    figures = ("kl", "ce_loss")

    def __init__(self, config: Config, teacher: ParallelModel) -> None:
        self.teacher, self.ce_weight = teacher, config.training.distill_ce_weight
        self.vocab_size = min(teacher_model(config).vocab_size, config.model.vocab_size)

    def _loss(self, head: Head, teacher: Projection, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        head.unscaled, weights = True, batch.weights[0]
        total, divergences, losses = head.divergence(teacher, batch.labels[0], weights, self.ce_weight)
        sums = {"loss": total.detach(), "kl": (divergences * weights).sum(), "ce_loss": (losses * weights).sum()}
        return with_mtp_losses(total, sums, head, batch)

    def train_stage(self, model: ParallelModel, chunk: nn.Module, batch: MicroBatch) -> Any:
        """Each pipeline stage has a stage of the teacher too, and the two streams travel side by side."""
        own = next(it for it in model.chunks if it in (chunk, getattr(chunk, "module", None)))
        other = self.teacher.chunks[model.chunks.index(own)]
        if not own.pre_process:
            both, width = own.decoder.input_tensor, model.shape.hidden
            own.set_input_tensor(both[..., :width].contiguous())
            other.set_input_tensor(both.detach()[..., width:].contiguous())
        with torch.no_grad():
            taught = self.teacher.run_stage(other, batch, lambda head: head.projection(self.vocab_size), mtp=False)
        other.set_input_tensor([None])
        output = model.run_stage(chunk, batch, lambda head: self._loss(head, taught, batch))
        return output if own.post_process else torch.cat([output, taught], -1)
