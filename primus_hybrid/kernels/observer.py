"""A stand-in for a back end that sees each call on its way through."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from primus_hybrid.kernels.interface import METHODS, Kernels

Arguments = dict[str, Any]
"""Those of one call, by their names in `Kernels` and in its order, with the defaults."""


@functools.cache
def _signature(method: str) -> inspect.Signature:
    return inspect.signature(getattr(Kernels, method))


def named_arguments(method: str, *args: Any, **kwargs: Any) -> Arguments:
    bound = _signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


class KernelObserver:
    """Has every attribute of `inner`. Calls of the `methods` go through `observe`."""

    methods: Collection[str] = METHODS

    def __init__(self, inner: Kernels) -> None:
        self.inner = inner

    def observe(self, method: str, arguments: Arguments, run: Callable[[], Any]) -> Any:
        """Must give the result of `run`, which makes the call."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.inner, name)
        if name not in self.methods:
            return attribute

        def call(*args: Any, **kwargs: Any) -> Any:
            return self.observe(name, named_arguments(name, *args, **kwargs), lambda: attribute(*args, **kwargs))

        return call
