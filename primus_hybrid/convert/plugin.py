"""The models that the plugin in tools/vllm_plugin refuses. It is a package of its own, so a test compares the two."""

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.engines import VLLM, WIDEST_CONVOLUTION
from primus_hybrid.convert.padding import SERVED_MLA_SIZES, MlaSizes
from primus_hybrid.shapes.attention import AttentionShape

LARGEST_SCAN_HEAD = 256
LARGEST_ATTENTION_HEAD = 512


def plugin_obstacle(model: ModelConfig) -> str:
    """A sentence with the settings that it needs. Empty if it serves the model."""
    symbols = set(model.pattern.trunk)
    has_mla_kernels = "*" not in symbols and MlaSizes.of(model) in SERVED_MLA_SIZES
    latent = 0 if has_mla_kernels else model.kv_lora_rank + model.qk_pos_emb_head_dim
    sizes = (
        ("KGM", "linear_conv_kernel_dim", model.linear_conv_kernel_dim, WIDEST_CONVOLUTION[VLLM]),
        ("KG", "linear_key_head_dim", model.linear_key_head_dim, LARGEST_SCAN_HEAD),
        ("K", "linear_value_head_dim", model.linear_value_head_dim, LARGEST_SCAN_HEAD),
        ("*", "kv_channels", AttentionShape.from_model(model).head_dim, LARGEST_ATTENTION_HEAD),
        ("+", "kv_lora_rank + qk_pos_emb_head_dim", latent, LARGEST_ATTENTION_HEAD),
    )
    needs = [f"{name} of at most {most}" for layers, name, size, most in sizes if symbols & set(layers) and size > most]
    if symbols <= {"-", "E"}:
        needs.append("hybrid_layer_pattern with a mixer")
    if model.has_layer_norms:
        needs.append("normalization=RMSNorm")
    elif model.has_linear_layer_norms and symbols & set("KG"):
        needs.append("linear_normalization=RMSNorm")
    if model.num_learned_positions:
        needs.append("num_learned_positions=null")
    return f"The plugin needs {'; '.join(needs)}." if needs else ""
