"""lm-eval's tasks: finding them, trying them out and running them. lm-eval loads on first use."""

import contextlib
import importlib.util
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from primus_hybrid import log
from primus_hybrid.config.keys import close_match
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.requests import Answer, Complete, Prompt, Request, Score

SEED, OTHER_SEED = 0, 1234
"""lm-eval's own seeds: of `random`, and of numpy, the few-shot examples and sampling."""

Scores = dict[str, dict[str, float]]
"""By task or group, and by metric."""


def require_lm_eval() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError("Tasks need lm-eval, which is not installed. `pip install lm-eval` adds it.")


def _random_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


@contextlib.contextmanager
def _apart(state: tuple[Any, Any] | None = None) -> Iterator[None]:
    """Tasks draw from the global generators and may print. The rest of the program notices neither."""
    before = _random_state()
    state = state or (random.Random(SEED).getstate(), np.random.RandomState(OTHER_SEED).get_state())
    try:
        random.setstate(state[0])
        np.random.set_state(state[1])
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


def _load(names: list[str]) -> Any:
    from lm_eval.tasks import TaskManager

    names = [str(path) if (path := Path(name).expanduser()).is_file() else name for name in names]
    # Reading lm-eval's thousands of tasks takes seconds, and a file that holds one task needs none of them.
    with contextlib.suppress(Exception):
        if all(Path(name).is_file() and b"group:" not in Path(name).read_bytes() for name in names):
            return TaskManager(include_defaults=False).load(names)
    manager = TaskManager()
    for name in names:
        if name not in manager.all_tasks and not Path(name).is_file():
            guess = close_match(name, manager.all_tasks)
            hint = f" Did you mean {guess}?" if guess else ""
            raise UserError(f"lm-eval has no task {name!r}, and there is no such file.{hint}")
    return manager.load(names)


class Tasks:
    """Loads the tasks' data and runs them once without a model, so that whatever is wrong with them shows at once."""

    def __init__(
        self, names: Sequence[str], tokenizer: Tokenizer, length: int, most: int | None, shots: int | None, chat: bool
    ) -> None:
        """With `chat`, the prompts go through the chat template, and each example is a turn of its own."""
        require_lm_eval()
        self.tokenizer, self.length, self.most, self.chat = tokenizer, length, most, chat
        parts = (part for name in names for part in ([name] if Path(name).is_file() else name.split(",")))
        names = list(dict.fromkeys(filter(None, map(str.strip, parts))))
        if not names:
            raise UserError("Name at least one of lm-eval's tasks, or a YAML file that holds one.")
        try:
            with _apart():
                self._loaded = _load(names)
                self._state = _random_state()
            for name, task in self._loaded["tasks"].items():
                self._set_shots(name, task, shots)
            with log.each_once():
                self._run(self._blank, self._silent, log.note)
        except UserError:
            raise
        except Exception as error:
            # A missing key such as doc_to_text raises an error with no text, in the method that bears the key's name.
            why = str(error) or f"check the task's {traceback.extract_tb(error.__traceback__)[-1].name}"
            raise UserError(f"lm-eval cannot run {', '.join(names)}: {type(error).__name__}: {why}") from error

    def _set_shots(self, name: str, task: Any, shots: int | None) -> None:
        own = task.get_config("num_fewshot")
        if own == 0 and shots:
            log.note(f"The task {name} allows no examples in its prompts, and gets none.")
        task.set_config(key="num_fewshot", value=(own or 0) if shots is None or own == 0 else shots)

    def _blank(self, requests: Sequence[Request]) -> list[Answer]:
        return [Answer(np.zeros(one.scored), np.full(one.scored, self.tokenizer.eod)) for one in requests]

    def _silent(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return [[self.tokenizer.eod] for _ in prompts]

    def _run(
        self, score: Score, complete: Complete, note: Callable[[str], None] = lambda _: None
    ) -> dict[str, dict[str, Any]]:
        from lm_eval.evaluator import evaluate

        from primus_hybrid.evaluation.harness import HybridLM

        model = HybridLM(score, complete, self.tokenizer, self.length, note, OTHER_SEED)
        options = {"apply_chat_template": self.chat, "fewshot_as_multiturn": self.chat}
        with _apart(self._state):
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(seed=OTHER_SEED)
            results = evaluate(model, self._loaded, limit=self.most, bootstrap_iters=0, log_samples=False, **options)
        return results["results"]

    def measure(self, score: Score, complete: Complete) -> Scores:
        """A metric has lm-eval's name, with that of its filter after a comma where it has one."""
        return {
            task: {
                name.removesuffix(",none"): float(value)
                for name, value in figures.items()
                if "," in name and "_stderr," not in name and isinstance(value, int | float | np.number)
            }
            for task, figures in self._run(score, complete).items()
        }
