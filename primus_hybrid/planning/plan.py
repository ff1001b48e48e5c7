"""What a run will cost, and the micro-batch that it can afford."""

import bisect
import dataclasses
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from primus_hybrid.config import Config, catalog
from primus_hybrid.config.checks import check
from primus_hybrid.config.layers import Values
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import GIB
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.planning.checks import check_run
from primus_hybrid.planning.layout import GPUS_PER_NODE, divisors, micro_batch_sizes
from primus_hybrid.planning.machine import Budget, check_back_ends, machine_budget, runs_on_gpu
from primus_hybrid.planning.memory import Memory, MemoryModel, ObjectiveMemory
from primus_hybrid.planning.speed import SpeedModel

USABLE_SHARE = 0.9
"""Of the budget. The rest is left to the allocator, the runtime and communication buffers."""
LARGEST_MICRO_BATCH = 1 << 16
MIN_CP_TOKENS_ACROSS_NODES = 4096
"""The search lets CP cross nodes only while a rank keeps so many tokens of each sample."""
AUTO_TOKENS_ON_GPU = 1 << 17
AUTO_TOKENS_ON_CPU = 1 << 12
"""More tokens than these in a micro-batch gain nothing, so `auto` stops there."""


@dataclass(frozen=True)
class Plan:
    config: Config
    ranks: int
    budget: Budget
    micro_batch_size: int
    max_micro_batch_size: int
    """The largest that fits, whether or not it divides the global batch; 0 if none does."""
    memory: Memory
    step_seconds: float
    keep_scan_states: bool

    @property
    def choices(self) -> Values:
        """What stands for `auto` in the run."""
        return {"training.micro_batch_size": self.micro_batch_size, "training.keep_scan_states": self.keep_scan_states}

    @property
    def fits(self) -> bool:
        return self.micro_batch_size <= self.max_micro_batch_size

    @property
    def exceeds_budget(self) -> bool:
        """Whether it exceeds the whole budget, and not only the share that `fits` allows."""
        return self.memory.total > self.budget.bytes


def with_training(config: Config, **settings: Any) -> Config:
    """A copy to plan with, in which these training settings differ and nothing is derived again."""
    return dataclasses.replace(config, training=dataclasses.replace(config.training, **settings))


def _may_keep_scan_states(model: MemoryModel) -> bool:
    """Whether the choice is the planner's, and some layer has such states."""
    training, work = model.config.training, model.one_row
    if training.keep_scan_states != "auto" or training.kernel_backend not in ("auto", "fla"):
        return False
    keeping = dataclasses.replace(work, keep_scan_states=True)
    return any(layer.activations(keeping) != layer.activations(work) for layer in set(model.shape.all_layers))


