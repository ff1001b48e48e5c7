"""The loss on the validation data, at an interval and on the last step."""

from primus_hybrid.config import Config
from primus_hybrid.data.samples import Samples
from primus_hybrid.errors import UserError
from primus_hybrid.run import Record
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.state import Training


def is_validated(config: Config, step: int) -> bool:
    return step % config.training.eval_interval == 0 or step == config.training.train_iters


class Validation(Callback):
    """A stop signal cuts it short. The next launch then makes up for it."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def after_step(self, training: Training, record: Record) -> None:
        def may_go_on(fault: UserError | None) -> bool:
            training.watchdog.beat(f"the validation of step {training.step}")
            training.confer(fault)
            return not (training.is_urgent or training.fault)

        if is_validated(training.config, training.step):
            loss = training.stepper.validate(self.samples, may_go_on)
            record |= {} if loss is None else {"val_loss": loss}
