"""Shapes of KDA and Gated DeltaNet."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Self

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes.base import (
    Activations,
    LayerShape,
    TensorSpec,
    Traffic,
    Workload,
    conv_spec,
    norm_specs,
    output_spec,
    rows_spec,
)


def scan_width(heads: int, key_dim: int, value_dim: int) -> int:
    """The widest of a token's keys, values, scores in a chunk of 64, and share of that chunk's state."""
    return heads * max(key_dim, value_dim, 64, key_dim * value_dim // 64)


def _steps_spec(count: int) -> TensorSpec:
    """Still larger steps learn a short text faster, but would leave no long memory to begin with."""
    return TensorSpec((count,), init="dt_bias", fp32=True, quiet=("dt_bias", 3))


@dataclass(frozen=True)
class DeltaShape(LayerShape):
    """What KDA and GDN share."""

    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    layer_norm: bool = field(default=False, kw_only=True)

    decays_by_channel: ClassVar[bool]

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]:
        """The matrices of the one input projection: q, k, v, the output gate, the decay and beta."""

    @staticmethod
    def sizes(model: ModelConfig) -> tuple[int, int, int, int, int, int]:
        return (
            model.hidden_size,
            model.linear_num_key_heads,
            model.linear_num_value_heads,
            model.linear_key_head_dim,
            model.linear_value_head_dim,
            model.linear_conv_kernel_dim,
        )

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def key_copies(self) -> int:
        """Of each key head, by the fused convolution. With one for each value head, KDA needs no sums in fp32."""
        return self.value_heads // self.key_heads if self.decays_by_channel else 1

    def tensors(self) -> dict[str, TensorSpec]:
        widths = {"q": self.keys, "k": self.keys, "v": self.values}
        return {
            **{f"{name}_proj": TensorSpec((width, self.hidden)) for name, width in widths.items()},
            **{
                f"{name}_conv": conv_spec(width, self.conv_width, quiet=("normal", 1)) for name, width in widths.items()
            },
            "b_proj": rows_spec(self.value_heads, self.hidden),
            "A_log": TensorSpec((self.value_heads,), init="a_log", fp32=True),
            **norm_specs("o_norm", self.value_dim, self.layer_norm, role="fixed"),
            "o_proj": output_spec(self.hidden, self.values),
        }

    def heads(self) -> dict[str, int]:
        return {"linear_num_key_heads": self.key_heads}

    def state_size(self) -> int:
        return self.value_heads * self.key_dim * (self.key_dim + self.value_dim)

    def mixing_flops(self, seq_length: int) -> float:
        # The recurrence meets the state three times a token: to predict the value, to write, and to read.
        return 3 * self.value_heads * self.key_dim * self.value_dim

    def activations(self, work: Workload) -> Activations:
        heads, keys = self.value_heads, self.value_heads * self.key_dim
        decays = keys if self.decays_by_channel else 0
        # To pass its state on, the scan takes further value channels, and further tokens at both ends.
        extra, longer = (keys, 1 + 2 * self.key_dim / work.tokens) if work.passes_state else (0, 1)
        states = self.key_dim * (self.values + extra) / work.chunk
        passed = work.bytes(extra, fp32=1.25 * self.state_size() / work.tokens) if extra else 0
        if work.gpu:
            return Activations(passed) + self._on_a_gpu(work, decays, states, extra, longer)
        inputs, projected = 2 * self.keys + self.values, self.projected_width()
        values, scores = self.values + extra, (5 * heads + (0 if decays else 2 * self.key_heads)) * work.chunk
        # KDA keeps three decayed forms of q and k, and three of the decay. GDN keeps what q and k read from the state.
        operands = 6 * decays if decays else 2 * self.keys + 2 * values
        scan = 2 * self.keys + scores + operands + values + states
        # The gated norm keeps its input, both factors and their product.
        kept_projection = projected if self.keeps_projection(work) else 0
        kept = work.bytes(kept_projection + 4 * self.values, fp32=2 * inputs + scan * longer)
        return Activations(kept + passed, work.bytes(0, fp32=2 * (states + keys) * longer))

    def _on_a_gpu(self, work: Workload, decays: int, states: float, extra: int, longer: float) -> Activations:
        heads, fused = self.value_heads, "convolution" not in work.unfused
        keys = heads * self.key_dim
        # The scan keeps normalised q and k, v, each chunk's triangular factor, and a few numbers a head; for KDA also a
        # second factor and the running sum of the log-decay.
        scan: float = 2 * self.keys * (self.key_copies if fused else 1) + self.values + extra
        scan += (2 if decays else 1) * heads * work.chunk
        few = (2 if decays else 4) * heads + (0 if fused else 2 * self.key_heads)
        # Around it are the projection, the gates' inputs, and the output before and after the gate.
        around = self.projected_width() + self._gates_beside_the_projection(work) + 2 * self.values
        if self.layer_norm:  # It is not fused with the gate, so their product keeps both factors.
            around += 2 * self.values
        # KDA's peak is where it makes the fp32 gradients of q, k, the decay and both factors.
        gradients = 6 * keys + 4 * heads * work.chunk if decays else 4 * keys + 2 * self.values
        scratch = 2 * states + self.values + gradients + 4 * extra
        if fused and work.cp == 1 and not self.layer_norm and not self._gates_beside_the_projection(work):
            # The gate's gradient is written into the whole projection's, which then exists during the scan's.
            scratch += self.projected_width() - self.values
        if work.keep_scan_states:
            again = states + self.values + extra + (0 if decays else keys)
            # KDA also keeps three forms of q and k, which it would otherwise have freed before that peak.
            scan, scratch = scan + again + 3 * decays, scratch - again
        kept = work.bytes(around + scan * longer, fp32=(decays + few) * longer)
        return Activations(kept, work.bytes(scratch * longer))

    def traffic(self, work: Workload) -> Traffic:
        heads = self.value_heads
        keys = heads * self.key_dim
        values = self.values + (keys if work.passes_state else 0)
        scores, states = heads * work.chunk, self.key_dim * values / work.chunk
        # How often the scan's kernels meet each kind of tensor. One in fp32 counts twice.
        if self.decays_by_channel:
            scan = 55 * keys + 17 * values + 20 * scores + 5 * states
            again = 9 * keys + 4 * values + scores + states
            decay_or_key_sums = 7 * keys
        else:
            scan = 11 * self.keys + 5 * keys + 16 * values + 5 * scores + 5 * states
            again = 2 * self.keys + 2 * keys + 4 * values + scores + states
            decay_or_key_sums = 2 * (keys + self.keys) if keys > self.keys else 0
        convolution = 3 * (2 * self.keys + self.values) + 2 * (2 * self.keys * self.key_copies + self.values)
        gated_norm = 8 * self.values
        other = work.bytes(convolution + decay_or_key_sums + gated_norm)
        return Traffic(other, work.bytes(scan if work.keep_scan_states else scan + again))

    def _gates_beside_the_projection(self, work: Workload) -> int:
        """Channels of the gates' inputs that are kept as tensors of their own. FLA's gated norm copies its gate."""
        return self.values if "gates" in work.unfused and not self.layer_norm else 0

    def fp8_saving(self) -> int:
        return self.values

    def projected_width(self) -> int:
        """Channels of the one input projection."""
        return sum(self.specs[name].shape[0] for name in self.inputs)

    def kernel_width(self) -> int:
        return max(self.projected_width(), scan_width(self.value_heads, self.key_dim, self.value_dim))

    def most_tokens(self, tp: int, passes_state: bool) -> float:
        if not passes_state:
            return super().most_tokens(tp, passes_state)
        widened = scan_width(self.value_heads, self.key_dim, self.value_dim + self.key_dim)
        return (2**31 - 1) * tp / max(widened, self.kernel_width()) - 2 * self.key_dim

    def keeps_projection(self, work: Workload) -> bool:
        """Whether something saved for the backward pass is a view of the projection, and so keeps all of it."""
        return True


@dataclass(frozen=True)
class KDAShape(DeltaShape):
    low_rank: bool
    lower_bound: float | None
    gate_bias: bool

    decays_by_channel = True

    @property
    def inputs(self) -> tuple[str, ...]:
        gates = ("g_a_proj", "f_a_proj") if self.low_rank else ("g_proj", "f_proj")
        return ("q_proj", "k_proj", "v_proj", *gates, "b_proj")

    def keeps_projection(self, work: Workload) -> bool:
        return self.low_rank and work.tp == 1

    def _gates_beside_the_projection(self, work: Workload) -> int:
        return self.values + self.decays if self.low_rank else super()._gates_beside_the_projection(work)

    @classmethod
    def from_model(cls, model: ModelConfig) -> Self:
        lower_bound = model.kda_lower_bound if model.kda_safe_gate else None
        gates = model.kda_two_stage_gates, lower_bound, model.kda_gate_bias
        return cls(*cls.sizes(model), *gates, layer_norm=model.has_linear_layer_norms)

    @property
    def decays(self) -> int:
        return self.value_heads * self.key_dim

    def tensors(self) -> dict[str, TensorSpec]:
        tensors = super().tensors() | {"dt_bias": _steps_spec(self.decays)}
        for gate, width in (("f", self.decays), ("g", self.values)):
            matrix = partial(TensorSpec, precise=gate == "f")
            if self.low_rank:
                tensors[f"{gate}_a_proj"] = matrix((self.value_dim, self.hidden), role="output")
                tensors[f"{gate}_b_proj"] = matrix(
                    (width, self.value_dim), init="uniform", fan_in=self.value_dim, role="input"
                )
            else:
                tensors[f"{gate}_proj"] = matrix((width, self.hidden))
        if self.gate_bias:
            tensors["g_bias"] = TensorSpec((self.values,), init="uniform", fan_in=self.value_dim)
        return tensors


@dataclass(frozen=True)
class GDNShape(DeltaShape):
    decays_by_channel = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("q_proj", "k_proj", "v_proj", "g_proj", "a_proj", "b_proj")

    @classmethod
    def from_model(cls, model: ModelConfig) -> Self:
        return cls(*cls.sizes(model), layer_norm=model.has_linear_layer_norms)

    def tensors(self) -> dict[str, TensorSpec]:
        return super().tensors() | {
            "a_proj": rows_spec(self.value_heads, self.hidden),
            "g_proj": TensorSpec((self.values, self.hidden)),
            "dt_bias": _steps_spec(self.value_heads),
        }
