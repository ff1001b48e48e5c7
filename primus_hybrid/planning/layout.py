"""Whether a parallel layout can work, and where its pipeline stages end."""

import dataclasses
import itertools
import math
from functools import cache

from primus_hybrid.config import Config
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.pattern import Pattern
from primus_hybrid.errors import UserError
from primus_hybrid.shapes import ModelShape
from primus_hybrid.shapes.attention import SoftmaxShape
from primus_hybrid.shapes.base import FP8_ALIGNMENT

GPUS_PER_NODE = 8


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _listed(values: list[int]) -> str:
    return ", ".join(map(str, values))


def virtual_stages(config: Config) -> int:
    """Pipeline stages that one device holds."""
    parallel = config.parallel
    pp = parallel.pipeline_model_parallel_size
    if pp == 1:
        return 1
    return parallel.virtual_pipeline_model_parallel_size or max(len(config.model.pattern.stages) // pp, 1)


@cache
def _balanced_ends(shape: ModelShape, seq_length: int, stages: int) -> list[int]:
    """Where to cut the layers into stages, none empty, so that the dearest has the fewest FLOPs."""
    costs = [layer.flops(seq_length) for layer in shape.layers]
    costs[-1] += shape.head_flops(seq_length)

    def cut(limit: float) -> list[int]:
        ends: list[int] = []
        total = 0.0
        for index, cost in enumerate(costs):
            must_cut = len(costs) - index == stages - len(ends) - 1
            if total and (total + cost > limit or must_cut):
                ends.append(index)
                total = 0
            total += cost
        return [*ends, len(costs)]

    low, high = max(costs) - 1, sum(costs)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if len(cut(middle)) <= stages else (middle, high)
    return cut(high)


def staged_pattern(config: Config) -> Pattern:
    """The pattern with one stage for each device and chunk: as the user cut it, or else balanced by FLOPs."""
    pattern = config.model.pattern
    count = config.parallel.pipeline_model_parallel_size * virtual_stages(config)
    if count == 1:
        return dataclasses.replace(pattern, stages=(pattern.trunk,))
    if len(pattern.stages) > 1:
        return pattern
    shape = ModelShape.from_model(config.model)
    ends = itertools.pairwise([0, *_balanced_ends(shape, config.training.seq_length, count)])
    return dataclasses.replace(pattern, stages=tuple(pattern.trunk[start:end] for start, end in ends))


def data_parallel_size(config: Config, ranks: int) -> int:
    return ranks // config.parallel.ranks_per_replica


def mean_batch(config: Config) -> float:
    """Over the steps that the run has yet to do. A step's time is linear in its batch, so this gives the mean time."""
    timeline, done = config.timeline, config.steps_done
    last = max(planned_steps(config), done + 1)
    return (timeline.samples(last) - timeline.samples(done)) / (last - done)


def planned_steps(config: Config) -> int:
    """With no data a run stops early, but a plan is for its whole budget of tokens."""
    last = config.training.train_iters or 0
    return (config.budget_steps or last) if "training.train_iters" in config.derived else last


def recomputed_layers(config: Config) -> list[bool]:
    """For each sublayer of the trunk and then of every MTP block, whether it is recomputed."""
    training, pattern = config.training, staged_pattern(config)
    stages = [*pattern.stages[:-1], pattern.stages[-1] + pattern.mtp * pattern.mtp_depth]
    return [
        (training.recompute_granularity == "full" or KINDS[symbol].name.lower() in training.recompute_modules)
        and index < (training.recompute_first_layers or len(stage))
        for stage in stages
        for index, symbol in enumerate(stage)
    ]


def passes_state(config: Config) -> bool:
    """Whether the recurrent layers keep their tokens under CP.

    Trading tokens for heads computes nothing twice, so `auto` keeps to it while the heads allow it and its traffic,
    which grows with the length, stays inside a node.
    """
    parallel = config.parallel
    ranks = parallel.tensor_model_parallel_size * parallel.context_parallel_size
    recurrent = [layer for layer in set(ModelShape.from_model(config.model).all_layers) if layer.state_size()]
    if parallel.context_parallel_size == 1 or parallel.linear_cp_mode == "headwise" or not recurrent:
        return False
    too_few = any(count % ranks for layer in recurrent for count in layer.heads().values())
    return parallel.linear_cp_mode == "chunkwise" or too_few or ranks > GPUS_PER_NODE


def _check_heads(config: Config) -> None:
    shape, parallel = ModelShape.from_model(config.model), config.parallel
    tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
    by_state, layers = passes_state(config), dict.fromkeys(shape.all_layers)
    heads = {name: count for layer in layers for name, count in layer.heads().items()}
    for name, count in heads.items():
        if count % tp:
            raise UserError(
                f"tensor_model_parallel_size={tp} does not divide {name} ({count}). "
                f"For this model it can be {_listed(divisors(math.gcd(*heads.values())))}."
            )
    traded = [it for it in layers if not (isinstance(it, SoftmaxShape) or (by_state and it.state_size()))]
    for layer in traded:
        for name, count in layer.heads().items():
            if count % (tp * cp):
                allowed = divisors(math.gcd(*(count for it in traded for count in it.heads().values())))
                other = " linear_cp_mode=auto has no such limit." if layer.state_size() else ""
                raise UserError(
                    f"tensor_model_parallel_size x context_parallel_size = {tp * cp} does not divide {name} "
                    f"({count}). For this model the product can be {_listed(allowed)}.{other}"
                )
    by_blocks = any(isinstance(it, SoftmaxShape) and it.head_sets(tp, cp) < cp for it in layers)
    fewest = max(config.model.linear_conv_kernel_dim - 1 if by_state else 0, 2 if by_blocks else 0)
    if config.training.seq_length < fewest * cp:
        raise UserError(f"context_parallel_size={cp} needs a seq_length of at least {fewest * cp} for this model.")
    if tp > 1:
        split = {name: spec.shape[spec.split] for name, spec in shape.specs().items() if spec.split is not None}
        split = {name: size for name, size in split.items() if name not in ("embedding", "output")}
        for name, size in split.items():
            if size % tp:
                allowed = divisors(math.gcd(*split.values(), *heads.values()))
                raise UserError(
                    f"tensor_model_parallel_size={tp} does not divide the width {size} of {name}. "
                    f"For this model it can be {_listed(allowed)}."
                )
    shares = _token_shares(config)
    length = config.training.seq_length
    if length % shares:
        raise UserError(
            f"seq_length={length} cannot be shared among {shares} context- and sequence-parallel ranks. "
            f"Use a multiple of {shares}, such as {length + -length % shares}."
        )


def _check_stages(config: Config) -> None:
    pattern, pp = config.model.pattern, config.parallel.pipeline_model_parallel_size
    count = pp * virtual_stages(config)
    if pp == 1 and (config.parallel.virtual_pipeline_model_parallel_size or 1) > 1:
        raise UserError("virtual_pipeline_model_parallel_size needs a pipeline_model_parallel_size of 2 or more.")
    if count > 1 and len(pattern.stages) > 1 and (len(pattern.stages) != count or "" in pattern.stages):
        raise UserError(
            f"hybrid_layer_pattern marks {len(pattern.stages)} stages, but the pipeline has {count} and none may be "
            f"empty. Use a pipeline_model_parallel_size among {_listed(divisors(len(pattern.stages)))}, or remove "
            "the marks to have the stages balanced."
        )
    if count > len(pattern.trunk):
        raise UserError(f"{len(pattern.trunk)} layers cannot fill {count} pipeline stages. Use at most that many.")


def fewest_ranks(config: Config) -> int:
    """Every rank count that the layout admits is a multiple of this."""
    parallel = config.parallel
    experts = parallel.expert_model_parallel_size * parallel.pipeline_model_parallel_size
    return math.lcm(parallel.ranks_per_replica, experts)


def _token_shares(config: Config) -> int:
    """Ranks that share one micro-batch's tokens."""
    parallel = config.parallel
    return parallel.context_parallel_size * (parallel.tensor_model_parallel_size if parallel.sequence_parallel else 1)


def _suits_fp8(config: Config, micro_batch_size: int) -> bool:
    tokens = micro_batch_size * config.training.seq_length
    return config.training.precision != "fp8" or tokens % (FP8_ALIGNMENT * _token_shares(config)) == 0


def _check_fp8(config: Config, ranks: int) -> None:
    training, unit = config.training, FP8_ALIGNMENT * _token_shares(config)
    size, length = training.micro_batch_size, training.seq_length
    sizes = [1, *micro_batch_sizes(config, ranks)] if size == "auto" else [int(size)]
    if not any(_suits_fp8(config, rows) for rows in sizes):
        raise UserError(
            f"precision=fp8 needs micro_batch_size ({size}) x seq_length ({length}) to be a multiple of {unit}. "
            f"Use a seq_length such as {length + -length % unit}, or precision=bf16."
        )


def micro_batch_sizes(config: Config, ranks: int) -> list[int]:
    """The micro-batch sizes that make up each coming global batch on these ranks."""
    # The interleaved schedule takes micro-batches in rounds of one a device.
    rounds = config.parallel.pipeline_model_parallel_size if virtual_stages(config) > 1 else 1
    share, rest = divmod(math.gcd(*config.coming_batches), data_parallel_size(config, ranks) * rounds)
    return [] if rest else [size for size in divisors(share) if _suits_fp8(config, size)]


def check_layout(config: Config, ranks: int) -> None:
    """Refuses what cannot work on this many ranks, with values that would."""
    _check_heads(config)
    _check_stages(config)
    parallel, training = config.parallel, config.training
    ep = parallel.expert_model_parallel_size
    if config.model.num_experts % ep:
        raise UserError(
            f"expert_model_parallel_size={ep} does not divide num_experts ({config.model.num_experts}). "
            f"It can be {_listed(divisors(config.model.num_experts))}."
        )
    fewest = fewest_ranks(config)
    if ranks % fewest:
        sizes = ", ".join(f"{k}={v}" for k, v in vars(parallel).items() if k.endswith("parallel_size") and (v or 1) > 1)
        raise UserError(
            f"{sizes} needs {fewest} ranks or a multiple of that, not {ranks}. Change the sizes or the rank count "
            "(--nproc and NNODES; --gpus for plan)."
        )
    _check_fp8(config, ranks)
    replicas, allowed = data_parallel_size(config, ranks), micro_batch_sizes(config, ranks)
    micro = training.micro_batch_size
    if not allowed or micro not in ("auto", *allowed):
        rounds = parallel.pipeline_model_parallel_size if virtual_stages(config) > 1 else 1
        unit = replicas * rounds * (1 if micro == "auto" else int(micro))
        interleaved = f" x {rounds} interleaved devices" if rounds > 1 else ""
        other = f", or a micro_batch_size among {_listed(allowed)}" if allowed else ""
        batch = next((size for size in config.coming_batches if size % unit), training.global_batch_size)
        subject, kind = f"global_batch_size={batch}", "global_batch_size"
        if training.step_batch_size_schedule:
            subject, kind = f"The batch of {batch} in step_batch_size_schedule", "batch"
        raise UserError(
            f"{subject} is no multiple of micro_batch_size ({micro}) x {replicas} data-parallel "
            f"rank(s){interleaved}. Use a {kind} such as {batch + -batch % unit}{other}."
        )
