"""Work beside the training loop. Importing the base class is light, so it may be subclassed before torch starts."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from primus_hybrid.run import Record

if TYPE_CHECKING:
    from primus_hybrid.model.model import ParallelModel
    from primus_hybrid.training.state import Training


class Callback:
    """Override any of these. Each runs on every rank, in this order; `training.leads` is true on one of them."""

    def on_model(self, model: "ParallelModel") -> None:
        """Before the weights are set and the optimizer is built: the place to freeze a parameter."""

    def on_start(self, training: "Training") -> None:
        """Before the first step of this launch."""

    def before_step(self, training: "Training") -> None:
        pass

    def after_backward(self, training: "Training") -> None:
        """The gradients are whole and not yet clipped. A step in `iterations_to_skip` has no backward pass."""

    def after_update(self, training: "Training", record: Record) -> None:
        """Before the step is saved."""

    def after_step(self, training: "Training", record: Record) -> None:
        """After any save, validation and evaluation. What the leading rank adds to `record` is logged with the step."""

    def on_checkpoint(self, training: "Training", step: int) -> None:
        """Once that step's checkpoint is whole on the disk. Ranks may hear of it at different later steps."""

    def on_end(self, training: "Training") -> None:
        """After the last step of this launch, also when it ends in an error."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to save with each checkpoint. The leading rank's are taken, just after `after_update`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Gets them back on every rank, before `on_start` of a resume or a branch.

        They lack the saved step's `after_step`, so that is then called again, with the step's record.
        """


def by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """A callback goes by the name of its class, and further ones of that class by `NAME/2` and so on."""
    named: dict[str, Callback] = {}
    counts: dict[str, int] = {}
    for callback in callbacks:
        name = type(callback).__name__
        counts[name] = counts.get(name, 0) + 1
        named[name if counts[name] == 1 else f"{name}/{counts[name]}"] = callback
    return named


def saved_states(callbacks: Sequence[Callback]) -> dict[str, Any]:
    """A copy, because the checkpoint is written while training goes on."""
    states = {name: callback.state_dict() for name, callback in by_name(callbacks).items()}
    return json.loads(json.dumps({name: state for name, state in states.items() if state}))
