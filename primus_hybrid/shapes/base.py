"""What every layer states about itself without torch: its tensors, FLOPs and activation memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Literal, Self

from primus_hybrid.config.model import ModelConfig

Init = Literal["normal", "uniform", "ones", "zeros", "a_log", "dt_bias"]
Role = Literal["hidden", "input", "output", "fixed"]
"""What grows with the model's width: a tensor's inputs and outputs, only its outputs, only its inputs, or neither."""
FP8_ALIGNMENT = 16
"""Every size of a matrix product in FP8 is a multiple of this."""
SMALLEST_MAP = 8
"""A thinner matrix stays with AdamW even if it is not marked, such as the convolution of a registered mixer."""


@dataclass(frozen=True)
class TensorSpec:
    """One whole tensor, as checkpoints and exports see it whatever the layout."""

    shape: tuple[int, ...]
    split: int | None = 0
    """The axis that tensor parallelism shares out; None is a copy on every rank."""
    init: Init = "normal"
    """`normal` uses `init_method_std`, and `uniform` lies within one over the root of `fan_in`."""
    fan_in: int = 1
    fp32: bool = False
    """Kept in fp32 in a bf16 run."""
    experts: int = 0
    """If not 0, the name holds `{}` and stands for this many tensors, shared out by expert parallelism."""
    trained: bool = True
    elementwise: bool = False
    """Keeps a matrix from Muon, because its rows are no one linear map: a table, a convolution or a row a head."""
    interleaved: tuple[int, ...] = ()
    """Several matrices take turns in its rows, with so many rows each. Muon treats them apart."""
    quiet: tuple[Init, float] | None = None
    """Its `init` under `init_method=quiet`, and a factor on the deviation of `normal` or the steps of `dt_bias`."""
    precise: bool = False
    """Keeps a matrix from FP8 products, as that of a decay must be. An `elementwise` one is kept from them anyway."""
    role: Role | tuple[Role, ...] | None = None
    """For muP: one role, or one for each `interleaved` matrix. `roles` has the default."""

    @property
    def matrix_rows(self) -> tuple[int, ...]:
        """All the rows of each matrix in it."""
        rows = self.shape[0]
        return tuple(rows * part // sum(self.interleaved) for part in self.interleaved) or (rows,)

    @property
    def roles(self) -> tuple[Role, ...]:
        """Of each matrix in it. By default a linear map or a wide matrix is `hidden`, and all else is `input`."""
        if isinstance(self.role, tuple):
            return self.role
        is_wide = len(self.shape) == 2 and self.shape[0] < self.shape[1]
        default: Role = "hidden" if self.is_linear_map or is_wide else "input"
        return (self.role or default,) * len(self.matrix_rows)

    @property
    def is_linear_map(self) -> bool:
        return self.trained and not self.elementwise and len(self.shape) == 2 and min(self.shape) >= SMALLEST_MAP

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape) * max(self.experts, 1)


def rows_spec(rows: int, width: int, split: int | None = 0, role: Role = "hidden") -> TensorSpec:
    """A row for each head, expert or token."""
    return TensorSpec((rows, width), split, elementwise=True, role=role)


def conv_spec(channels: int, width: int, quiet: tuple[Init, float] | None = None) -> TensorSpec:
    return TensorSpec((channels, width), init="uniform", fan_in=width, elementwise=True, quiet=quiet, role="input")


def output_spec(hidden: int, width: int) -> TensorSpec:
    """A mixer's last matrix. Zeros learn no better than this, and would leave the mixer's first gradients at 0."""
    return TensorSpec((hidden, width), split=1, quiet=("normal", 0.1))


def norm_spec(width: int, split: int | None = None, fp32: bool = False, role: Role = "input") -> TensorSpec:
    return TensorSpec((width,), split, "ones", fp32=fp32, role=role)


def norm_specs(
    name: str, width: int, layer_norm: bool, split: int | None = None, fp32: bool = False, role: Role = "input"
) -> dict[str, TensorSpec]:
    """The scale of a norm, and the bias if it is a LayerNorm."""
    specs = {name: norm_spec(width, split, fp32, role)}
    if layer_norm:
        specs[f"{name}_bias"] = TensorSpec((width,), split, "zeros", fp32=fp32, role=role)
    return specs


def fp8_rows(parts: Sequence[tuple[TensorSpec, tuple[int, ...]]]) -> int:
    """How many of a fused matrix's first rows are multiplied in FP8, given each part with its shape on this rank."""
    suited = takewhile(lambda part: not (part[0].precise or part[0].elementwise), parts)
    rows = sum(shape[0] for _, shape in suited)
    return 0 if rows % FP8_ALIGNMENT or parts[0][1][1] % FP8_ALIGNMENT else rows