def _largest_in_memory(model: MemoryModel, usable: float) -> int:
    """The largest micro-batch whose peak is at most `usable` bytes; 0 if there is none."""
    bound = 1
    while bound < LARGEST_MICRO_BATCH and model.peak(bound).total <= usable:
        bound *= 4
    return bisect.bisect_right(range(1, bound), usable, bound // 4, key=lambda size: model.peak(size).total)


def _largest_in_32_bits(model: MemoryModel) -> int:
    """The largest micro-batch whose tensors the GPU's kernels can index with 32-bit offsets."""
    config = model.config
    stacks = [model, model.teacher] if model.teacher else [model]
    token_limits = [(2**31 - 1) / stack.shape.hidden for stack in stacks]
    for stack in stacks:
        token_limits += [layer.most_tokens(stack.tp, stack.passes_state) for layer in set(stack.shape.all_layers)]
    return int(min(token_limits) * config.parallel.context_parallel_size / config.training.seq_length)


def make_plan(config: Config, ranks: int, budget: Budget, gpu: bool, objective: ObjectiveMemory | None = None) -> Plan:
    """Checks the layout, chooses what is `auto` of the micro-batch and `keep_scan_states`, and estimates the cost."""
    check_run(config, ranks)
    training, model = config.training, MemoryModel(config, ranks, gpu, objective)
    speed = SpeedModel(config, ranks, gpu)
    usable = USABLE_SHARE * budget.bytes
    largest = _largest_in_memory(model, usable)
    if gpu:
        largest = min(largest, _largest_in_32_bits(model))
    size = training.micro_batch_size
    if isinstance(size, str):
        tokens = (AUTO_TOKENS_ON_GPU if gpu else AUTO_TOKENS_ON_CPU) * config.parallel.context_parallel_size
        limit = min(largest, training.max_micro_batch_size or tokens // training.seq_length)
        # Smaller micro-batches leave a pipeline less idle, so among those that fit the faster one wins.
        sizes = micro_batch_sizes(config, ranks)
        allowed = [size for size in sizes if size <= limit] or sizes[:1]
        size = min(reversed(allowed), key=speed.step_seconds)
    memory, keep_scan_states = model.peak(size), training.keeps_scan_states
    # The micro-batch is chosen first, so the states take only memory that would otherwise be unused.
    if _may_keep_scan_states(model):
        keeping = with_training(config, keep_scan_states=True)
        memory_with_states = MemoryModel(keeping, ranks, gpu, objective).peak(size)
        if memory_with_states.total <= usable:
            memory, keep_scan_states = memory_with_states, True
            speed = SpeedModel(keeping, ranks, gpu)
    return Plan(config, ranks, budget, size, largest, memory, speed.step_seconds(size), keep_scan_states)


def _layouts(config: Config, ranks: int) -> Iterator[Config]:
    has_experts = "E" in config.model.pattern.symbols
    in_node = [size for size in divisors(ranks) if size <= GPUS_PER_NODE]
    for tp, cp, pp, ep, recompute in itertools.product(
        in_node, divisors(ranks), divisors(ranks), divisors(ranks) if has_experts else [1], (None, "full")
    ):
        crosses_nodes = tp * cp > GPUS_PER_NODE
        if crosses_nodes and config.training.seq_length < cp * MIN_CP_TOKENS_ACROSS_NODES:
            continue
        if ranks % (tp * cp * pp) or ranks % (ep * pp):
            continue
        parallel = dataclasses.replace(
            config.parallel,
            tensor_model_parallel_size=tp,
            sequence_parallel=tp > 1,
            context_parallel_size=cp,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=None,
            expert_model_parallel_size=ep,
        )
        training = dataclasses.replace(
            config.training,
            micro_batch_size="auto",
            recompute_granularity=recompute,
            recompute_modules=[],
            recompute_first_layers=None,
        )
        yield dataclasses.replace(config, parallel=parallel, training=training)


def _memory_obstacle(plan: Plan) -> str:
    if plan.memory.total <= USABLE_SHARE * plan.budget.bytes:
        return "The smallest micro-batch is beyond the 32-bit offsets of the GPU's kernels."
    return f"It needs {plan.memory.total / GIB:.3g} GiB per device, and {USABLE_SHARE:.0%} of {plan.budget} is usable."


def search_layouts(
    config: Config,
    ranks: int,
    budget: Budget,
    gpu: bool,
    count: int = 10,
    rejected: list[tuple[str, str]] | None = None,
) -> list[Plan]:
    """The fastest layouts that fit, by the estimate of `SpeedModel`. `rejected` gets every other layout, and why."""
    bounded, refusals = [], []
    for candidate in _layouts(config, ranks):
        try:
            check(candidate)
            check_run(candidate, ranks)
        except UserError as error:
            refusals.append((candidate, re.split(r"(?<=\.) (?=[A-Z])", str(error))[0]))
            continue
        fastest = with_training(candidate, keep_scan_states=candidate.training.keep_scan_states is not False)
        best_case = min(map(SpeedModel(fastest, ranks, gpu).step_seconds, micro_batch_sizes(candidate, ranks)))
        bounded.append((best_case, candidate))
    plans: list[Plan] = []
    slower = f"It is estimated to be slower than the {count} that are listed."
    for best_case, candidate in sorted(bounded, key=lambda entry: entry[0]):
        if len(plans) >= count and best_case >= plans[count - 1].step_seconds:
            refusals.append((candidate, slower))
        elif (plan := make_plan(candidate, ranks, budget, gpu)).fits:
            bisect.insort(plans, plan, key=lambda plan: plan.step_seconds)
        else:
            refusals.append((candidate, _memory_obstacle(plan)))
    if rejected is not None:
        refusals += [(plan.config, slower) for plan in plans[count:]]
        rejected += [
            (" ".join(_layout_words(layout, config)) or "data parallelism alone", why) for layout, why in refusals
        ]
    return plans[:count]


def _layout_words(config: Config, instead_of: Config) -> list[str]:
    parallel, training, before = config.parallel, config.training, vars(instead_of.parallel)
    sizes = {name: size or 1 for name, size in vars(parallel).items() if name.endswith("parallel_size")}
    words = [f"{name}={size}" for name, size in sizes.items() if max(size, before[name] or 1) > 1]
    if "virtual_pipeline_model_parallel_size=1" in words:
        # The stage marks of a pattern may give more than one, and the plan has counted on those.
        words[words.index("virtual_pipeline_model_parallel_size=1")] = "virtual_pipeline_model_parallel_size=null"
    if parallel.sequence_parallel:
        words.append("sequence_parallel=true")
    if training.recompute_granularity or instead_of.training.recompute_granularity:
        words.append(f"recompute_granularity={training.recompute_granularity or 'null'}")
    if training.recompute_modules or instead_of.training.recompute_modules:
        words.append(f"recompute_modules=[{','.join(training.recompute_modules)}]")
    if training.recompute_first_layers or instead_of.training.recompute_first_layers:
        words.append(f"recompute_first_layers={training.recompute_first_layers or 'null'}")
    return words


def layout_overrides(plan: Plan, instead_of: Config) -> str:
    """The plan's layout, in words that replace that of `instead_of`."""
    return " ".join([*_layout_words(plan.config, instead_of), f"micro_batch_size={plan.micro_batch_size}"])


def _laptop_job(config: Config) -> str:
    """The options that train a tiny model, of this model's family if that has one."""
    tiny_presets = (name for name in catalog.preset_names("model") if name.endswith("_tiny"))
    for name in tiny_presets:
        if (config.model.preset or "").startswith(name.removesuffix("tiny")):
            return f"--config quickstart model={name}"
    return "--config quickstart"


def remedy(plan: Plan, gpu: bool) -> str:
    """What would make a run fit, the smallest change first."""
    config = plan.config
    if smaller := [size for size in micro_batch_sizes(config, plan.ranks) if size <= plan.max_micro_batch_size]:
        return f"micro_batch_size={smaller[-1]} fits."
    if found := search_layouts(config, plan.ranks, plan.budget, gpu, count=1):
        return f"This fits: {layout_overrides(found[0], config)}."
    if not gpu:
        return (
            f"Try `primus-cli train {_laptop_job(config)}`, which is small enough for a laptop. "
            "`primus-cli plan` with hardware=NAME --gpus N shows which GPUs this run fits."
        )
    for ranks in (plan.ranks * 2**doublings for doublings in range(1, 8)):
        if found := search_layouts(config, ranks, plan.budget, gpu, count=1):
            return f"It fits on {ranks} such GPUs with {layout_overrides(found[0], config)}."
    return "Try a larger GPU, fewer layers in hybrid_layer_pattern, a shorter seq_length, or a smaller model=NAME."


def refuse_if_over_budget(plan: Plan, gpu: bool) -> None:
    if plan.exceeds_budget:
        memory = plan.memory
        state = memory.weights + memory.gradients + memory.optimizer
        teacher = f", and {memory.teacher / GIB:.3g} for the teacher" if memory.teacher else ""
        raise UserError(
            f"This run needs about {memory.total / GIB:.3g} GiB per device ({state / GIB:.3g} for weights, gradients "
            f"and optimizer{teacher}), and has {plan.budget}.\n{remedy(plan, gpu)} Add --force to try anyway."
        )


def plan_for_this_machine(config: Config, topology: Topology, objective: ObjectiveMemory | None, force: bool) -> Plan:
    """Refuses a back end that is not here, and without `force` a run that cannot fit."""
    check_back_ends(config)
    gpu = runs_on_gpu(config)
    plan = make_plan(config, topology.ranks, machine_budget(config, topology.local_ranks), gpu, objective)
    if not force:
        refuse_if_over_budget(plan, gpu)
    return plan
