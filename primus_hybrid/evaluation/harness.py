"""lm-eval's model class over a scorer. It cuts and encodes texts as lm-eval's `hf` back end does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.requests import Request, Score

NEW_TOKENS = 256
"""lm-eval's own limit, for a task that states none."""
_ONLY_FOR_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1}

Pair = tuple[Sequence[int], Sequence[int]]
"""A context and its continuation."""


@dataclass
class _Generation:
    prompt: list[int]
    until: list[str]
    most: int
    is_shortened: bool
    new: list[int] = field(default_factory=list)


class HybridLM(TemplateLM):
    def __init__(self, score: Score, tokenizer: Tokenizer, max_length: int, note: Callable[[str], object]) -> None:
        """`note` hears of prompts that do not fit in `max_length`."""
        super().__init__()
        self._score, self._tokenizer, self.max_length, self._note = score, tokenizer, max_length, note

    def _note_shortened(self, count: int, kind: str) -> None:
        if count:
            self._note(f"{count:,} of the prompts to {kind} lose their beginning at seq_length={self.max_length}.")

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eod

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.eod if self._tokenizer.bos is None else self._tokenizer.bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return self._tokenizer.encode(string) if add_special_tokens is False else self._tokenizer.encode_prompt(string)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Where one token spans a context's end and its whole continuation, lm-eval leaves the continuation none."""
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        if not continuation_ids:
            spaces = context[len(context.rstrip()) :]
            continuation_ids = self._tokenizer.encode(spaces + continuation)
        return context_ids, continuation_ids

    def _likelihoods(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        requests, shortened = [], 0
        for context, continuation in pairs:
            if len(continuation) > self.max_length:
                raise UserError(
                    f"A task's answer has {len(continuation)} tokens, and seq_length is {self.max_length}. "
                    "Give a longer one, or leave the task out."
                )
            tokens = [*(context or [self.prefix_token_id]), *continuation]
            if len(tokens) > self.max_length + 1:
                shortened += 1
            requests.append(Request(np.array(tokens[-self.max_length - 1 :]), len(continuation)))
        self._note_shortened(shortened, "score")
        return [
            (float(answer.logprobs.sum()), answer.likeliest.tolist() == list(continuation))
            for (_, continuation), answer in zip(pairs, self._score(requests), strict=True)
        ]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        for (question, choice), _, continuation in requests:
            if not continuation:
                raise UserError(
                    f"A task's answer {choice!r} after {question[-60:]!r} has no token, so it would score as certain. "
                    "Mend the task, or leave it out."
                )
        results = self._likelihoods([(context, continuation) for _, context, continuation in requests])
        for (texts, _, _), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        windows = [
            (number, make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        for (number, _), (logprob, _) in zip(windows, self._likelihoods([pair for _, pair in windows]), strict=True):
            totals[number] += logprob
        return totals

    def _generation(self, request: Instance) -> _Generation:
        options: dict[str, Any] = dict(normalize_gen_kwargs(request.args[1], NEW_TOKENS))
        until, most = [text for text in options.pop("until") if text], options.pop("max_gen_toks")
        for name, value in options.items():
            if name not in _ONLY_FOR_SAMPLING and (name, value) not in _GREEDY.items():
                raise UserError(
                    f"The task {request.task_name} generates with {name}={value}, and only greedy generation is "
                    "offered here. Run it with lm-eval's `hf` back end on an export."
                )
        room = self.max_length - most
        if room < 1:
            raise UserError(
                f"The task {request.task_name} generates up to {most} tokens, which leaves no room for a prompt at "
                f"seq_length={self.max_length}. Give a longer one, or leave the task out."
            )
        prompt = self.tok_encode(request.args[0]) or [self.prefix_token_id]
        return _Generation(prompt[-room:], until, most, len(prompt) > room)

    def _has_ended(self, generation: _Generation) -> bool:
        text = self._tokenizer.decode(generation.new)
        is_whole = len(generation.new) >= generation.most or generation.new[-1] in self._tokenizer.stops
        return is_whole or any(stop in text for stop in generation.until)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        """The training layers keep no cache, so each new token takes a pass over all before it."""
        going = generations = [self._generation(request) for request in requests]
        self._note_shortened(sum(one.is_shortened for one in generations), "continue")
        while going:
            answers = self._score([Request(np.array([*one.prompt, *one.new, 0]), 1) for one in going])
            for one, answer in zip(going, answers, strict=True):
                one.new.append(int(answer.likeliest[0]))
            going = [one for one in going if not self._has_ended(one)]
        decode = self._tokenizer.backend.decode
        return [postprocess_generated_text(decode(one.new), one.until, None) for one in generations]
