"""What one iteration's folder holds, whichever of the formats `torch`, `torch_dist` and `fsdp_dtensor` it has."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from primus_hybrid.errors import UserError
from primus_hybrid.primus_format.archive import Block, Inert, load_archive, reading
from primus_hybrid.primus_format.folder import RELEASE
from primus_hybrid.primus_format.names import table_of
from primus_hybrid.primus_format.sharded import Sharded, fused, read_sharded
from primus_hybrid.primus_format.state import (
    FLOATS,
    State,
    Weights,
    flat_state,
    grouped_state,
    named_state,
    of_the_optimizer,
)
from primus_hybrid.primus_format.tensors import StoredTensor
from primus_hybrid.run.checkpoints import WEIGHT
from primus_hybrid.units import some

_MASTER_NAMES = ("param", "fp32_param", "master_param")
_NO_PARAMETER = re.compile(r"(rng_state|rerun_state_machine)\b.*|.*\b(_extra_state)\b.*")
"""The state of random generators, and Transformer Engine's scales for FP8."""
_BUCKET = re.compile(
    r"optimizer\.distributed\.dp_group_idx_0\.gbuf_idx_\d+\.dtype_\(torch\.(\w+), [\w.]+\)\.bucket_idx_(\d+)\.(\w+)"
)
_KIND_THEN_NAME = re.compile(r"optimizer\.state\.(?P<kind>\w+)\.(?P<name>.+)")
_NAME_THEN_KIND = re.compile(r"optimizer\.state\.(?:module\.)*(?P<name>.+)\.(?P<kind>\w+)")


@dataclass(frozen=True)
class SavedRun:
    folder: Path
    iteration: int
    args: dict[str, Any]
    """Megatron's arguments. Primus's own converters save none."""
    scheduler: dict[str, Any]
    """The learning rate's schedule, in samples."""
    adam: dict[str, Any]
    """The settings and the step of the optimizer's first group. Empty if no optimizer was saved."""
    weights: Weights
    left_out: list[str]
    find_state: Callable[[Weights], State]

    def state(self) -> State:
        with of_the_optimizer(), reading(self.folder):
            return self.find_state(self.weights)


def _plain(values: dict[Any, Any]) -> dict[str, Any]:
    """The numbers, texts and flat lists. Anything else is known only to be there."""

    def plain(value: Any) -> Any:
        if isinstance(value, Block):
            return value.mapped().item() if value.shape in ((), (1,)) else "a tensor"
        return value if isinstance(value, bool | int | float | str | None) else "an object"

    return {
        name: [plain(item) for item in value] if type(value) in (list, tuple) else plain(value)
        for name, value in values.items()
    }


def _adam(optimizer: dict[str, Any] | None) -> dict[str, Any]:
    """torch counts the steps for each parameter, and Transformer Engine for each group."""
    if not optimizer:
        return {}
    inner = optimizer.get("optimizer", optimizer)
    state = inner.get("state", {})
    step = state.get("common_step", state.get(0, {}).get("step"))
    return _plain({"step": step} | next(iter(inner.get("param_groups", [])), {}))


def _saved_run(
    folder: Path, common: dict[str, Any], tensors: dict[str, StoredTensor], find_state: Callable[[Weights], State]
) -> SavedRun:
    """`common` is what Megatron saves beside the tensors."""
    others = (_NO_PARAMETER.fullmatch(name) for name in (*common, *tensors))
    left_out = sorted({match[1] or match[2] for match in others if match})
    weights = {name: tensor for name, tensor in tensors.items() if not _NO_PARAMETER.fullmatch(name)}
    if quantised := [name for name, tensor in weights.items() if tensor.dtype not in FLOATS]:
        raise UserError(f"{some(quantised, 3)} of {folder} is not in bf16, fp16 or fp32.")
    args, optimizer = common.get("args"), common.get("optimizer")
    return SavedRun(
        folder=folder,
        iteration=0 if folder.name == RELEASE else int(common["iteration"]),
        args=_plain(args.state if isinstance(args, Inert) else args or {}),
        scheduler=_plain(common.get("opt_param_scheduler") or {}),
        adam=_adam(optimizer[0] if isinstance(optimizer, list) else optimizer),
        weights=weights,
        left_out=left_out,
        find_state=find_state,
    )


def _kind(name: str) -> str:
    return WEIGHT if name in _MASTER_NAMES else name


def _flat_buffers(path: Path) -> dict[str, dict[str, StoredTensor]]:
    by_index = (buffers for index, buffers in load_archive(path).items() if isinstance(index, int))
    return {
        dtype: {_kind(kind): StoredTensor.whole(kind, it) for kind, it in buffer.items() if isinstance(it, Block)}
        for buffers in by_index
        for (dtype, _), buffer in buffers.items()
    }


def _read_torch(folder: Path) -> SavedRun:
    ranks = sorted(path.name for path in folder.glob("mp_rank_*"))
    if ranks not in ([], ["mp_rank_00"]):
        raise _split(folder, f"it has {some(ranks, 4)}")
    main = load_archive(folder / "mp_rank_00" / "model_optim_rng.pt")

    def find_state(weights: Weights) -> State:
        optimizer = main["optimizer"]
        if isinstance(optimizer, list):
            raise UserError("The checkpoint has several optimizers, and only one AdamW can be read.")
        adam = optimizer.get("optimizer", optimizer)
        if adam.get("state"):
            return grouped_state(weights, adam, optimizer.get("fp32_from_fp16_params", []))
        return flat_state(weights, _flat_buffers(folder / "mp_rank_00" / "distrib_optim.pt"))

    tensors = {
        name: StoredTensor.whole(name, it) if isinstance(it, Block) else StoredTensor(name, (), "unknown", ())
        for name, it in main["model"].items()
        if it is not None
    }
    saved = _saved_run(folder, main, tensors, find_state)
    if split := _model_parallel_sizes(saved.args):
        raise _split(folder, split)
    return saved


