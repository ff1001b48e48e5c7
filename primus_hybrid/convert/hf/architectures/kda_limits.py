"""What vLLM and SGLang need of Kimi Linear and Ling, beyond what transformers does."""

import math

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.engines import SERVERS, SGLANG, Limit, attention_interval
from primus_hybrid.convert.padding import SERVED_MLA_SIZES, MlaSizes
from primus_hybrid.convert.rewrites import TRANSFORMERS_LATENT_EPSILON


def _epsilon(engines: tuple[str, ...], epsilon: str) -> Limit:
    """These engines give KDA's output norm this epsilon whatever the config says. Padding a head lowers the model's."""
    return Limit(
        engines,
        lambda model: math.isclose(model.layernorm_epsilon, float(epsilon)),
        f"layernorm_epsilon={epsilon}, with linear_key_head_dim equal to linear_value_head_dim",
    )


def _is_in_whole_groups(model: ModelConfig) -> bool:
    return bool(attention_interval(model)) and model.pattern.trunk[-2] == "+"


def _has_one_shared_expert(model: ModelConfig) -> bool:
    return "E" not in model.pattern.trunk or model.moe_shared_expert_intermediate_size == model.moe_ffn_hidden_size


def _keeps_the_latent_epsilon(model: ModelConfig) -> bool:
    """The servers give MLA's latent norms `rms_norm_eps`, and the weights are scaled for transformers' 1e-6.

    The gap may be as large as in Kimi's release, where that is 1e-5.
    """
    in_servers = model.mla_layernorm_epsilon * model.layernorm_epsilon / TRANSFORMERS_LATENT_EPSILON
    return abs(in_servers - model.mla_layernorm_epsilon) < 1e-5


_LATENT_EPSILON = Limit(
    SERVERS, _keeps_the_latent_epsilon, "mla_layernorm_epsilon=1e-6, with layernorm_epsilon=1e-5 or less"
)
_MLA_SIZES = Limit(
    SERVERS,
    lambda model: MlaSizes.of(model) in SERVED_MLA_SIZES,
    "MLA of sizes such as kv_lora_rank=512 qk_head_dim=128 qk_pos_emb_head_dim=64 v_head_dim=128",
    is_silent=False,
)
_DENSE_FIRST = Limit(
    SERVERS,
    lambda model: "E-" not in model.pattern.trunk[1::2],
    "an E after every mixer from the first E on, in hybrid_layer_pattern",
)

KIMI_LIMITS = (_epsilon(SERVERS, "1e-5"), _MLA_SIZES, _DENSE_FIRST, _LATENT_EPSILON)
LING_LIMITS = (
    _MLA_SIZES,
    _DENSE_FIRST,
    Limit(SERVERS, _is_in_whole_groups, "MLA at the end of equal groups in hybrid_layer_pattern, as in K-K-K-+-"),
    Limit(
        SERVERS,
        lambda model: model.num_attention_heads == model.linear_num_value_heads,
        "num_attention_heads equal to linear_num_value_heads",
    ),
    _LATENT_EPSILON,
    _epsilon((SGLANG,), "1e-6"),
    Limit(
        (SGLANG,),
        lambda model: model.v_head_dim == model.linear_value_head_dim,
        "KDA's values as wide as MLA's: linear_key_head_dim=128 linear_value_head_dim=128",
    ),
    Limit((SGLANG,), _has_one_shared_expert, "moe_shared_expert_intermediate_size equal to moe_ffn_hidden_size"),
    Limit((SGLANG,), lambda model: model.rope_type != "llama3", "rope_type=yarn in place of llama3"),
)
