"""One optimizer step, and one batch of validation, through Megatron-Core's pipeline schedules."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from primus_hybrid.bucket import Outage
from primus_hybrid.data.samples import Rows, Samples
from primus_hybrid.errors import UserError
from primus_hybrid.model.batch import MicroBatch, micro_batch
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.objectives import Objective, run_stage
from primus_hybrid.model.optimizer import Optimizer
from primus_hybrid.model.qk_clip import QKClip
from primus_hybrid.model.targets import padded_positions
from primus_hybrid.training.guard import NO_TOKENS, NOT_FINITE
from primus_hybrid.training.stragglers import ComputeTimer


@dataclass
class StepResult:
    loss: float
    grad_norm: float
    skip_reason: str | None
    """Why the step was not applied."""
    extras: dict[str, float]
    """The objective's further figures, and those of routing and QK-clip where there are any."""


class Stepper:
    def __init__(
        self, model: ParallelModel, optimizer: Optimizer, samples: Samples, objective: Objective | None = None
    ) -> None:
        self.model, self.optimizer, self.samples, self.objective = model, optimizer, samples, objective or Objective()
        self.config, self.groups, self.device = model.config, model.runtime.groups, model.runtime.device
        self.micro_batch_size = int(self.config.training.micro_batch_size)
        self._timeline = self.config.timeline
        self.expert_loads = torch.zeros(len(model.routers), device=self.device)
        """For each of the model's routers, the busiest expert's tokens over the mean in the last step."""
        self._clip = QKClip(model)
        self._names = self.objective.sum_names(self.config)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Rows]] = {}
        model.megatron.finalize_model_grads_func = self._finalize
        self.timer = ComputeTimer(self.device)
        if dist.get_world_size() > 1:
            model.megatron.timers = self.timer

    def read_ahead(self, step: int) -> Future[Rows]:
        if step not in self._ahead:
            own_rows = self._timeline.batch_of(step) // self.groups.dp.size()
            first = self._timeline.samples(step - 1) + self.groups.dp.rank() * own_rows
            self._ahead = {step: self._reader.submit(self.samples.rows, first, own_rows)}
        return self._ahead[step]

    def _micro_batch(self, rows: Rows, rows_that_count: int | None = None) -> MicroBatch:
        config, runtime, targets = self.config, self.model.runtime, self.objective.targets
        return micro_batch(
            rows.tokens, rows.starts, config, runtime, rows_that_count, targets, rows.scored, rows.padding
        )

    def _split(self, rows: Rows) -> list[MicroBatch]:
        size, rows = self.micro_batch_size, rows.with_prompts() if self.objective.learns_prompts else rows
        return [self._micro_batch(rows.part(slice(at, at + size))) for at in range(0, len(rows.tokens), size)]

    def _scale_aux_loss(self, rows: Rows, batches: list[MicroBatch]) -> Tensor | int:
        """Sets the routers' `aux_loss_scale`, and gives the number of unpadded tokens in the global batch.

        The auxiliary loss is a mean over the unpadded tokens, but Megatron divides every gradient by the number of
        scored tokens. The scale is the ratio of the two.
        """
        if not (self.model.routers and self.config.model.moe_aux_loss_coeff):
            return len(rows.tokens) * self.groups.dp.size() * self.config.training.seq_length
        counts = torch.zeros(2, dtype=torch.int64, device=self.device)
        counts[0] += sum(batch.weights[0].ne(0).sum() for batch in batches)
        if self.groups.cp.rank() == 0:  # The others have the same rows.
            counts[1] += int(np.count_nonzero(~padded_positions(rows.padding)))
        dist.all_reduce(counts, group=self.groups.dp_cp)
        scored, unpadded = counts.clamp(min=1)
        scale = scored / unpadded
        for router in self.model.routers:
            router.aux_loss_scale = scale
        return unpadded

    def _finalize(self, *args: Any, **kwargs: Any) -> None:
        if self.model.routers:
            # Read before Megatron moves the expert bias by these counts and clears them.
            counts = torch.stack([router.local_tokens_per_expert for router in self.model.routers])
            dist.all_reduce(counts, group=self.groups.tp_dp_cp)
            self.expert_loads = counts.amax(1) / counts.float().mean(1).clamp(min=1e-9)
        finalize_model_grads(*args, **kwargs)
        for router in self.model.routers:
            if router.expert_bias is None:
                router.local_tokens_per_expert.zero_()

    def _run(self, batches: list[MicroBatch], train: bool) -> Tensor:
        """The objective's sums that this rank alone reports: one row in training, and else one a micro-batch."""
        totals = torch.zeros(1 if train else len(batches), len(self._names), dtype=torch.float64, device=self.device)

        def forward(source: Iterator[tuple[int, MicroBatch]], chunk: nn.Module) -> tuple[Any, Any]:
            number, batch = next(source)
            output = run_stage(self.objective, self.model, chunk, batch, train)
            if isinstance(output, Tensor):
                return output, None
            (total, sums), count = output, batch.weights[0].ne(0).sum()
            for name, value in ({"loss": total} | sums | {"tokens": count}).items():
                if name not in self._names:
                    raise UserError(f"{self.objective.name}.loss gives {name!r}. List that in its `figures`.")
                totals[0 if train else number, self._names.index(name)] += value.detach()
            # Megatron divides the gradients by the sum of these counts over the whole global batch.
            return total, lambda total: (total * 1, count.int(), {})

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[enumerate(batches) for _ in self.optimizer.chunks],
            model=self.optimizer.chunks,
            num_microbatches=len(batches),
            seq_length=self.micro_batch_size * self.config.training.seq_length,
            micro_batch_size=1,
            forward_only=not train,
        )
        return totals * (self.groups.tp.rank() == 0)

    def _by_name(self, sums: list[float]) -> dict[str, float]:
        return dict(zip(self._names, sums, strict=True))

    def accumulate_gradients(self, step: int) -> Tensor:
        """Runs the step's global batch. Gives the objective's sums, then the auxiliary loss and the expert load."""
        rows = self.read_ahead(step).result()
        self.read_ahead(step + 1)
        self.optimizer.zero_grad()
        batches = self._split(rows)
        self.timer.begin_passes()
        balanced_tokens = self._scale_aux_loss(rows, batches)
        with self._clip.measuring(self.optimizer.steps_taken + 1):
            totals = self._run(batches, train=True)[0]
        routing = torch.zeros(2, dtype=torch.float64, device=self.device)
        for router in self.model.routers:
            routing[0] += router.aux_loss_sum / balanced_tokens
            router.aux_loss_sum = 0.0
        routing[1] = self.expert_loads.sum() / self.groups.tp_dp_cp.size()
        summed = torch.cat([totals, routing / max(self.config.model.pattern.symbols.count("E"), 1)])
        dist.all_reduce(summed)
        return summed

    def train(
        self,
        step: int,
        lr: float,
        reason_to_skip: Callable[[float, float], str | None] = lambda loss, norm: None,
        after_backward: Callable[[], None] = lambda: None,
    ) -> StepResult:
        """Updates the model, unless the loss or gradient norm is not finite, or `reason_to_skip` rejects them."""
        biases = [(it.expert_bias, it.expert_bias.clone()) for it in self.model.routers if it.expert_bias is not None]
        summed = self.accumulate_gradients(step)
        after_backward()
        # The host waits for the device here, because it decides whether to update.
        figures = torch.cat([summed, self.optimizer.grad_norm()[None], self._clip.largest()]).tolist()
        aux_loss, expert_load, norm, *logit = figures[len(self._names) :]
        sums = self._by_name(figures[: len(self._names)])
        extras = self.objective.means(sums, self.config)
        if logit:
            extras["max_attention_logit"] = logit[0]
        loss = extras.pop("loss")
        if "E" in self.config.model.pattern.symbols:
            extras["expert_load"] = expert_load
            if self.config.model.moe_aux_loss_coeff:
                extras["aux_loss"] = aux_loss
        is_finite = math.isfinite(loss) and math.isfinite(norm)
        reason = reason_to_skip(loss, norm) if is_finite else NOT_FINITE if sums["tokens"] else NO_TOKENS
        if reason:
            # Megatron has moved them already.
            for bias, before in biases:
                bias.copy_(before)
        else:
            self._clip.apply(self.optimizer)
            self.optimizer.update(lr, norm)
        return StepResult(loss, norm, reason, extras)

    @torch.no_grad()
    def validate(
        self,
        sources: Sequence[tuple[Samples, int]],
        text_bytes: Callable[[np.ndarray, np.ndarray], np.ndarray],
        may_go_on: Callable[[UserError | Outage | None], bool] = lambda _: True,
    ) -> np.ndarray | None:
        """The summed loss, tokens and bytes, [sources, 3], of so many of each source's first samples.

        Before each batch, `may_go_on` hears of any fault in this rank's data. If it says no, there is no result.
        """
        size, dp = self.micro_batch_size, self.groups.dp
        own = self._timeline.batch // (dp.size() * size)
        # A micro-batch holds one source: its number, the first sample, and how many rows count.
        work = [(at, first, count - first) for at, (_, count) in enumerate(sources) for first in range(0, count, size)]
        work += [(0, 0, 0)] * (-len(work) % (own * dp.size()))
        sums, columns = np.zeros((len(sources), 3)), [self._names.index(name) for name in ("loss", "tokens")]
        for chunk in self.optimizer.chunks:
            chunk.eval()
        try:
            for start in range(dp.rank() * own, len(work), own * dp.size()):
                share, fault = work[start : start + own], None
                try:
                    rows = [(sources[at][0].rows(first, size), counting) for at, first, counting in share]
                except (UserError, Outage) as error:
                    fault = error
                if not may_go_on(fault):
                    return None
                totals = self._run([self._micro_batch(*part) for part in rows], train=False)[:, columns].tolist()
                for (at, _, _), (read, counting), total in zip(share, rows, totals, strict=True):
                    tokens, starts, _ = read
                    counted = (self.objective.targets(tokens, starts, self.config)[1][0] != 0) & read.targets_are_text
                    text = (text_bytes(tokens, starts) * counted)[:counting].sum()
                    sums[at] += [*total, text / self.config.parallel.ranks_per_replica]
        finally:
            for chunk in self.optimizer.chunks:
                chunk.train()
        summed = torch.from_numpy(sums).to(self.device)
        dist.all_reduce(summed)
        return summed.cpu().numpy()
