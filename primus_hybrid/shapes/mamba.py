"""The shape of Mamba2."""

from dataclasses import dataclass
from typing import Self

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes.base import (
    Activations,
    LayerShape,
    TensorSpec,
    Traffic,
    Workload,
    conv_spec,
    norm_spec,
    rows_spec,
)
from primus_hybrid.shapes.recurrent import scan_width


@dataclass(frozen=True)
class Mamba2Shape(LayerShape):
    hidden: int
    inner: int
    head_dim: int
    state: int
    groups: int
    conv_width: int
    pre_norm: bool = True

    @classmethod
    def from_model(cls, model: ModelConfig) -> Self:
        return cls(
            model.hidden_size,
            model.mamba_width,
            model.mamba_head_dim,
            model.mamba_state_dim,
            model.mamba_num_groups,
            model.linear_conv_kernel_dim,
            model.mamba_pre_norm,
        )

    @property
    def num_heads(self) -> int:
        return self.inner // self.head_dim

    def tensors(self) -> dict[str, TensorSpec]:
        tensors = {"z_proj": TensorSpec((self.inner, self.hidden))}
        for name, width in (("x", self.inner), ("B", self.groups * self.state), ("C", self.groups * self.state)):
            tensors[f"{name}_proj"] = TensorSpec((width, self.hidden))
            tensors[f"{name}_conv"] = conv_spec(width, self.conv_width)
            tensors[f"{name}_conv_bias"] = TensorSpec((width,), init="uniform", fan_in=self.conv_width)
        return tensors | {
            "dt_proj": rows_spec(self.num_heads, self.hidden),
            "A_log": TensorSpec((self.num_heads,), init="a_log", fp32=True),
            "dt_bias": TensorSpec((self.num_heads,), init="dt_bias", fp32=True),
            "D": TensorSpec((self.num_heads,), init="ones", fp32=True),
            "o_norm": norm_spec(self.inner, split=0),
            "o_proj": TensorSpec((self.hidden, self.inner), split=1),
        }

    def has_stream_norm(self) -> bool:
        return self.pre_norm

    def heads(self) -> dict[str, int]:
        if self.groups == 1:  # The ranks compute its B and C in shares, and gather them.
            return {"mamba_num_heads": self.num_heads, "mamba_state_dim": self.state}
        return {"mamba_num_groups": self.groups}

    def state_size(self) -> int:
        return self.inner * self.state + self.num_heads

    def mixing_flops(self, seq_length: int) -> float:
        # One write to the state and one read a token.
        return 2 * self.inner * self.state

    def fp8_saving(self) -> int:
        return self.inner

    def kernel_width(self) -> int:
        projected = 2 * self.inner + 2 * self.groups * self.state + self.num_heads
        return max(projected, scan_width(self.num_heads, self.state, self.head_dim))

    def traffic(self, work: Workload) -> Traffic:
        keys, shared = self.num_heads * self.state, self.groups * self.state
        # How often the scan's kernels meet each kind of tensor. One in fp32 counts twice.
        scan = 11 * keys + 9 * self.inner + 12 * self.inner * self.state / work.chunk
        convolution, spreading, gated_norm = 5 * (self.inner + 2 * shared), 4 * keys + 5 * shared, 14 * self.inner
        if work.hopper_workaround:  # The decay is spread over the channels too.
            scan += 34 * keys + 14 * self.num_heads * work.chunk
            spreading += 13 * keys
        # To pass its state on, it goes over x and y again.
        passing = 12 * self.inner if work.passes_state else 0
        return Traffic(work.bytes(convolution + spreading + gated_norm + passing), work.bytes(scan))

    def _norm_is_fused(self, work: Workload) -> bool:
        """Whether the gated norm is ours, which needs the scan's own tokens and whole groups."""
        return "mamba" not in work.unfused and (work.cp == 1 or work.passes_state) and self.groups >= work.tp

    def _kept_around_the_scan(self, work: Workload, projected: int, convolved: int) -> int:
        """Channels of the projection and of its copies, and of B or x times dt."""
        # Under CP the convolution has a copy of its part. FLA's norm copies the gate, and ours keeps it where it lies.
        if self._norm_is_fused(work):
            projection = projected + (convolved if work.cp > 1 else 0)
        else:
            projection = self.inner + (convolved if work.cp > 1 else projected)
        if "mamba" in work.unfused:
            return projection + self.inner
        return projection + (0 if work.passes_state else self.groups * self.state)

    def activations(self, work: Workload) -> Activations:
        heads, convolved = self.num_heads, self.inner + 2 * self.groups * self.state
        projected, states = self.inner + convolved + heads, self.inner * self.state / work.chunk
        by_head = 2 * heads * self.state
        # To pass its state on, it also keeps what is written and what is read, B and C, and a few numbers a head.
        passed = work.bytes(self.inner + convolved, fp32=4 * heads + 1.5 * self.state_size() / work.tokens)
        passed *= work.passes_state
        if work.gpu:
            # Also B and C for each head, x, y before and after the gated norm, and a few numbers a head.
            # The workaround adds a decay for each channel of B, and each chunk's scores.
            decays, scores = (heads * self.state, heads * work.chunk) if work.hopper_workaround else (0, 0)
            narrow = self._kept_around_the_scan(work, projected, convolved) + by_head + 3 * self.inner
            kept = work.bytes(narrow, fp32=5 * heads + self.groups + decays + scores)
            # The gate's gradient is written into the whole projection's, which then exists during the scan's.
            early = convolved if self._norm_is_fused(work) and work.cp == 1 else 0
            scratch = work.bytes(self.inner + by_head + early, fp32=2 * states + 4 * decays + scores)
            if work.passes_state:
                scratch -= work.bytes(2 * self.inner)
            return Activations(kept + passed, scratch)
        scan = (3 * heads + self.groups) * work.chunk + convolved + self.inner + states
        kept = work.bytes(projected + 4 * self.inner, fp32=2 * convolved + scan)
        return Activations(kept + passed, work.bytes(0, fp32=max(2 * states - self.inner, 2 * self.inner)))
