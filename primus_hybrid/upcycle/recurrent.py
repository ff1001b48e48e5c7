"""A recurrent mixer that starts out near the attention which it replaces."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.config import ModelConfig
from primus_hybrid.shapes import DeltaShape, KDAShape, Mamba2Shape, ModelShape
from primus_hybrid.upcycle.calibration import AttentionCalibration, ridge
from primus_hybrid.upcycle.standalone import StandaloneLayer, Tensors

VALUE_SIZE = 0.1
"""Of a value before SiLU, which is almost linear there."""
OPEN_GATE = 1.28
"""SiLU gives 1 for this, and has a slope of 1."""
SMALL = 0.1
"""The size of a matrix's result where it has nothing to say yet. With zeros, a relative rate could not move it."""
DECAY = 2 * math.log(2)
"""A head's memory falls to a quarter over its reach."""
OUTPUT_RIDGE, GATE_RIDGE = 10.0, 0.1
"""A closer fit of the output projection starts lower, but ends higher after alignment."""


def _inverse_softplus(x: Tensor) -> Tensor:
    return x + (-(-x).expm1()).log()


def _passing(calibration: AttentionCalibration, names: str, parts: list[Tensor], width: int) -> Tensors:
    """The projections, each with a convolution that passes the present token on."""
    tensors = {}
    for name, part in zip(names, parts, strict=True):
        tensors[f"{name}_proj"] = part.flatten(0, 1)
        tensors[f"{name}_conv"] = F.pad(calibration.y.new_ones(len(part.flatten(0, 1)), 1), (width - 1, 0))
    return tensors


