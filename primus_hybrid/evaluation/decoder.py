"""Continues prompts in batches, with the model as the ranks hold it.

Each data-parallel and each context-parallel rank decodes rows of its own, in one micro-batch for each pipeline stage.
All those micro-batches have one shape and step together, as ranks that share experts must. Every rank follows every
row, so the new tokens are all that they exchange.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from primus_hybrid import log
from primus_hybrid.compat.pinned import send
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.evaluation.requests import Prompt, Request, derived_seed
from primus_hybrid.evaluation.sampling import sample
from primus_hybrid.evaluation.scorer import NotFinite, Scorer, UseLogits
from primus_hybrid.kernels.cache import Cache
from primus_hybrid.layers.sublayer import PackedDocuments
from primus_hybrid.model.batch import MicroBatch
from primus_hybrid.shapes import ModelShape
from primus_hybrid.shapes.base import FP8_ALIGNMENT

MOST_ROWS = 64
"""Of one micro-batch."""
CACHE_BYTES_ON_CPU = 2**30
CACHE_SHARE_ON_GPU = 0.25
"""Of the free memory. The rest is for the activations, and for the copies that a cache makes as it changes size."""
PREFILL_STEP = 32
"""A pass reads a multiple of so many tokens of each long prompt, because the scans work in chunks."""
SHRINK_AT = 0.75
"""Finished rows are dropped once no more than this share of a micro-batch is still going."""
STOP_MARGIN = 16
"""So many more tokens than a stop text can span are searched for it, because a decoder may garble the first."""

Watch = Callable[[int, list[int], bool], None]
"""Hears of each new token: the index of its prompt, the new tokens so far, and whether they are all."""


@dataclass(eq=False)
class _Row:
    index: int
    prompt: Prompt
    unread: list[int]
    """The tokens that the cache has yet to take in."""
    new: list[int] = field(default_factory=list)
    has_ended: bool = False

    @classmethod
    def filler(cls) -> "_Row":
        return cls(-1, Prompt([], 0), [], has_ended=True)

    @property
    def most_tokens(self) -> int:
        return len(self.prompt.tokens) + self.prompt.max_new_tokens


def check_generation(shape: ModelShape, tokens: int) -> None:
    shape.check_length(tokens, "A prompt with its new tokens", "Shorten the prompt, or ask for fewer new tokens.")


def _round_up(number: int, unit: int) -> int:
    return number + -number % unit


class Decoder:
    """All ranks call it with the same prompts, and all get the same new tokens."""

    def __init__(
        self, scorer: Scorer, tokenizer: Tokenizer, watch: Watch = lambda *_: None, cached: bool = True
    ) -> None:
        """Without a cache, each new token takes a pass over all before it, which must fit the scorer's capacity."""
        self.scorer, self.tokenizer, self.watch = scorer, tokenizer, watch
        model, groups = scorer.model, scorer.groups
        self.device = model.runtime.device
        self._uncacheable = model.uncacheable_layers
        self.cached = cached and not self._uncacheable
        stages, replica = groups.pp.size(), groups.dp.rank() * groups.cp.size() + groups.cp.rank()
        self._batches = stages * groups.dp.size() * groups.cp.size()
        self._own = slice(replica * stages, (replica + 1) * stages)
        self._tokens_per_pass = scorer.capacity // groups.cp.size()
        self._unit = groups.tp.size() if model.config.parallel.sequence_parallel else 1
        """The tokens of a micro-batch are a multiple of it."""
        if model.config.training.precision == "fp8":
            self._unit *= FP8_ALIGNMENT

    def __call__(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        if not all(len(prompt.tokens) and prompt.max_new_tokens > 0 for prompt in prompts):
            raise ValueError("A prompt needs at least one token, and room for a new one.")
        rows = [_Row(index, prompt, list(prompt.tokens)) for index, prompt in enumerate(prompts)]
        longest = max((row.most_tokens for row in rows), default=0)
        check_generation(self.scorer.model.shape, longest)
        # Not in inference mode: a buffer that Megatron made there would fail in any later training.
        with self.scorer.evaluating():
            if self.cached:
                self._decode_all(rows)
            else:
                self._decode_uncached(rows)
        return [row.new for row in rows]

    def _decode_uncached(self, rows: list[_Row]) -> None:
        if self._uncacheable and dist.get_rank() == 0:
            log.note(f"{self._uncacheable[0]} is not cacheable, so each new token takes a pass over all before it.")
        while rows := [row for row in rows if not row.has_ended]:
            requests = [Request(np.array([*row.prompt.tokens, *row.new, 0]), 1) for row in rows]
            # A custom mixer may pay no heed to where documents begin.
            self._add_tokens(rows, partial(self.scorer.run_requests, requests, packs=not self._uncacheable))

    def _decode_all(self, rows: list[_Row]) -> None:
        """Prompts of a like length share a batch, and the longest come first, so that a lack of memory shows early."""
        waiting = sorted(rows, key=lambda row: -row.most_tokens)
        with self.scorer.model.decoding():
            while waiting:
                count = min(self._most_rows(waiting[0].most_tokens), math.ceil(len(waiting) / self._batches))
                taken, waiting = waiting[: count * self._batches], waiting[count * self._batches :]
                self._decode(taken, count)

    @cached_property
    def _probes(self) -> list[Cache]:
        """Caches of one token, which tell what this rank's layers keep."""
        batches = [[_Row.filler()] for _ in range(self._batches)]
        caches = [Cache(1, 1, 1, self.device) for _ in batches[self._own]]
        self._step(batches, caches, 1)
        return caches

    def _cache_bytes(self) -> float:
        if self.device.type == "cpu":
            return CACHE_BYTES_ON_CPU
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return CACHE_SHARE_ON_GPU * (torch.cuda.mem_get_info(self.device)[0] + idle)

    def _most_rows(self, tokens: int) -> int:
        """For a micro-batch whose rows reach so many tokens, as the rank with the least room has it."""
        needed = sum(cache.bytes_per_row(tokens) for cache in self._probes)
        most = min(int(self._cache_bytes() / max(needed, 1)), self._tokens_per_pass // PREFILL_STEP, MOST_ROWS)
        agreed = torch.tensor([most], device=self.device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
        return max(int(agreed), 1)

    def _decode(self, rows: list[_Row], count: int) -> None:
        """Brings these rows to their end, in micro-batches of `count`."""
        most_tokens = rows[0].most_tokens
        # With a whole unit of rows, a step has one token a row and needs no scan.
        if count % self._unit and _round_up(count, self._unit) <= self._most_rows(most_tokens):
            count = _round_up(count, self._unit)
        rows = rows + [_Row.filler() for _ in range(count * self._batches - len(rows))]
        batches = [rows[first :: self._batches] for first in range(self._batches)]
        at_once = max(self._tokens_per_pass // count // PREFILL_STEP, 1) * PREFILL_STEP
        at_once = min(at_once, max(len(row.unread) for row in rows))
        caches = [Cache(count, most_tokens, at_once, self.device) for _ in batches[self._own]]
        while going := max(sum(not row.has_ended for row in batch) for batch in batches):
            kept = _round_up(going, self._unit)
            if kept <= SHRINK_AT * len(batches[0]):
                orders = [
                    np.argsort([row.has_ended for row in batch], stable=True)[:kept].tolist() for batch in batches
                ]
                batches = [[batch[at] for at in order] for batch, order in zip(batches, orders, strict=True)]
                for cache, order in zip(caches, orders[self._own], strict=True):
                    cache.keep(order)
            self._step(batches, caches, at_once)

    def _step(self, batches: list[list[_Row]], caches: list[Cache], at_once: int) -> None:
        """Each row reads up to `at_once` tokens. One that then has none left gets a new token."""
        rows = [row for batch in batches for row in batch]
        length = min(max(1, *(len(row.unread) for row in rows)), at_once)
        length = _round_up(length, self._unit // math.gcd(self._unit, len(batches[0])))
        ready = [row for row in rows if 0 < len(row.unread) <= at_once]
        places = {row: place for place, row in enumerate(ready)}
        own = []
        for batch, cache in zip(batches[self._own], caches, strict=True):
            tokens, labels = np.zeros((len(batch), length), np.int64), np.full((2, len(batch), length), -1)
            counts = [min(len(row.unread), at_once) for row in batch]
            for at, (row, count) in enumerate(zip(batch, counts, strict=True)):
                tokens[at, :count] = row.unread[:count]
                if row in places:  # As in the scorer, the second row of labels says where a token's logits go.
                    labels[1, at, count - 1] = places[row]
            ids, marks = (send(torch.from_numpy(it), self.device) for it in (tokens, labels))
            documents = PackedDocuments.of(cache.extend(counts, length))
            own.append(MicroBatch(ids.view(1, -1), marks.flatten(1), marks.new_empty(0), documents))
        for row in rows:
            del row.unread[:at_once]
        self._add_tokens(ready, partial(self.scorer.run_batches, own))

    def _add_tokens(self, rows: list[_Row], run: Callable[[UseLogits], None]) -> None:
        """`run` makes a pass in which the place of each row's logits is its index in `rows`."""
        found = torch.zeros(len(rows), dtype=torch.int64, device=self.device)

        def choose(logits: Tensor, _: Tensor, places: Tensor) -> None:
            # A model may have spare rows, which stand for no token.
            logits = logits[:, : self.tokenizer.vocab_size]
            largest, tokens = logits.max(-1)
            for at, row in enumerate(rows[place] for place in places.tolist()):
                if row.prompt.sampling.temperature:
                    tokens[at] = sample(logits[at], row.prompt.sampling, derived_seed(row.prompt.seed, len(row.new)))
            found[places] = torch.where(largest.isfinite(), tokens, -1)

        run(choose)
        if rows and dist.get_world_size() > 1:
            dist.all_reduce(found)
        for row, token in zip(rows, found.tolist(), strict=True):
            if token < 0:
                raise NotFinite("The model's logits are not finite, so it cannot generate.")
            row.new.append(token)
            row.has_ended = self._has_ended(row.prompt, row.new)
            row.unread = [] if row.has_ended else [token]
            self.watch(row.index, row.new, row.has_ended)

    def _has_ended(self, prompt: Prompt, new: list[int]) -> bool:
        if len(new) >= prompt.max_new_tokens or new[-1] in prompt.stop_tokens:
            return True
        if not prompt.stop_texts:
            return False
        reach = max(len(text.encode()) for text in prompt.stop_texts) + STOP_MARGIN
        tail = self.tokenizer.decode(new[-reach:])
        return any(text in tail for text in prompt.stop_texts)
