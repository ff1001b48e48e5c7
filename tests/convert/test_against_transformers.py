"""With the same weights, our model and transformers' give the same logits and the same gradient of every tensor."""

import pytest
import torch
import torch.nn.functional as F
from convert_cases import FAMILIES, LIMITS, YARN, our_model, random_ids, random_tensors, tiny_config
from transformers.core_model_loading import revert_weight_conversion

from primus_hybrid.convert.hf.export import hf_model, hf_tensors
from primus_hybrid.convert.hf.names import plain_spelling
from primus_hybrid.convert.weights import Weights

HYBRID, KIMI, LING, REMOTE = "hylo_llama_kda_tiny", "kimi_linear", "bailing_hybrid", "primus_hybrid"
KIMIS = {"layernorm_epsilon": 1e-5}
CASES = {
    **{preset: (model_type, preset, None, {}) for preset, model_type in FAMILIES.items()},
    "kda low-rank": (KIMI, HYBRID, "K-", KIMIS),
    "kda full-rank": (LING, "kda_tiny", "K-", {"kda_two_stage_gates": False}),
    "kda bounded": (LING, "kda_tiny", "K-", {"kda_safe_gate": True, "kda_lower_bound": -3.0}),
    "kda wide keys": (LING, HYBRID, "K-", {"linear_value_head_dim": 16, "layernorm_epsilon": 1e-3}),
    "kda wide values": (LING, "kda_tiny", "K-", {"layernorm_epsilon": 1e-3}),
    "kda grouped": (LING, "kda_tiny", "+-K-", {"linear_num_key_heads": 2, "linear_num_value_heads": 6}),
    "kda gate bias": (REMOTE, "kda_tiny", "K-", {"kda_gate_bias": True, "linear_num_key_heads": 2}),
    "gdn wide values": ("qwen3_5_text", "gdn_tiny", "G-", {"linear_value_head_dim": 24, "linear_conv_kernel_dim": 3}),
    "mamba2 with mlp": ("granitemoehybrid", "mamba_tiny", "M-M-", {"mamba_expand": 1}),
    "mamba2 with attention": ("granitemoehybrid", "llama_tiny", "M-*-", {"kv_channels": 12}),
    "mamba2 with wide attention": (REMOTE, "llama_tiny", "M-*-", {"kv_channels": 24}),
    "mla no query rank": (LING, HYBRID, "+-K-", {"q_lora_rank": None}),
    "mla gate": (LING, HYBRID, "+-K-", {"mla_output_gate": True, "mla_layernorm_epsilon": 0.1}),
    "mla yarn": (LING, HYBRID, "+-K-", YARN | {"mscale": 1.0, "mscale_all_dim": 0.0}),
    "mla yarn unequal mscales": (LING, HYBRID, "+-K-", YARN | {"beta_fast": 4.0}),
    "mla no rope": (KIMI, HYBRID, "+-K-", KIMIS | {"rope_type": "none"}),
    "mla no rope as ling": (LING, HYBRID, "+-K-", {"rope_type": "none", "mla_output_gate": True}),
    "attention yarn": ("llama", "llama_tiny", "*-", YARN),
    "attention no rope": ("llama", "llama_tiny", "*-", {"rope_type": "none"}),
    "moe limits": (LING, "ling_tiny", None, LIMITS),
    "moe without attention": (KIMI, "kimi_linear_tiny", "KE", KIMIS | {"moe_shared_expert_intermediate_size": 128}),
    "moe groups by best three": (REMOTE, "ling_tiny", None, LIMITS | {"moe_router_topk": 6}),
    "moe no shared expert": (REMOTE, "kimi_linear_tiny", "KE", {"moe_shared_expert_intermediate_size": None}),
    "unpaired sublayers": (LING, HYBRID, "-KK--+", {}),
    "every mixer with mla": (REMOTE, "kimi_linear_tiny", "K-GM+E", YARN),
    "every mixer with attention": (REMOTE, "llama_tiny", "K*GM", {"num_attention_heads": 12, "rope_type": "none"}),
}


def gradients_by_stored_name(model) -> dict[str, torch.Tensor]:
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {plain_spelling(name): tensor for name, tensor in revert_weight_conversion(model, gradients).items()}


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients(case):
    model_type, preset, pattern, settings = CASES[case]
    config = tiny_config(preset, pattern, **settings)
    tensors = random_tensors(config)
    weights = Weights(config.model, tensors.__getitem__)
    ours, theirs = our_model(config, weights), hf_model(weights)
    assert theirs.config.model_type == model_type

    ids = random_ids(rows=2)
    logits = [ours.logits(ids), theirs(ids, use_cache=False).logits]
    assert logits[0].std() > 0.5
    assert (logits[0] - logits[1]).abs().max() < 1e-4
    for found in logits:
        F.cross_entropy(found[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()

    # The export is differentiable, so their gradients flow back through it to our names.
    for tensor in tensors.values():
        tensor.requires_grad_()
    their_gradients = gradients_by_stored_name(theirs)
    sum(
        (tensor * their_gradients[plain_spelling(name)]).sum()
        for name, tensor in hf_tensors(weights).items()
        if plain_spelling(name) in their_gradients
    ).backward()
    our_gradients = ours.whole_tensors(lambda param: param.grad)
    for name, tensor in tensors.items():
        if not name.startswith("mtp.") and not name.endswith("expert_bias"):
            expected = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            assert expected.any() or ".experts." in name, name
            assert (our_gradients[name] - expected).abs().max() <= 1e-4 * expected.abs().max(), name
