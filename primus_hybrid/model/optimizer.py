"""Megatron-Core's data parallelism and optimizer around a model, with its state by tensor name."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from primus_hybrid.checkpoint import WEIGHT, Checkpoint, Shard
from primus_hybrid.compat.cpu import passing_for_cuda
from primus_hybrid.compat.megatron import master_shards, replace_update_rule
from primus_hybrid.model.model import ParallelModel, Values
from primus_hybrid.model.pieces import Piece
from primus_hybrid.model.update_rules import UPDATE_RULES
from primus_hybrid.shapes.optimizer import OptimizerShape


def squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    if device.type == "cpu":
        # A CPU adds up a long fp32 vector too inexactly for layouts to agree, so it goes in parts.
        tensors = [part for tensor in tensors for part in tensor.view(-1).split(1 << 16)]
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack(torch._foreach_norm(tensors)).double().square().sum()


class Optimizer:
    def __init__(self, model: ParallelModel) -> None:
        self.model, self.settings = model, model.config.optimizer
        self.shape = OptimizerShape.from_config(model.config)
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
            bf16=megatron.bf16,
            params_dtype=megatron.params_dtype,
            use_distributed_optimizer=self.distributed,
            overlap_param_gather=ddp.overlap_param_gather,
        )
        with passing_for_cuda(model.runtime.device):
            self.chain = get_megatron_optimizer(
                settings, self.chunks, use_gloo_process_groups=False, pg_collection=groups
            )
        self.steps_taken = 0
        self._rules: list[torch.optim.Optimizer] = []
        self._owned: dict[Tensor, tuple[int, dict[str, Tensor]]] = {}
        for optimizer in self.chain.chained_optimizers:
            if not optimizer.is_stub_optimizer:
                self._rules.append(replace_update_rule(optimizer, partial(UPDATE_RULES[self.shape], self.settings)))
                for parameter, start, master in master_shards(optimizer, model.parameters()):
                    state = self._rules[-1].state[master]
                    self._owned[parameter] = start, {WEIGHT: master} | {kind: state[kind] for kind in self.shape.states}

    def zero_grad(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.chain.zero_grad()

    @torch.no_grad()
    def grad_norm(self) -> Tensor:
        """Each optimizer names the gradients that this rank alone counts, and the group that holds the rest."""
        self.chain.prepare_grads()
        total = squared_norm([], self.model.runtime.device)
        for optimizer in self.chain.chained_optimizers:
            squares = squared_norm(optimizer.get_grads_for_grad_norm(), total.device)
            dist.all_reduce(squares, group=optimizer.get_grad_stats_parallel_group())
            total = total + squares
        return total.sqrt()

    @torch.no_grad()
    def update(self, lr: float, norm: float) -> None:
        """Clips and applies the gradients, whose `grad_norm` is `norm`."""
        groups = [group for rule in self._rules for group in rule.param_groups]
        grads = [master.grad for group in groups for master in group["params"]]
        if grads and 0 < self.settings.clip_grad < norm:
            torch._foreach_mul_(grads, self.settings.clip_grad / norm)
        for group in groups:
            group["lr"] = lr
        self.chain.step_with_ready_grads()
        self.steps_taken += 1

    def _owned_run(self, piece: Piece) -> tuple[int, dict[str, Tensor]]:
        """Where this rank's run of the piece starts in it, and that run of the master weight and of its state."""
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

    def load(self, checkpoint: Checkpoint, with_state: bool) -> None:
        """A rank reads only the values that it updates, and gets the other weights from its replicas."""
        for tensor in (*self.model.parameters(), *(tensors[WEIGHT] for _, tensors in self._owned.values())):
            tensor.detach().zero_()  # The vocabulary's padding is no piece.

        def load_one(piece: Piece) -> None:
            first, runs = self._owned_run(piece)
            if not piece.holder.requires_grad:
                piece.view(piece.holder).copy_(checkpoint.read(piece.name, region=piece.region))
            for kind, run in runs.items():
                if kind == WEIGHT or (with_state and checkpoint.has_state(piece.name)):
                    run.copy_(checkpoint.read_run(piece.name, kind, piece.region, first, len(run)))
            if runs:
                piece.view(piece.holder).view(-1)[first : first + len(runs[WEIGHT])].copy_(runs[WEIGHT])

        self.model.for_each_piece(load_one)
        for chunk in self.chunks if self.distributed else ():
            chunk.start_param_sync(force_sync=True)
        self.steps_taken = (checkpoint.manifest.optimizer_steps or 0) if with_state else 0
        stateless = {piece.holder for piece in self.model.pieces if not checkpoint.has_state(piece.name)}
        fresh = {tensors[WEIGHT] for holder, (_, tensors) in self._owned.items() if holder in stateless}
        for master, state in (entry for rule in self._rules for entry in rule.state.items()):
            state["step"].fill_(0 if master in fresh else self.steps_taken)

    def own_runs(self) -> Iterator[tuple[Piece, int, dict[str, Tensor]]]:
        """Runs of each piece, and where they start in it. Over all ranks, each value comes exactly once."""
        for piece in self.model.pieces:
            if not piece.first_in_replica:
                continue
            if not piece.holder.requires_grad:
                if piece.first_replica:
                    yield piece, 0, {WEIGHT: piece.view(piece.holder).flatten().float()}
            elif self.distributed or piece.first_replica:
                first, runs = self._owned_run(piece)
                if runs:
                    yield piece, first, runs

    def shards(self) -> Iterator[Shard]:
        """This rank's part of a checkpoint."""
        return (Shard(piece.name, piece.region, first, runs) for piece, first, runs in self.own_runs())
