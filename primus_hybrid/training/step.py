"""One optimizer step, and one validation, through Megatron-Core's pipeline schedules."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from primus_hybrid.data.samples import Samples
from primus_hybrid.model.batch import MicroBatch, micro_batch
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.optimizer import Optimizer


@dataclass
class StepResult:
    loss: float
    grad_norm: float
    updated: bool
    extras: dict[str, float]
    """`mtp_loss`, `aux_loss` and `expert_load`, where the model has them."""


class Stepper:
    def __init__(self, model: ParallelModel, optimizer: Optimizer, samples: Samples) -> None:
        self.model, self.optimizer, self.samples = model, optimizer, samples
        self.config, self.groups, self.device = model.config, model.runtime.groups, model.runtime.device
        training = self.config.training
        self.micro_batch_size = int(training.micro_batch_size)
        self.own_rows = training.global_batch_size // self.groups.dp.size()
        self.heads = 1 + len(model.shape.mtp_blocks)
        mtp_weight = self.config.model.mtp_loss_scaling_factor / max(self.heads - 1, 1)
        self.head_weights = torch.tensor([1.0] + [mtp_weight] * (self.heads - 1), device=self.device)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[tuple[np.ndarray, np.ndarray]]] = {}
        self._expert_load = torch.zeros((), device=self.device)
        model.megatron.finalize_model_grads_func = self._finalize

    def _first_sample(self, batch: int) -> int:
        return batch * self.config.training.global_batch_size + self.groups.dp.rank() * self.own_rows

    def _split(self, tokens: np.ndarray, starts: np.ndarray, rows_that_count: int) -> list[MicroBatch]:
        size, runtime = self.micro_batch_size, self.model.runtime
        return [
            micro_batch(tokens[at : at + size], starts[at : at + size], self.config, runtime, rows_that_count - at)
            for at in range(0, len(tokens), size)
        ]

    def _training_batches(self, step: int) -> list[MicroBatch]:
        def read(step: int) -> Future[tuple[np.ndarray, np.ndarray]]:
            return self._reader.submit(self.samples.read, self._first_sample(step - 1), self.own_rows)

        current = self._ahead.get(step) or read(step)
        self._ahead = {step + 1: read(step + 1)}
        return self._split(*current.result(), self.own_rows)

    def _finalize(self, *args: Any, **kwargs: Any) -> None:
        if self.model.routers:
            # Read before Megatron moves the expert bias by these counts and clears them.
            counts = torch.stack([router.local_tokens_per_expert for router in self.model.routers])
            dist.all_reduce(counts, group=self.groups.tp_dp_cp)
            self._expert_load = (counts.amax(1) / counts.float().mean(1).clamp(min=1e-9)).sum()
        finalize_model_grads(*args, **kwargs)

    def _run(self, batches: list[MicroBatch], train: bool) -> Tensor:
        """[2, heads]: the summed losses and the counted tokens that this rank alone reports."""
        totals = torch.zeros(2, self.heads, dtype=torch.float64, device=self.device)

        def forward(source: Iterator[MicroBatch], chunk: nn.Module) -> tuple[Any, Any]:
            batch = next(source)
            output = self.model.losses(chunk, batch, mtp=train)
            if isinstance(output, Tensor):
                return output, None
            sums, counts = output[0], batch.weights.sum(1)
            totals[0, : len(sums)] += sums.detach()
            totals[1] += counts
            # Megatron divides the gradients by the sum of these counts over the whole global batch.
            return sums, lambda sums: (sums @ self.head_weights[: len(sums)], counts[0].int(), {})

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(batches) for _ in self.optimizer.chunks],
            model=self.optimizer.chunks,
            num_microbatches=len(batches),
            seq_length=self.micro_batch_size * self.config.training.seq_length,
            micro_batch_size=1,
            forward_only=not train,
        )
        return totals * (self.groups.tp.rank() == 0)

    def accumulate_gradients(self, step: int) -> Tensor:
        """Runs the step's global batch. Gives the loss, the MTP and auxiliary losses, and the expert load."""
        self.optimizer.zero_grad()
        totals = self._run(self._training_batches(step), train=True)
        routing = torch.zeros(2, dtype=torch.float64, device=self.device)
        for router in self.model.routers:
            routing[0] += router.aux_loss_sum / self.config.tokens_per_step
            router.aux_loss_sum = 0.0
        routing[1] = self._expert_load / self.groups.tp_dp_cp.size()
        summed = torch.cat([totals.flatten(), routing])
        dist.all_reduce(summed)
        sums, counts = summed[: 2 * self.heads].view(2, -1)
        losses = sums / counts.clamp(min=1)
        moe_layers = max(self.config.model.pattern.symbols.count("E"), 1)
        return torch.cat(
            [losses[:1], losses[1:].sum(0, keepdim=True) / max(self.heads - 1, 1), summed[-2:] / moe_layers]
        )

    def train(self, step: int, lr: float) -> StepResult:
        figures = self.accumulate_gradients(step)
        grad_norm, updated = self.optimizer.step(lr, figures[0])
        loss, mtp_loss, aux_loss, expert_load = figures.tolist()
        extras = {"mtp_loss": mtp_loss} if self.heads > 1 else {}
        if "E" in self.config.model.pattern.symbols:
            extras["expert_load"] = expert_load
            if self.config.model.moe_aux_loss_coeff:
                extras["aux_loss"] = aux_loss
        return StepResult(loss, grad_norm, updated, extras)

    @torch.no_grad()
    def validate(self, samples: Samples) -> Iterator[float]:
        """The mean loss so far after each batch of validation samples. They are the same every time."""
        training = self.config.training
        count = min(training.eval_iters * training.global_batch_size, samples.samples_per_pass)
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        for chunk in self.optimizer.chunks:
            chunk.eval()
        for batch in range(-(-count // training.global_batch_size)):
            first = self._first_sample(batch)
            own = self._run(self._split(*samples.read(first, self.own_rows), count - first), train=False)[:, 0].clone()
            dist.all_reduce(own)
            totals += own
            yield (totals[0] / totals[1].clamp(min=1)).item()
        for chunk in self.optimizer.chunks:
            chunk.train()
