"""Work beside the training loop. Importing the base class is light, so it may be subclassed before torch starts."""

from typing import TYPE_CHECKING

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

    def on_end(self, training: "Training") -> None:
        """After the last step of this launch, also when it ends in an error."""
