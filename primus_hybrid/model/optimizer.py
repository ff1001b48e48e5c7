"""Megatron-Core's data parallelism and optimizer around a model, with its state by tensor name."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from primus_hybrid.checkpoint import WEIGHT, Checkpoint, TensorShard
from primus_hybrid.compat.cpu import passing_for_cuda
from primus_hybrid.compat.megatron import (
    DataParallel,
    drop_update_rule,
    drop_weight_copy,
    master_shards,
    widen_pipeline,
)
from primus_hybrid.config.schema import DISTILL
from primus_hybrid.kernels.main_grad import offer_main_grad
from primus_hybrid.model.model import ParallelModel, Values
from primus_hybrid.model.rates import Rates, norms_of_parts
from primus_hybrid.model.slices import ParamSlice
from primus_hybrid.optim.adamw import AdamW
from primus_hybrid.optim.fused_adamw import FusedAdamW
from primus_hybrid.optim.muon import Muon
from primus_hybrid.optim.shard import FlatRange, OptimizerShard
from primus_hybrid.planning.frozen import frozen_tensors
from primus_hybrid.planning.teacher import teacher_model
from primus_hybrid.shapes.optimizer import ADAMW, FROZEN, MUON, OptimizerShape


def squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    return norms_of_parts(tensors)[1].sum() if tensors else torch.zeros((), dtype=torch.float64, device=device)


class Optimizer:
    def __init__(self, model: ParallelModel) -> None:
        self.model, self.settings = model, model.config.optimizer
        self.frozen, self._rates = frozen_tensors(model.config), Rates(model)
        model.freeze(self.frozen)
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
            DataParallel(megatron, ddp, chunk, disable_bucketing=index > 0, pg_collection=groups)
            for index, chunk in enumerate(model.chunks)
        ]
        if model.config.training.objective == DISTILL and groups.pp.size() > 1:
            for chunk in self.chunks:  # The teacher's stream travels beside the student's.
                widen_pipeline(chunk, teacher_model(model.config).hidden_size)
        if "weight_gradients" not in model.config.training.unfused:
            for parameter in (it for it in model.parameters() if it.requires_grad):
                offer_main_grad(parameter)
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
        self.one_pass = model.runtime.kernels.fuses("optimizer")
        self.late_starts: dict[str, int] = {}
        """For a tensor that was frozen once, the updates that came before its state began."""
        self._found = list(self._find_masters())
        self._masters = [master for master, *_ in self._found]
        self._unrounded: dict[str, Tensor] = {}
        self._passengers = [it for it in model.param_slices if it.name in self.frozen and it.param.requires_grad]
        """Frozen tensors that share a parameter with others."""
        self._runs: dict[tuple[Tensor, int], tuple[int, dict[str, Tensor]]] = {}
        self._make_rules()

    def _find_masters(self) -> Iterator[tuple[Tensor, float, int, list[ParamSlice]]]:
        """Each master, its weight decay, where it begins in its parameter, and the pieces that it reaches into."""
        pieces: dict[Tensor, dict[int, ParamSlice]] = defaultdict(dict)
        for piece in self.model.param_slices:
            pieces[piece.param][piece.start] = piece
        for optimizer in (it for it in self.chain.chained_optimizers if not it.is_stub_optimizer):
            shares = drop_update_rule(optimizer)
            if self.one_pass:
                drop_weight_copy(optimizer)
            for parameter, start, master in master_shards(optimizer, self.model.parameters()):
                own = [it for it in pieces[parameter].values() if start < it.stop and it.start < start + master.numel()]
                yield master, self.settings.weight_decay * shares[master], start, own

    def _treatment(self, piece: ParamSlice) -> tuple[OptimizerShape, object, int]:
        """Neighbouring pieces for which this is equal are updated as one."""
        name = piece.name
        rule = FROZEN if name in self.frozen else OptimizerShape.of(self.model.config, self.model.specs[name])
        return rule, name if self.settings.relative_lr else self._rates.multiplier(name), self.late_starts.get(name, 0)

    def _make_rules(self) -> None:
        model, elementwise, matrices = self.model, [], {}
        for master, decay, start, own in self._found:
            for (rule, *_), neighbours in groupby(own, self._treatment):
                for pieces in [[piece] for piece in neighbours] if rule is MUON else [list(neighbours)]:
                    stretch = self._stretch(pieces, start, master, decay, rule)
                    if rule is MUON:
                        matrices[stretch] = FlatRange(
                            pieces[0].region, self._owned_run(pieces[0])[0], len(stretch.weight)
                        )
                    elif rule is ADAMW:
                        elementwise.append(stretch)
        self._stretches = [*elementwise, *matrices]
        self._adam = (FusedAdamW if self.one_pass else AdamW)(self.settings, elementwise)
        self._muon: Muon | None = None
        if self.settings.optimizer == MUON.name:
            empty = torch.empty(0, dtype=model.megatron.params_dtype, device=model.runtime.device)
            self._muon = Muon(self.settings, matrices, model.specs, model.runtime.groups.tp_dp_cp, empty)

    def _stretch(
        self, pieces: list[ParamSlice], start: int, master: Tensor, decay: float, rule: OptimizerShape
    ) -> OptimizerShard:
        """Allocates the state for this rank's values of neighbouring pieces. `master` begins at `start` in theirs."""
        first, stop = max(start, pieces[0].start), min(start + master.numel(), pieces[-1].stop)
        weight = master.detach().view(-1)[span := slice(first - start, stop - start)]
        values = {WEIGHT: weight} | {kind: torch.zeros_like(weight) for kind in rule.states}
        for piece in pieces:
            run = slice(max(piece.start - first, 0), piece.stop - first)
            self._runs[piece.param, piece.start] = max(first - piece.start, 0), {k: x[run] for k, x in values.items()}
        name = pieces[0].name
        return OptimizerShard(name, master, span, decay, values, pieces[0].param, first, self._rates.multiplier(name))

    def defer_scaling(self, wanted: bool) -> None:
        """Saves a pass, but leaves `main_grad` a sum over tokens, not their mean. For steps where no one reads it."""
        for chunk in self.chunks:
            chunk.defers_scale = wanted and self.one_pass

    def zero_grad(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.chain.zero_grad()

    @torch.no_grad()
    def grad_norm(self) -> Tensor:
        """Each optimizer names the gradients that this rank alone counts, and the group that holds the rest."""
        for piece in self._passengers:
            piece.view(piece.param.main_grad).zero_()  # type: ignore[attr-defined]
        self.chain.prepare_grads()
        total = squared_norm([], self.model.runtime.device)
        for optimizer in self.chain.chained_optimizers:
            squares = squared_norm(optimizer.get_grads_for_grad_norm(), total.device)
            dist.all_reduce(squares, group=optimizer.get_grad_stats_parallel_group())
            total = total + squares
        scale = self.chunks[0].pending_scale
        return total.sqrt() if scale is None else total.sqrt() * scale

    @torch.no_grad()
    def update(self, lr: float, norm: float) -> None:
        """Clips and applies the gradients, whose `grad_norm` is `norm`."""
        clip = self.settings.clip_grad / norm if 0 < self.settings.clip_grad < norm else 1.0
        if self.settings.relative_lr:
            moving = ((piece.name, runs[WEIGHT]) for piece, _, runs in self.own_runs() if len(runs) > 1)
            self._rates.follow_the_weights(self._stretches, moving)
        if isinstance(self._adam, FusedAdamW):
            self._adam.step(lr, self.chunks[0].pending_scale, clip, beside=self._muon)
        else:
            if self._masters and clip != 1:
                grads: list[Any] = [master.grad for master in self._masters]
                torch._foreach_mul_(grads, clip)
            self._adam.step(lr)
            if self._muon:
                self._muon.step(lr)
        self.chain.step_with_ready_grads()
        self.steps_taken += 1

    def _owned_run(self, piece: ParamSlice) -> tuple[int, dict[str, Tensor]]:
        """Where this rank's run of the piece starts in it, and that run of the master weight and of its state."""
        return self._runs.get((piece.param, piece.start), (0, {}))

    def scale_rows(self, factors: dict[str, Tensor]) -> None:
        """Multiplies the rows of the named tensors. The model sees that after the next `update`."""
        for piece in self.model.param_slices:
            first, runs = self._owned_run(piece)
            if runs and piece.name in factors and piece.name not in self.frozen:
                by_value = factors[piece.name][piece.region.slices[0]].repeat_interleave(
                    math.prod(piece.region.shape[1:])
                )
                runs[WEIGHT].mul_(by_value[first : first + len(runs[WEIGHT])])

    def _keep_unrounded(self, piece: ParamSlice, tensor: Tensor) -> None:
        """A frozen weight has no master. Where its type rounds it, the host keeps the values that will be saved."""
        dtype, is_saved_here = piece.param.dtype, piece.first_in_replica and piece.first_replica
        if is_saved_here and dtype != tensor.dtype and not torch.equal(tensor.to(dtype).float(), tensor):
            self._unrounded[piece.name] = tensor.flatten().clone()

    def fill(self, values: Values) -> None:
        """Sets the model's weights and their fp32 masters."""

        def set_master(piece: ParamSlice, tensor: Tensor) -> None:
            first, runs = self._owned_run(piece)
            if not piece.param.requires_grad:
                self._keep_unrounded(piece, tensor)
            if runs:
                runs[WEIGHT].copy_(tensor.flatten()[first : first + len(runs[WEIGHT])])

        for master in self._masters:
            master.detach().zero_()
        self.model.fill(values, set_master)

    def load(self, checkpoint: Checkpoint, with_state: bool) -> None:
        """A rank reads only the values that it updates, and gets the other weights from its replicas."""
        self.steps_taken = (checkpoint.manifest.optimizer_steps or 0) if with_state else 0
        moving = (name for name, spec in self.model.specs.items() if spec.trained and name not in self.frozen)
        starts = {name: checkpoint.state_began(name) for name in moving} if with_state else {}
        self.late_starts = {name: start for name, start in starts.items() if start}
        if self.late_starts:
            self._runs.clear()
            del self._adam, self._muon, self._stretches  # Their state makes room first.
            self._make_rules()
        for tensor in (*self.model.parameters(), *self._masters):
            tensor.detach().zero_()  # The vocabulary's padding is no piece.

        def load_one(piece: ParamSlice) -> None:
            first, runs = self._owned_run(piece)
            if not piece.param.requires_grad:
                piece.view(piece.param).copy_(tensor := checkpoint.read(piece.name, region=piece.region))
                self._keep_unrounded(piece, tensor)
            for kind, run in runs.items():
                if kind == WEIGHT or (with_state and checkpoint.has_state(piece.name)):
                    run.copy_(checkpoint.read_run(piece.name, kind, piece.region, first, len(run)))
            if runs:
                piece.view(piece.param).view(-1)[first : first + len(runs[WEIGHT])].copy_(runs[WEIGHT])

        self.model.for_each_piece(load_one)
        for chunk in self.chunks if self.distributed else ():
            chunk.start_param_sync(force_sync=True)
        self._adam.set_steps(lambda name: self.steps_taken - self.late_starts.get(name, 0))

    def own_runs(self) -> Iterator[tuple[ParamSlice, int, dict[str, Tensor]]]:
        """Runs of each piece, and where they start in it. Over all ranks, each value comes exactly once.

        A weight that has no master comes in the model's type.
        """
        for piece in self.model.param_slices:
            if not piece.first_in_replica:
                continue
            if not piece.param.requires_grad:
                if piece.first_replica:
                    yield piece, 0, {WEIGHT: piece.view(piece.param).flatten()}
            elif self.distributed or piece.first_replica:
                first, runs = self._owned_run(piece)
                if runs:
                    yield piece, first, runs

    def shards(self) -> Iterator[TensorShard]:
        """This rank's part of a checkpoint."""
        for piece, first, runs in self.own_runs():
            unrounded = self._unrounded.get(piece.name)
            yield TensorShard(piece.name, piece.region, first, runs if unrounded is None else {WEIGHT: unrounded})
