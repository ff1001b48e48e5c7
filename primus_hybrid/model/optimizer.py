"""Megatron-Core's data parallelism and optimizer around a model, with its state by tensor name."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from primus_hybrid.checkpoint import MOMENTS, WEIGHT, Checkpoint, Shard
from primus_hybrid.compat.megatron import master_shards, use_fused_adamw
from primus_hybrid.model.model import ParallelModel, Values
from primus_hybrid.model.pieces import Piece


class Optimizer:
    def __init__(self, model: ParallelModel) -> None:
        self.model, self.settings = model, model.config.optimizer
        parallel, groups, megatron = model.config.parallel, model.runtime.groups, model.megatron
        # With one replica there is nothing to share out or to overlap. Under TP the experts have several.
        replicated = groups.dp_cp.size() > 1 or (bool(megatron.num_moe_experts) and groups.expt_dp.size() > 1)
        self.distributed = parallel.use_distributed_optimizer and replicated
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            bucket_size=parallel.ddp_bucket_size,
            use_distributed_optimizer=self.distributed,
            overlap_grad_reduce=parallel.overlap_grad_reduce and replicated,
            overlap_param_gather=parallel.overlap_param_gather and replicated,
        )
        self.chunks = [
            DistributedDataParallel(megatron, ddp, chunk, disable_bucketing=index > 0, pg_collection=groups)
            for index, chunk in enumerate(model.chunks)
        ]
        if ddp.overlap_grad_reduce:
            no_sync = [chunk.no_sync for chunk in self.chunks]
            megatron.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        settings = OptimizerConfig(
            lr=self.settings.lr,
            weight_decay=self.settings.weight_decay,
            adam_beta1=self.settings.adam_beta1,
            adam_beta2=self.settings.adam_beta2,
            adam_eps=self.settings.adam_eps,
            bf16=megatron.bf16,
            params_dtype=megatron.params_dtype,
            use_distributed_optimizer=self.distributed,
            overlap_param_gather=ddp.overlap_param_gather,
        )
        self.chain = get_megatron_optimizer(settings, self.chunks, use_gloo_process_groups=False, pg_collection=groups)
        self.steps_taken = 0
        self._adams: list[torch.optim.Optimizer] = []
        self._owned: dict[Tensor, tuple[int, dict[str, Tensor]]] = {}
        for optimizer in self.chain.chained_optimizers:
            if not optimizer.is_stub_optimizer:
                use_fused_adamw(optimizer)
                self._adams.append(optimizer.optimizer)
                for parameter, start, master in master_shards(optimizer, model.parameters()):
                    state = optimizer.optimizer.state[master]
                    self._owned[parameter] = start, {WEIGHT: master, **{kind: state[kind] for kind in MOMENTS}}

    def zero_grad(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.chain.zero_grad()

    def _grad_norm(self) -> Tensor:
        """Each optimizer names the gradients that this rank alone counts, and the group that holds the rest."""
        device = self.model.runtime.device
        total = torch.zeros((), dtype=torch.float64, device=device)
        for optimizer in self.chain.chained_optimizers:
            grads = optimizer.get_grads_for_grad_norm()
            if device.type == "cpu":
                # A CPU adds up a long fp32 vector too inexactly for layouts to agree, so it goes in parts.
                grads = [part for grad in grads for part in grad.view(-1).split(1 << 16)]
            squares = torch.stack(torch._foreach_norm(grads)).double().square().sum() if grads else total * 0
            dist.all_reduce(squares, group=optimizer.get_grad_stats_parallel_group())
            total = total + squares
        return total.sqrt()

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor) -> tuple[float, bool]:
        """Clips and updates, unless the loss or a gradient is not finite. Gives the norm, and whether it did."""
        self.chain.prepare_grads()
        # The host waits for the device here, because it decides whether to update.
        norm, loss_value = torch.stack([self._grad_norm(), loss.double()]).tolist()
        if not (math.isfinite(norm) and math.isfinite(loss_value)):
            return norm, False
        groups = [group for adam in self._adams for group in adam.param_groups]
        grads = [master.grad for group in groups for master in group["params"]]
        if grads and 0 < self.settings.clip_grad < norm:
            torch._foreach_mul_(grads, self.settings.clip_grad / norm)
        for group in groups:
            group["lr"] = lr
        self.chain.step_with_ready_grads()
        self.steps_taken += 1
        return norm, True

    def _owned_run(self, piece: Piece) -> tuple[int, dict[str, Tensor]]:
        """Where this rank's run of the piece starts in it, and that run of the master weight and of each moment."""
        if piece.holder not in self._owned:
            return 0, {}
        start, tensors = self._owned[piece.holder]
        first = max(start, piece.start)
        last = min(start + tensors[WEIGHT].numel(), piece.start + piece.region.size)
        runs = {kind: tensor.detach().view(-1)[first - start : last - start] for kind, tensor in tensors.items()}
        return first - piece.start, runs if first < last else {}

    def fill(self, values: Values) -> None:
        """Sets the model's weights and their fp32 masters."""

        def set_master(piece: Piece, tensor: Tensor) -> None:
            first, runs = self._owned_run(piece)
            if runs:
                runs[WEIGHT].copy_(tensor.flatten()[first : first + len(runs[WEIGHT])])

        for _, tensors in self._owned.values():
            tensors[WEIGHT].detach().zero_()
        self.model.fill(values, set_master)

    def load_moments(self, checkpoint: Checkpoint) -> None:
        for piece in self.model.pieces:
            first, runs = self._owned_run(piece)
            for kind in MOMENTS if runs else ():
                values = checkpoint.read(piece.name, kind, piece.region).flatten()
                runs[kind].copy_(values[first : first + len(runs[kind])])
        self.steps_taken = checkpoint.manifest.optimizer_steps or 0
        states: list[dict[str, Any]] = [state for adam in self._adams for state in adam.state.values()]
        for state in states:
            state["step"].fill_(self.steps_taken)

    def shards(self) -> Iterator[Shard]:
        """This rank's part of a checkpoint. Over all ranks, each value comes exactly once."""
        for piece in self.model.pieces:
            if not piece.first_in_replica:
                continue
            if not self.model.specs[piece.name].trained:
                if piece.first_replica:
                    yield Shard(piece.name, piece.region, 0, {WEIGHT: piece.view(piece.holder).flatten()})
            elif self.distributed or piece.first_replica:
                first, runs = self._owned_run(piece)
                if runs:
                    yield Shard(piece.name, piece.region, first, runs)
