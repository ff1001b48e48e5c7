"""The operations that layers ask of a back end.

Shapes use B rows, S tokens a row, H heads, K key channels and V value channels. Inputs may be strided views, such
as slices of one fused projection. No state crosses a document boundary.
"""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from primus_hybrid.kernels.documents import Documents

GateActivation = Literal["sigmoid", "silu"]


class Kernels(ABC):
    name: str
    unfused: frozenset[str] = frozenset()
    """The fusions that the run has switched off."""
    fp8: torch.dtype | None = None
    """The type of the run's FP8 GEMMs. Kernels that make their inputs may cast them on the way."""

    def fuses(self, fusion: str) -> bool:
        """Whether layers should call this fusion's one kernel, in place of the separate operations."""
        return False

    @abstractmethod
    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        """SiLU of a causal depthwise convolution. x [B, S, C], weight [C, width], bias [C]."""

    @abstractmethod
    def conv_split(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        widths: tuple[int, ...],
        head_dim: int | None,
        copies: int,
        documents: Documents,
    ) -> tuple[Tensor, ...]:
        """`causal_conv` in three parts of these widths. With `head_dim`, the first two are L2-normalised by head.

        Each of those heads then comes `copies` times in a row.
        """

    @abstractmethod
    def log_decay(self, x: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None) -> Tensor:
        """KDA's fp32 log-decay. x [B, S, H, K], a_log [H] and dt_bias [H * K] in fp32.

        `-exp(a_log) * softplus(x + dt_bias)`, or `lower_bound * sigmoid(exp(a_log) * (x + dt_bias))`.
        """

    @abstractmethod
    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, unit: bool = False
    ) -> Tensor:
        """The gated delta rule; returns [B, S, H, V].

        q and k [B, S, key heads, K] are L2-normalised here (epsilon 1e-6) unless `unit` says that they are already,
        and q is scaled by K^-0.5. Value head j uses key head j // (H / key heads). v [B, S, H, V]; beta [B, S, H] in
        (0, 2); log_decay <= 0 in fp32, [B, S, H, K] for KDA or [B, S, H] for Gated DeltaNet.
        """

    def kda(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        x: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        lower_bound: float | None,
        beta: Tensor,
        documents: Documents,
        unit: bool = False,
    ) -> Tensor:
        """`delta_rule` under the `log_decay` of x."""
        return self.delta_rule(q, k, v, self.log_decay(x, a_log, dt_bias, lower_bound), beta, documents, unit)

    @abstractmethod
    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, documents: Documents
    ) -> Tensor:
        """Mamba2's scan, `S = exp(dt a) S + dt x b^T` and `y = S c + d x`; returns [B, S, H, V].

        x [B, S, H, V]; dt [B, S, H] > 0, a [H] < 0 and d [H] in fp32; b and c [B, S, groups, state], each group
        shared by consecutive heads. Without d, the caller adds `d x`.
        """

    @abstractmethod
    def delta_rule_from(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, unit: bool = False
    ) -> Tensor:
        """`delta_rule` for whole rows that go on from `state`, which it overwrites with their final state.

        The state is [B, H, K, V], contiguous and in fp32. There is no gradient. A token whose beta and log-decay are 0
        leaves the state as it is.
        """

    @abstractmethod
    def state_space_from(
        self, state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None
    ) -> Tensor:
        """`state_space` in the manner of `delta_rule_from`. A token whose dt is 0 leaves the state as it is."""

    @abstractmethod
    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Documents, window: int = 0) -> Tensor:
        """Causal softmax attention. q [B, S, H, K], k [B, S, groups, K], v [B, S, groups, V]; returns [B, S, H, V].

        With a `window`, a query sees that many keys at most, its own included. With one row, there may be fewer
        queries than keys. They are then those of the last tokens, and begin within the first document.
        """

    @abstractmethod
    def rotate(self, x: Tensor, table: Tensor, adjacent: bool, documents: Documents) -> Tensor:
        """RoPE on the last 2 P channels of x [B, S, H, K]. table [positions, 2, P] holds fp32 cosines and sines.

        A pair is two `adjacent` channels, or else channels P apart. In the result they are always P apart.
        """

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm over the last dimension."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The RMSNorm of `x + addend`, and that sum."""

    @abstractmethod
    def norm_then_gate(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: GateActivation) -> Tensor:
        """`rms_norm(x) * activation(gate)`. x and gate [..., V], weight [V]."""

    @abstractmethod
    def gate_then_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int) -> Tensor:
        """`x * silu(gate)`, RMS-normalised within each of `groups` slices of channels. x, gate [..., C], weight [C]."""

    def skip_gate_norm(
        self, y: Tensor, x: Tensor, d: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int
    ) -> Tensor:
        """`gate_then_norm` of Mamba2's `y + d x`. y and x [..., C]; d [H] in fp32, each for C / H channels."""
        skipped = (x.unflatten(-1, (len(d), -1)) * d[:, None]).flatten(-2)
        return self.gate_then_norm(y + skipped, gate, weight, eps, groups).to(y.dtype)

    @abstractmethod
    def swiglu(self, x: Tensor, limit: float | None = None) -> Tensor:
        """`silu(gate) * up` for x [..., 2 F] = [gate, up]. A limit caps silu(gate) above and clamps up both ways."""

    @abstractmethod
    def fp8_linear(self, x: Tensor, weight: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """x [N, in] times weight [out, in], as the outputs of the first `rows` and those of the rest.

        The first GEMM is in FP8, forward and backward. The second is in the inputs' own type.
        """

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        """A grouped GEMM. x [N, in] sorted by expert, weight [E, out, in], counts [E] on the host (may be 0)."""

    @abstractmethod
    def linear_cross_entropy(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        vocab_size: int,
        group: ProcessGroup | None = None,
        z_loss: float = 0,
        unscaled: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The output projection and its loss, without holding all logits.

        hidden [N, width]; labels [N]; token_weights [N] in fp32. weight [rows, width] is this rank's equal share, in
        rank order over `group`, of a padded vocabulary; rows from `vocab_size` on never enter the softmax.
        Returns the differentiable fp32 sum of `token_weights * loss`, and the detached fp32 losses [N]. Every rank
        gets the same values, but the gradient of `hidden` is its own share's only: the caller sums it over `group`.
        `z_loss` times the squared logarithm of the softmax's sum is added to each loss in the sum, and not in [N].
        `unscaled` promises that the sum's own gradient will be 1, so the weight's can go to `main_grad` at once.
        """


METHODS = Kernels.__abstractmethods__ | {"kda", "skip_gate_norm"}
"""The methods that may launch a kernel."""
SCANS = ("delta_rule", "kda", "state_space")
SCANS_FROM_STATES = ("delta_rule_from", "state_space_from")
