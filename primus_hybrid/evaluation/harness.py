"""lm-eval's model class over a scorer. It cuts and encodes texts as lm-eval's `hf` back end does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from primus_hybrid.data.chat.template import ChatTemplate, template_digest
from primus_hybrid.data.formats import BadRecord
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.requests import Complete, Prompt, Request, Sampling, Score, prompt_seeds

NEW_TOKENS = 256
"""lm-eval's own limit, for a task that states none."""
_OBEYED: dict[str, Callable[[Any], bool]] = {
    "do_sample": lambda value: isinstance(value, bool),
    "temperature": lambda value: 0 <= value < np.inf,
    "top_k": lambda value: isinstance(value, int) and value >= -1,
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "num_beams": lambda value: value == 1,
    "repetition_penalty": lambda value: value == 1,
}
"""For each generation argument that a task may give, whether a number is a value that it may have."""

Pair = tuple[Sequence[int], Sequence[int]]
"""A context and its continuation."""


def _sampling(options: dict[str, Any], task: str | None) -> Sampling:
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if not (name in _OBEYED and isinstance(value, int | float) and _OBEYED[name](value)):
            raise UserError(
                f"The task {task} generates with {name}={value!r}, which is not offered here. Change the task, or run "
                "it with lm-eval's `hf` back end on an export."
            )
    if not given["do_sample"]:
        return Sampling()
    # vLLM's tasks write a top_k of -1 for none.
    top_k = max(given.get("top_k", 0), 0)
    return Sampling(given.get("temperature", 1), top_k, given.get("top_p", 1), given.get("min_p", 0))


class HybridLM(TemplateLM):
    def __init__(
        self,
        score: Score,
        complete: Complete,
        tokenizer: Tokenizer,
        max_length: int,
        note: Callable[[str], object],
        seed: int | None = None,
    ) -> None:
        """`note` hears of prompts that do not fit in `max_length`. Without `seed`, sampling follows torch's."""
        super().__init__()
        self._score, self._complete, self._tokenizer = score, complete, tokenizer
        self.max_length, self._note, self._seed = max_length, note, seed
        self._template: ChatTemplate | None = None

    def _chat(self) -> ChatTemplate:
        """lm-eval's requests do not say whether they hold a template, so all count as such once it has asked."""
        self._template = self._template or ChatTemplate(self._tokenizer)
        return self._template

    @property
    def tokenizer_name(self) -> str:
        """lm-eval names its cache of filled-in templates by it."""
        return f"{self._tokenizer.fingerprint}-{template_digest(self._chat().tokenizer)}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if chat_template not in (False, None, True, "default"):
            raise UserError(f"Tasks take the default chat template, not {chat_template!r}. Give True in its place.")
        return str(self._chat().tokenizer.settings["chat_template"]) if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        variables = {} if add_generation_prompt else {"continue_final_message": True}
        try:
            return self._chat().render([*chat_history], variables, prompt=add_generation_prompt)
        except BadRecord as cause:
            raise UserError(f"Cannot make a task's prompt: {cause}.") from None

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
        # A tokenizer may read a special token in a plain text as its letters, but never in a filled-in template.
        ids = (self._template or self._tokenizer).encode(string)
        start = self._tokenizer.start
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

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

    def _prompt(self, request: Instance) -> Prompt:
        """With all its tokens, and as yet without a seed."""
        options: dict[str, Any] = dict(normalize_gen_kwargs(request.args[1], NEW_TOKENS))
        until, most, stops = options.pop("until"), options.pop("max_gen_toks"), self._tokenizer.stops
        sampling = _sampling(options, request.task_name)
        if most < 1:
            raise UserError(f"The task {request.task_name} has max_gen_toks={most}. Give it 1 or more.")
        if most >= self.max_length:
            raise UserError(
                f"The task {request.task_name} generates up to {most} tokens, which leaves no room for a prompt at "
                f"seq_length={self.max_length}. Give a longer one, or leave the task out."
            )
        if self._template:
            until, stops = [*until, self._template.turn.stop_text], self._template.stops
        tokens = self.tok_encode(request.args[0]) or [self.prefix_token_id]
        return Prompt(tokens, most, stops, [text for text in until if text], sampling)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        whole = [self._prompt(request) for request in requests]
        self._note_shortened(sum(len(it.tokens) + it.max_new_tokens > self.max_length for it in whole), "continue")
        seeds = prompt_seeds(torch.initial_seed() if self._seed is None else self._seed, (it.tokens for it in whole))
        prompts = [
            replace(prompt, tokens=prompt.tokens[-(self.max_length - prompt.max_new_tokens) :], seed=seed)
            for prompt, seed in zip(whole, seeds, strict=True)
        ]
        return [
            postprocess_generated_text(self._tokenizer.backend.decode(new), list(prompt.stop_texts), None)
            for prompt, new in zip(prompts, self._complete(prompts), strict=True)
        ]
