"""The tensor names of llama.cpp's architectures."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.naming import Naming, Rule, Table, attention_rows, gated_attention_rules, interleaved_rows
from primus_hybrid.shapes import GDNShape, KDAShape, Mamba2Shape
from primus_hybrid.shapes.attention import AttentionShape, MLAShape

if TYPE_CHECKING:
    from torch import Tensor


def _weights(**names: str | Rule) -> dict[str, str | Rule]:
    return {f"{theirs}.weight": ours for theirs, ours in names.items()}


def _exp(tensor: "Tensor") -> "Tensor":
    return tensor.exp()


def _negative_exp(tensor: "Tensor") -> "Tensor":
    return -tensor.exp()


def _kda(layer: KDAShape) -> Table:
    conv = (1, -1, 1, layer.conv_width)
    gates = {"ssm_f_a": "f_proj", "ssm_g_a": "g_proj"}
    if layer.low_rank:
        gates = {f"ssm_{name}": f"{name}_proj" for name in ("f_a", "f_b", "g_a", "g_b")}
    return {
        **_weights(attn_norm="norm", ssm_beta="b_proj", ssm_norm="o_norm", attn_output="o_proj", **gates),
        **{f"attn_{name}.weight": f"{name}_proj" for name in "qkv"},
        **{f"ssm_conv1d_{name}.weight": Rule([f"{name}_conv"], shape=conv) for name in "qkv"},
        "ssm_dt.bias": "dt_bias",
        # Under the bounded decay the rate sits inside a sigmoid and keeps its sign.
        "ssm_a": Rule(["A_log"], shape=(-1, 1), finish=_exp if layer.lower_bound else _negative_exp),
    }


def _mla(layer: MLAShape) -> Table:
    by_head = (layer.num_heads, -1, layer.kv_rank)
    return _weights(
        attn_norm="norm",
        attn_q="q_proj",
        attn_q_a="q_a_proj",
        attn_q_a_norm="q_a_norm",
        attn_q_b="q_b_proj",
        attn_kv_a_mqa="kv_a_proj",
        attn_kv_a_norm="kv_a_norm",
        attn_k_b=Rule(["kv_b_proj"], shape=by_head, finish=lambda heads: heads[:, : layer.nope_dim].mT),
        attn_v_b=Rule(["kv_b_proj"], shape=by_head, finish=lambda heads: heads[:, layer.nope_dim :]),
        attn_gate="g_proj",
        attn_output="o_proj",
    )


def _gdn(layer: GDNShape) -> Table:
    """llama.cpp orders value heads by (repeat, key head), where we have (key head, repeat)."""

    def order(width: int) -> list[int]:
        rows = np.arange(layer.value_heads * width).reshape(layer.key_heads, -1, width)
        return rows.swapaxes(0, 1).flatten().tolist()

    heads, values = order(1), order(layer.value_dim)
    qkv = [*range(2 * layer.keys), *(2 * layer.keys + row for row in values)]
    return {
        **_weights(
            attn_norm="norm",
            attn_qkv=Rule(["q_proj", "k_proj", "v_proj"], qkv),
            attn_gate=Rule(["g_proj"], values),
            ssm_alpha=Rule(["a_proj"], heads),
            ssm_beta=Rule(["b_proj"], heads),
            ssm_conv1d=Rule(["q_conv", "k_conv", "v_conv"], qkv),
            ssm_norm="o_norm",
            ssm_out=Rule(["o_proj"], values, axis=1),
        ),
        "ssm_dt.bias": Rule(["dt_bias"], heads),
        "ssm_a": Rule(["A_log"], heads, finish=_negative_exp),
    }


def _mamba2(layer: Mamba2Shape) -> Table:
    return {
        **_weights(
            attn_norm="norm",
            ssm_in=Rule(["z_proj", "x_proj", "B_proj", "C_proj", "dt_proj"]),
            ssm_conv1d=Rule(["x_conv", "B_conv", "C_conv"]),
            ssm_norm=Rule(["o_norm"], shape=(layer.groups, -1)),
            ssm_out="o_proj",
        ),
        "ssm_conv1d.bias": Rule(["x_conv_bias", "B_conv_bias", "C_conv_bias"]),
        "ssm_dt.bias": "dt_bias",
        "ssm_a": Rule(["A_log"], shape=(-1, 1), finish=_negative_exp),
        "ssm_d": Rule(["D"], shape=(-1, 1)),
    }


def _gdn_by_key_head(layer: GDNShape) -> Table:
    heads = layer.value_heads
    return {
        **_weights(
            attn_norm="norm",
            attn_qkv=Rule(["q_proj", "k_proj", "v_proj"]),
            attn_gate="g_proj",
            ssm_ba=Rule(["b_proj", "a_proj"], interleaved_rows(layer.key_heads, heads, heads)),
            ssm_conv1d=Rule(["q_conv", "k_conv", "v_conv"]),
            ssm_norm="o_norm",
            ssm_out="o_proj",
        ),
        "ssm_dt.bias": "dt_bias",
        "ssm_a": Rule(["A_log"], finish=_negative_exp),
    }


_AROUND_ATTENTION = _weights(attn_norm="norm", attn_q_norm="q_norm", attn_k_norm="k_norm", attn_output="o_proj")


def _attention(layer: AttentionShape, adjacent_pairs: bool = False) -> Table:
    """We rotate channel i with i + head_dim / 2, and some architectures rotate neighbours."""
    rows = attention_rows(layer.num_heads, layer.groups, layer.head_dim)
    if adjacent_pairs:
        for name in "qk":
            rows[name] = np.reshape(rows[name], (-1, 2, layer.head_dim // 2)).swapaxes(1, 2).flatten().tolist()
    fused = {"weight": "qkv_proj", "bias": "qkv_bias"}
    return _AROUND_ATTENTION | {
        f"attn_{name}.{kind}": Rule([ours], rows[name]) for name in "qkv" for kind, ours in fused.items()
    }


def _gated_attention(layer: AttentionShape) -> Table:
    return _AROUND_ATTENTION | {f"attn_{name}.weight": rule for name, rule in gated_attention_rules(layer).items()}


def rope_divisors(model: ModelConfig) -> dict[str, Rule]:
    """Llama 3's scaling, as what each frequency is divided by."""
    if model.rope_type != "llama3":
        return {}
    from primus_hybrid.layers.rope import frequencies  # It loads torch.

    channels = AttentionShape.from_model(model).head_dim
    plain = dataclasses.replace(model, rope_type="rope")
    divisors = [a / b for a, b in zip(frequencies(plain, channels), frequencies(model, channels), strict=True)]
    return {"rope_freqs.weight": Rule([], shape=(len(divisors),), finish=lambda zeros: zeros.new_tensor(divisors))}


