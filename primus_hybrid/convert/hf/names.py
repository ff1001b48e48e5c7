"""The parts that several classes' name tables share. Each table serves export and import."""

import re

from primus_hybrid.convert.naming import Rule, Table, attention_rows, prefixed
from primus_hybrid.shapes import DeltaShape, Mamba2Shape
from primus_hybrid.shapes.attention import AttentionShape
from primus_hybrid.shapes.feed_forward import MoEShape

LAYERS = "model.layers.{}."
Rows = dict[str, str | Rule]


def modules(*names: str) -> Rows:
    """Tensors that are the weight of a module of the same name."""
    return {f"{name}.weight": name for name in names}


def conv(width: int, *names: str) -> Rule:
    return Rule(names, shape=(-1, 1, width))


def top(embedding: str = "model.embed_tokens", norm: str = "model.norm", shift: float = 0) -> Rows:
    return {
        f"{embedding}.weight": "embedding",
        f"{norm}.weight": Rule(["final_norm"], shift=shift),
        "lm_head.weight": "output",
    }


def sublayer(prefix: str, table: Table, norm: str = "input_layernorm", shift: float = 0) -> Rows:
    return {f"{norm}.weight": Rule(["norm"], shift=shift), **prefixed(prefix, table)}


def feed_forward(prefix: str, table: Table, shift: float = 0) -> Rows:
    return sublayer(prefix, table, "post_attention_layernorm", shift)


_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MLP = modules(*_PROJECTIONS)
EXPERTS = modules(*(f"experts.{{}}.{name}" for name in _PROJECTIONS))
SHARED_EXPERT = modules(*(f"shared_experts.{name}" for name in _PROJECTIONS))
LING_MOE: Rows = {"gate.weight": "router", "gate.expert_bias": "expert_bias", **EXPERTS, **SHARED_EXPERT}
MLA_INPUTS: Rows = {
    **modules("q_proj", "q_a_proj", "q_b_proj", "kv_b_proj", "g_proj"),
    "q_a_layernorm.weight": "q_a_norm",
    "kv_a_proj_with_mqa.weight": "kv_a_proj",
    "kv_a_layernorm.weight": "kv_a_norm",
}
MLA = MLA_INPUTS | modules("o_proj")
DELTA_MATRICES = modules("q_proj", "k_proj", "v_proj", "b_proj", "g_proj", "o_norm", "o_proj")


def stacked_experts(layer: MoEShape) -> Rows:
    """All experts in two tensors, as transformers holds them in memory."""

    def stack(*names: str) -> Rule:
        ours = [f"experts.{expert}.{name}" for expert in range(layer.experts) for name in names]
        return Rule(ours, shape=(layer.experts, -1, layer.expert.specs[names[0]].shape[1]))

    inputs = "experts.up_proj" if layer.squared_relu else "experts.gate_up_proj"
    return {inputs: stack(*layer.expert.inputs), "experts.down_proj": stack("down_proj")}


def delta(layer: DeltaShape) -> Rows:
    """What the KDA of Kimi and Ling, OLMo's GDN, and FLA's KDA and GDN have in common."""
    convs = {f"{name}_conv1d.weight": conv(layer.conv_width, f"{name}_conv") for name in "qkv"}
    return {**DELTA_MATRICES, **convs, **modules("a_proj"), "A_log": "A_log", "dt_bias": "dt_bias"}


def qwen_gdn(layer: DeltaShape) -> Rows:
    return {
        "in_proj_qkv.weight": Rule(["q_proj", "k_proj", "v_proj"]),
        "in_proj_z.weight": "g_proj",
        "in_proj_a.weight": "a_proj",
        "in_proj_b.weight": "b_proj",
        "conv1d.weight": conv(layer.conv_width, "q_conv", "k_conv", "v_conv"),
        "A_log": "A_log",
        "dt_bias": "dt_bias",
        "norm.weight": "o_norm",
        "out_proj.weight": "o_proj",
    }


def mamba2(layer: Mamba2Shape) -> Rows:
    return {
        "in_proj.weight": Rule(["z_proj", "x_proj", "B_proj", "C_proj", "dt_proj"]),
        "conv1d.weight": conv(layer.conv_width, "x_conv", "B_conv", "C_conv"),
        "conv1d.bias": Rule(["x_conv_bias", "B_conv_bias", "C_conv_bias"]),
        "A_log": "A_log",
        "dt_bias": "dt_bias",
        "D": "D",
        "norm.weight": "o_norm",
        "out_proj.weight": "o_proj",
    }


def attention(layer: AttentionShape) -> Rows:
    rows = attention_rows(layer.num_heads, layer.groups, layer.head_dim)
    return {
        **{f"{name}_proj.weight": Rule(["qkv_proj"], rows[name]) for name in "qkv"},
        **{f"{name}_proj.bias": Rule(["qkv_bias"], rows[name]) for name in "qkv"},
        **modules("g_proj", "q_norm", "k_norm", "o_proj"),
    }


_SYNONYMS = {
    r"\.block_sparse_moe\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.block_sparse_moe\.output_linear\.weight": ".mlp.experts.down_proj",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.layer\.": ".router.",
    r"\.attention\.dense\.": ".attention.o_proj.",
    r"\.attention_layer_norm\.": ".input_layernorm.",
    r"\.feedforward_layer_norm\.": ".post_attention_layernorm.",
    r"^backbone\.embedding\.": "model.embeddings.",
    r"^(backbone|model\.language_model)\.": "model.",
}


def plain_spelling(name: str) -> str:
    """Released files and `save_pretrained` spell a few names differently, and transformers loads both."""
    for synonym, plain in _SYNONYMS.items():
        name = re.sub(synonym, plain, name)
    return name
