"""Mamba2 without MLPs. FLA's folders and state-spaces' own are read as this class."""

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import SCAN_CHUNK, Architecture, Fields, same
from primus_hybrid.convert.naming import Naming

_NAMING = Naming(
    names.top("backbone.embeddings", "backbone.norm_f"),
    "backbone.layers.{}.",
    {"M": lambda layer: names.sublayer("mixer.", names.mamba2(layer), "norm")},
)
_FIELDS = same("vocab_size", "hidden_size") | {
    "layer_norm_epsilon": "layernorm_epsilon",
    "head_dim": "mamba_head_dim",
    "state_size": "mamba_state_dim",
    "n_groups": "mamba_num_groups",
    "conv_kernel": "linear_conv_kernel_dim",
}


def _write(model: ModelConfig) -> Fields:
    return {
        "expand": model.mamba_width // model.hidden_size,
        "num_heads": model.mamba_width // model.mamba_head_dim,
        "num_hidden_layers": len(model.pattern.trunk),
        "chunk_size": SCAN_CHUNK,
    }


RECORDS = (
    Architecture(
        "mamba2",
        ("Mamba2Config", "Mamba2ForCausalLM"),
        (_NAMING,),
        _FIELDS,
        lambda config, _: {"hybrid_layer_pattern": "M" * config.num_hidden_layers, "mamba_expand": config.expand},
        _write,
        spellings=("num_heads",),
    ),
)
