"""PyTorch stand-ins for vLLM's kernels. Those with `cpu` in their names take the place of `vllm._cpu_ops`'s.

Each obeys an argument or gives up. Only `isa` and the scheduler's metadata, which choose a code path, go unread.
"""

import os
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

UNFAITHFUL = "PRIMUS_VLLM_UNFAITHFUL"
"""Names a file that a stand-in leaves when it gives up, in any process, so that this is not taken for a refusal."""


def require(condition: bool, what: str) -> None:
    if not condition:
        if UNFAITHFUL in os.environ:
            Path(os.environ[UNFAITHFUL]).touch()
        raise NotImplementedError(f"The stand-ins for vLLM's kernels do not cover {what}.")


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    isa: str,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None:
    """The caches are [blocks, heads, block size, head size]. A negative slot belongs to padding."""
    require((k_scale, v_scale, kv_cache_dtype) == (1, 1, "auto"), "a quantised cache")
    tokens = (slot_mapping >= 0).nonzero()[:, 0]
    blocks, offsets = slot_mapping[tokens] // key_cache.shape[2], slot_mapping[tokens] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    scheduler_metadata: None,
    s_aux: Tensor | None,
    dynamic_causal: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None:
    require((k_scale, v_scale, kv_cache_dtype) == (1, 1, "auto"), "a quantised cache")
    require(causal and dynamic_causal is None, "attention that is not causal")
    require(alibi_slopes is None and s_aux is None and not softcap, "ALiBi, sinks or capped scores")
    block_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        for token in range(start, end):
            stop = int(seq_lens[request]) - (end - 1 - token)
            seen = torch.arange(max(stop - sliding_window, 0) if sliding_window > 0 else 0, stop)
            blocks, offsets = block_table[request, seen // block_size], seen % block_size
            keys = key_cache[blocks, :, offsets].repeat_interleave(group, 1).float()
            values = value_cache[blocks, :, offsets].repeat_interleave(group, 1).float()
            scores = torch.einsum("hd,shd->hs", query[token].float(), keys) * scale
            output[token] = torch.einsum("hs,shd->hd", scores.softmax(-1), values)


def mla_decode_kvcache_cpu(
    out: Tensor, query: Tensor, kv_cache: Tensor, scale: float, block_tables: Tensor, seq_lens: Tensor
) -> None:
    """A cached row is the latent, which is also the value, and then the rotated key."""
    for request, length in enumerate(seq_lens.tolist()):
        keys = kv_cache[block_tables[request]].flatten(0, -2)[:length].float()
        scores = query[request].float() @ keys.T * scale
        out[request] = scores.softmax(-1) @ keys[:, : out.shape[-1]]


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    pad_slot_id: int = 0,
) -> Tensor:
    """`x` is [requests, channels] and the states are [slots, channels, width - 1]. Like the kernel, it overwrites x."""
    require(activation in (None, "silu", "swish"), f"the activation {activation}")
    slots = torch.arange(len(x)) if conv_state_indices is None else conv_state_indices.flatten()
    one_token_each = query_start_loc is None or bool((query_start_loc.diff() == 1).all())
    require(x.dim() == 2 and len(slots) == len(x) and one_token_each, "speculative decoding")
    require(conv_state.shape[-1] == weight.shape[-1] - 1, "speculative decoding")
    for request, slot in enumerate(slots.tolist()):
        if conv_state_indices is None or slot != pad_slot_id:
            window = torch.cat([conv_state[slot], x[request, :, None]], -1).float()
            conv_state[slot] = window[:, 1:]
            mixed = (window * weight).sum(-1) + (0 if bias is None else bias)
            x[request] = F.silu(mixed) if activation else mixed
    return x


