"""The model that a checkpoint of Primus's holds. Its tensors decide, and its saved arguments tell what they cannot."""

from typing import Any

from primus_hybrid.errors import UserError
from primus_hybrid.primus_format.names import EMBEDDING, OUTPUT, POSITIONS, sublayers
from primus_hybrid.primus_format.state import Weights

Args = dict[str, Any]

MAMBA_EPSILON = 1e-5
"""Megatron fixes that of Mamba2's gated norm."""
_HEAD_SIZES = {
    "KG": ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "M": ("mamba_state_dim", "mamba_num_groups"),
    "+": ("num_attention_heads", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rotary_base"),
}
"""What the shapes leave open, by the sublayers that need it."""
_YARN = ("rotary_scaling_factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale")
_OTHER_MATHS: dict[str, dict[str, Any]] = {
    "KGM+-": {
        "layernorm_zero_centered_gamma": False,
        "apply_residual_connection_post_layernorm": False,
        "use_mup": False,
    },
    "-": {"swiglu": True, "glu_linear_offset": 0, "activation_func_clamp_value": None},
    "+": {
        "rotary_interleaved": False,
        "rotary_percent": 1,
        "rotary_seq_len_interpolation_factor": None,
        "softmax_type": "vanilla",
        "window_size": None,
        "qk_l2_norm": False,
    },
}
"""Any other value gives these sublayers another function with the same tensors."""


def _refuse_other_maths(args: Args, pattern: str) -> None:
    for symbols, usual in _OTHER_MATHS.items():
        if set(symbols).isdisjoint(pattern):
            continue
        for name in usual:
            if args.get(name) not in (None, usual[name]):
                raise UserError(f"The checkpoint was trained with {name}={args[name]}, which no model here computes.")
    if args.get("num_layers") not in (None, len(pattern)):
        raise UserError(f"The checkpoint has the tensors of {len(pattern)} of its {args['num_layers']} sublayers.")


def _has_pre_norm(layer: Weights) -> bool:
    return "norm.weight" in layer or "mixer.in_proj.layer_norm_weight" in layer


def _delta_rule(layer: Weights) -> Args:
    return {"linear_normalization": "LayerNorm" if "mixer.out_norm.bias" in layer else "RMSNorm"}


def _mamba(layer: Weights) -> Args:
    (hidden, inner), heads = layer["mixer.out_proj.weight"].shape, layer["mixer.D"].size
    return {
        **({"mamba_num_heads": heads} if inner % hidden else {"mamba_expand": inner // hidden}),
        "mamba_head_dim": inner // heads,
        "mamba_pre_norm": _has_pre_norm(layer),
        "mamba_layernorm_epsilon": MAMBA_EPSILON,
    }


def _positions(args: Args) -> Args:
    """Megatron's MLA has YaRN unless it is told otherwise, and with a factor of 1 that is plain RoPE."""
    if args.get("rotary_scaling_factor") in (None, 1):
        return {}
    if args.get("rope_type") in (None, "yarn"):
        return {"rope_type": "yarn"} | {name: args.get(name) for name in (*_YARN, "mscale_all_dim")}
    if args.get("mscale_all_dim"):
        raise UserError("The checkpoint has plain RoPE with YaRN's mscale_all_dim, which no model here computes.")
    return {}


def _mla(layer: Weights, args: Args) -> Args:
    query_latent = layer.get("self_attention.linear_q_down_proj.weight")
    norms = ("self_attention.kv_layernorm.weight", "self_attention.linear_kv_up_proj.layer_norm_weight")
    return _positions(args) | {
        "q_lora_rank": query_latent.shape[0] if query_latent else None,
        "mla_second_latent_norm": all(name in layer for name in norms),
        "mla_layernorm_epsilon": args["layernorm_epsilon"],
    }


def _settings(weights: Weights, args: Args) -> Args:
    layers = sublayers(weights)
    pattern = "".join(symbol for symbol, _ in layers)
    _refuse_other_maths(args, pattern)
    rows, hidden = weights[EMBEDDING].shape
    settings = {
        "hybrid_layer_pattern": pattern,
        "hidden_size": hidden,
        "vocab_size": rows,  # With Megatron's padding, which takes part in its softmax.
        "untie_embeddings_and_output_weights": OUTPUT in weights,
        "num_learned_positions": weights[POSITIONS].shape[0] if POSITIONS in weights else None,
        "normalization": "LayerNorm" if "decoder.final_norm.bias" in weights else "RMSNorm",
        "layernorm_epsilon": args["layernorm_epsilon"],
        "init_method": "primus",
    }
    settings |= {name: args.get(name) for name in ("init_method_std", "max_position_embeddings")}
    for symbols, names in _HEAD_SIZES.items():
        if set(symbols) & set(pattern):
            settings |= {name: args[name] for name in names}
    # The first sublayer of each kind decides. Another that differs from it is refused by its tensor's name.
    for symbol, layer in dict(reversed(layers)).items():
        if symbol in "KGM":
            settings["linear_conv_kernel_dim"] = layer["mixer.conv1d.weight"].shape[-1]
            settings |= _mamba(layer) if symbol == "M" else _delta_rule(layer)
        if symbol == "K":
            settings["kda_gate_bias"] = "mixer.g_b_proj.bias" in layer
        if symbol == "+":
            settings |= _mla(layer, args)
        if symbol == "-":
            settings["ffn_hidden_size"] = layer["mlp.linear_fc2.weight"].shape[1]
    if settings.get("linear_normalization") == settings["normalization"]:
        del settings["linear_normalization"]
    return settings


def model_settings(weights: Weights, args: Args) -> Args:
    """By their bare names. None stands for our default."""
    try:
        return _settings(weights, args)
    except KeyError as error:
        raise UserError(f"The checkpoint lacks {error.args[0]}, so its model is not known.") from None
