"""The teacher's attention in Qwen3.5's form, which has an output gate and norms its queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.config import ModelConfig
from primus_hybrid.upcycle.alone import Alone, Tensors
from primus_hybrid.upcycle.lesson import Lesson

CONSTANT_SIZES = (0.0, 3.0, 10.0)
"""Of a head's constant channel, over the norm of the largest head. The best one is taken, and 0 is none."""


def _with_norms(lesson: Lesson, constant: float) -> Tensors:
    """A norm would erase how the sizes of queries and keys differ between heads and tokens.

    So the channel that matters least to the scores becomes a large constant, which the gain then takes out.
    """
    shape, (q, k, v), x = lesson.shape, lesson.qkv, lesson.x[:4].flat
    energy_q, energy_k = (((it @ lesson.second_moment) * it).sum(-1) for it in (q, k))
    spare = int((energy_q * energy_k.repeat_interleave(len(q) // len(k), 0)).sum(0).argmin())
    tensors, rows = {}, list[Tensor]()
    for name, matrix in (("q_norm", q.clone()), ("k_norm", k.clone())):
        if constant:
            matrix[:, spare] = constant * shape.head_dim**0.5 * lesson.size(matrix).max() * lesson.unit
        plain = torch.einsum("th,ndh->tnd", x, matrix)
        normed = F.rms_norm(plain, [shape.head_dim], eps=lesson.attention.model.layernorm_epsilon)
        tensors[name] = (plain * normed).sum((0, 1)) / normed.square().sum((0, 1)).clamp(min=1e-24)
        tensors[name][spare] *= not constant
        rows.append(matrix.view(shape.groups, -1, shape.hidden))
    return tensors | {"qkv_proj": torch.cat([*rows, v], 1).flatten(0, 1)}


def normed_start(lesson: Lesson, model: ModelConfig) -> Alone:
    """It is exact for a teacher that has those norms already."""
    tensors = lesson.attention.tensors
    if not lesson.shape.gate:  # A gate of zeros is always one half.
        tensors |= {"g_proj": torch.zeros_like(tensors["o_proj"].T), "o_proj": 2 * tensors["o_proj"]}
    if lesson.shape.norm:
        return Alone(model, tensors)
    candidates = (Alone(model, tensors | _with_norms(lesson, size)) for size in CONSTANT_SIZES)
    return min(candidates, key=lambda student: lesson[:4].error(student).item())
