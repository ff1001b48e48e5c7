"""Answers requests with the model as the ranks hold it, through Megatron-Core's pipeline schedules."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from primus_hybrid.data.samples import Rows
from primus_hybrid.errors import RunError
from primus_hybrid.evaluation.requests import Answer, Request
from primus_hybrid.kernels.cross_entropy import slice_tokens
from primus_hybrid.model.batch import MicroBatch, micro_batch
from primus_hybrid.model.head import Head
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.planning.plan import AUTO_TOKENS_ON_CPU

ALIGNMENT = 64
"""A short micro-batch gives each rank a multiple of this many tokens."""
BATCHES_PER_STAGE = 4
"""So many micro-batches for each pipeline stage go through at a time."""

Packed = list[tuple[Request, int]]
"""The requests of one micro-batch, each with the place of its first answer."""
UseLogits = Callable[[Tensor, Tensor, Tensor], None]
"""Takes some tokens' fp32 logits [N, vocabulary], their next tokens [N], and the places of their answers [N]."""


class NotFinite(RunError):
    pass


class _SomeTokens(Head):
    """A head for chosen tokens, because the logits of a whole micro-batch may not fit."""

    def __init__(self, head: Head) -> None:
        vars(self).update(vars(head))
        self._all, self.chosen = head._for_own_vocabulary(0), torch.zeros(0, dtype=torch.long)

    def _for_own_vocabulary(self, depth: int) -> Tensor:
        return self._all[self.chosen]


