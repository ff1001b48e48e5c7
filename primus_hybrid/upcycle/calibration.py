"""What one attention layer of the teacher does on the calibration samples, and a short fit of a new mixer to it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from primus_hybrid.model.objectives.align import FIRST_TOKEN_WEIGHT
from primus_hybrid.model.rates import SMALLEST_SCALE
from primus_hybrid.shapes import AttentionShape
from primus_hybrid.upcycle.stages import BETAS, RATE, multiplier
from primus_hybrid.upcycle.standalone import StandaloneLayer, Stream

ROWS_FOR_LAGS = 4


def rms(x: Tensor, *dims: int) -> Tensor:
    return x.square().mean(dims or None, keepdim=bool(dims)).sqrt().clamp(min=1e-12)


def ridge(inputs: Tensor, targets: Tensor, weights: Tensor, strength: float) -> Tensor:
    """The matrix [outputs, inputs] that best gives the targets. `strength` is relative to an input's mean square."""
    weighted = inputs * weights[:, None]
    gram = (weighted.T @ inputs).double()
    gram.diagonal().add_(strength * gram.diagonal().mean() + 1e-30)
    return torch.linalg.solve(gram, (weighted.T @ targets).double()).T.float()


@dataclass(eq=False)
class AttentionCalibration:
    attention: StandaloneLayer
    x: Stream
    """The attention's input, after the norm."""
    y: Tensor
    """[rows, length, hidden]: its output."""
    weights: Tensor
    """[rows, length]: how much each token's squared error counts."""

    @classmethod
    def of(cls, attention: StandaloneLayer, stream: Stream) -> tuple["AttentionCalibration", Stream]:
        """And the stream after the attention. An error counts against that, since the next layer normalises it."""
        x = attention.normed(stream)
        y = attention.mixed(x)
        after = attention.add(stream, y)
        first = stream.starts.to(y.device)
        weights = torch.where(first, FIRST_TOKEN_WEIGHT, 1.0) / after.values.square().sum(-1).clamp(min=1e-12)
        return cls(attention, x, y, weights), after

    def __getitem__(self, rows: slice) -> "AttentionCalibration":
        return AttentionCalibration(self.attention, self.x[rows], self.y[rows], self.weights[rows])

    def error(self, student: StandaloneLayer) -> Tensor:
        """The squared error of a student, as a share of that of a layer which adds nothing."""
        wrong, whole = (student.mixed(self.x) - self.y).square().sum(-1), self.y.square().sum(-1)
        return (wrong * self.weights).sum() / (whole * self.weights).sum().clamp(min=1e-30)

    @property
    def shape(self) -> AttentionShape:
        return self.attention.shape

    @cached_property
    def unit(self) -> Tensor:
        """[hidden]: a direction in which every input is near 1. It stands in for the biases that our layers lack."""
        ones = torch.ones_like(self.x.flat[:, :1])
        return ridge(self.x.flat, ones, torch.where(self.x.is_first, FIRST_TOKEN_WEIGHT, 1.0), 1e-3)[0]

    def size(self, matrix: Tensor) -> Tensor:
        """[heads, 1, 1]: the root mean square of what each head of [heads, channels, hidden] gives."""
        return ((matrix @ self.second_moment) * matrix).sum(-1, keepdim=True).mean(1, keepdim=True).clamp(1e-24).sqrt()

    @cached_property
    def second_moment(self) -> Tensor:
        return self.x.flat.T @ self.x.flat / len(self.x.flat)

    def centred(self, matrix: Tensor) -> Tensor:
        return matrix - (matrix @ self.x.flat.mean(0))[..., None] * self.unit

    @cached_property
    def qkv(self) -> tuple[Tensor, ...]:
        """Matrices [heads or groups, channels, hidden] that also stand for any biases, and for norms on average."""
        shape, tensors = self.shape, self.attention.tensors
        matrix = tensors["qkv_proj"] + (tensors["qkv_bias"][:, None] * self.unit if shape.bias else 0)
        parts = matrix.unflatten(0, (shape.groups, -1)).split(shape.group_rows, 1)
        q, k, v = (part.reshape(-1, shape.head_dim, shape.hidden) for part in parts)
        if shape.norm:
            sizes = (rms(self.size(it)) if shape.norm == "all" else self.size(it) for it in (q, k))
            gains = (tensors[name].view(-1, shape.head_dim, 1) for name in ("q_norm", "k_norm"))
            q, k = (it * gain / size for it, gain, size in zip((q, k), gains, sizes, strict=True))
        return q, k, v

    @cached_property
    def output(self) -> Tensor:
        """[hidden, heads, channels]: the output projection, with any gate at its mean."""
        tensors = self.attention.tensors
        gate = (self.x[:ROWS_FOR_LAGS].flat @ tensors["g_proj"].T).sigmoid().mean(0) if self.shape.gate else 1
        return (tensors["o_proj"] * gate).unflatten(1, (self.shape.num_heads, -1))

    @cached_property
    def lags(self) -> Tensor:
        """[heads, length]: each head's share of attention by distance, without that on a document's first token."""
        layer, length = self.attention.module.layer, self.y.shape[1]
        index = torch.arange(length, device=self.y.device)
        lag = index[:, None] - index
        total = self.y.new_zeros(self.shape.num_heads, length)
        for row in (self.x[at : at + 1] for at in range(min(len(self.x), ROWS_FOR_LAGS))):
            documents = row.documents
            q, k = (layer.rotated(torch.einsum("rth,ndh->rtnd", row.values, it), documents)[0] for it in self.qkv[:2])
            scores = torch.einsum("ind,jnd->nij", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) * layer.scale
            seen = (lag >= 0) & (lag <= documents.positions.T) & (lag < (self.shape.window or length))
            shares = scores.masked_fill(~seen, -torch.inf).softmax(-1) * ~row.is_first
            total.index_add_(1, lag.clamp(min=0).flatten(), shares.flatten(1))
        total += 1e-12
        return total / total.sum(1, keepdim=True)


def fit(student: StandaloneLayer, calibration: AttentionCalibration) -> None:
    """One pass over the samples, one a step, at a learning rate that falls to nothing."""
    tensors = {name: tensor for name, tensor in student.tensors.items() if name != "norm"}
    optimizer = torch.optim.Adam([{"params": [it]} for it in tensors.values()], betas=BETAS, eps=1e-12, fused=True)
    for at in range(len(calibration.x)):
        student.module.zero_grad()
        with torch.enable_grad():
            calibration[at : at + 1].error(student).backward()
        gradients = student.gradients()
        for (name, tensor), group in zip(tensors.items(), optimizer.param_groups, strict=True):
            tensor.grad, size = gradients[name], max(rms(tensor).item(), SMALLEST_SCALE)
            group["lr"] = (
                RATE * multiplier(student.model.hybrid_layer_pattern, name) * size * (1 - at / len(calibration.x))
            )
        optimizer.step()
