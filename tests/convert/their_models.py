"""Small random models that transformers' own classes make and save."""

import copy
import json

import torch

from primus_hybrid.convert.hf.configs import config_class, model_class

SIZES = {"vocab_size": 257, "hidden_size": 64, "initializer_range": 0.15}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 256}
HEADS = SIZES | {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
BLOCKS = HEADS | {"num_hidden_layers": 2, "max_position_embeddings": 128}
MIXED = BLOCKS | {"layer_types": ["linear_attention", "full_attention"]}
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 3.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 7}
GDN = MIXED | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
GDN |= {"linear_value_head_dim": 12, "rope_parameters": PLAIN}
QWEN_MOE = GDN | {"head_dim": 24, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN_MOE |= {"shared_expert_intermediate_size": 40}
NEMOTRON = HEADS | {"head_dim": 24, "mamba_num_heads": 6, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2}
NEMOTRON |= {"chunk_size": 16, "rescale_prenorm_residual": False}
NEMOTRON_MOE = NEMOTRON | {"n_routed_experts": 8, "moe_intermediate_size": 24, "routed_scaling_factor": 2.5}
NEMOTRON_MOE |= {"moe_shared_expert_intermediate_size": 40, "hybrid_override_pattern": "ME*-"}
GRANITE = MIXED | {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16, "shared_intermediate_size": 40}
GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 1.5, "attention_multiplier": 0.4}
GRANITE |= {"num_local_experts": 4, "tie_word_embeddings": True}

CLASSES = {
    "llama": ("llama", BLOCKS | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama yarn by length": ("llama", BLOCKS | {"rope_parameters": YARN | {"factor": None}}),
    "qwen2": ("qwen2", BLOCKS),
    "qwen2 windows": ("qwen2", BLOCKS | WINDOWS | {"max_window_layers": 1, "rope_parameters": YARN}),
    "qwen3": ("qwen3", BLOCKS | {"head_dim": 24, "rms_norm_eps": 1e-2}),
    "qwen3 windows": (
        "qwen3",
        BLOCKS | WINDOWS | {"head_dim": 24, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen3_5_text": ("qwen3_5_text", GDN | {"head_dim": 24, "tie_word_embeddings": True}),
    "qwen3_5_text yarn": (
        "qwen3_5_text",
        GDN | {"head_dim": 32, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {k: v for k, v in QWEN_MOE.items() if k != "intermediate_size"}),
    "qwen3_next": ("qwen3_next", QWEN_MOE),
    "qwen3_next partly dense": ("qwen3_next", QWEN_MOE | {"decoder_sparse_step": 2, "norm_topk_prob": False}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M*-", "tie_word_embeddings": True}),
    "nemotron_h experts": ("nemotron_h", NEMOTRON_MOE | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}),
    "nemotron_h latent": ("nemotron_h", NEMOTRON_MOE | {"moe_latent_size": 32}),
    "olmo_hybrid": ("olmo_hybrid", GDN | {"rms_norm_eps": 1e-3}),
    "olmo_hybrid without rope": (
        "olmo_hybrid",
        GDN | {"rope_parameters": PLAIN | {"rope_theta": None}, "linear_allow_neg_eigval": False},
    ),
    "granite": ("granitemoehybrid", GRANITE),
    "granite without a shared MLP": ("granitemoehybrid", GRANITE | {"shared_intermediate_size": 0}),
    "granite without Mamba2": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0},
    ),
}
MAMBA2 = SIZES | {"num_hidden_layers": 2, "num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 1}


def their_model(folder, case: str, **changes):
    """No norm, bias or decay keeps its starting value, and no router is indifferent."""
    model_type, fields = (CLASSES | {"mamba2": ("mamba2", MAMBA2 | {"chunk_size": 16})})[case]
    torch.manual_seed(0)
    model = model_class(model_type)(config_class(model_type)(**copy.deepcopy(fields | changes))).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):  # Slow enough for the state to matter.
            tensor.normal_(-1, 0.5)
        elif tensor.ndim == 1 or not tensor.any():
            tensor += 0.2 * torch.randn(tensor.shape)
    model.save_pretrained(folder)
    return model


def edit_config(folder, *dropped: str, **changes) -> None:
    fields = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: fields[key] for key in fields if key not in dropped}))