@dataclass(frozen=True)
class Workload:
    """One micro-batch on one device."""

    rows: int
    seq_length: int
    itemsize: int
    """Bytes an activation."""
    gpu: bool
    tp: int = 1
    cp: int = 1
    sequence_parallel: bool = False
    hopper_workaround: bool = False
    unfused: frozenset[str] = frozenset()
    keep_scan_states: bool = False
    passes_state: bool = False

    @property
    def tokens(self) -> float:
        """Tokens that this rank's projections see."""
        return self.rows * self.seq_length / self.cp

    @property
    def stream_tokens(self) -> float:
        """Tokens of the residual stream that this rank holds."""
        return self.tokens / self.tp if self.sequence_parallel else self.tokens

    @property
    def chunk(self) -> int:
        """Tokens a chunk of the recurrent kernels."""
        return 64 if self.gpu else 32

    def bytes(self, channels: float, fp32: float = 0) -> float:
        """Of so many channels a token in the activations' type and in fp32, shared out by tensor parallelism."""
        return self.tokens * (channels * self.itemsize + fp32 * 4) / self.tp


@dataclass(frozen=True)
class Activations:
    """Bytes on one device."""

    kept: float
    """From the forward pass until the backward pass."""
    scratch: float = 0
    """Further bytes alive for a moment during this layer's backward pass."""

    def __add__(self, other: "Activations") -> "Activations":
        return Activations(self.kept + other.kept, self.scratch + other.scratch)


@dataclass(frozen=True)
class Traffic:
    """Bytes that a GPU's kernels read and write, forward and backward, beside matrix products and attention.

    As in `bench --counts`, each tensor that a kernel is given counts once.
    """

    other: float
    scans: float = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.other + other.other, self.scans + other.scans)


class LayerShape(ABC):
    """A sublayer's sizes. The pre-norm and the residual connection around it are not included.

    Subclasses are frozen dataclasses.
    """

    @classmethod
    @abstractmethod
    def from_model(cls, model: ModelConfig) -> Self: ...

    @abstractmethod
    def tensors(self) -> dict[str, TensorSpec]: ...

    @abstractmethod
    def activations(self, work: Workload) -> Activations: ...

    def traffic(self, work: Workload) -> Traffic:
        """With all fusions on. By default, what is kept is written once and read twice."""
        return Traffic(3 * self.activations(work).kept)

    def has_stream_norm(self) -> bool:
        """Whether its sublayer has a norm. Without one, the layer reads the residual stream as it is."""
        return True

    def heads(self) -> dict[str, int]:
        """The head counts, by setting, that TP x CP must divide."""
        return {}

    def state_size(self) -> int:
        """Values that a rank passes on under CP. If there are any, TP alone must divide the heads of that mode."""
        return 0

    def mixing_flops(self, seq_length: int) -> float:
        """Multiply-adds a token of the forward pass that involve no weight matrix."""
        return 0

    def kernel_width(self) -> int:
        """Values a token in the largest tensor that this layer hands to FLA, whose offsets have 32 bits."""
        return 0

    def most_tokens(self, tp: int, passes_state: bool) -> float:
        """That one rank can hand to FLA."""
        return (2**31 - 1) * tp / max(self.kernel_width(), 1)

    def fp8_saving(self) -> int:
        """Bytes a token less that the output projection keeps of its input in FP8. Negative if it keeps a copy."""
        return 0

    def fp8_input_bytes(self) -> int:
        """What the input projection keeps of each value in FP8: its cast, and itself where some rows are precise."""
        return 3 if any(spec.precise or spec.elementwise for spec in self.specs.values()) else 1

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """`tensors()`, made once: a search over layouts asks many thousand times."""
        return self.tensors()

    def parameters(self) -> int:
        return sum(spec.size for spec in self.specs.values() if spec.trained)

    def matrix_weights(self) -> int:
        """Matrix and convolution weights that one token meets."""
        return sum(spec.size for spec in self.specs.values() if len(spec.shape) == 2)

    @cached_property
    def _matrix_weights(self) -> int:
        return self.matrix_weights()

    def flops(self, seq_length: int) -> float:
        """FLOPs a token, forward and backward: 2 a multiply-add, and the backward pass twice the forward."""
        return 6 * (self._matrix_weights + self.mixing_flops(seq_length))
