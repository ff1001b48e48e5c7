"""The loss on the validation data, at an interval and on the last step."""

import math

from primus_hybrid.bucket import Outage
from primus_hybrid.config import Config
from primus_hybrid.data.tokenizer.sizes import TextSizes
from primus_hybrid.errors import UserError
from primus_hybrid.run import Record
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.corpus import Corpus
from primus_hybrid.training.state import Training


def is_validated(config: Config, step: int) -> bool:
    return step % config.training.eval_interval == 0 or step == config.training.train_iters


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan


class Validation(Callback):
    """A stop signal cuts it short. The next launch then makes up for it."""

    def __init__(self, corpus: Corpus) -> None:
        assert corpus.tokenizer
        self.corpus, self.sizes = corpus, TextSizes(corpus.tokenizer)

    def after_step(self, training: Training, record: Record) -> None:
        def may_go_on(fault: UserError | Outage | None) -> bool:
            training.watchdog.beat(f"the validation of step {training.step}")
            training.sync_stop_flags(fault)
            return not (training.is_urgent or training.fault)

        if not is_validated(training.config, training.step):
            return
        sources = self.corpus.validated_at(training.step)
        sums = training.stepper.validate(sources, self.sizes.of_targets, may_go_on)
        if sums is not None:
            endings = ["", *(f"/{samples.source.spec.name}" for samples, _ in sources)]
            for ending, (nats, tokens, size) in zip(endings, [sums.sum(0).tolist(), *sums.tolist()], strict=True):
                record[f"val_loss{ending}"] = _ratio(nats, tokens)
                record[f"val_bits_per_byte{ending}"] = _ratio(nats / math.log(2), size)
