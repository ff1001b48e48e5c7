"""Records the shapes that a run's recurrent and expert kernels see, so that a benchmark can replay them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.interface import SCANS, Kernels
from primus_hybrid.kernels.observer import Arguments, KernelObserver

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


class RecordingKernels(KernelObserver):
    """The first call of each shape supplies its document lengths or tokens an expert."""

    methods = (*SCANS, "grouped_linear")

    def __init__(self, inner: Kernels) -> None:
        super().__init__(inner)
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

    def _record_experts(self, x: Tensor, weight: Tensor, counts: Tensor) -> None:
        experts, outputs, inputs = weight.shape
        step = 2 ** max(len(x).bit_length() - 3, 0)
        tokens = round(len(x) / step) * step
        self._record(ExpertShape("grouped_linear", *_describe(x), experts, tokens, inputs, outputs), counts)

    def observe(self, method: str, arguments: Arguments, run: Callable[[], Any]) -> Any:
        if method == "grouped_linear":
            self._record_experts(**arguments)
        elif method == "state_space":
            self._record_scan(method, arguments["b"], arguments["x"], arguments["documents"])
        else:
            is_kda = method == "kda" or arguments["log_decay"].dim() == 4
            self._record_scan("kda" if is_kda else "gdn", arguments["k"], arguments["v"], arguments["documents"])
        return run()

    def save(self, path: str | Path) -> None:
        """Writes the shapes so far, the most frequent first."""
        shapes = [{**asdict(shape), "calls": n, "split": self.splits[shape]} for shape, n in self.calls.most_common()]
        text = yaml.safe_dump({"format": FORMAT_VERSION, "shapes": shapes}, sort_keys=False, default_flow_style=None)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
