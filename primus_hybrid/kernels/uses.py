"""Finds out how a model calls its kernels: with which sizes, types, strides and settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from primus_hybrid.errors import RunError, UserError
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.interface import Kernels
from primus_hybrid.kernels.observer import Arguments, KernelObserver, named_arguments
from primus_hybrid.kernels.shared_gradient import has_place

ALIGNMENT = 128
"""No kernel is specialised on more of a tensor's address than its remainder by this many elements."""


@dataclass(frozen=True)
class TensorLayout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    has_place: bool
    """Whether its gradient is written into that of a whole projection."""


@dataclass(frozen=True)
class DocumentLayout:
    rows: int
    length: int
    packed: bool


def _without_values(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        offset = int(argument.storage_offset()) % ALIGNMENT
        return TensorLayout(tuple(argument.shape), argument.stride(), offset, argument.dtype, has_place(argument))
    if isinstance(argument, Documents):
        return DocumentLayout(argument.rows, argument.length, argument.packed)
    return argument


@dataclass(frozen=True)
class Use:
    """All that can decide which compiled kernels a call launches. It holds no values."""

    method: str
    arguments: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, method: str, *args: Any, **kwargs: Any) -> "Use":
        arguments = named_arguments(method, *args, **kwargs)
        return cls(method, tuple((name, _without_values(value)) for name, value in arguments.items()))

    @property
    def input(self) -> TensorLayout:
        return self.arguments[0][1]

    @property
    def documents(self) -> DocumentLayout | None:
        return dict(self.arguments).get("documents")

    @property
    def routed(self) -> bool:
        """Whether the input may be the experts' tokens, of which every call has another number, or none."""
        return self.method == "grouped_linear" or (self.method == "swiglu" and len(self.input.shape) == 2)

    def with_rows(self, rows: int) -> "Use":
        (name, layout), *others = self.arguments
        return Use(self.method, ((name, replace(layout, shape=(rows, *layout.shape[1:]))), *others))

    def __str__(self) -> str:
        packed = ", packed" if self.documents and self.documents.packed else ""
        return f"{self.method} on {' x '.join(map(str, self.input.shape))}{packed}"


class UseRecorder(KernelObserver):
    """Records each distinct use of any operation."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self._uses: dict[Use, Use] = {}

    @property
    def uses(self) -> list[Use]:
        return list(self._uses.values())

    def observe(self, method: str, arguments: Arguments, run: Callable[[], Any]) -> Any:
        use = Use.of(method, **arguments)
        self._uses.setdefault(use.with_rows(0) if use.routed else use, use)
        try:
            return run()
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise RunError(
                f"On this machine the {self.inner.name} kernels cannot run {use}: {type(error).__name__}: "
                f"{error}\n`primus-cli doctor` looks for the cause."
            ) from error
