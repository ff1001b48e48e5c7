"""The names that transformers' and FLA's classes have on disk. Each table serves export and import."""

import re

from primus_hybrid.convert.naming import Naming, Rule, Table, attention_rows, prefixed
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.shapes import DeltaShape, Mamba2Shape
from primus_hybrid.shapes.attention import AttentionShape


def _same(*names: str) -> dict[str, str | Rule]:
    return {f"{name}.weight": name for name in names}


def _conv(width: int, *names: str) -> Rule:
    return Rule(names, shape=(-1, 1, width))


def _top(embedding: str = "model.embed_tokens", norm: str = "model.norm", shift: float = 0) -> Table:
    return {
        f"{embedding}.weight": "embedding",
        f"{norm}.weight": Rule(["final_norm"], shift=shift),
        "lm_head.weight": "output",
    }


def _mixer(prefix: str, table: Table, norm: str = "input_layernorm", shift: float = 0) -> Table:
    return {f"{norm}.weight": Rule(["norm"], shift=shift)} | prefixed(prefix, table)


def _feed_forward(prefix: str, table: Table, shift: float = 0) -> Table:
    return _mixer(prefix, table, "post_attention_layernorm", shift)


_MLP = _same("gate_proj", "up_proj", "down_proj")
_SHARED_EXPERT = _same(*(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")))
_LING_MOE = {
    "gate.weight": "router",
    "gate.expert_bias": "expert_bias",
    **_same(*(f"experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))),
    **_SHARED_EXPERT,
}
_KIMI_MOE = {
    "gate.weight": "router",
    "gate.e_score_correction_bias": "expert_bias",
    "experts.{}.w1.weight": "experts.{}.gate_proj",
    "experts.{}.w3.weight": "experts.{}.up_proj",
    "experts.{}.w2.weight": "experts.{}.down_proj",
    **_SHARED_EXPERT,
}
_MLA_INPUTS = {
    **_same("q_proj", "q_a_proj", "q_b_proj", "kv_b_proj", "g_proj"),
    "q_a_layernorm.weight": "q_a_norm",
    "kv_a_proj_with_mqa.weight": "kv_a_proj",
    "kv_a_layernorm.weight": "kv_a_norm",
}
_MLA = _MLA_INPUTS | _same("o_proj")
_DELTA_MATRICES = _same("q_proj", "k_proj", "v_proj", "b_proj", "g_proj", "o_norm", "o_proj")


def _delta(layer: DeltaShape) -> dict[str, str | Rule]:
    """What the KDA of Kimi and Ling, and FLA's KDA and GDN, have in common."""
    convs = {f"{name}_conv1d.weight": _conv(layer.conv_width, f"{name}_conv") for name in "qkv"}
    return {**_DELTA_MATRICES, **convs, "A_log": "A_log", "dt_bias": "dt_bias"}


def _kimi_kda(layer: DeltaShape) -> Table:
    gates = _same("f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj")
    return _delta(layer) | gates | {"A_log": Rule(["A_log"], shape=(1, 1, -1, 1))}


def _fla_kda(layer: DeltaShape) -> Table:
    gates = {f"{gate}_proj.{stage}.weight": f"{gate}_{'ab'[stage]}_proj" for gate in "fg" for stage in (0, 1)}
    return _delta(layer) | gates | {"g_proj.1.bias": "g_bias"}


def _ling_kda_in_memory(layer: DeltaShape) -> Table:
    return {
        **_DELTA_MATRICES,
        "g_proj.bias": "g_bias",
        "conv1d.weight": _conv(layer.conv_width, "q_conv", "k_conv", "v_conv"),
        **prefixed("forget_gate.", {"f_proj.weight": "f_proj", "A_log": "A_log", "dt_bias": "dt_bias"}),
    }


def _qwen_gdn(layer: DeltaShape) -> Table:
    return {
        "in_proj_qkv.weight": Rule(["q_proj", "k_proj", "v_proj"]),
        "in_proj_z.weight": "g_proj",
        "in_proj_a.weight": "a_proj",
        "in_proj_b.weight": "b_proj",
        "conv1d.weight": _conv(layer.conv_width, "q_conv", "k_conv", "v_conv"),
        "A_log": "A_log",
        "dt_bias": "dt_bias",
        "norm.weight": "o_norm",
        "out_proj.weight": "o_proj",
    }


def _mamba2(layer: Mamba2Shape) -> Table:
    return {
        "in_proj.weight": Rule(["z_proj", "x_proj", "B_proj", "C_proj", "dt_proj"]),
        "conv1d.weight": _conv(layer.conv_width, "x_conv", "B_conv", "C_conv"),
        "conv1d.bias": Rule(["x_conv_bias", "B_conv_bias", "C_conv_bias"]),
        "A_log": "A_log",
        "dt_bias": "dt_bias",
        "D": "D",
        "norm.weight": "o_norm",
        "out_proj.weight": "o_proj",
    }


def _attention(layer: AttentionShape) -> dict[str, str | Rule]:
    rows = attention_rows(layer.num_heads, layer.groups, layer.head_dim)
    return {f"{name}_proj.weight": Rule(["qkv_proj"], rows[name]) for name in "qkv"} | _same("o_proj")


def _qwen_inert_attention(layer: AttentionShape) -> Table:
    """Qwen's attention has a gate and norms that ours lacks, so only one of zeros maps to it."""
    heads = {"q": 2 * layer.num_heads, "k": layer.groups, "v": layer.groups}
    return {
        **{f"{name}_proj.weight": Rule([], shape=(heads[name] * layer.head_dim, layer.hidden)) for name in "qkv"},
        **{f"{name}_norm.weight": Rule([], shape=(layer.head_dim,)) for name in "qk"},
        **_same("o_proj"),
    }


_LAYERS = "model.layers.{}."
_GRANITE_MLP: Table = {"input_linear.weight": Rule(["gate_proj", "up_proj"]), "output_linear.weight": "down_proj"}

NAMINGS = {
    "kimi_linear": Naming(
        _top(),
        _LAYERS,
        {
            "K": lambda layer: _mixer("self_attn.", _kimi_kda(layer)),
            "+": lambda _: _mixer("self_attn.", _MLA),
            "-": lambda _: _feed_forward("mlp.", _MLP),
            "E": lambda _: _feed_forward("block_sparse_moe.", _KIMI_MOE),
        },
    ),
    "bailing_hybrid": Naming(
        _top("model.word_embeddings"),
        _LAYERS,
        {
            "K": lambda layer: _mixer("attention.", _delta(layer) | _same("f_proj")),
            "+": lambda _: _mixer("attention.", _MLA_INPUTS | {"dense.weight": "o_proj"}),
            "-": lambda _: _feed_forward("mlp.", _MLP),
            "E": lambda _: _feed_forward("mlp.", _LING_MOE),
        },
        mtp=_same("enorm", "hnorm", "eh_proj") | {"final_layernorm.weight": "final_norm"},
    ),
    # Qwen's block and final norms multiply by 1 + w.
    "qwen3_5_text": Naming(
        _top(shift=-1),
        _LAYERS,
        {
            "G": lambda layer: _mixer("linear_attn.", _qwen_gdn(layer), shift=-1),
            "*": lambda layer: _mixer("self_attn.", _qwen_inert_attention(layer), shift=-1),
            "-": lambda _: _feed_forward("mlp.", _MLP, shift=-1),
        },
    ),
    "mamba2": Naming(
        _top("backbone.embeddings", "backbone.norm_f"),
        "backbone.layers.{}.",
        {"M": lambda layer: _mixer("mixer.", _mamba2(layer), "norm")},
    ),
    "granitemoehybrid": Naming(
        _top(),
        _LAYERS,
        {
            "M": lambda layer: _mixer("mamba.", _mamba2(layer)),
            "*": lambda layer: _mixer("self_attn.", _attention(layer)),
            "-": lambda _: _feed_forward("shared_mlp.", _GRANITE_MLP),
        },
    ),
    "llama": Naming(
        _top(),
        _LAYERS,
        {"*": lambda layer: _mixer("self_attn.", _attention(layer)), "-": lambda _: _feed_forward("mlp.", _MLP)},
    ),
    REMOTE_CODE: Naming(
        _top(),
        _LAYERS,
        {
            "K": lambda layer: _mixer("module.", _ling_kda_in_memory(layer), "norm"),
            "G": lambda layer: _mixer("module.", _qwen_gdn(layer), "norm"),
            "M": lambda layer: _mixer("module.", _mamba2(layer), "norm"),
            "+": lambda _: _mixer("module.", _MLA, "norm"),
            "*": lambda layer: _mixer("module.", _attention(layer), "norm"),
            "-": lambda _: _mixer("module.", _MLP, "norm"),
            "E": lambda _: _mixer("module.", _LING_MOE, "norm"),
        },
        paired=False,
    ),
}
NAMINGS["kda"] = NAMINGS["gated_deltanet"] = Naming(
    _top("model.embeddings"),
    _LAYERS,
    {
        "K": lambda layer: _mixer("attn.", _fla_kda(layer), "attn_norm"),
        "G": lambda layer: _mixer("attn.", _delta(layer) | _same("a_proj"), "attn_norm"),
        "-": lambda _: _mixer("mlp.", _MLP, "mlp_norm"),
    },
)

_SYNONYMS = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.attention\.dense\.": ".attention.o_proj.",
    r"^backbone\.embedding\.": "backbone.embeddings.",
    r"^model\.language_model\.": "model.",
}


def plain_spelling(name: str) -> str:
    """Released files and `save_pretrained` spell a few names differently, and transformers loads both."""
    for synonym, plain in _SYNONYMS.items():
        name = re.sub(synonym, plain, name)
    return name
