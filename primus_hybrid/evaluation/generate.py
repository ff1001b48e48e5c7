"""Sampling from a run, and printing the text as it comes."""

import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from primus_hybrid.evaluation.prompts import Question
from primus_hybrid.evaluation.requests import Prompt, Sampling, prompt_seeds
from primus_hybrid.evaluation.trained import Trained
from primus_hybrid.hardware.devices import visible_gpus


class _Printer:
    """Prints the texts in the order of the questions, each as soon as those before it are whole."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self._questions = questions
        self._progress: dict[int, tuple[list[int], bool]] = {}
        self._current, self._printed = 0, 0

    def __call__(self, index: int, new: list[int], has_ended: bool) -> None:
        self._progress[index] = new, has_ended
        while self._current in self._progress:
            question = self._questions[self._current]
            new, has_ended = self._progress.pop(self._current)
            answer = question.answer(new)
            if not has_ended:
                # A character waits for its last byte, and so does whatever may become a stop text.
                answer = answer.rstrip("\ufffd")
                self._print(question.echo + answer[: max(len(answer) - len(question.stop_text), 0)])
                return
            is_last = self._current == len(self._questions) - 1
            self._print(question.echo + answer + ("\n" if is_last else "\n\n"))
            self._current, self._printed = self._current + 1, 0

    def _print(self, text: str) -> None:
        sys.stdout.write(text[self._printed :])
        sys.stdout.flush()
        self._printed = max(self._printed, len(text))


def answer(
    trained: Trained, questions: Sequence[Question], most: int, sampling: Sampling, seed: int, stream: bool
) -> list[dict[str, Any]]:
    """Continues or answers each, until a stop or for `most` tokens."""
    model = trained.load(trained.dtype if visible_gpus() else "fp32")
    from primus_hybrid.evaluation.decoder import Decoder, check_generation
    from primus_hybrid.evaluation.scorer import Scorer

    prompts = [
        Prompt(question.ids, most, question.stops, [question.stop_text] if question.stop_text else [], sampling, own)
        for question, own in zip(questions, prompt_seeds(seed, (it.ids for it in questions)), strict=True)
    ]
    longest = max(len(question.ids) for question in questions) + most
    check_generation(model.shape, longest)
    # With a cache, a text need not fit into one pass.
    scorer = Scorer.for_length(model, longest if model.uncacheable_layers else 1)
    with tqdm(total=len(prompts), unit="prompt", leave=False, disable=(stream or len(prompts) == 1) or None) as bar:

        def count(index: int, new: list[int], has_ended: bool) -> None:
            bar.update(int(has_ended))

        found = Decoder(scorer, trained.tokenizer, _Printer(questions) if stream else count)(prompts)
    return [
        {"prompt": question.given, "text": question.answer(new), "token_ids": new}
        for question, new in zip(questions, found, strict=True)
    ]
