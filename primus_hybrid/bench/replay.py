"""Timing recorded kernel shapes on one back end."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from primus_hybrid.bench.device import median_seconds, open_device
from primus_hybrid.bench.shapes import RIVALS, parse_back_end, read_shapes
from primus_hybrid.config import Config
from primus_hybrid.errors import UserError
from primus_hybrid.kernels import Documents, Kernels, load_kernels
from primus_hybrid.kernels.check import check_call, tolerance_for
from primus_hybrid.kernels.reference import ReferenceKernels
from primus_hybrid.kernels.samples import OPERATIONS, Call, HeadSizes, KernelSamples, packed_documents

CHECK_LENGTH = 128


class RivalKda(ReferenceKernels):
    """Another project's PyTorch KDA behind our interface. None of them takes packed documents."""

    def __init__(self, name: str) -> None:
        from fla.ops.kda import naive
        from transformers.models.kimi_linear import modeling_kimi_linear as kimi

        stateless = {"initial_state": None, "output_final_state": False}
        scans: dict[str, Callable[..., Any]] = {
            "fla_torch_chunk": naive.naive_chunk_kda,
            "fla_torch_recurrent": naive.naive_recurrent_kda,
            # Unwrapped, these never hand over to FLA's Triton kernels.
            "transformers_chunk": inspect.unwrap(kimi.chunk_kimi_delta_attention),
            "transformers_recurrent": inspect.unwrap(kimi.recurrent_kimi_delta_attention),
        }
        self.name, self.scan, self.normalise = name, partial(scans[name], **stateless), kimi.l2norm

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, unit: bool = False
    ) -> Tensor:
        if not unit:
            q, k = self.normalise(q), self.normalise(k)
        return self.scan(q, k, v, log_decay, beta)[0]


def _open(back_end: str, config: Config, device: torch.device, shapes: list[dict[str, Any]]) -> Kernels:
    name, settings = parse_back_end(back_end)
    if name in RIVALS:
        if any(s["kernel"] != "kda" or len(s["split"]) > s["rows"] or s["heads"] > s["key_heads"] for s in shapes):
            raise UserError(f"{name} runs only KDA, on whole rows and with ungrouped heads.")
        return RivalKda(name)
    if name == "fla" and device.type == "cpu":
        raise UserError("fla needs a GPU.")
    stages = settings.pop("max_triton_stages", config.hardware.max_triton_stages)
    kernels = load_kernels(name, max_triton_stages=stages, hopper_workaround=config.hardware.hopper_workaround)
    vars(kernels).update(settings)
    return kernels


def _call(shape: dict[str, Any], device: torch.device, short: bool = False) -> Call:
    dtype, split = getattr(torch, shape["dtype"]), tuple(shape["split"])
    if shape["kernel"] == "grouped_linear":
        samples = KernelSamples(Documents.whole_rows(1, 1, device), dtype, HeadSizes())
        return samples.grouped_linear(split, shape["inputs"], shape["outputs"])
    rows, length = (1, min(CHECK_LENGTH, shape["length"])) if short else (shape["rows"], shape["length"])
    sizes = HeadSizes(shape["heads"], shape["key_heads"], shape["key_dim"], shape["value_dim"])
    call = OPERATIONS[shape["kernel"]](KernelSamples(packed_documents(rows, length, device, split), dtype, sizes))
    if shape["kernel"] == "kda":  # A stronger decay gives FLA's chunked PyTorch version NaN gradients.
        call.arguments[3].detach().clamp_(min=-1)
    return call


def _seconds(call: Call, kernels: Kernels, device: torch.device, backward: bool, at_least: float) -> float:
    with torch.set_grad_enabled(backward):
        if not backward:
            return median_seconds(lambda: call.run(kernels), device, at_least)
        d_out = torch.randn_like(call.run(kernels))
        return median_seconds(lambda: torch.autograd.grad(call.run(kernels), call.leaves(), d_out), device, at_least)


def measure(config: Config, path: str, back_end: str) -> list[float]:
    """Seconds for one call of each shape. A back end that gets any of them wrong has no times."""
    device, shapes = open_device(config), read_shapes(Path(path))
    kernels = _open(back_end, config, device, shapes)
    times = []
    for shape in shapes:
        # Timed first, so that an autotuner sees the real size.
        times.append(_seconds(_call(shape, device), kernels, device, shape["backward"], 1 / len(shapes)))
        tolerance = tolerance_for(device, getattr(torch, shape["dtype"]))
        check = check_call(shape["kernel"], _call(shape, device, short=True), kernels, tolerance)
        if not check.ok:
            raise UserError(f"{check.name} differs from the reference by {check.error:.1e}: {check.detail}")
    return times
