"""Repeats one use of a kernel at its full size on seeded values, for a comparison on a few of its tokens.

FLA chooses and tunes its kernels by the size of the input, and the reference is far too slow for that size. So the
kernel gets a whole micro-batch, and only the chosen tokens' outputs get a gradient. Those tokens must then give what
the reference gives on them alone, and no other token may get a gradient.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.samples import Call, binding_window, decay_levels, packed_documents
from primus_hybrid.kernels.shared_gradient import with_place
from primus_hybrid.kernels.uses import DocumentLayout, TensorLayout, Use

TOKENS = 300
"""Several of any back end's chunks, and a multiple of none."""
NOT_BY_TOKEN = ("weight", "bias", "a_log", "dt_bias", "a", "d", "counts", "table")
RANGES = {
    "bias": (-0.5, 0.5),
    "a_log": (0, 2.7),
    "dt_bias": (-7, 1),
    "beta": (0.05, 0.95),
    "a": (-2, -1),
    "token_weights": (0.5, 1),
    "table": (-1, 1),
}
"""Of uniform values, by the argument's name."""
EXPERT_SHARES = (37, 0, 1, 90, 0)


class FullSize:
    """`call` is the whole call, and `part` the same call on the tokens that are compared."""

    def __init__(self, use: Use, device: torch.device) -> None:
        self.use = use = use.with_rows(max(use.input.shape[0], TOKENS)) if use.routed else use
        self.device, self.layouts = device, dict(use.arguments)
        self.generator = torch.Generator(device).manual_seed(0)
        self.axes = 2 if use.documents else len(use.input.shape) - (2 if use.method == "log_decay" else 1)
        """The leading axes that count tokens."""
        self.tokens = math.prod(use.input.shape[: self.axes])
        self.chosen = self._choose()
        whole = {name: self._argument(name, layout) for name, layout in use.arguments}
        self.call = Call(use.method, tuple(whole.values()))
        self.part = Call(use.method, tuple(self._part(name, value) for name, value in whole.items()))
        self.leaf_names = [name for name, value in whole.items() if isinstance(value, Tensor) and value.requires_grad]

    def _choose(self) -> Tensor:
        """Tokens from all over the micro-batch; or, where tokens mix, the last run of them that can stand alone."""
        if (documents := self.use.documents) is None:
            return torch.linspace(0, self.tokens - 1, min(TOKENS, self.tokens), dtype=torch.float64).round().long()
        count = min(TOKENS, documents.length)
        return torch.arange(count) + self.tokens - (count if documents.packed else documents.length)

    def _documents(self, layout: DocumentLayout) -> Documents:
        documents = Documents.whole_rows(layout.rows, layout.length, self.device)
        if layout.packed:
            documents.starts.view(-1)[self.chosen] = packed_documents(1, len(self.chosen), self.device).starts[0]
        return documents

    def _counts(self, experts: int) -> Tensor:
        """An uneven load, with experts that get no token."""
        shares = torch.tensor(EXPERT_SHARES).repeat(experts)[:experts].cumsum(0)
        return (shares * self.tokens // shares[-1]).diff(prepend=torch.zeros(1, dtype=torch.long))

    def _draw(self, name: str, x: Tensor) -> None:
        """Fills `x` from the range that training sees."""
        method, generator = self.use.method, self.generator
        if name == "labels":
            x.random_(self.layouts["vocab_size"], generator=generator)
        elif name in RANGES:
            x.uniform_(*RANGES[name], generator=generator)
        elif name in ("log_decay", "dt"):
            levels = decay_levels(*x.shape[2:]).to(self.device)
            x.uniform_(0.5, 1.5, generator=generator).mul_(levels if name == "dt" else -levels)
        elif name in ("q", "k") and self.layouts.get("unit"):
            x.normal_(generator=generator).div_(x.norm(dim=-1, keepdim=True))
        elif name != "weight":
            # A limit must bind, and attention must not be all on one token.
            scale = self.layouts.get("scale") if name == "q" else None
            std = 0.8 / scale / x.shape[-1] ** 0.5 if scale else self.layouts.get("limit") or 1
            x.normal_(0, std, generator=generator)
        elif method in ("grouped_linear", "fp8_linear", "linear_cross_entropy"):
            x.normal_(0, 2 * x.shape[-1] ** -0.5, generator=generator)
        else:
            x.uniform_(*((-0.5, 0.5) if "conv" in method else (0.5, 1.5)), generator=generator)

    def _argument(self, name: str, layout: Any) -> Any:
        if isinstance(layout, DocumentLayout):
            return self._documents(layout)
        if name == "window":
            return binding_window(layout, len(self.chosen))
        if not isinstance(layout, TensorLayout):
            return layout
        if name == "counts":
            return self._counts(layout.shape[0]).to(layout.dtype)
        span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
        storage = torch.zeros(layout.offset + span, dtype=layout.dtype, device=self.device)
        x = storage.as_strided(layout.shape, layout.strides, layout.offset)
        # An axis that is broadcast holds one value.
        self._draw(name, x[tuple(slice(None if stride else 1) for stride in layout.strides)])
        if name == "token_weights":
            return x.copy_(self.spread(self.take(x)))
        x = x.detach().requires_grad_(x.is_floating_point() and name != "table")
        return with_place(x) if layout.has_place else x

    def _part(self, name: str, value: Any) -> Any:
        if isinstance(value, Documents):
            return replace(value, starts=value.starts.view(-1)[self.chosen][None])
        if name == "counts":
            return torch.searchsorted(self.chosen, value.cumsum(0)).diff(prepend=value.new_zeros(1))
        if not isinstance(value, Tensor) or name in NOT_BY_TOKEN:
            return value
        return self.take(value.detach()).requires_grad_(value.requires_grad)

    def _by_token(self, x: Tensor) -> Tensor:
        return x.reshape(self.tokens, *x.shape[self.axes :])

    def take(self, x: Tensor) -> Tensor:
        """The chosen tokens of a tensor that has a value for each token, shaped as `part` has them."""
        part = self._by_token(x)[self.chosen.to(self.device)]
        return part[None] if self.use.documents else part

    def spread(self, part: Tensor) -> Tensor:
        """The inverse of `take`, with zeros at all other tokens."""
        part = part[0] if self.use.documents else part
        whole = part.new_zeros(self.tokens, *part.shape[1:]).index_copy_(0, self.chosen.to(self.device), part)
        return whole.view(*self.use.input.shape[: self.axes], *part.shape[1:])

    def elsewhere(self, x: Tensor) -> Tensor:
        """The length of all that `take` leaves."""
        return self._by_token(x).index_fill(0, self.chosen.to(self.device), 0).norm()
