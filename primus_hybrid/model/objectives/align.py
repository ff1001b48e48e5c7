"""`objective=align`: each new mixer learns, from the teacher's stream, what the teacher's mixer adds to it."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.fp8_utils import get_fp8_context
from torch import Tensor, nn

from primus_hybrid.config import Config
from primus_hybrid.config.objectives import ALIGN
from primus_hybrid.model.batch import MicroBatch
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.objectives import TaughtObjective
from primus_hybrid.planning.teacher import new_mixers

FIRST_TOKEN_WEIGHT = 4.0
"""Later attention parks on a document's first token, so an error there reaches every other one."""


def alignment_error(update: Tensor, wanted: Tensor, after: Tensor, is_first: Tensor) -> Tensor:
    """One mixer's loss [T], from its update, the teacher's, and the teacher's stream after that, each [T, hidden]."""
    relative = (update - wanted).square().sum(-1) / after.square().sum(-1).clamp(min=1e-12)
    return relative * torch.where(is_first, FIRST_TOKEN_WEIGHT, 1.0)


class Align(TaughtObjective):
    name = ALIGN
    learns_prompts = True  # A reply is only as good as the states that its prompt has left.

    def __init__(self, config: Config, teacher: ParallelModel) -> None:
        self.teacher, self.mixers = teacher, new_mixers(config)
        self.figures = tuple(f"align_error/layers.{index}" for index in self.mixers)

    def _own_tokens(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The weights of the tokens whose stream this rank holds, and which of them begin a document."""
        groups, documents = self.teacher.runtime.groups, batch.packed.documents
        assert documents
        weights, positions = batch.weights[0], documents.positions.view(groups.cp.size(), -1)[groups.cp.rank()]
        if self.teacher.config.parallel.sequence_parallel:
            weights, positions = (x.view(groups.tp.size(), -1)[groups.tp.rank()] for x in (weights, positions))
        return weights, positions == 0

    def train_stage(self, model: ParallelModel, chunk: nn.Module, batch: MicroBatch) -> Any:
        """A mixer's backward pass follows its forward pass at once, so only one layer's activations are alive."""
        teacher, students, documents = self.teacher.chunks[0], model.chunks[0].decoder.layers, batch.packed.documents
        weights, is_first = self._own_tokens(batch)
        stream, errors = teacher.embedding(batch.tokens, self.teacher.positions(batch)), []
        for index, sublayer in enumerate(teacher.decoder.layers):
            with torch.no_grad():
                wanted = sublayer.update(stream, documents)
                after = stream + wanted
            if index in self.mixers:
                with get_fp8_context(model.megatron, index):
                    update = students[index].update(stream, documents)
                update, wanted, scale = (x.flatten(0, 1).float() for x in (update, wanted, after))
                error = (alignment_error(update, wanted, scale, is_first) * weights).sum()
                del update, wanted, scale
                if error.requires_grad:
                    (error / len(self.mixers)).backward()
                errors.append(error.detach())
            stream = after
        sums = torch.stack(errors)
        if model.config.parallel.sequence_parallel:
            dist.all_reduce(sums, group=model.runtime.groups.tp)
        return sums.mean(), dict(zip(self.figures, sums, strict=True))