class Scorer:
    """All ranks call it with the same requests, and all get the same answers."""

    def __init__(
        self,
        model: ParallelModel,
        tokens: int,
        chunks: Sequence[nn.Module] = (),
        between_batches: Callable[[], None] = lambda: None,
    ) -> None:
        """A micro-batch holds up to `tokens` tokens. `chunks` are the model's, as training has wrapped them."""
        self.model, self.capacity, self.between_batches = model, tokens, between_batches
        self.chunks, self.groups = list(chunks or model.chunks), model.runtime.groups
        self.config = copy.deepcopy(model.config)
        self.config.data.reset_at_documents = True

    @classmethod
    def for_length(cls, model: ParallelModel, length: int) -> "Scorer":
        """For samples and requests of up to `length` tokens, in one process."""
        model.shape.check_seq_length(length)
        tokens = AUTO_TOKENS_ON_CPU if model.runtime.device.type == "cpu" else 4 * AUTO_TOKENS_ON_CPU
        return cls(model, max(length, tokens))

    @torch.no_grad()
    def token_losses(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Training's losses and weights, [rows, length] for samples [rows, length + 1]. For a model on one rank."""
        model, count = self.model, len(rows.tokens)
        batch = micro_batch(rows.tokens, rows.starts, model.config, model.runtime, scored=rows.scored)
        _, losses = model.losses(model.chunks[0], batch, mtp=False)
        return losses.view(count, -1).double().cpu().numpy(), batch.weights[0].view(count, -1).cpu().numpy()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within it, a pass leaves nothing behind that training would read, such as the experts' load."""
        modes = [chunk.training for chunk in self.chunks]
        try:
            for chunk in self.chunks:
                chunk.eval()
            with torch.no_grad():
                yield
        finally:
            for chunk, mode in zip(self.chunks, modes, strict=True):
                chunk.train(mode)

    def __call__(self, requests: Sequence[Request]) -> list[Answer]:
        ends = np.cumsum([0, *(request.scored for request in requests)])
        found = torch.zeros(2, int(ends[-1]), dtype=torch.float64, device=self.model.runtime.device)

        def answer(logits: Tensor, labels: Tensor, places: Tensor) -> None:
            logprobs = logits.log_softmax(-1)
            found[0, places] = logprobs.gather(1, labels[:, None])[:, 0].double()
            found[1, places] = logprobs.argmax(-1).double()

        with self.evaluating():
            self.run_requests(requests, answer)
        dist.all_reduce(found)
        logprobs, likeliest = found.cpu().numpy()
        if np.isnan(logprobs).any():
            raise NotFinite("The model's logits are not finite, so it cannot be scored.")
        return [Answer(logprobs[a:b], likeliest[a:b].astype(int)) for a, b in pairwise(ends)]

    def run_requests(self, requests: Sequence[Request], use: UseLogits, packs: bool = True) -> None:
        """One rank uses the logits of each scored token. The places count those tokens in the order of the requests.

        Without `packs`, each request has a micro-batch to itself.
        """
        places = np.cumsum([0, *(request.scored for request in requests)])
        batches, dp, stages = self._pack(requests, places, packs), self.groups.dp, self.groups.pp.size()
        at_a_time = BATCHES_PER_STAGE * stages * dp.size()
        for first in range(0, len(batches), at_a_time):
            some = batches[first : first + at_a_time]
            some += [[]] * (-len(some) % (stages * dp.size()))
            # Ranks that share experts need the same number of micro-batches, and pipeline stages one length.
            length = max(sum(len(request.tokens) - 1 for request, _ in batch) for batch in some)
            unit = ALIGNMENT * self.groups.tp.size() * self.groups.cp.size()
            length = min(length + -length % unit, self.capacity)
            self.run_batches([self._micro_batch(packed, length) for packed in some[dp.rank() :: dp.size()]], use)

    def _pack(self, requests: Sequence[Request], places: np.ndarray, packs: bool) -> list[Packed]:
        batches: list[Packed] = []
        room = 0
        for request, place in sorted(zip(requests, places, strict=False), key=lambda pair: -len(pair[0].tokens)):
            if not request.scored:
                continue
            size = len(request.tokens) - 1
            if not request.scored <= size <= self.capacity:
                raise ValueError(f"Cannot score {request.scored} of {size + 1} tokens, {self.capacity} at a time.")
            if size > room or not packs:
                batches.append([])
                room = self.capacity
            batches[-1].append((request, int(place)))
            room -= size
        return batches

    def _micro_batch(self, packed: Packed, length: int) -> MicroBatch:
        """Its first row of labels holds the next tokens, and its second the place of each one's answer, or -1."""
        tokens, starts = np.zeros((1, length + 1), np.int64), np.zeros((1, length + 1), bool)
        labels, at = np.full((2, 1, length), -1), 0
        for request, place in packed:
            end = at + len(request.tokens) - 1
            tokens[0, at:end], labels[0, 0, at:end] = request.tokens[:-1], request.tokens[1:]
            labels[1, 0, end - request.scored : end] = np.arange(place, place + request.scored)
            starts[0, end], at = True, end
        if positions := self.model.shape.positions:  # What fills the row must stay within them too.
            starts[0, at::positions] = True
        weights = (labels >= 0).astype(np.float32)
        return micro_batch(tokens, starts, self.config, self.model.runtime, make_targets=lambda *_: (labels, weights))

    def run_batches(self, batches: list[MicroBatch], use: UseLogits) -> None:
        """This rank's micro-batches, of one length on all ranks, and with labels as `_micro_batch` makes them."""
        device = self.model.runtime.device

        def finish(whole: Head, batch: MicroBatch) -> None:
            head, (labels, places) = _SomeTokens(whole), batch.labels
            asked, size = (places >= 0).nonzero()[:, 0], slice_tokens(self.config.model.vocab_size, places.is_cpu)
            for first in range(0, len(asked), size):
                head.chosen = chosen = asked[first : first + size]
                logits = head.logits()
                if self.groups.tp.rank() == 0:
                    use(logits.float(), labels[chosen], places[chosen])

        def forward(source: Iterator[MicroBatch], chunk: nn.Module) -> tuple[Any, Any]:
            batch = next(source)
            stream = self.model.run_stage(chunk, batch, lambda head: finish(head, batch), mtp=False)
            if stream is not None:
                return stream, None
            return torch.zeros((), device=device), lambda nothing: (nothing, nothing.int(), {})

        self.between_batches()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=batches[0].tokens.numel() * self.groups.cp.size(),
            micro_batch_size=1,
            forward_only=True,
        )
