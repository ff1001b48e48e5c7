"""Records the shapes that a run's recurrent and expert kernels see, so that a benchmark can replay them."""

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.interface import Kernels

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ScanShape:
    kernel: str
    """kda, gdn or state_space."""
    dtype: str
    backward: bool
    rows: int
    length: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    packed: bool


@dataclass(frozen=True)
class ExpertShape:
    kernel: str
    """grouped_linear."""
    dtype: str
    backward: bool
    experts: int
    tokens: int
    """Rounded to three significant bits, or nearly every call would be a shape of its own."""
    inputs: int
    outputs: int


def _describe(x: Tensor) -> tuple[str, bool]:
    return str(x.dtype).removeprefix("torch."), torch.is_grad_enabled() and x.requires_grad


def _forwarded(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.inner, name)(*args, **kwargs)


class RecordingKernels(Kernels):
    """Runs `inner` unchanged. The first call of each shape supplies its document lengths or tokens an expert."""

    def __init__(self, inner: Kernels) -> None:
        self.inner, self.name, self.unfused, self.fp8 = inner, inner.name, inner.unfused, inner.fp8
        self.calls: Counter[ScanShape | ExpertShape] = Counter()
        self.splits: dict[ScanShape | ExpertShape, list[int]] = {}

    def _record(self, shape: ScanShape | ExpertShape, split: Tensor) -> None:
        if shape not in self.calls:
            self.splits[shape] = split.tolist()
        self.calls[shape] += 1

    def _record_scan(self, kernel: str, k: Tensor, v: Tensor, documents: Documents) -> None:
        (rows, length, heads, value_dim), (key_heads, key_dim) = v.shape, k.shape[2:]
        shape = ScanShape(kernel, *_describe(v), rows, length, heads, key_heads, key_dim, value_dim, documents.packed)
        self._record(shape, documents.host_offsets.diff())

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, unit: bool = False
    ) -> Tensor:
        self._record_scan("kda" if log_decay.dim() == 4 else "gdn", k, v, documents)
        return self.inner.delta_rule(q, k, v, log_decay, beta, documents, unit)

    def kda(self, q: Tensor, k: Tensor, v: Tensor, *others: Any, **settings: Any) -> Tensor:
        self._record_scan("kda", k, v, next(it for it in others if isinstance(it, Documents)))
        return self.inner.kda(q, k, v, *others, **settings)

    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, documents: Documents
    ) -> Tensor:
        self._record_scan("state_space", b, x, documents)
        return self.inner.state_space(x, dt, a, b, c, d, documents)

    def grouped_linear(self, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        experts, outputs, inputs = weight.shape
        step = 2 ** max(len(x).bit_length() - 3, 0)
        tokens = round(len(x) / step) * step
        self._record(ExpertShape("grouped_linear", *_describe(x), experts, tokens, inputs, outputs), counts)
        return self.inner.grouped_linear(x, weight, counts)

    causal_conv = _forwarded("causal_conv")
    conv_split = _forwarded("conv_split")
    rotate = _forwarded("rotate")
    add_rms_norm = _forwarded("add_rms_norm")
    fp8_linear = _forwarded("fp8_linear")
    fuses = _forwarded("fuses")
    log_decay = _forwarded("log_decay")
    attention = _forwarded("attention")
    rms_norm = _forwarded("rms_norm")
    norm_then_gate = _forwarded("norm_then_gate")
    gate_then_norm = _forwarded("gate_then_norm")
    skip_gate_norm = _forwarded("skip_gate_norm")
    swiglu = _forwarded("swiglu")
    linear_cross_entropy = _forwarded("linear_cross_entropy")

    def save(self, path: str | Path) -> None:
        """Writes the shapes so far, the most frequent first."""
        shapes = [{**asdict(shape), "calls": n, "split": self.splits[shape]} for shape, n in self.calls.most_common()]
        text = yaml.safe_dump({"format": FORMAT_VERSION, "shapes": shapes}, sort_keys=False, default_flow_style=None)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
