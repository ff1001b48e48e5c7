"""Repeats one use of a kernel at its full size on seeded values, for a comparison of all its tokens.

FLA chooses and tunes its kernels by the size of the input, and the reference is far too slow for that size. So the
kernel gets a whole micro-batch of `Repeats`, and the reference only the sample that they repeat.
"""

import math
from typing import Any

import torch
from torch import Tensor

from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.interface import SCANS
from primus_hybrid.kernels.repeats import LONE_TOKENS, PERIOD, Repeats
from primus_hybrid.kernels.samples import Call, binding_window, decay_levels, packed_documents
from primus_hybrid.kernels.shared_gradient import with_place
from primus_hybrid.kernels.uses import DocumentLayout, TensorLayout, Use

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
CONVOLUTIONS = ("causal_conv", "conv_split")
EXPERT_SHARES = (37, 0, 1, 90, 0)
FORGETTING = range(46, 54)
"""The tokens of each period at which a scan forgets its state, so that no token reaches as far as a period."""
FORGETTING_VALUES = {("delta_rule", "log_decay"): -2.0, ("kda", "x"): 9.0, ("state_space", "dt"): 2.0}
"""Each gives a log-decay of -2 or less, whatever is drawn from the `RANGES`."""
STRONG_BOUND = -5.0
"""It replaces a weaker bound on the log-decay, which would not let a scan forget. The kernels are the same."""


class FullSize:
    """`call` is the whole call, and `sample` the same call on the tokens that it repeats."""

    def __init__(self, use: Use, documents: Documents | None, device: torch.device) -> None:
        self.use = use = use.with_rows(max(use.input.shape[0], LONE_TOKENS)) if use.routed else use
        self.documents, self.device, self.layouts = documents, device, dict(use.arguments)
        self.generator = torch.Generator(device).manual_seed(0)
        self.axes = 2 if documents else len(use.input.shape) - (2 if use.method == "log_decay" else 1)
        """The leading axes that count tokens."""
        self.tokens = math.prod(use.input.shape[: self.axes])
        if documents:
            self.repeats = Repeats.of_documents(documents, periodic=use.method in SCANS + CONVOLUTIONS)
        else:
            self.repeats = Repeats.of_groups(self._loads().tolist() if "counts" in self.layouts else [self.tokens])
        self.source, self._originals = self.repeats.source.to(device), self.repeats.originals.to(device)
        whole = {name: self._argument(name, layout) for name, layout in use.arguments}
        self.call = Call(use.method, tuple(whole.values()))
        self.sample = Call(use.method, tuple(self._in_sample(name, value) for name, value in whole.items()))
        self.leaf_names = [name for name, value in whole.items() if isinstance(value, Tensor) and value.requires_grad]

    def _loads(self) -> Tensor:
        """Uneven, with experts that get no token."""
        (experts,) = self.layouts["counts"].shape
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
            x.uniform_(*((-0.5, 0.5) if method in CONVOLUTIONS else (0.5, 1.5)), generator=generator)

    def _tensor(self, name: str, layout: TensorLayout) -> Tensor:
        span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
        storage = torch.zeros(layout.offset + span, dtype=layout.dtype, device=self.device)
        x = storage.as_strided(layout.shape, layout.strides, layout.offset)
        # An axis that is broadcast holds one value.
        distinct = tuple(slice(None if stride else 1) for stride in layout.strides)
        self._draw(name, x[distinct])
        if self.documents and (value := FORGETTING_VALUES.get((self.use.method, name))):
            forgets = torch.isin(self.documents.host_positions % PERIOD, torch.tensor(FORGETTING))
            x[distinct].masked_fill_(forgets.view(*forgets.shape, *[1] * (x.dim() - 2)).to(self.device), value)
        if name not in NOT_BY_TOKEN:
            x[distinct] = self.repeated(self._take(x))[distinct]
        x = x.detach().requires_grad_(x.is_floating_point() and name not in ("table", "token_weights"))
        return with_place(x) if layout.has_place else x

    def _argument(self, name: str, layout: Any) -> Any:
        if isinstance(layout, DocumentLayout):
            return self.documents
        if name == "window" and self.documents:
            return binding_window(layout, self.documents.longest)
        if name == "lower_bound" and layout is not None:
            return min(layout, STRONG_BOUND)
        if name == "counts":
            return self._loads().to(layout.dtype)
        return self._tensor(name, layout) if isinstance(layout, TensorLayout) else layout

    def _in_sample(self, name: str, value: Any) -> Any:
        if isinstance(value, Documents):
            return packed_documents(1, sum(self.repeats.lengths), self.device, tuple(self.repeats.lengths))
        if name == "counts":
            return torch.tensor(self.repeats.lengths)
        if not isinstance(value, Tensor) or name in NOT_BY_TOKEN:
            return value
        if name == "token_weights":  # The loss is one sum, in which a token of the sample stands for its repeats.
            return self._take(value) * self.repeats.counts.to(value)
        return self._take(value.detach()).requires_grad_(value.requires_grad)

    def _take(self, x: Tensor) -> Tensor:
        sample = self.by_token(x)[self._originals]
        return sample[None] if self.documents else sample

    def by_token(self, x: Tensor) -> Tensor:
        """A tensor of the whole call as [tokens, ...]."""
        return x.reshape(self.tokens, *x.shape[self.axes :])

    def sample_by_token(self, x: Tensor) -> Tensor:
        return x[0] if self.documents else x

    def repeated(self, x: Tensor) -> Tensor:
        """What a tensor of the sample stands for in the whole call."""
        whole = self.sample_by_token(x)[self.source]
        return whole.view(*self.use.input.shape[: self.axes], *whole.shape[1:])
