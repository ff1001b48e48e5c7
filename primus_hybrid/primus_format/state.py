"""AdamW's fp32 masters and moments by parameter. Megatron's default formats save them without names."""

import contextlib
from collections.abc import Iterator
from typing import Any

from primus_hybrid.errors import UserError
from primus_hybrid.primus_format.tensors import FlatValues, StoredTensor
from primus_hybrid.run.checkpoints import WEIGHT
from primus_hybrid.units import some

MOMENTS = ("exp_avg", "exp_avg_sq")
ALIGNMENT = 64
"""In a bucket of the distributed optimizer, each parameter starts at a multiple of this."""
FLOATS = ("float32", "bfloat16", "float16")

Weights = dict[str, StoredTensor]
"""By Primus's names, in the order of its parameters."""
State = dict[str, dict[str, FlatValues]]
"""For each parameter, its master under `WEIGHT`, and its moments."""


@contextlib.contextmanager
def of_the_optimizer() -> Iterator[None]:
    """Adds the remedy to a refusal that concerns the optimizer alone."""
    try:
        yield
    except UserError as error:
        raise type(error)(
            f"{error}\nTo take the weights without the optimizer, give load= with no_load_optim=true, or convert "
            "with --weights-only."
        ) from None


def wrong_master(name: str) -> UserError:
    return UserError(f"The optimizer's master weights for {name} do not round to that tensor, so they are another's.")


def _checked(name: str, weight: StoredTensor, tensors: dict[str, StoredTensor]) -> dict[str, FlatValues]:
    """A parameter in fp32 is its own master."""
    tensors = ({WEIGHT: weight} if weight.dtype == "float32" else {}) | tensors
    for kind in (WEIGHT, *MOMENTS):
        if kind not in tensors or tensors[kind].size != weight.size or tensors[kind].dtype not in FLOATS:
            raise UserError(f"The optimizer's {'master' if kind == WEIGHT else kind} of {name} is missing or unusable.")
    if others := sorted(tensors.keys() - {WEIGHT, *MOMENTS}):
        raise UserError(f"The optimizer holds {some(others)} for {name}, which AdamW does not have.")
    return {kind: tensor.values for kind, tensor in tensors.items()}


def named_state(weights: Weights, by_kind: dict[str, dict[str, StoredTensor]]) -> State:
    if strays := sorted({name for tensors in by_kind.values() for name in tensors} - weights.keys()):
        raise UserError(f"The optimizer has state for {some(strays, 3)}, which the model lacks.")
    return {
        name: _checked(name, weight, {kind: tensors[name] for kind, tensors in by_kind.items() if name in tensors})
        for name, weight in weights.items()
    }


def grouped_state(weights: Weights, adam: dict[str, Any], masters: list[list[Any]]) -> State:
    """Of the plain optimizer. Each group lists its parameters in the model's order, so their shapes tell the groups."""
    waiting = [[adam["state"][index] for index in group["params"]] for group in adam["param_groups"]]
    waiting_masters, state = [list(group) for group in masters], {}
    for name, weight in weights.items():
        fitting = (at for at, group in enumerate(waiting) if group and group[0][MOMENTS[0]].shape == weight.shape)
        at = next(fitting, None)
        if at is None:
            raise UserError(f"The optimizer has no state for {name}.")
        blocks = {kind: value for kind, value in waiting[at].pop(0).items() if kind != "step"}
        if weight.dtype != "float32":
            blocks[WEIGHT] = waiting_masters[at].pop(0)
        state[name] = _checked(name, weight, {kind: StoredTensor.whole(name, it) for kind, it in blocks.items()})
    if any(waiting):
        raise UserError("The optimizer has state for more parameters than the model has.")
    return state


def _starts(weights: Weights, masters: FlatValues) -> dict[str, int]:
    """The parameters lie in reverse order, in buckets that follow each other without a gap.

    Where a bucket ends is not saved. If that matters to the next parameter, its master shows which place is right.
    """

    def holds(start: int, weight: StoredTensor) -> bool:
        return start + weight.size <= masters.size and masters.part(start, weight.size).rounds_to(weight.values)

    starts, bucket, end = {}, 0, 0
    for name, weight in reversed(weights.items()):
        start = end + -(end - bucket) % ALIGNMENT
        if start > end and not holds(start, weight):
            if not holds(end, weight):
                raise wrong_master(name)
            start = bucket = end
        starts[name], end = start, start + weight.size
    if end != masters.size:
        raise UserError(f"The optimizer has state for {masters.size:,} values, but the model's take {end:,}.")
    return starts


def flat_state(weights: Weights, buffers: dict[str, dict[str, StoredTensor]]) -> State:
    """Of the distributed optimizer, which has one flat buffer of each kind for the parameters of one type."""
    state = {}
    for dtype in {weight.dtype for weight in weights.values()} | buffers.keys():
        flat = buffers.get(dtype, {})
        if WEIGHT not in flat or flat[WEIGHT].dtype != "float32":
            raise UserError(f"The optimizer has no fp32 masters for the parameters in {dtype}.")
        values = _checked(f"the parameters in {dtype}", flat[WEIGHT], flat)
        own = {name: weight for name, weight in weights.items() if weight.dtype == dtype}
        for name, start in _starts(own, values[WEIGHT]).items():
            state[name] = {kind: whole.part(start, own[name].size) for kind, whole in values.items()}
    return state
