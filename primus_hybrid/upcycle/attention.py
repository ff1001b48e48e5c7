"""The teacher's attention in another form.

Qwen3.5's has an output gate and norms its queries and keys. MLA has a smaller cache, and the method follows TransMLA
(arXiv 2502.07864).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.config import ModelConfig
from primus_hybrid.layers.rope import mla_softmax_scale
from primus_hybrid.upcycle.calibration import AttentionCalibration, ridge, rms
from primus_hybrid.upcycle.standalone import StandaloneLayer, Tensors

HEAD_CONSTANTS = (0.0, 3.0, 10.0)
"""Of a head's constant channel, over the norm of the largest head. The best one is taken, and 0 is none."""


def _with_norms(calibration: AttentionCalibration, constant: float) -> Tensors:
    """A norm would erase how the sizes of queries and keys differ between heads and tokens.

    So the channel that matters least to the scores becomes a large constant, which the gain then takes out.
    """
    shape, (q, k, v), x = calibration.shape, calibration.qkv, calibration.x[:4].flat
    energy_q, energy_k = (((it @ calibration.second_moment) * it).sum(-1) for it in (q, k))
    spare = int((energy_q * energy_k.repeat_interleave(len(q) // len(k), 0)).sum(0).argmin())
    tensors, rows = {}, list[Tensor]()
    for name, matrix in (("q_norm", q.clone()), ("k_norm", k.clone())):
        if constant:
            matrix[:, spare] = constant * shape.head_dim**0.5 * calibration.size(matrix).max() * calibration.unit
        plain = torch.einsum("th,ndh->tnd", x, matrix)
        normed = F.rms_norm(plain, [shape.head_dim], eps=calibration.attention.model.layernorm_epsilon)
        tensors[name] = (plain * normed).sum((0, 1)) / normed.square().sum((0, 1)).clamp(min=1e-24)
        if constant:
            tensors[name][spare] = 0
        rows.append(matrix.view(shape.groups, -1, shape.hidden))
    return tensors | {"qkv_proj": torch.cat([*rows, v], 1).flatten(0, 1)}


def normed_start(calibration: AttentionCalibration, model: ModelConfig) -> StandaloneLayer:
    """It is exact for a teacher that has those norms already."""
    tensors = calibration.attention.tensors
    if not calibration.shape.gate:  # A gate of zeros is always one half.
        tensors |= {"g_proj": torch.zeros_like(tensors["o_proj"].T), "o_proj": 2 * tensors["o_proj"]}
    if calibration.shape.norm:
        return StandaloneLayer(model, tensors)
    candidates = (StandaloneLayer(model, tensors | _with_norms(calibration, size)) for size in HEAD_CONSTANTS)
    return min(candidates, key=lambda student: calibration[:4].error(student).item())


FIRST_TOKENS_SHARE = 0.05
"""Of the weight in every statistic. Most heads give those tokens much of their attention."""
KEYS_SHARE = 0.25
"""The energy of the unrotated keys over that of the values, when the latent is chosen."""
LATENT_CONSTANTS = (0.3, 1.0, 3.0, 10.0)
"""Of the latent's constant channel, over the norm of all others. The best one is taken."""


def _token_weights(calibration: AttentionCalibration) -> Tensor:
    first = calibration.x.is_first
    return torch.where(first, FIRST_TOKENS_SHARE / first.sum(), (1 - FIRST_TOKENS_SHARE) / (~first).sum())


def _as_pairs(matrix: Tensor, rotated: int) -> Tensor:
    """[heads, rotated / 2, hidden], complex: each pair that RoPE turns as one number."""
    return torch.complex(*matrix[:, :rotated].chunk(2, 1))


def _adjacent(pairs: Tensor) -> Tensor:
    return torch.stack([pairs.real, pairs.imag], -2).flatten(-3, -2)


def _split_keys(calibration: AttentionCalibration, moment: Tensor) -> tuple[Tensor, ...]:
    """The rotated queries and the one rotated key, and the plain queries and keys that make up for the rest.

    For each frequency, the shared key is the groups' first principal component. What a group has beyond that is
    not rotated, so its query is turned once and for all by the head's mean angle.
    """
    shape, (q, k, _), rope = calibration.shape, calibration.qkv, calibration.attention.module.layer.rope
    rotated, copies, moment = shape.head_dim - shape.unrotated, shape.num_heads // shape.groups, moment.to(torch.cfloat)
    queries, keys = _as_pairs(q, rotated), _as_pairs(k, rotated)
    energies = ((queries @ moment) * queries.conj()).sum(-1).real
    importance = energies.unflatten(0, (shape.groups, -1)).mean(1).clamp(min=1e-24).sqrt()
    weighted = keys * importance[..., None]
    leading = torch.linalg.eigh(torch.einsum("gfh,kfh->fgk", weighted @ moment, weighted.conj()))[1][..., -1].T
    shares, shared = leading / importance, (leading.conj()[..., None] * weighted).sum(0)
    size = rms(shares.abs(), 0)
    shares, shared = shares / size, shared * size.T

    frequencies = torch.tensor(rope.frequencies, device=q.device) * rope.enabled
    angles = torch.arange(calibration.lags.shape[1], device=q.device)[:, None] * frequencies
    turn = calibration.lags.to(torch.cfloat) @ (1j * angles).exp() * (rope.amplitude**2 if rope.enabled else 1)
    plain = ((queries * turn[..., None], q), (keys - shares[..., None] * shared, k))
    plain_q, plain_k = (torch.cat([_adjacent(pairs), whole[:, rotated:]], 1) for pairs, whole in plain)
    return (
        _adjacent(queries * shares.repeat_interleave(copies, 0).conj()[..., None]),
        _adjacent(shared),
        plain_q,
        plain_k,
    )


def _weighted(matrix: Tensor, grams: Tensor) -> Tensor:
    """Each group's rows, such that their squared norm is that under the sum of its heads' Gram matrices."""
    values, vectors = torch.linalg.eigh(grams.unflatten(0, (len(matrix), -1)).sum(1))
    return ((vectors * values.clamp(min=0).sqrt()[:, None]).mT @ matrix).flatten(0, 1)


def _latent(
    calibration: AttentionCalibration, model: ModelConfig, wanted: Tensor, important: Tensor
) -> tuple[Tensors, Tensor]:
    """The down projection with its norm, and the matrix that gives `wanted` from the normed latent.

    The norm would divide each token by a size of its own. One large constant channel makes that size nearly the same
    for all, while every weight keeps an ordinary scale.
    """
    x, weights = calibration.x.flat, _token_weights(calibration)
    mean = weights @ x
    centred = x - (x @ calibration.unit)[:, None] * mean
    spread = (centred * weights[:, None]).T @ centred
    values, vectors = torch.linalg.eigh((important @ spread @ important.T).double())
    values, vectors = values[1 - model.kv_lora_rank :].float(), vectors[:, 1 - model.kv_lora_rank :].float()
    down = (vectors / values.clamp(min=1e-4 * values[-1] + 1e-30).sqrt()).T @ important
    down -= (down @ mean)[:, None] * calibration.unit

    def candidate(size: float) -> tuple[float, Tensors, Tensor]:
        matrix = torch.cat([size * len(down) ** 0.5 * calibration.unit[None], down])
        normed = F.rms_norm(x @ matrix.T, [len(matrix)], eps=model.mla_layernorm_epsilon)
        gain = (weights @ normed.square()).clamp(min=1e-4).rsqrt()
        # From the normed latent back to the input, as far as the latent tells it.
        back = ridge(normed * gain, x, weights, 1e-6)
        error = weights @ ((normed * gain @ back.T - x) @ important.T).square().sum(-1)
        return error.item(), {"kv_a_proj": matrix, "kv_a_norm": gain}, wanted @ back

    return min(map(candidate, LATENT_CONSTANTS), key=lambda found: found[0])[1:]


def latent_start(calibration: AttentionCalibration, model: ModelConfig) -> StandaloneLayer:
    x, v, output = calibration.x.flat, calibration.qkv[2], calibration.output.transpose(0, 1)
    moment = (x * _token_weights(calibration)[:, None]).T @ x
    rotated_q, shared_key, plain_q, plain_k = _split_keys(calibration, moment)
    keys, values = _weighted(plain_k, plain_q @ moment @ plain_q.mT), _weighted(v, output.mT @ output)
    key_energy, value_energy = (((it @ moment) * it).sum() for it in (keys, values))
    # With one group nothing but rounding is left of the keys, and that must not be blown up.
    whole_keys = _weighted(calibration.qkv[1], plain_q @ moment @ plain_q.mT)
    key_energy = key_energy.clamp(min=1e-4 * ((whole_keys @ moment) * whole_keys).sum() + 1e-30)
    important = torch.cat([keys * (KEYS_SHARE * value_energy / key_energy).sqrt(), values])
    wanted = torch.cat([plain_k, v], 1).repeat_interleave(len(plain_q) // len(v), 0).flatten(0, 1)
    tensors, up = _latent(calibration, model, wanted, important)
    scale = calibration.attention.module.layer.scale / mla_softmax_scale(model)
    tensors |= {
        "norm": calibration.attention.tensors["norm"],
        "q_proj": scale * torch.cat([plain_q, rotated_q], 1).flatten(0, 1),
        "kv_a_proj": torch.cat([tensors["kv_a_proj"], shared_key]),
        "kv_b_proj": up,
        "o_proj": calibration.output.flatten(1),
    }
    return StandaloneLayer(model, tensors)
