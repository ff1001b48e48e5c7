"""The reference and the chunked kernels against other people's code, in outputs and every gradient."""

import inspect
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from primus_hybrid.kernels import load_kernels
from primus_hybrid.kernels.check import output_and_gradients, relative_error
from primus_hybrid.kernels.samples import OPERATIONS, HeadSizes, KernelSamples, packed_documents

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


def each_document(function, documents, *tensors):
    """Other implementations know nothing of packing, so they get one document at a time."""
    flat = [x.flatten(0, 1)[None] for x in tensors]
    pieces = [function(*(x[:, a:b] for x in flat)) for a, b in pairwise(documents.host_offsets.tolist())]
    return torch.cat(pieces, dim=1)[0].unflatten(0, documents.starts.shape)


def causal_conv(x, weight, bias, documents):
    def convolve(x):
        return F.conv1d(x.mT, weight[:, None], bias, padding=3, groups=len(weight))[..., :-3].mT

    return F.silu(each_document(convolve, documents, x))


def conv_split(x, weight, bias, widths, head_dim, copies, documents):
    from transformers.models.qwen3_next.modeling_qwen3_next import l2norm, repeat_kv

    def as_keys(part):
        return repeat_kv(l2norm(part.unflatten(-1, (-1, head_dim))).transpose(1, 2), copies).transpose(1, 2).flatten(2)

    first, second, third = causal_conv(x, weight, bias, documents).split(widths, -1)
    return (as_keys(first), as_keys(second), third) if head_dim else (first, second, third)


def rotate(x, table, adjacent, documents):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    def turn(x):
        plain, rotated = x.tensor_split([-2 * table.shape[-1]], -1)
        rotated = torch.cat([rotated[..., ::2], rotated[..., 1::2]], -1) if adjacent else rotated
        cos, sin = table[None, : x.shape[1]].repeat(1, 1, 1, 2).unbind(2)
        return torch.cat([plain, apply_rotary_pos_emb(rotated, rotated, cos, sin, unsqueeze_dim=2)[0]], -1)

    return each_document(turn, documents, x)


def add_rms_norm(x, addend, weight, eps):
    from fla.modules.norm.layernorm import rms_norm_ref

    return rms_norm_ref(x, weight, None, residual=addend, eps=eps, prenorm=True)


def log_decay(x, a_log, dt_bias, lower_bound):
    from fla.ops.kda.gate import naive_kda_gate, naive_kda_lowerbound_gate

    if lower_bound is None:
        return naive_kda_gate(x, a_log, dt_bias)
    return naive_kda_lowerbound_gate(x, a_log, dt_bias, lower_bound)


def delta_rule(q, k, v, g, beta, documents):
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
    from fla.ops.kda.naive import naive_recurrent_kda
    from transformers.models.qwen3_next.modeling_qwen3_next import l2norm

    scan = naive_recurrent_kda if g.dim() == 4 else naive_recurrent_gated_delta_rule
    q, k = (l2norm(x).repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    return each_document(lambda q, k, v, g, beta: scan(q=q, k=k, v=v, g=g, beta=beta)[0], documents, q, k, v, g, beta)


def kda(q, k, v, x, a_log, dt_bias, lower_bound, beta, documents):
    return delta_rule(q, k, v, log_decay(x, a_log, dt_bias, lower_bound), beta, documents)


def state_space(x, dt, a, b, c, d, documents):
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    scan = inspect.unwrap(mamba2_chunk_scan)
    return each_document(lambda x, dt, b, c: scan(x, dt, a, b, c, chunk_size=16, D=d), documents, x, dt, b, c)


def attention(q, k, v, scale, documents, window):
    from transformers.masking_utils import sliding_window_causal_mask_function

    def attend(*tensors):
        heads_first, index = (x.transpose(1, 2) for x in tensors), torch.arange(tensors[0].shape[1])
        mask = sliding_window_causal_mask_function(window)(0, 0, index[:, None], index) if window else None
        out = F.scaled_dot_product_attention(*heads_first, mask, is_causal=not window, scale=scale, enable_gqa=True)
        return out.transpose(1, 2)

    return each_document(attend, documents, q, k, v)


def rms_norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def gate_then_norm(x, gate, weight, eps, groups):
    from fla.modules.norm.layernorm_gated import rms_norm_ref

    return rms_norm_ref(x, weight, None, gate, eps, group_size=len(weight) // groups, norm_before_gate=False)


def skip_gate_norm(y, x, d, gate, weight, eps, groups):
    return gate_then_norm(y + x * d.repeat_interleave(len(weight) // len(d)), gate, weight, eps, groups)


def swiglu(x, limit):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up if limit is None else F.hardtanh(F.silu(gate), -1e9, limit) * F.hardtanh(up, -limit, limit)


def linear_cross_entropy(hidden, weight, labels, token_weights, vocab_size):
    return F.cross_entropy(hidden @ weight[:vocab_size].T, labels, reduction="none") @ token_weights


OUTSIDE = SimpleNamespace(
    causal_conv=causal_conv,
    conv_split=conv_split,
    rotate=rotate,
    add_rms_norm=add_rms_norm,
    log_decay=log_decay,
    delta_rule=delta_rule,
    kda=kda,
    state_space=state_space,
    attention=attention,
    rms_norm=rms_norm,
    norm_then_gate=lambda x, gate, weight, eps, activation: rms_norm(x, weight, eps) * getattr(F, activation)(gate),
    gate_then_norm=gate_then_norm,
    skip_gate_norm=skip_gate_norm,
    swiglu=swiglu,
    grouped_linear=lambda x, weight, counts: torch.einsum("ni,noi->no", x, weight.repeat_interleave(counts, dim=0)),
    linear_cross_entropy=linear_cross_entropy,
)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_matches_an_outside_implementation(operation):
    documents = packed_documents(2, 100, torch.device("cpu"))
    call = OPERATIONS[operation](KernelSamples(documents, torch.float32, HeadSizes(4, 2, 16, 24)))
    d_out = torch.randn(call.run(OUTSIDE).shape, generator=torch.Generator().manual_seed(0))
    expected = output_and_gradients(call, OUTSIDE, d_out)
    for back_end in ("reference", "chunked"):
        actual = output_and_gradients(call, load_kernels(back_end), d_out)
        assert max(relative_error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-4, back_end
