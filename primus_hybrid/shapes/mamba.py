"""The shape of Mamba2."""

from dataclasses import dataclass
from typing import Self

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes.base import Activations, LayerShape, TensorSpec, Workload, conv_spec, norm_spec, rows_spec
from primus_hybrid.shapes.recurrent import scan_width


@dataclass(frozen=True)
class Mamba2Shape(LayerShape):
    hidden: int
    inner: int
    head_dim: int
    state: int
    groups: int
    conv_width: int

    @classmethod
    def from_model(cls, model: ModelConfig) -> Self:
        return cls(
            model.hidden_size,
            model.mamba_width,
            model.mamba_head_dim,
            model.mamba_state_dim,
            model.mamba_num_groups,
            model.linear_conv_kernel_dim,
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

    def activations(self, work: Workload) -> Activations:
        heads, convolved = self.num_heads, self.inner + 2 * self.groups * self.state
        projected, states = self.inner + convolved + heads, self.inner * self.state / work.chunk
        by_head = 2 * heads * self.state
        # To pass its state on, it also keeps what is written and what is read, B and C, and a few numbers a head.
        passed = work.bytes(self.inner + convolved, fp32=4 * heads + 1.5 * self.state_size() / work.tokens)
        passed *= work.passes_state
        if work.gpu:
            # The projection, x, x times dt, B and C for each head, y before and after the gate and the norm, and a few
            # numbers a head. The workaround adds a decay for each channel of B, and each chunk's scores.
            decays, scores = (heads * self.state, heads * work.chunk) if work.hopper_workaround else (0, 0)
            # Under CP the convolution has a copy of its part, and nothing keeps the rest.
            narrow = (projected if work.cp == 1 else convolved) + by_head + 5 * self.inner
            kept = work.bytes(narrow, fp32=5 * heads + self.groups + decays + scores)
            scratch = work.bytes(self.inner + by_head, fp32=2 * states + 4 * decays + scores)
            return Activations(kept + passed, scratch - work.passes_state * work.bytes(2 * self.inner))
        scan = (3 * heads + self.groups) * work.chunk + by_head + convolved + states
        kept = work.bytes(projected + 4 * self.inner, fp32=2 * convolved + scan)
        return Activations(kept + passed, work.bytes(0, fp32=max(2 * states - self.inner, 2 * self.inner)))