def _state_space_step(state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Moves `state` [heads, head size, state size] on by one token. B and C are [groups, state size]."""
    B, C = (grouped.float().repeat_interleave(len(state) // len(grouped), 0) for grouped in (B, C))
    moved = torch.exp(dt[..., None] * A) * state + torch.einsum("hp,hn->hpn", dt * x, B)
    state.copy_(moved)
    return torch.einsum("hpn,hn->hp", moved, C)


def mamba_chunk_scan_fwd_cpu(
    out: Tensor,
    final_states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    cu_seqlens: Tensor,
    chunk_states: Tensor | None = None,
    cu_chunk_seqlens: Tensor | None = None,
) -> None:
    """`final_states` arrives holding the initial ones."""
    require(z is None, "a gate inside the scan")
    chunk_ends = [] if cu_chunk_seqlens is None else cu_chunk_seqlens[1:].tolist()
    for state, (start, end) in zip(final_states, pairwise(cu_seqlens.tolist()), strict=True):
        for token in range(start, end):
            read = _state_space_step(state, x[token], dt[token, :, None], A[:, None, None], B[token], C[token])
            out[token] = read if D is None else read + D.view(len(state), -1) * x[token]
            if chunk_states is not None and token + 1 in chunk_ends:
                chunk_states[chunk_ends.index(token + 1)] = state


def selective_state_update_cpu(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    state_batch_indices: Tensor | None,
    dst_state_batch_indices: Tensor | None,
    null_block_id: int,
    out: Tensor,
    num_accepted_tokens: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    require(z is None, "a gate inside the scan")
    sources = torch.arange(len(x)) if state_batch_indices is None else state_batch_indices.flatten()
    targets = sources if dst_state_batch_indices is None else dst_state_batch_indices.flatten()
    one_token_each = cu_seqlens is None or bool((cu_seqlens.diff() == 1).all())
    require(num_accepted_tokens is None and len(sources) == len(x) and one_token_each, "speculative decoding")
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    for request, (source, target) in enumerate(zip(sources.tolist(), targets.tolist(), strict=True)):
        if state_batch_indices is None or source != null_block_id:
            state[target] = state[source]
            read = _state_space_step(state[target], x[request], dt[request], A, B[request], C[request])
            out[request] = read if D is None else read + D * x[request]


def _unit(heads: Tensor) -> Tensor:
    return heads.float() * torch.rsqrt(heads.float().square().sum(-1, keepdim=True) + 1e-6)


def _delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """One token's output, and the state [heads, value size, key size] after it."""
    surprise = v - torch.einsum("hvk,hk->hv", state, k)
    state = state + torch.einsum("h,hv,hk->hvk", beta, surprise, k)
    return torch.einsum("hvk,hk->hv", state, q) * q.shape[-1] ** -0.5, state


def gated_delta_net(layer: Any, batch: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
    """The convolution and the recurrence of `layer`, for the requests that the metadata `batch` describes."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    require(batch.spec_sequence_masks is None, "speculative decoding")
    require(batch.checkpoint is None and len(layer.kv_cache) == 2, "states that are saved inside a prefill")
    windows, states = layer.kv_cache
    windows = windows if is_conv_state_dim_first() else windows.mT
    weight, bias = layer.conv1d.weight.flatten(1), layer.conv1d.bias
    for request, (start, end) in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        slot = batch.non_spec_state_indices_tensor[request]
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            windows[slot], states[slot] = 0, 0
        state = states[slot].float()  # [value heads, value size, key size]
        for token in range(start, end):
            x = mixed_qkv[token, None].clone()
            x = causal_conv1d_update_cpu_vec(x, windows, weight, bias, layer.activation, slot)
            q, k, v = (part[0, 0] for part in layer.rearrange_mixed_qkv(x))
            q, k = (_unit(heads).repeat_interleave(len(v) // len(heads), 0) for heads in (q, k))
            decay = torch.exp(-layer.A_log.exp() * F.softplus(a[token].float() + layer.dt_bias))
            beta = layer.beta_scale * b[token].float().sigmoid()
            out[token], state = _delta_step(decay[:, None, None] * state, q, k, v, beta)
        states[slot] = state


def _activate(x: Tensor, activation: str, limit: float | None) -> Tensor:
    """As on a GPU, "silu" limits the gate before the SiLU and "swiglustep" after it."""
    if activation == "relu2_no_mul":
        return x.relu().square()
    require(activation == "silu" or (activation == "swiglustep" and bool(limit)), f"the activation {activation}")
    gate, up = x.chunk(2, -1)
    if not limit:
        return F.silu(gate) * up
    gate = F.silu(gate.clamp(max=limit)) if activation == "silu" else F.silu(gate).clamp(max=limit)
    return gate * up.clamp(-limit, limit)


def routed_experts(
    experts: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    global_num_experts: int,
    expert_map: Tensor | None,
    a1q_scale: Tensor | None,
    a2_scale: Tensor | None,
    workspace13: Tensor,
    workspace2: Tensor,
    expert_tokens_meta: Any,
    apply_router_weight_on_input: bool,
) -> None:
    """The method `apply` of vLLM's experts. It needs no workspace."""
    config = experts.moe_config
    require(expert_map is None and global_num_experts == len(w1) and not expert_tokens_meta, "expert parallelism")
    require(a1q_scale is None and a2_scale is None, "quantised experts")
    require(not config.has_bias and not apply_router_weight_on_input, "experts with biases or weighted inputs")
    require(config.swiglu_alpha is None and config.swiglu_beta is None, "a SwiGLU with alpha or beta")
    total = torch.zeros_like(output, dtype=torch.float32)
    # Every expert sees every token, so that torch.compile can trace this.
    for expert in range(global_num_experts):
        inner = _activate(F.linear(hidden_states, w1[expert]), activation.value, config.swiglu_limit)
        total += F.linear(inner, w2[expert]).float() * (topk_weights * (topk_ids == expert)).sum(-1, keepdim=True)
    output.copy_(total)


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor | None = None,
    output_final_state: bool = True,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:
    """For vLLM's Triton kernels `chunk_kda` and `fused_recurrent_kda`, which are slow in the interpreter.

    `g` is the log-decay already, so they too leave `safe_gate` and `lower_bound` unread. States are [slots, heads,
    value size, key size], and with `ssm_state_indices` they change in place.
    """
    require(q.shape == k.shape == v.shape == g.shape and output_final_state, "KDA with heads of several shapes")
    require(checkpoint_state is None and checkpoint_offsets is None, "states that are saved inside a prefill")
    states = initial_state.clone() if ssm_state_indices is None else initial_state
    out = torch.zeros_like(v)
    for request, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        slot = request if ssm_state_indices is None else ssm_state_indices[request]
        for token in range(start, end):
            query, key = (_unit(x[0, token]) if use_qk_l2norm_in_kernel else x[0, token].float() for x in (q, k))
            decayed = states[slot] * g[0, token, :, None].exp()
            out[0, token], states[slot] = _delta_step(decayed, query, key, v[0, token], beta[0, token])
    return out, states