_TOP = _weights(token_embd="embedding", output_norm="final_norm", output="output")
_MLP = _weights(ffn_gate="gate_proj", ffn_up="up_proj", ffn_down="down_proj")
# A name that ends in /N is expert N's part of one stacked tensor.
_MOE = {
    **_weights(ffn_gate_inp="router", ffn_latent_down="latent_down_proj", ffn_latent_up="latent_up_proj"),
    "ffn_gate_inp_shexp.weight": Rule(["shared_gate"], shape=(-1,)),
    "exp_probs_b.bias": "expert_bias",
    **{f"ffn_{name}_exps.weight/{{}}": f"experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp.weight": f"shared_experts.{name}_proj" for name in ("gate", "up", "down")},
}
_MTP = {f"nextn.{name}.weight": name for name in ("eh_proj", "enorm", "hnorm")} | _weights(
    layer_output_norm="final_norm"
)


def _naming(mixers: dict[str, Callable[[Any], Table]], norm: str = "ffn_norm", paired: bool = True) -> Naming:
    """`norm` is the name of a feed-forward layer's norm."""
    own: Table = {f"{norm}.weight": "norm"}
    feed_forwards = {"-": lambda _: {**own, **_MLP}, "E": lambda _: {**own, **_MOE}}
    return Naming(_TOP, "blk.{}.", {**mixers, **feed_forwards}, paired, _MTP)


STANDARD = _naming({"K": _kda, "M": _mamba2, "+": _mla, "*": lambda layer: _attention(layer, adjacent_pairs=True)})
QWEN = _naming({"*": _attention})
QWEN_3_5 = _naming({"G": _gdn, "*": _gated_attention}, "post_attention_norm")
QWEN_NEXT = _naming({"G": _gdn_by_key_head, "*": _gated_attention}, "post_attention_norm")
NEMOTRON = _naming({"M": _mamba2, "*": _attention}, "attn_norm", paired=False)
