"""Running Megatron-Core on a CPU.

Megatron-Core names CUDA throughout. `install` gives its modules, and no one else, a view of torch in which that means
the default device, so the same code runs on the CPU or, under `torch.device("meta")`, on no memory at all.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like", "zeros_like")
_replaced: list[tuple[ModuleType, str, Any]] = []


class _View:
    """A module with some attributes replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._module, name)
        return value


class _InOrder:
    """Stands for a stream or an event. Work on a CPU is in order already."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any, **kwargs: Any) -> "_InOrder":
        return self

    wait_stream = wait_event = record_event = record = wait = synchronize = _nothing


def _on_default_device(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            del kwargs["device"]
        return factory(*args, **kwargs)

    return create


def _cuda_type_name(parameter: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The optimizers tell bf16 from fp32 parameters by comparing `type()` with 'torch.cuda.FloatTensor'."""
    result = torch.Tensor.type(parameter, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _host_copy(tensor: Any, as_numpy: bool = False, **kwargs: Any) -> Any:
    """Megatron's own honours `as_numpy` for CUDA tensors only, and `all_to_all_single` rejects tensors as splits."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def uninstall() -> None:
    """For a program that goes on to use a GPU."""
    while _replaced:
        setattr(*_replaced.pop())


def _replace(module: ModuleType, name: str, value: Any) -> None:
    _replaced.append((module, name, getattr(module, name)))
    setattr(module, name, value)


def install() -> None:
    if _replaced:
        return
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    cuda = _View(
        torch.cuda,
        current_device=torch.get_default_device,
        Stream=_InOrder,
        Event=_InOrder,
        current_stream=_InOrder,
        stream=contextlib.nullcontext,
        synchronize=lambda *args: None,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
    )
    view = _View(torch, cuda=cuda, **{name: _on_default_device(getattr(torch, name)) for name in _FACTORIES})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            _replace(module, "torch", view)
    _replace(random, "_get_cuda_rng_state", lambda *args, **kwargs: torch.get_rng_state())
    _replace(random, "_set_cuda_rng_state", lambda state, *args, **kwargs: torch.set_rng_state(state))
    _replace(token_dispatcher, "maybe_move_tensor_to_cpu", _host_copy)


@contextlib.contextmanager
def passing_for_cuda(device: torch.device) -> Iterator[None]:
    """While Megatron builds a model or an optimizer, it calls two methods of tensors, which no view can reach."""
    if device.type != "cpu":
        yield
        return
    with (
        mock.patch.object(torch.Tensor, "cuda", lambda self, *args, **kwargs: self),
        mock.patch.object(torch.nn.Parameter, "type", _cuda_type_name),
    ):
        yield
