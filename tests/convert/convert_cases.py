"""Models with random weights that are large enough for any mistake to show in the logits."""

import dataclasses

import pytest
import torch

from primus_hybrid import build_model
from primus_hybrid.checkpoint import write_imported_run
from primus_hybrid.config import Config, load_config
from primus_hybrid.convert.weights import Weights
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.shapes import ModelShape

FAMILIES = {
    "kda_tiny": "bailing_hybrid",
    "gdn_tiny": "qwen3_5_text",
    "mamba_tiny": "mamba2",
    "hylo_llama_kda_tiny": "bailing_hybrid",
    "hylo_llama_gdn_tiny": "primus_hybrid",
    "hylo_llama_mamba_tiny": "primus_hybrid",
    "kimi_linear_tiny": "bailing_hybrid",
    "ling_tiny": "bailing_hybrid",
    "llama_tiny": "llama",
}
PUBLIC = {
    "qwen3_5_tiny": "qwen3_5_text",
    "qwen3_next_tiny": "qwen3_next",
    "nemotron_h_tiny": "nemotron_h",
    "olmo_hybrid_tiny": "olmo_hybrid",
    "granite_hybrid_tiny": "granitemoehybrid",
}
LLAMA3 = {"rope_type": "llama3", "rotary_scaling_factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"rotary_base": 100.0}
YARN = {
    "rope_type": "yarn",
    "rotary_scaling_factor": 8.0,
    "original_max_position_embeddings": 32,
    "max_position_embeddings": 256,
    "rotary_base": 100.0,
    "mscale": 1.3,
    "mscale_all_dim": 0.7,
}
PRIMUS = {"normalization": "LayerNorm", "num_learned_positions": 80, "mla_second_latent_norm": True}
PRIMUS |= {"mla_layernorm_epsilon": 0.1, "mamba_pre_norm": False, "mamba_layernorm_epsilon": 0.05}
LIMITS = {"moe_swiglu_limits": [0.5, 0.0, 0.8], "moe_shared_swiglu_limits": [0.0, 0.7, 0.4]}


def slow_but(cases, *quick: str) -> list:
    """The names of the cases as parameters, of which only these are in the quick tier."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in cases]


def tiny_config(preset: str, pattern: str | None = None, /, **settings) -> Config:
    config = load_config("quickstart", [f"model={preset}", "hardware=cpu"])
    if pattern:
        settings["hybrid_layer_pattern"] = pattern
    config.model = dataclasses.replace(config.model, **settings)
    return config


def random_tensors(config: Config) -> dict[str, torch.Tensor]:
    """Every branch is as large as the residual stream, and no norm, bias or decay has a neutral value."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, spec in ModelShape.from_model(config.model).tensors().items():
        noise = torch.randn(spec.shape, generator=generator)
        if len(spec.shape) == 2:
            tensors[name] = noise * spec.shape[1] ** -0.5
        else:
            centre = {"ones": 1, "dt_bias": -2}.get(spec.init, 0)
            tensors[name] = centre + noise * (0.1 if name.endswith("expert_bias") else 0.3)
    return tensors


def random_weights(config: Config) -> Weights:
    return Weights(config.model, random_tensors(config).__getitem__)


def random_ids(rows: int = 1, length: int = 70) -> torch.Tensor:
    return torch.randint(257, (rows, length), generator=torch.Generator().manual_seed(1))


def our_model(config: Config, weights: Weights):
    model = build_model(config)
    model.fill(lambda piece: weights.read(piece.name)[piece.region.slices])
    return model


def random_run(folder, config: Config, tokenizer: str | None = "bytes"):
    folder.mkdir()
    write_imported_run(folder, config, random_tensors(config).items())
    if tokenizer:
        load_tokenizer(tokenizer).save(folder / "tokenizer")
    return folder