def _projections(calibration: AttentionCalibration) -> list[Tensor]:
    """Queries, keys and values [heads, channels, hidden]. Softmax ignores a key's mean, and a recurrence would not."""
    q, k, v = (it.repeat_interleave(calibration.shape.num_heads // len(it), 0) for it in calibration.qkv)
    q, k = calibration.centred(q), calibration.centred(k)
    return [q / calibration.size(q), k / calibration.size(k), VALUE_SIZE * v / calibration.size(v)]


def _reach(calibration: AttentionCalibration) -> Tensor:
    """[heads]: the geometric mean of the tokens that a head looks across, its own included."""
    spans = torch.arange(1, calibration.lags.shape[1] + 1, device=calibration.lags.device)
    return (calibration.lags @ spans.log()).exp().clamp(min=1.1)


def _small(calibration: AttentionCalibration, rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(rows, 1, calibration.shape.hidden, generator=generator).to(calibration.y.device)
    return (SMALL * matrix / calibration.size(matrix))[:, 0]


def _delta(calibration: AttentionCalibration, shape: DeltaShape) -> Tensors:
    """Each token replaces a share of the memory that is one over the head's reach."""
    reach, heads = _reach(calibration), shape.value_heads
    rate = DECAY / reach
    tensors = _passing(calibration, "qkv", _projections(calibration), shape.conv_width)
    tensors |= {"b_proj": (1 / reach).logit()[:, None] * calibration.unit, "o_norm": reach.new_ones(shape.value_dim)}
    if not isinstance(shape, KDAShape):
        tensors |= {"A_log": torch.zeros_like(rate), "dt_bias": _inverse_softplus(rate)}
        return tensors | {
            "a_proj": _small(calibration, heads),
            "g_proj": OPEN_GATE * calibration.unit.expand(shape.values, -1),
        }
    bias = _inverse_softplus(rate) if shape.lower_bound is None else (rate / -shape.lower_bound).logit()
    tensors |= {"A_log": torch.zeros_like(rate), "dt_bias": bias.repeat_interleave(shape.key_dim)}
    return tensors | {"f_proj": _small(calibration, shape.decays), "g_proj": _small(calibration, shape.values)}


def _mamba(calibration: AttentionCalibration, shape: Mamba2Shape) -> Tensors:
    """Where a head has become several, their memories differ in length."""
    copies, (q, k, v) = shape.num_heads // shape.groups, _projections(calibration)
    stretch = 4.0 ** (torch.arange(copies, device=q.device) - (copies - 1) / 2)
    reach = (_reach(calibration)[:, None] * stretch).flatten()
    tensors = _passing(calibration, "xBC", [v.repeat_interleave(copies, 0), k, q], shape.conv_width)
    tensors |= {f"{name}_conv_bias": q.new_zeros(len(tensors[f"{name}_conv"])) for name in "xBC"}
    steps = 1 / reach / shape.state
    return tensors | {
        "z_proj": OPEN_GATE * calibration.unit.expand(shape.inner, -1),
        "dt_proj": _small(calibration, shape.num_heads),
        "dt_bias": _inverse_softplus(steps),
        "A_log": (DECAY / reach / steps).log(),
        "D": torch.zeros_like(reach),
        "o_norm": q.new_ones(shape.inner),
    }


def _fit_output(calibration: AttentionCalibration, student: StandaloneLayer) -> None:
    """Scales each head's part of the output projection by least squares, and then corrects the whole matrix."""
    heads, y, weights = student.heads(calibration.x), calibration.y.flatten(0, 1), calibration.weights.flatten()
    matrix, size = student.tensors["o_proj"], calibration.shape.head_dim
    weighted = heads * weights[:, None]
    gram, wanted = weighted.T @ heads, y.T @ weighted
    between = (gram * (matrix.T @ matrix)).unflatten(1, (-1, size)).unflatten(0, (-1, size)).sum((1, 3))
    between.diagonal().mul_(1.001).add_(1e-30)
    scales = torch.linalg.solve(between, (wanted * matrix).sum(0).view(-1, size).sum(1))
    matrix.mul_(scales.repeat_interleave(size))
    matrix.add_(ridge(heads, y - heads @ matrix.T, weights, OUTPUT_RIDGE))


def _fit_gate(calibration: AttentionCalibration, student: StandaloneLayer) -> None:
    """A head that looks at the first token says next to nothing. The gate learns to tell when, by least squares."""
    tensors, heads = student.tensors, calibration.shape.num_heads
    own = student.heads(calibration.x).unflatten(1, (heads, -1))
    wanted = calibration.attention.heads(calibration.x).unflatten(1, (heads, -1))
    matrices = tensors["o_proj"].unflatten(1, (heads, -1))
    rows = tensors["z_proj" if isinstance(student.shape, Mamba2Shape) else "g_proj"].unflatten(0, (heads, -1))
    # The relative change of a sigmoid at 0 is half that of its input.
    slope = 0.5 if isinstance(student.shape, KDAShape) else 1.0
    for head, matrix in enumerate(matrices.unbind(1)):
        energy = (own[:, head] @ (matrix.T @ matrix) * own[:, head]).sum(-1).clamp(min=1e-20)
        factor = (own[:, head] @ (matrix.T @ calibration.output[:, head]) * wanted[:, head]).sum(-1) / energy
        rows[head] += (
            ridge(calibration.x.flat, factor[:, None] - 1, energy * calibration.weights.flatten(), GATE_RIDGE) / slope
        )


def recurrent_start(calibration: AttentionCalibration, model: ModelConfig) -> StandaloneLayer:
    shape = ModelShape.from_model(model).layers[0]
    assert isinstance(shape, DeltaShape | Mamba2Shape)
    tensors = _mamba(calibration, shape) if isinstance(shape, Mamba2Shape) else _delta(calibration, shape)
    copies = shape.specs["o_proj"].size // calibration.output.numel()
    tensors["o_proj"] = calibration.output.repeat_interleave(copies, 1).flatten(1)
    student = StandaloneLayer(model, tensors | {"norm": calibration.attention.tensors["norm"]})
    _fit_output(calibration, student)
    _fit_gate(calibration, student)
    return student
