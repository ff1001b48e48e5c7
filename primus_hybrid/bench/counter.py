"""Counting what work on meta tensors would launch on a GPU.

This module imports nothing of the package, so that the same counter can be run on another commit.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GEMMS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_scaled_mm_v2": 0, "_grouped_mm": 0, "_scaled_grouped_mm": 0}
GEMMS |= {"addmm": 1, "baddbmm": 1}
"""Where each has its left factor. The right one follows it."""
NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "resize", "set"}
FIRST_IS_NOT_READ = {
    "copy",
    "zero",
    "fill",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
}
LOOK_UPS = {"embedding", "gather", "index", "index_select"}
"""These read as much of their first argument as they write."""


@dataclass(frozen=True)
class Launch:
    name: str
    kind: str
    """products, scans, attention or other."""
    bytes: int
    flops: int = 0


def own_bytes(tensor: Tensor) -> int:
    """Of its elements, not of the storage that it is a view of. A broadcast axis counts once."""
    sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return math.prod(sizes) * tensor.element_size()


def _on_device(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _gemm_flops(name: str, left: Tensor, right: Tensor) -> int:
    if "grouped" in name and left.dim() == 3 and right.dim() == 2:  # The groups share out the columns.
        return 2 * left.shape[1] * right.numel()
    return 2 * left.numel() * right.shape[-1]


def _is_scan(module: str) -> bool:
    """FLA keeps gates, running sums and parts of its loss beside its scans."""
    helper = module.endswith(".gate") or (module.startswith("fla.ops.utils") and not module.endswith("solve_tril"))
    return module.startswith("fla.ops.") and not helper


def triton_launch(kernel: Any, arguments: Any) -> Launch:
    """A kernel's body is not run, so each tensor that it is given counts as read or written once."""
    tensors, name = _on_device(arguments), kernel.fn.__name__
    moved = sum(map(own_bytes, tensors))
    if _is_scan(kernel.fn.__module__):
        return Launch(name, "scans", moved)
    matrices = sorted((x for x in tensors if x.dim() > 1 and x.is_floating_point()), key=Tensor.numel)[-3:]
    if "tl.dot(" not in kernel.src or len(matrices) < 3:
        return Launch(name, "other", moved)
    # The two factors and the result have m x k, k x n and m x n elements, for one expert where they are stacked.
    return Launch(name, "products", moved, 2 * math.isqrt(math.prod(x.shape[-2:].numel() for x in matrices)))


class Counter(TorchDispatchMode):
    """Inside, each operator on meta tensors is one of `launches`, unless it only allocates or makes a view.

    Attention's FLOPs follow from the lengths of the `documents`. `read` gives the values of a tensor that the host
    copies from the device, and a single value that it asks for is 1.
    """

    def __init__(self, documents: Sequence[int] = (), read: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self._pairs, self._read = sum(length * (length + 1) // 2 for length in documents), read

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense" and args[0].is_meta:
            return True if args[0].dtype == torch.bool else 1
        if name == "_to_copy" and args[0].is_meta and str(kwargs.get("device")) == "cpu" and self._read:
            self.launches.append(Launch("copy to the host", "other", own_bytes(args[0])))
            return self._read(args[0])
        result = function(*args, **kwargs)
        written = _on_device(result)
        if not function.is_view and name.rstrip("_") not in NO_LAUNCH and any(x.numel() for x in written):
            inputs = [args, {key: value for key, value in kwargs.items() if key != "out"}]
            self.launches.append(self._launch(name, args, _on_device(inputs), written))
        return result

    def _launch(self, name: str, args: Any, read: list[Tensor], written: list[Tensor]) -> Launch:
        plain = name.rstrip("_")
        if plain in FIRST_IS_NOT_READ:
            read = read[1:]
        elif plain in LOOK_UPS:
            read = [*written, *read[1:]]
        moved = sum(map(own_bytes, read + written))
        if plain in GEMMS:
            return Launch(name, "products", moved, _gemm_flops(name, *args[GEMMS[plain] :][:2]))
        if "attention" in name:
            backward = "backward" in name
            q, _, v = args[1:4] if backward else args[:3]
            heads = q.shape[1 if name.startswith("_scaled_dot") else -2]
            flops = 2 * self._pairs * heads * (q.shape[-1] + v.shape[-1])
            return Launch(name, "attention", moved, 2 * flops if backward else flops)
        return Launch(name, "other", moved)

    @contextlib.contextmanager
    def as_a_gpu(self) -> Iterator["Counter"]:
        """Counts Triton's launches too, and makes meta tensors take the branches of a GPU's."""
        from triton.runtime.jit import JITFunction

        def launch(kernel: Any, *args: Any, grid: Any = None, warmup: bool = False, **kwargs: Any) -> None:
            self.launches.append(triton_launch(kernel, (args, kwargs)))

        def attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, scale: float | None = None) -> Tensor:
            return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal, scale=scale)[0]

        with (
            mock.patch.object(JITFunction, "run", launch),
            mock.patch.object(Tensor, "is_cuda", property(lambda tensor: tensor.is_meta)),
            mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor),
            mock.patch.object(torch._C, "_can_use_flash_attention", return_value=True),
            mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attend),
            self,
        ):
            yield self


def accumulate_in_main_grad(weight: Tensor) -> None:
    """Gives the weight an fp32 `main_grad`, and adds what arrives through autograd to it, as Megatron's hook does."""
    main_grad = vars(weight)["main_grad"] = torch.empty_like(weight, dtype=torch.float32)

    def hook(weight: Tensor) -> None:
        if weight.grad is not None:
            main_grad.add_(weight.grad)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(hook)


def count_micro_batch(
    loss: Callable[[], Tensor], documents: Sequence[int], read: Callable[[Tensor], Tensor] | None = None
) -> dict[str, Any]:
    """The totals, by kind and by kernel, of `loss` and its backward pass.

    It runs twice and the second is counted, so probes and tables that a run makes once are left out.
    """
    for _ in range(2):
        with Counter(documents, read).as_a_gpu() as counter:
            total = loss()
            forward = len(counter.launches)
            total.backward()
    launches = counter.launches
    kinds = ("products", "scans", "attention", "other")
    kernels = [
        {"name": name, "kind": kind, **_totals([it for it in launches if (it.name, it.kind) == (name, kind)])}
        for name, kind in dict.fromkeys((it.name, it.kind) for it in launches)
    ]
    return _totals(launches) | {
        "passes": {"forward": _totals(launches[:forward]), "backward": _totals(launches[forward:])},
        "kinds": {kind: _totals([it for it in launches if it.kind == kind]) for kind in kinds},
        "kernels": sorted(kernels, key=lambda kernel: -kernel["bytes"]),
    }


def _totals(launches: list[Launch]) -> dict[str, Any]:
    return {
        "launches": len(launches),
        "bytes": sum(launch.bytes for launch in launches),
        "flops": sum(launch.flops for launch in launches),
    }
