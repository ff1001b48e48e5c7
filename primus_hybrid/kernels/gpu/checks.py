"""Comparisons with plain PyTorch for the kernels that no call of `Kernels` on plain tensors would launch.

None of these kernels takes the number of tokens as a constant or is tuned by it, so a few hundred tokens suffice.
Values are drawn on the host, and the random state is left alone.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from primus_hybrid.kernels.check import relative_error
from primus_hybrid.kernels.gpu import adamw, embedding, routing
from primus_hybrid.kernels.interface import Kernels
from primus_hybrid.kernels.main_grad import offer_main_grad

Errors = dict[str, float]
TOKENS = 301
SHARES = (37, 0, 1, 290, 0)


def _normal(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def _uneven(count: int) -> Tensor:
    return torch.tensor(SHARES).repeat(count)[:count]


def embedding_errors(width: int, dtype: torch.dtype, device: torch.device) -> Errors:
    normal, indices = _normal(device), (torch.arange(TOKENS) ** 2 % 50).to(device)
    total, d_out = normal(50, width), normal(TOKENS, width).to(dtype)
    right = total.index_add(0, indices, d_out.float())
    embedding.add_rows(total, indices, d_out)
    return {"gradient": relative_error(total, right)}


def main_grad_errors(kernels: Kernels, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Errors:
    """The experts' weight gradient, added to a `main_grad` that holds something, aligned and unaligned."""
    normal, (experts, outputs, inputs) = _normal(device), shape
    counts = _uneven(experts)
    x, d_out = (normal(int(counts.sum()), width).to(dtype) for width in (inputs, outputs))
    before, buffer = normal(outputs, inputs), torch.empty(math.prod(shape) + 1, device=device)

    def error(total: Tensor) -> float:
        weight = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
        vars(weight)["main_grad"] = total.copy_(before)
        offer_main_grad(weight)
        with torch.enable_grad():
            kernels.grouped_linear(x, weight, counts).backward(d_out)
        if weight.grad is not None:
            total += weight.grad
        parts = zip(total, d_out.split(counts.tolist()), x.split(counts.tolist()), strict=True)
        return max(relative_error(ours, before + d.float().T @ y.float()) for ours, d, y in parts)

    return {"main_grad": error(buffer[:-1].view(shape)), "unaligned main_grad": error(buffer[1:].view(shape))}


def _carrying_errors(
    sort: Callable[..., tuple[Tensor, ...]], x: Tensor, weights: Tensor, token: Tensor, weight_index: Tensor
) -> Errors:
    """`sort` must give the copies `x[token]` with the weights at `weight_index`, and the way back."""
    normal = _normal(x.device)
    token, weight_index = token.to(x.device), weight_index.to(x.device)
    returned, d_copies, d_sums = (normal(rows, x.shape[1]).to(x.dtype) for rows in (len(token), len(token), len(x)))
    d_weights, leaves = normal(len(token)), [it.requires_grad_() for it in (x, weights, returned)]

    def results(*outputs: Tensor) -> list[Tensor]:
        gradients = [d.to(y.dtype) for d, y in zip((d_copies, d_weights, d_sums), outputs, strict=True)]
        return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, gradients)]

    with torch.enable_grad():
        copies, copies_weights, places = sort(x, weights)
        ours = results(copies, copies_weights, routing.Collect.apply(returned, places))
        sums = torch.zeros(x.shape, device=x.device).index_add(0, token, returned.float())
        right = results(x.float().index_select(0, token), weights.flatten().index_select(0, weight_index), sums)
    names = "copies", "weights", "sums", "gradient of tokens", "gradient of weights", "gradient of copies"
    return {name: relative_error(*pair) for name, *pair in zip(names, ours, right, strict=True)}


def sorting_errors(hidden: int, experts: int, top_k: int, dtype: torch.dtype, device: torch.device) -> Errors:
    normal = _normal(device)
    scores = _normal(torch.device("cpu"))(TOKENS, experts) - torch.where(_uneven(experts) == 0, 9, 0)
    chosen = torch.zeros(TOKENS, experts, dtype=torch.bool).scatter(1, scores.topk(top_k).indices, True)
    expert, token = chosen.T.nonzero().T

    def sort(x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return routing.sort_by_expert(x, weights, chosen.to(device), top_k)

    x, weights = normal(TOKENS, hidden).to(dtype), normal(TOKENS, experts)
    return _carrying_errors(sort, x, weights, token, token * experts + expert)


def merging_errors(hidden: int, dtype: torch.dtype, device: torch.device) -> Errors:
    normal, counts = _normal(device), _uneven(6).view(2, 3)
    order = torch.arange(3).repeat(2).repeat_interleave(counts.flatten()).argsort(stable=True)
    x, weights = normal(len(order), hidden).to(dtype), normal(len(order))
    return _carrying_errors(partial(routing.merge_senders, counts=counts), x, weights, order, order)


def adamw_errors(device: torch.device) -> Errors:
    """One step beside `torch.optim.AdamW`, on aligned and unaligned parts of one buffer with gaps between them."""
    lr, betas, eps, scale, clip = 0.1, (0.9, 0.95), 0.01, 0.25, 0.7
    lengths = [2 * adamw.BLOCK + 5, adamw.BLOCK + 3, 1, 0, adamw.BLOCK]
    steps, decays, is_rounded = [1, 7, 1000, 1, 2], [0.1, 0.0, 0.1, 0.1, 0.3], [True, True, False, True, False]
    ends = list(accumulate((length + 2 for length in lengths), initial=0))
    spans = [slice(first, stop - 2) for first, stop in pairwise(ends)]
    ours = _normal(device)(4, 8 * adamw.BLOCK)
    ours[3].square_()
    start, right, rounded = ours.clone(), ours.clone(), torch.zeros_like(ours[0], dtype=torch.bfloat16)
    slots = [
        (*ours[:, span], rounded[span] if rounds else None) for span, rounds in zip(spans, is_rounded, strict=True)
    ]
    kernel = adamw.OnePassAdamW([ours[0, span] for span in spans], betas, eps)
    kernel.step(slots, steps, decays, lr, torch.full((), scale, device=device), clip)
    right_rounded = torch.zeros_like(rounded)
    for span, step, decay, rounds in zip(spans, steps, decays, is_rounded, strict=True):
        weight, grad, exp_avg, exp_avg_sq = right[:, span]
        weight.grad = grad * scale * clip
        plain = torch.optim.AdamW([weight], lr, betas, eps, decay, foreach=False)
        plain.state[weight] = {"step": torch.tensor(step - 1.0), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        plain.step()
        if rounds:
            right_rounded[span] = ours[0, span]
    names = "change of weight", "gradient", "change of exp_avg", "change of exp_avg_sq"
    errors = {name: relative_error(*pair) for name, *pair in zip(names, ours - start, right - start, strict=True)}
    return errors | {"bf16 weight": relative_error(rounded, right_rounded)}
