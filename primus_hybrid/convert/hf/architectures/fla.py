"""FLA's KDA and Gated DeltaNet, which are imported and never written."""

from collections.abc import Collection
from typing import Any

from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import Architecture, Fields, same
from primus_hybrid.convert.naming import Naming, Table
from primus_hybrid.shapes import DeltaShape

_SYMBOLS = {"kda": "K", "gated_deltanet": "G"}
_FIELDS = same("vocab_size", "hidden_size") | {
    "norm_eps": "layernorm_epsilon",
    "num_heads": "linear_num_key_heads",
    "head_dim": "linear_key_head_dim",
    "conv_size": "linear_conv_kernel_dim",
}


def _kda(layer: DeltaShape) -> Table:
    gates = {f"{gate}_proj.{stage}.weight": f"{gate}_{'ab'[stage]}_proj" for gate in "fg" for stage in (0, 1)}
    return {**names.delta(layer), **gates, "g_proj.1.bias": "g_bias"}


_NAMING = Naming(
    names.top("model.embeddings"),
    names.LAYERS,
    {
        "K": lambda layer: names.sublayer("attn.", _kda(layer), "attn_norm"),
        "G": lambda layer: names.sublayer("attn.", names.delta(layer), "attn_norm"),
        "-": lambda _: names.sublayer("mlp.", names.MLP, "mlp_norm"),
    },
)


def _read(config: Any, _: Collection[str]) -> Fields:
    symbol = _SYMBOLS[config.model_type]
    lower_bound = getattr(config, "lower_bound", None) if symbol == "K" else None
    # Without a stated width, FLA takes two thirds of hidden_ratio x hidden_size, up to a multiple of 256.
    width = config.intermediate_size or -(-int(config.hidden_size * (config.hidden_ratio or 4) * 2 / 3) // 256) * 256
    return {
        "hybrid_layer_pattern": f"{symbol}-" * config.num_hidden_layers,
        "ffn_hidden_size": width,
        "linear_num_value_heads": getattr(config, "num_v_heads", None) or config.num_heads,
        "linear_value_head_dim": int(config.head_dim * config.expand_v),
        "linear_allow_neg_eigval": getattr(config, "allow_neg_eigval", False),
        "kda_gate_bias": symbol == "K",
        **({} if lower_bound is None else {"kda_safe_gate": True, "kda_lower_bound": lower_bound}),
    }


_FIXED: dict[str, tuple] = {
    "output_gate_activation": ("silu", "swish"),
    **dict.fromkeys(["use_short_conv", "use_gate"], (True,)),
    **dict.fromkeys(["attn", "attnres_block_size"], (None,)),
}
RECORDS = tuple(Architecture(model_type, None, (_NAMING,), _FIELDS, _read, fixed=_FIXED) for model_type in _SYMBOLS)
