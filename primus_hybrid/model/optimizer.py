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
from primus_hybrid.checkpoint.region import Region
from primus_hybrid.compat.cpu import passing_for_cuda
from primus_hybrid.compat.megatron import (
    DataParallel,
    drop_update_rule,
    drop_weight_copy,
    master_shards,
    widen_pipeline,
)
from primus_hybrid.kernels.main_grad import offer_main_grad
from primus_hybrid.model.model import ParallelModel, Values
from primus_hybrid.model.rates import LearningRateFactors, norms_of_parts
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
        self.frozen, self._lr_factors = frozen_tensors(model.config), LearningRateFactors(model)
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
        if model.config.training.needs.teacher_logits and groups.pp.size() > 1:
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
        self._frozen_parts = [it for it in model.param_slices if it.name in self.frozen and it.param.requires_grad]
        """Frozen tensors that share a parameter with others."""
        self._local: dict[tuple[Tensor, int], tuple[int, dict[str, Tensor]]] = {}
        self._make_rules()

    def _find_masters(self) -> Iterator[tuple[Tensor, float, int, list[ParamSlice]]]:
        """Each fp32 master, its weight decay, its offset in the flattened parameter, and the slices that it covers."""
        parts: dict[Tensor, dict[int, ParamSlice]] = defaultdict(dict)
        for part in self.model.param_slices:
            parts[part.param][part.start] = part
        for optimizer in (it for it in self.chain.chained_optimizers if not it.is_stub_optimizer):
            shares = drop_update_rule(optimizer)
            if self.one_pass:
                drop_weight_copy(optimizer)
            for parameter, start, master in master_shards(optimizer, self.model.parameters()):
                own = [it for it in parts[parameter].values() if start < it.stop and it.start < start + master.numel()]
                yield master, self.settings.weight_decay * shares[master], start, own

    def _treatment(self, part: ParamSlice) -> tuple[OptimizerShape, object, int]:
        """Neighbouring slices for which this is equal are updated as one."""
        name = part.name
        rule = FROZEN if name in self.frozen else OptimizerShape.of(self.model.config, self.model.specs[name])
        rate = name if self.settings.relative_lr else self._lr_factors.multiplier(name)
        return rule, (rate, self._lr_factors.scaling(name)), self.late_starts.get(name, 0)

    def _make_rules(self) -> None:
        model, elementwise, matrices = self.model, [], {}
        for master, decay, start, own in self._found:
            for (rule, *_), neighbours in groupby(own, self._treatment):
                for parts in [[part] for part in neighbours] if rule is MUON else [list(neighbours)]:
                    shard = self._make_shard(parts, start, master, decay, rule)
                    if rule is MUON:
                        offset, _ = self._local_state(parts[0])
                        matrices[shard] = FlatRange(parts[0].region, offset, len(shard.weight))
                    elif rule is ADAMW:
                        elementwise.append(shard)
        self._shards = [*elementwise, *matrices]
        self._adam = (FusedAdamW if self.one_pass else AdamW)(self.settings, elementwise)
        self._muon: Muon | None = None
        if self.settings.optimizer == MUON.name:
            empty = torch.empty(0, dtype=model.megatron.params_dtype, device=model.runtime.device)
            group, uneven_rates = model.runtime.groups.tp_dp_cp, self._lr_factors.uneven_muon_rates()
            self._muon = Muon(self.settings, matrices, model.specs, group, empty, uneven_rates)

    def _make_shard(
        self, parts: list[ParamSlice], start: int, master: Tensor, decay: float, rule: OptimizerShape
    ) -> OptimizerShard:
        """Allocates the state of neighbouring slices. `start` is the offset of `master` in the flattened parameter."""
        offset, stop = max(start, parts[0].start), min(start + master.numel(), parts[-1].stop)
        span = slice(offset - start, stop - start)
        weight = master.detach().view(-1)[span]
        values = {WEIGHT: weight} | {kind: torch.zeros_like(weight) for kind in rule.states}
        for part in parts:
            within = slice(max(part.start - offset, 0), part.stop - offset)
            state = {kind: flat[within] for kind, flat in values.items()}
            self._local[part.param, part.start] = max(offset - part.start, 0), state
        name = parts[0].name
        factor, mup = self._lr_factors.multiplier(name), self._lr_factors.scaling(name)
        decay /= mup.lr  # A step takes the same share of the weight at every width.
        return OptimizerShard(name, master, span, decay, values, parts[0].param, offset, factor, mup.adam_eps)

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
        for part in self._frozen_parts:
            part.view(part.param.main_grad).zero_()  # type: ignore[attr-defined]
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
            moving = ((part.name, state[WEIGHT]) for part, _, state in self.local_states() if len(state) > 1)
            self._lr_factors.follow_the_weights(self._shards, moving)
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

    def gather_weights(self) -> None:
        """Does now what `overlap_param_gather` leaves to the next forward pass."""
        for chunk in self.chunks:
            if chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)

    def _local_state(self, part: ParamSlice) -> tuple[int, dict[str, Tensor]]:
        """The offset in the slice of the values that this rank updates, and their master weight and state by kind."""
        return self._local.get((part.param, part.start), (0, {}))

    def replicated_state(self, part: ParamSlice) -> dict[str, Tensor]:
        """The master weight and state of a slice, if every replica holds them whole."""
        return {} if self.distributed else self._local_state(part)[1]

    def scale_rows(self, factors: dict[str, Tensor]) -> None:
        """Multiplies the rows of the named tensors. The model sees that after the next `update`."""
        for part in self.model.param_slices:
            offset, state = self._local_state(part)
            if state and part.name in factors and part.name not in self.frozen:
                by_row = factors[part.name][part.region.slices[0]]
                by_value = by_row.repeat_interleave(math.prod(part.region.shape[1:]))
                state[WEIGHT].mul_(by_value[offset : offset + len(state[WEIGHT])])

    def _keep_unrounded(self, part: ParamSlice, tensor: Tensor) -> None:
        """A frozen weight has no master. Where its type rounds it, the host keeps the values that will be saved."""
        dtype, is_saved_here = part.param.dtype, part.first_in_replica and part.first_replica
        if is_saved_here and dtype != tensor.dtype and not torch.equal(tensor.to(dtype).float(), tensor):
            self._unrounded[part.name] = tensor.flatten().clone()

    def fill(self, values: Values) -> None:
        """Sets the model's weights and their fp32 masters."""

        def set_master(part: ParamSlice, tensor: Tensor) -> None:
            offset, state = self._local_state(part)
            if not part.param.requires_grad:
                self._keep_unrounded(part, tensor)
            if state:
                state[WEIGHT].copy_(tensor.flatten()[offset : offset + len(state[WEIGHT])])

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
            self._local.clear()
            del self._adam, self._muon, self._shards  # Their state makes room first.
            self._make_rules()
        for tensor in (*self.model.parameters(), *self._masters):
            tensor.detach().zero_()  # The vocabulary's padding is in no slice.

        def load_one(part: ParamSlice) -> None:
            offset, state = self._local_state(part)
            if not part.param.requires_grad:
                tensor = checkpoint.read(part.name, region=part.region)
                part.view(part.param).copy_(tensor)
                self._keep_unrounded(part, tensor)
            for kind, flat in state.items():
                if kind == WEIGHT or (with_state and checkpoint.has_state(part.name)):
                    flat.copy_(checkpoint.read_run(part.name, kind, part.region, offset, len(flat)))
            if state:
                part.view(part.param).view(-1)[offset : offset + len(state[WEIGHT])].copy_(state[WEIGHT])

        self.model.for_each_slice(load_one)
        for chunk in self.chunks if self.distributed else ():
            chunk.start_param_sync(force_sync=True)
        for name, moments in self._row_moments().items() if with_state else ():
            if checkpoint.holds(name):
                moments.copy_(checkpoint.read(name, region=Region.whole(tuple(moments.shape))))
        self._adam.set_steps(lambda name: self.steps_taken - self.late_starts.get(name, 0))

    def _row_moments(self) -> dict[str, Tensor]:
        """NorMuon's on this rank. A checkpoint holds them as tensors of their own."""
        moments = self._muon.row_moments if self._muon else {}
        return {f"{name}.row_moments": values.view(-1) for name, values in moments.items()}

    def local_states(self) -> Iterator[tuple[ParamSlice, int, dict[str, Tensor]]]:
        """Each slice with its `_local_state`. Over all ranks, each value comes exactly once.

        A weight that has no master comes in the model's type.
        """
        for part in self.model.param_slices:
            if not part.first_in_replica:
                continue
            if not part.param.requires_grad:
                if part.first_replica:
                    yield part, 0, {WEIGHT: part.view(part.param).flatten()}
            elif self.distributed or part.first_replica:
                offset, state = self._local_state(part)
                if state:
                    yield part, offset, state

    def shards(self) -> Iterator[TensorShard]:
        """This rank's part of a checkpoint."""
        for part, offset, state in self.local_states():
            unrounded = self._unrounded.get(part.name)
            yield TensorShard(part.name, part.region, offset, state if unrounded is None else {WEIGHT: unrounded})
        for name, moments in self._row_moments().items():
            yield TensorShard(name, Region.whole(tuple(moments.shape)), 0, {WEIGHT: moments})
