"""What a run minimises. Importing this is light, so that a program may subclass it before torch starts."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from primus_hybrid.config import Config
from primus_hybrid.config.objectives import NEXT_TOKEN
from primus_hybrid.model.targets import targets

if TYPE_CHECKING:
    from torch import Tensor, nn

    from primus_hybrid.model.batch import MicroBatch
    from primus_hybrid.model.head import Head
    from primus_hybrid.model.model import ParallelModel


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan


def with_mtp_losses(
    total: "Tensor", sums: dict[str, "Tensor"], head: "Head", batch: "MicroBatch"
) -> tuple["Tensor", dict[str, "Tensor"]]:
    for depth in range(1, head.depths):
        ahead, _ = head.cross_entropy(batch.labels[depth], batch.weights[depth], depth)
        total = total + ahead * (head.config.model.mtp_loss_scaling_factor / (head.depths - 1))
        sums |= {f"mtp_loss/{depth}": ahead, f"mtp_tokens/{depth}": batch.weights[depth].count_nonzero()}
    return total, sums


class Objective:
    """Prediction of the next token, with the MTP losses and the z-loss that the config asks for.

    A subclass overrides any of `targets`, `loss` and `memory`. Everything is a sum over a micro-batch's tokens. The
    trainer divides by the global batch's tokens whose weight is not 0, so the layout cannot change the result.
    """

    figures: tuple[str, ...] = ()
    """Further sums that `loss` gives. Each is logged under its name, as a mean over the tokens."""
    learns_prompts = False
    """Whether all of a conversation counts in training, and not its replies alone."""

    @property
    def name(self) -> str:
        """Is saved with the run, which then resumes with no other objective."""
        return NEXT_TOKEN if type(self) is Objective else type(self).__name__

    @property
    def loss_is_unscaled(self) -> bool:
        """Whether the main head's cross-entropy enters the loss as it is. A subclass's `loss` may scale it."""
        return type(self).loss is Objective.loss and "loss" not in vars(self)

    def targets(self, tokens: np.ndarray, starts: np.ndarray, config: Config) -> tuple[np.ndarray, np.ndarray]:
        """Labels and weights [heads, rows, length] for samples [rows, length + 1] and their documents' starts."""
        return targets(tokens, starts, config)

    def loss(self, head: "Head", batch: "MicroBatch") -> tuple["Tensor", dict[str, "Tensor"]]:
        """The sum to differentiate, and the sums to log. Without one named `loss`, the first is logged as that."""
        coefficient = head.config.training.z_loss_coeff
        total, losses = head.cross_entropy(batch.labels[0], batch.weights[0], z_loss=coefficient)
        sums = {"loss": (losses * batch.weights[0]).sum()}
        if coefficient:
            sums["z_loss"] = (total.detach() - sums["loss"]) / coefficient
        return with_mtp_losses(total, sums, head, batch)

    def memory(self, config: Config, tokens: int) -> float:
        """Bytes that `loss` needs beyond the fused cross-entropy, for so many tokens. The planner adds them."""
        return 0

    def sum_names(self, config: Config) -> list[str]:
        depths = range(1, config.model.pattern.mtp_depth + 1)
        mtp = [f"mtp_{kind}/{depth}" for depth in depths for kind in ("loss", "tokens")]
        z_loss = ["z_loss"] if config.training.z_loss_coeff else []
        return ["loss", "tokens", *z_loss, *mtp, *self.figures]

    def means(self, sums: dict[str, float], config: Config) -> dict[str, float]:
        """What is logged, from the sums over the global batch."""
        means = {name: _mean(sums[name], sums["tokens"]) for name in ("loss", "z_loss", *self.figures) if name in sums}
        depths = range(1, config.model.pattern.mtp_depth + 1)
        if depths:
            losses = [sums[f"mtp_loss/{depth}"] / max(sums[f"mtp_tokens/{depth}"], 1) for depth in depths]
            means["mtp_loss"] = sum(losses) / len(losses) if sums["tokens"] else math.nan
        return means


class TaughtObjective(Objective, ABC):
    """Its training step runs a teacher beside the model. Validation gives the model's ordinary loss."""

    @abstractmethod
    def train_stage(self, model: "ParallelModel", chunk: "nn.Module", batch: "MicroBatch") -> Any:
        """Gives what `run_stage` does."""


def final_loss(objective: Objective, head: "Head", batch: "MicroBatch") -> tuple["Tensor", dict[str, "Tensor"]]:
    """The objective's loss, for a caller that will differentiate its sum as it is."""
    head.unscaled = objective.loss_is_unscaled
    return objective.loss(head, batch)


def run_stage(
    objective: Objective, model: "ParallelModel", chunk: "nn.Module", batch: "MicroBatch", train: bool
) -> Any:
    """The last stage gives the objective's loss and sums, and every other stage the residual stream."""
    if train and isinstance(objective, TaughtObjective):
        return objective.train_stage(model, chunk, batch)
    return model.run_stage(chunk, batch, lambda head: tuple(final_loss(objective, head, batch)), train)