def _model_parallel_sizes(args: dict[str, Any]) -> str:
    names = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
    return " and ".join(f"{name}={args[name]}" for name in names if args.get(name) not in (None, 1))


def _split(folder: Path, sign: str) -> UserError:
    return UserError(
        f"{folder} is split by tensor or pipeline parallelism (TP or PP) in the torch format: {sign}. Have Primus "
        "save it with ckpt_format: torch_dist and dist_ckpt_optim_fully_reshardable: true."
    )


def _by_kind(tensors: dict[str, StoredTensor], pattern: re.Pattern[str]) -> dict[str, dict[str, StoredTensor]]:
    """For an optimizer that saves the names of its parameters."""
    by_kind: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = pattern.fullmatch(name)
        if not match:
            raise UserError(
                f"The optimizer's {name} cannot be placed. Under TP or PP, have Primus save with "
                "dist_ckpt_optim_fully_reshardable: true."
            )
        by_kind[_kind(match["kind"])][match["name"]] = tensor
    return {kind: fused(own) for kind, own in by_kind.items() if kind != "step"}


def _torch_dist_state(weights: Weights, tensors: dict[str, StoredTensor]) -> State:
    buckets: dict[str, dict[str, dict[int, StoredTensor]]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        if match := _BUCKET.fullmatch(name):
            buckets[match[1]][_kind(match[3])][int(match[2])] = tensor
    named = _by_kind({name: it for name, it in tensors.items() if not _BUCKET.fullmatch(name)}, _KIND_THEN_NAME)
    if named:
        return named_state(weights, named)
    buffers = {
        dtype: {kind: StoredTensor.joined(kind, [own[at] for at in sorted(own)]) for kind, own in kinds.items()}
        for dtype, kinds in buckets.items()
    }
    return flat_state(weights, buffers)


def _fsdp_state(weights: Weights, tensors: dict[str, StoredTensor]) -> State:
    """Megatron-FSDP saves its masters as the model."""
    return named_state(weights, {WEIGHT: weights} | _by_kind(tensors, _NAME_THEN_KIND))


def _from_shards(
    folder: Path, common: dict[str, Any], sharded: Sharded, find_state: Callable[[Weights, Weights], State]
) -> SavedRun:
    of_optimizer = {name: it for name, it in sharded.tensors.items() if name.startswith("optimizer.")}
    of_model = {re.sub(r"^model\.(module\.)*", "", name): it for name, it in sharded.tensors.items()}
    tensors = fused({name: it for name, it in of_model.items() if name not in of_optimizer})
    common = dict.fromkeys(name for name in sharded.objects if _NO_PARAMETER.fullmatch(name)) | common
    saved = _saved_run(folder, common, tensors, lambda weights: find_state(weights, of_optimizer))
    # The index lists the tensors in the order in which the ranks wrote them.
    return replace(saved, weights={name: saved.weights[name] for name in table_of(saved.weights)})


def _read_torch_dist(folder: Path, sharded: Sharded) -> SavedRun:
    common = load_archive(folder / "common.pt")
    if load := sharded.objects.get("optimizer.distributed.dp_group_idx_0.optimizer/shard_0_1"):
        common["optimizer"] = load()[0]
    return _from_shards(folder, common, sharded, _torch_dist_state)


def _read_fsdp_dtensor(folder: Path, sharded: Sharded) -> SavedRun:
    """All that is saved is in the shards, under the dotted path of its place in Megatron's dictionary."""

    def under(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): load() for name, load in sharded.objects.items() if name.startswith(prefix)}

    common: dict[str, Any] = {"args": under("args."), "opt_param_scheduler": under("opt_param_scheduler.")}
    common["iteration"] = folder.name.removeprefix("iter_")
    common |= {name: sharded.objects[name]() for name in ("args", "iteration") if name in sharded.objects}
    state = {name: tensor for name, tensor in sharded.tensors.items() if name.startswith("optimizer.")}
    if state:
        step = next((tensor.chunks[0].open() for name, tensor in state.items() if name.endswith(".step")), None)
        groups = (name.removesuffix("betas") for name in sharded.objects if re.match(r"optimizer\..*\.betas$", name))
        first_group = next(map(under, groups), {})
        common["optimizer"] = {"param_groups": [{"step": step} | first_group]}
    return _from_shards(folder, common, sharded, _fsdp_state)


def read_saved_run(folder: Path) -> SavedRun:
    """Reads no values of a tensor."""
    with reading(folder):
        if not (folder / ".metadata").exists() and not any(folder.glob("*.distcp")):
            return _read_torch(folder)
        sharded = read_sharded(folder)
        is_fsdp = any(name.startswith("model.") for name in sharded.tensors)
        return _read_fsdp_dtensor(folder, sharded) if is_fsdp else _read_torch_dist(folder, sharded)
