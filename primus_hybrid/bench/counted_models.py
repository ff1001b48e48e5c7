"""One micro-batch of our model and of FLA's under the counter. It takes over the process, which poses as a GPU."""

import dataclasses
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from primus_hybrid.bench.counter import accumulate_in_main_grad, count_micro_batch
from primus_hybrid.bench.counts import GPUS
from primus_hybrid.compat import triton_offline
from primus_hybrid.compat.quiet import import_megatron, without_unused_packages
from primus_hybrid.config import Config
from primus_hybrid.config.schema import ParallelConfig
from primus_hybrid.errors import UserError
from primus_hybrid.kernels import gemm_accumulation
from primus_hybrid.kernels.fp8 import fp8_format
from primus_hybrid.kernels.main_grad import offer_main_grad

META = torch.device("meta")
DOCUMENT = 1000


def pose_as(target: str) -> None:
    import triton

    gpu = GPUS[target]
    triton_offline.skip_autotuning()
    with without_unused_packages():
        triton_offline.pose_as(triton_offline.TARGETS[target])
    # The norms share their rows out among the processors, and leave a partial sum for each.
    triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"] = gpu.processors
    major, minor = gpu.capability
    properties = SimpleNamespace(major=major, minor=minor, gcnArchName=target, multi_processor_count=gpu.processors)
    mock.patch.object(torch.cuda, "get_device_capability", return_value=gpu.capability).start()
    mock.patch.object(torch.cuda, "get_device_properties", return_value=properties).start()
    mock.patch.object(torch.version, "hip", "7.0" if target.startswith("gfx") else None).start()
    # A run on ROCm times two forms of each weight gradient. The one that moves fewer bytes is counted.
    mock.patch.object(gemm_accumulation, "takes_amd_kernels", return_value=False).start()
    # The run believes itself on a CPU, whose FP8 type gfx942 would have to convert in software.
    mock.patch("primus_hybrid.model.runtime.fp8_format", lambda _: fp8_format(torch.device("cuda"))).start()


def document_starts(rows: int, length: int, packed: bool) -> np.ndarray:
    """[rows, length + 1]. Documents of one length lie end to end, and each row begins another."""
    size = min(DOCUMENT, length // 2 + 1)
    starts = (np.arange(rows)[:, None] * length + np.arange(length + 1)) % size == 0
    starts &= packed
    starts[:, 0] = True
    return starts


def _offsets(starts: np.ndarray) -> np.ndarray:
    return np.append(np.flatnonzero(starts[:, :-1]), starts[:, :-1].size)


def _even_load(counts: Tensor, config: Config, tokens: int) -> Tensor:
    """The host reads how many tokens each expert has, and sizes its tensors by that."""
    if counts.is_floating_point() or counts.numel() != config.model.num_experts:
        raise UserError(f"This model reads a tensor of {list(counts.shape)} from the GPU, so it cannot be counted.")
    each, rest = divmod(tokens * config.model.moe_router_topk, counts.numel())
    return torch.where(torch.arange(counts.numel()) < rest, each + 1, each).to(counts.dtype).view(counts.shape)


def _to_host(tensor: Any, **_: Any) -> Any:
    return tensor.cpu() if isinstance(tensor, Tensor) else tensor


def count_ours(config: Config, starts: np.ndarray) -> dict[str, Any]:
    from megatron.core.transformer.moe import token_dispatcher

    from primus_hybrid.model.batch import micro_batch
    from primus_hybrid.model.model import ParallelModel
    from primus_hybrid.model.objectives import Objective, final_loss
    from primus_hybrid.model.runtime import start_runtime

    model = ParallelModel(config, start_runtime(config), META)
    runtime = dataclasses.replace(model.runtime, device=META)
    for weight in (it for it in model.parameters() if it.requires_grad):
        accumulate_in_main_grad(weight)
        if "weight_gradients" not in config.training.unfused:
            offer_main_grad(weight)

    def loss() -> Tensor:
        batch = micro_batch(np.zeros(starts.shape, np.int64), starts, config, runtime)
        return model.run_stage(model.chunks[0], batch, lambda head: final_loss(Objective(), head, batch)[0])

    offsets = _offsets(starts)
    with mock.patch.object(token_dispatcher, "maybe_move_tensor_to_cpu", _to_host):
        return count_micro_batch(loss, np.diff(offsets).tolist(), lambda x: _even_load(x, config, int(offsets[-1])))


def count_fla(config: Config, starts: np.ndarray) -> dict[str, Any] | None:
    """Its gradients are added to those of an earlier micro-batch, as ours are, but in the weights' own type."""
    from primus_hybrid.bench import device, peers

    with META:
        model = peers.fla_model(config.model)
    if model is None or not peers.is_the_size_of(model, config.model):
        return None
    model, offsets = model.to(device.activation_type(config)).train(), _offsets(starts)
    packed = len(offsets) - 1 > len(starts)

    def loss() -> Tensor:
        tokens = torch.zeros(1 if packed else len(starts), offsets[-1] // (1 if packed else len(starts))).long()
        # On the host, because FLA reads the offsets to make its tables of chunks.
        boundaries = {"cu_seqlens": torch.from_numpy(offsets).int()} if packed else {}
        tokens = tokens.to(META)
        return model(input_ids=tokens, labels=tokens, use_cache=False, **boundaries).loss

    return count_micro_batch(loss, np.diff(offsets).tolist())


def count(config: Config, target: str, rows: int, peer: bool) -> dict[str, Any]:
    """`ours` and `fla`, or the `refusal` that training would give."""
    config.hardware.profile, config.training.kernel_backend, config.parallel = "cpu", "fla", ParallelConfig()
    import_megatron(cpu=True)
    pose_as(target)
    starts = document_starts(rows, config.training.seq_length, config.data.reset_at_documents)
    try:
        ours = count_ours(config, starts)
    except UserError as error:
        return {"refusal": str(error)}
    return {"documents": len(_offsets(starts)) - 1, "ours": ours, "fla": count_fla(config, starts) if peer else None}
