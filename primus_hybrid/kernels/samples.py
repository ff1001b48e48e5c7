"""Seeded inputs for every kernel, shared by the start-up check, the benchmarks and the tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, cycle, takewhile
from typing import Any

import torch
from torch import Tensor

from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.fp8 import EmulatedFp8, take_cast
from primus_hybrid.kernels.interface import Kernels

AWKWARD_LENGTHS = (1, 3, 65, 2, 63, 64)


@dataclass(frozen=True)
class HeadSizes:
    """`heads` heads of `value_dim` channels that share `key_heads` heads of `key_dim` (Mamba2: groups and state)."""

    heads: int = 4
    key_heads: int = 2
    key_dim: int = 32
    value_dim: int = 64


def with_cast_error(x: Tensor) -> Tensor:
    """If a kernel sent an FP8 cast along with x, x is made as wrong as that cast is, so that a comparison sees it."""
    cast = take_cast(x)
    if cast is None:
        return x
    right = EmulatedFp8().rows(x.detach().view(cast.values.shape), cast.values.dtype)
    return x + cast.widened().sub_(right.widened()).view(x.shape).to(x.dtype)


@dataclass(frozen=True)
class Call:
    """One call of a kernel. Its floating-point tensors that require a gradient get one."""

    method: str
    arguments: tuple[Any, ...]

    def leaves(self) -> list[Tensor]:
        return [x for x in self.arguments if isinstance(x, Tensor) and x.requires_grad]

    def run(self, kernels: Kernels) -> Tensor:
        """The results that have a gradient, side by side."""
        result = getattr(kernels, self.method)(*self.arguments)
        if not isinstance(result, tuple):
            return with_cast_error(result)
        return result[0] if self.method == "linear_cross_entropy" else torch.cat([*map(with_cast_error, result)], -1)

    def run_in_pieces(self, kernels: Kernels, lengths: list[int]) -> tuple[Tensor, Tensor]:
        """For a scan of whole rows: its outputs and final state, when each piece goes on from the one before."""
        *inputs, _ = self.arguments
        keys, values = (inputs[1], inputs[2]) if self.method == "delta_rule" else (inputs[3], inputs[0])
        state = values.new_zeros(len(values), values.shape[2], keys.shape[3], values.shape[3], dtype=torch.float32)
        pieces = zip(*(x.split(lengths, 1) if x.dim() > 1 else [x] * len(lengths) for x in inputs), strict=True)
        return torch.cat([getattr(kernels, f"{self.method}_from")(state, *piece) for piece in pieces], 1), state

    def to(self, dtype: torch.dtype) -> "Call":
        """The same values in another floating-point type."""

        def convert(x: Any) -> Any:
            if isinstance(x, Tensor) and x.is_floating_point():
                return x.detach().to(dtype).requires_grad_(x.requires_grad)
            return x

        return Call(self.method, tuple(map(convert, self.arguments)))


def packed_documents(
    rows: int, length: int, device: torch.device, lengths: tuple[int, ...] = AWKWARD_LENGTHS
) -> Documents:
    """Documents of the given lengths, repeated through the batch and cut at the end of each row."""
    documents = Documents.whole_rows(rows, length, device)
    documents.starts.view(-1)[list(takewhile(lambda at: at < rows * length, accumulate(cycle(lengths))))] = True
    return documents


def binding_window(window: int, tokens: int) -> int:
    """A window that hides some of `tokens` keys; 0 stays 0.

    It is never 1: with one key, the gradients of q and k are exactly 0, and their rounding would look like a fault.
    """
    return window and max(2, min(window, tokens // 8))


def decay_levels(*shape: int) -> Tensor:
    """From 0.001 to 1.6 a token, as at initialisation: some heads or channels remember across many chunks."""
    return torch.logspace(-3, 0.2, math.prod(shape)).view(shape)


class KernelSamples:
    """Makes a `Call` for each name in `OPERATIONS`, with values in the ranges that training sees."""

    def __init__(self, documents: Documents, dtype: torch.dtype, sizes: HeadSizes, seed: int = 0) -> None:
        self.documents, self.dtype, self.sizes = documents, dtype, sizes
        self.tokens = (documents.rows, documents.length)
        self.keys = (*self.tokens, sizes.key_heads, sizes.key_dim)
        self.values = (*self.tokens, sizes.heads, sizes.value_dim)
        self.channels = sizes.heads * sizes.value_dim
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0, fp32: bool = False) -> Tensor:
        return self._leaf(torch.randn(shape, generator=self.generator) * std, fp32)

    def uniform(self, low: float, high: float, *shape: int, fp32: bool = False) -> Tensor:
        return self._leaf(torch.empty(shape).uniform_(low, high, generator=self.generator), fp32)

    def _leaf(self, x: Tensor, fp32: bool) -> Tensor:
        return x.to(self.documents.device, torch.float32 if fp32 else self.dtype).requires_grad_()

    def _slice(self, channels: int) -> Tensor:
        """[B, S, channels] cut from a wider projection, as the mixers pass it."""
        return self.normal(*self.tokens, channels + 16).detach()[..., :channels].requires_grad_()

    def _rates(self, *shape: int) -> Tensor:
        return decay_levels(*shape) * (torch.rand(*self.tokens, *shape, generator=self.generator) + 0.5)

    def causal_conv(self, bias: bool = False) -> Call:
        weight = self.uniform(-0.5, 0.5, self.channels, 4)
        offset = self.uniform(-0.5, 0.5, self.channels) if bias else None
        return Call("causal_conv", (self._slice(self.channels), weight, offset, self.documents))

    def conv_split(self, normalised: bool) -> Call:
        keys = self.sizes.key_heads * self.sizes.key_dim
        widths = (keys, keys, self.channels) if normalised else (self.channels, keys, keys)
        x, weight = self._slice(sum(widths)), self.uniform(-0.5, 0.5, sum(widths), 4)
        bias, head_dim = (None, self.sizes.key_dim) if normalised else (self.uniform(-0.5, 0.5, sum(widths)), None)
        copies = self.sizes.heads // self.sizes.key_heads if normalised else 1
        return Call("conv_split", (x, weight, bias, widths, head_dim, copies, self.documents))

    def log_decay(self, lower_bound: float | None = None) -> Call:
        heads, key_dim = self.sizes.heads, self.sizes.key_dim
        x = self._slice(heads * key_dim).detach().unflatten(-1, (heads, key_dim)).requires_grad_()
        a_log, dt_bias = self.uniform(0, 2.7, heads, fp32=True), self.uniform(-7, 1, heads * key_dim, fp32=True)
        return Call("log_decay", (x, a_log, dt_bias, lower_bound))

    def delta_rule(self, per_channel: bool) -> Call:
        q, k, v = self.normal(*self.keys), self.normal(*self.keys), self.normal(*self.values)
        rates = self._rates(self.sizes.heads, self.sizes.key_dim) if per_channel else self._rates(self.sizes.heads)
        beta = self.uniform(0.05, 0.95, *self.values[:3])
        return Call("delta_rule", (q, k, v, self._leaf(-rates, fp32=True), beta, self.documents))

    def gated_kda(self, lower_bound: float | None = None) -> Call:
        q, k, v, _, beta, _ = self.delta_rule(per_channel=False).arguments
        return Call("kda", (q, k, v, *self.log_decay(lower_bound).arguments, beta, self.documents))

    def state_space(self) -> Call:
        heads = self.sizes.heads
        dt, a = self._leaf(self._rates(heads), fp32=True), self.uniform(-2, -1, heads, fp32=True)
        b, c, d = self.normal(*self.keys), self.normal(*self.keys), self.normal(heads, fp32=True)
        return Call("state_space", (self.normal(*self.values), dt, a, b, c, d, self.documents))

    def attention(self, window: int = 0) -> Call:
        q, k = self.normal(*self.values[:3], self.sizes.key_dim), self.normal(*self.keys)
        v = self.normal(*self.keys[:3], self.sizes.value_dim)
        return Call("attention", (q, k, v, 0.8 * self.sizes.key_dim**-0.5, self.documents, window))

    def rotate(self, adjacent: bool) -> Call:
        """As in MLA, which rotates some of a head's channels, or as in grouped-query attention."""
        x = self._slice(self.channels).detach().view(self.values).requires_grad_()
        table = self.uniform(-1, 1, self.documents.length, 2, self.sizes.value_dim // (4 if adjacent else 2), fp32=True)
        return Call("rotate", (x, table.detach(), adjacent, self.documents))

    def add_rms_norm(self, adds: bool = True) -> Call:
        x, addend = (self.normal(*self.tokens, self.channels) for _ in range(2))
        return Call("add_rms_norm", (x, addend if adds else None, self.uniform(0.5, 1.5, self.channels), 1e-5))

    def rms_norm(self) -> Call:
        return Call("rms_norm", (self._slice(self.channels), self.uniform(0.5, 1.5, self.channels), 1e-5))

    def norm_then_gate(self, activation: str) -> Call:
        gate = self._slice(self.channels).detach().view(self.values).requires_grad_()
        weight = self.uniform(0.5, 1.5, self.sizes.value_dim)
        return Call("norm_then_gate", (self.normal(*self.values), gate, weight, 1e-5, activation))

    def gate_then_norm(self) -> Call:
        x, gate = self.normal(*self.tokens, self.channels), self._slice(self.channels)
        return Call("gate_then_norm", (x, gate, self.uniform(0.5, 1.5, self.channels), 1e-5, self.sizes.key_heads))

    def skip_gate_norm(self) -> Call:
        y, d = self.normal(*self.tokens, self.channels), self.normal(self.sizes.heads, fp32=True)
        x, *others = self.gate_then_norm().arguments
        return Call("skip_gate_norm", (y, x, d, *others))

    def swiglu(self, limit: float | None = None) -> Call:
        return Call("swiglu", (self.normal(*self.tokens, 2 * self.channels), limit))

    def fp8_linear(self, dtype: torch.dtype, inputs: int = 80, rows: int = 96, precise_rows: int = 5) -> Call:
        """It is not among the `OPERATIONS`, because not every GPU has FP8."""
        weight = self.normal(rows + precise_rows, inputs, std=inputs**-0.5)
        return Call("fp8_linear", (self.normal(math.prod(self.tokens), inputs), weight, rows, dtype))

    def grouped_linear(self, counts: tuple[int, ...] = (37, 0, 1, 90, 0), inputs: int = 64, outputs: int = 96) -> Call:
        weight = self.normal(len(counts), outputs, inputs, std=inputs**-0.5)
        return Call("grouped_linear", (self.normal(sum(counts), inputs), weight, torch.tensor(counts)))

    def linear_cross_entropy(self, vocab_size: int = 5000, rows: int = 5120, width: int = 64) -> Call:
        count, device = self.documents.starts.numel(), self.documents.device
        labels = torch.randint(vocab_size, (count,), generator=self.generator).to(device)
        weights = (torch.rand(count, generator=self.generator) - 0.2).clamp(min=0).to(device)
        hidden, weight = self.normal(count, width), self.normal(rows, width, std=2 * width**-0.5)
        return Call("linear_cross_entropy", (hidden, weight, labels, weights, vocab_size))


OPERATIONS: dict[str, Callable[[KernelSamples], Call]] = {
    "causal_conv": KernelSamples.causal_conv,
    "causal_conv_bias": lambda samples: samples.causal_conv(bias=True),
    "conv_split": lambda samples: samples.conv_split(normalised=True),
    "conv_split_bias": lambda samples: samples.conv_split(normalised=False),
    "log_decay": KernelSamples.log_decay,
    "log_decay_bounded": lambda samples: samples.log_decay(lower_bound=-5.0),
    "kda": lambda samples: samples.delta_rule(per_channel=True),
    "kda_gated": KernelSamples.gated_kda,
    "kda_gated_bounded": lambda samples: samples.gated_kda(lower_bound=-5.0),
    "gdn": lambda samples: samples.delta_rule(per_channel=False),
    "state_space": KernelSamples.state_space,
    "attention": KernelSamples.attention,
    "attention_windowed": lambda samples: samples.attention(window=11),
    "rotate_adjacent": lambda samples: samples.rotate(adjacent=True),
    "rotate_halves": lambda samples: samples.rotate(adjacent=False),
    "rms_norm": KernelSamples.rms_norm,
    "add_rms_norm": KernelSamples.add_rms_norm,
    "norm_then_sigmoid_gate": lambda samples: samples.norm_then_gate("sigmoid"),
    "norm_then_silu_gate": lambda samples: samples.norm_then_gate("silu"),
    "gate_then_norm": KernelSamples.gate_then_norm,
    "skip_gate_norm": KernelSamples.skip_gate_norm,
    "swiglu": KernelSamples.swiglu,
    "swiglu_limited": lambda samples: samples.swiglu(limit=1.0),
    "grouped_linear": KernelSamples.grouped_linear,
    "linear_cross_entropy": KernelSamples.linear_cross_entropy,
}
