"""Recall and lm-eval's tasks, at each save."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.decoder import Decoder
from primus_hybrid.evaluation.recall import Recall
from primus_hybrid.evaluation.scorer import NotFinite, Scorer
from primus_hybrid.evaluation.tasks import Scores, Tasks
from primus_hybrid.run import Record
from primus_hybrid.run.metrics import RECALL, TASK
from primus_hybrid.simulation import is_simulated
from primus_hybrid.training.agreement import raise_together
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.state import Training


class _CutShort(Exception):
    """All ranks raise it together."""


def evaluated_prefixes(config: Config) -> list[str]:
    """How the names of the metrics begin that a saved step gets."""
    asked = {RECALL: config.training.eval_recall, TASK: config.training.eval_tasks}
    return [prefix for prefix, is_asked in asked.items() if is_asked]


def _from_leader(value: Any, cpu_group: dist.ProcessGroup) -> Any:
    box = [value]
    dist.broadcast_object_list(box, group=cpu_group, group_src=0)
    return box[0]


class Evaluation(Callback):
    """The leading rank alone runs lm-eval, and hands its requests to all. A stop signal cuts the work short."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, cpu_group: dist.ProcessGroup) -> None:
        """All ranks make it together, before the model. It refuses whatever would fail at the first save."""
        settings, length = config.training, config.training.seq_length
        keys = " and ".join(name for name in ("eval_recall", "eval_tasks") if getattr(settings, name))
        if not config.checkpoint.save_checkpoints:
            raise UserError(f"With save_checkpoints=false there is no save at which to run {keys}. Leave one out.")
        if tokenizer is None:
            raise UserError(f"A run on synthetic tokens has no tokenizer for {keys}. Give train_data_path=...")
        self.recall = Recall(tokenizer, length, settings.eval_recall_samples) if settings.eval_recall else None
        self.tokenizer = tokenizer
        self.tasks, mistake = None, None
        if settings.eval_tasks and cpu_group.rank() == 0:
            try:
                options = settings.eval_task_samples, settings.eval_num_fewshot, settings.eval_apply_chat_template
                self.tasks = Tasks(settings.eval_tasks, tokenizer, length, *options)
            except UserError as error:
                mistake = UserError(f"eval_tasks: {error}")
        raise_together(mistake, cpu_group)

    def after_step(self, training: Training, record: Record) -> None:
        def go_on() -> None:
            training.watchdog.beat(f"the evaluation of step {training.step}")
            training.sync_stop_flags()
            if training.is_urgent or training.fault:
                raise _CutShort

        if training.saved_step != training.step or training.is_saved_by_clock or is_simulated():
            return
        training.watchdog.beat(f"the evaluation of step {training.step}")
        stepper, settings = training.stepper, training.config.training
        score = Scorer(training.model, stepper.micro_batch_size * settings.seq_length, stepper.optimizer.chunks, go_on)
        try:
            with contextlib.suppress(_CutShort):
                for row in self.recall.measure(score) if self.recall else ():
                    record[f"{RECALL}{row['task']}/{row['distance']}"] = row["accuracy"]
                for task, figures in self._run_tasks(score, training.cpu_group).items() if settings.eval_tasks else ():
                    record.update({f"{TASK}{task}/{name}": value for name, value in figures.items()})
        except NotFinite as error:
            log.warn(f"step {training.step}: {error}")

    def _run_tasks(self, scorer: Scorer, cpu_group: dist.ProcessGroup) -> Scores:
        services: dict[str, Callable[[Any], Any]] = {"score": scorer, "complete": Decoder(scorer, self.tokenizer)}

        def together(name: str, requests: Sequence[Any]) -> Any:
            _from_leader((name, requests), cpu_group)
            return services[name](requests)

        if self.tasks:
            scores = self.tasks.measure(partial(together, "score"), partial(together, "complete"))
            _from_leader(None, cpu_group)
            return scores
        while (order := _from_leader(None, cpu_group)) is not None:
            name, requests = order
            services[name](requests)
        return {}
