"""Steer a run from Python: a callback that stops at a target, and an objective with a confidence penalty.

    python recipes/steer.py train_iters=50
    torchrun --nproc-per-node 2 recipes/steer.py tensor_model_parallel_size=2

Further words override the config, as for `primus-cli train`.
"""

import os
import sys
from typing import TYPE_CHECKING, Any

from primus_hybrid import Callback, Config, Objective, load_config, train

if TYPE_CHECKING:
    from torch import Tensor


class StopAtLoss(Callback):
    """Logs a smoothed loss, and saves and stops once that is below the target."""

    def __init__(self, target: float) -> None:
        self.target = target
        self.smooth: float | None = None

    def after_update(self, training: Any, record: dict[str, Any]) -> None:
        """This comes before the step is saved, so the checkpoint has the new state."""
        if record.get("skipped"):
            return
        smooth = record["loss"] if self.smooth is None else 0.9 * self.smooth + 0.1 * record["loss"]
        self.smooth = record["smooth_loss"] = smooth
        if smooth < self.target:
            training.say(f"The smoothed loss is below {self.target}.")
            training.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"smooth": self.smooth}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.smooth = state["smooth"]


class ConfidencePenalty(Objective):
    """The usual loss, less a share of the entropy of each prediction."""

    figures = ("entropy",)

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def loss(self, head: Any, batch: Any) -> tuple["Tensor", dict[str, "Tensor"]]:
        total, sums = super().loss(head, batch)
        log_probabilities = head.logits().float().log_softmax(-1)
        entropy = -((log_probabilities.exp() * log_probabilities).sum(-1) * batch.weights[0]).sum()
        return total - self.weight * entropy, sums | {"entropy": entropy}

    def memory(self, config: Config, tokens: int) -> float:
        """Four fp32 tensors of the logits' size."""
        return 4 * 4 * tokens * config.model.vocab_size


if __name__ == "__main__":
    config = load_config("quickstart", ["run_dir=runs/steer", *sys.argv[1:]])
    run = train(config, callbacks=[StopAtLoss(2.5)], objective=ConfidencePenalty(0.1))
    if os.environ.get("RANK", "0") == "0":
        for last in run.metrics()[-1:]:
            print(f"{run} is at step {last['step']}, with an entropy of {last['entropy']:.3f} nats.")
