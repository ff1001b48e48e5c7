"""The modeling file that an export ships: against our engine, and under the usual tools for fine-tuning."""

import dataclasses
import json

import pytest
import torch
from convert_cases import LLAMA3, PRIMUS, YARN, our_model, random_ids, random_weights, slow_but, tiny_config
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.models.mamba2 import modeling_mamba2

from primus_hybrid.convert.hf.export import hf_model, write_hf
from primus_hybrid.convert.hf.forms import choose_form
from primus_hybrid.convert.hf.modeling_primus_hybrid import PrimusHybridForCausalLM
from primus_hybrid.convert.hf.reader import read_hf
from primus_hybrid.convert.targets import reachable_targets

SMALL = {"hidden_size": 32, "ffn_hidden_size": 48, "kv_channels": 16, "num_query_groups": 2}
SMALL |= {"mamba_head_dim": 8, "moe_ffn_hidden_size": 16, "num_experts": 4}
SOFTMAX = {"moe_router_score_function": "softmax", "moe_shared_expert_intermediate_size": 24}
# No class of transformers has MLA beside GDN or Mamba2, so each of these needs the file.
CASES = {
    "gated attention": (
        "G-*-+E",
        {"add_qkv_bias": True, "qk_layernorm": True, "attention_output_gate": True, "rotary_percent": 0.25}
        | {"layernorm_zero_centered_gamma": True, "moe_shared_expert_gate": True, "rotary_base": 100.0, **SOFTMAX},
    ),
    "post-norm": (
        "*-G-*E-+",
        {"post_norm_attention_blocks": True, "qk_layernorm": True, "qk_layernorm_across_heads": True}
        | {"linear_allow_neg_eigval": True, "linear_layernorm_epsilon": 1e-2, "rope_type": "none"},
    ),
    "multipliers": (
        "M*E+-",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0, "attention_multiplier": 0.4}
        | {"moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 1.5, **SOFTMAX, **YARN}
        | {"rotary_percent": 0.5},
    ),
    "latent experts": (
        "ME+-*",
        {"squared_relu": True, "moe_latent_size": 16, "moe_shared_expert_intermediate_size": 24}
        | {"mamba_num_heads": 6, "mamba_num_groups": 2, **LLAMA3},
    ),
    "windows": ("G*-*+*K", {"attention_windows": [5, 0, 12], "linear_layernorm_epsilon": 1e-2}),
    "narrow KDA values": (
        "K*-ME",
        {"linear_value_head_dim": 8, "layernorm_epsilon": 0.1, "linear_layernorm_epsilon": 1e-2}
        | {"post_norm_attention_blocks": True, "qk_layernorm": True},
    ),
    "grouped KDA keys": (
        "K-KM",
        {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "kda_gate_bias": True, "linear_allow_neg_eigval": True},
    ),
    "full KDA gates": (
        "KG+K",
        {"kda_two_stage_gates": False, "kda_safe_gate": True, "kda_lower_bound": -2.0, "kda_gate_bias": True}
        | {"linear_conv_kernel_dim": 3, "mla_output_gate": True, "mla_layernorm_epsilon": 0.1},
    ),
    "one window": ("*GM*", {"attention_windows": [7]}),
    "Primus's layers": ("KM+-G*", PRIMUS | {"qk_layernorm": True, "embedding_multiplier": 2.0}),
    "learned positions without attention": ("MG", PRIMUS | {"linear_allow_neg_eigval": True}),
    "two RMSNorms on one latent": (
        "M+",
        {"mla_second_latent_norm": True, "q_lora_rank": None, "mla_output_gate": True, "mla_layernorm_epsilon": 0.1},
    ),
}


def case(name):
    pattern, settings = CASES[name]
    config = tiny_config("gdn_tiny", pattern, **SMALL | settings)
    return config, random_weights(config)


@pytest.mark.parametrize("name", slow_but(CASES, "post-norm", "grouped KDA keys", "Primus's layers"))
@torch.no_grad()
def test_each_option_gives_the_engines_logits_with_and_without_a_cache(name):
    config, weights = case(name)
    model, ids = hf_model(weights), random_ids(2, 40)
    assert isinstance(model, PrimusHybridForCausalLM)
    expected = our_model(config, weights).logits(ids)
    torch.testing.assert_close(model(ids, use_cache=False).logits, expected, atol=1e-4, rtol=0)
    parts, cache = [], None
    for part in ids.split([3, 1, 1, 15, 1, 17, 1, 1], 1):
        output = model(part, cache=cache, use_cache=True)
        parts, cache = [*parts, output.logits], output.cache
    torch.testing.assert_close(torch.cat(parts, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_a_padded_batch_generates_through_windows_what_the_engine_predicts(attention):
    config, weights = case("windows")
    model, ids = hf_model(weights), random_ids(2, 9)
    model.config._attn_implementation = attention
    model = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.generate(ids, attention_mask=mask, max_new_tokens=16, **options)
    engine = our_model(config, weights)
    for row, padding in enumerate((0, 4)):
        expected = engine.logits(output.sequences[row, None, padding:-1])[0, -16:]
        torch.testing.assert_close(torch.stack(output.logits, 1)[row], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_learned_positions_pass_over_padding_and_end_with_their_table():
    config, weights = case("learned positions without attention")
    model, ids = hf_model(weights), random_ids(2, 9)
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.generate(ids, attention_mask=mask, max_new_tokens=5, **options)
    expected = our_model(config, weights).logits(output.sequences[1:, 4:-1])[0]
    torch.testing.assert_close(torch.stack(output.logits, 1)[1], expected[-5:], atol=1e-4, rtol=0)
    torch.testing.assert_close(model(ids, attention_mask=mask).logits[1, 4:], expected[:5], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="num_learned_positions=80"):
        model(random_ids(1, 81))


@pytest.mark.slow
@torch.no_grad()
def test_primus_layers_come_back_from_their_folder(tmp_path):
    (config, weights), ids = case("Primus's layers"), random_ids()
    write_hf(weights, None, tmp_path / "hf", "fp32", native=True)
    expected, back = our_model(config, weights).logits(ids), read_hf(tmp_path / "hf")
    config.model = back.model
    torch.testing.assert_close(our_model(config, back).logits(ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("preset", ["kda_tiny", "hylo_llama_kda_tiny", "kimi_linear_tiny", "ling_tiny"])
def test_kda_with_a_doubled_beta_goes_to_no_stock_class_and_no_gguf(preset):
    model = tiny_config(preset, linear_allow_neg_eigval=True).model
    obstacles = reachable_targets(model)
    assert choose_form(model).model_type == "primus_hybrid" and obstacles["hf"] is None
    assert "linear_allow_neg_eigval=false" in obstacles["gguf"]


@pytest.mark.slow
@torch.no_grad()
def test_kda_takes_back_the_tokens_that_assisted_generation_rejects():
    model, ids = hf_model(case("grouped KDA keys")[1]), random_ids(1, 6).repeat(1, 3)
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    plain, assisted = model.generate(ids, **options), model.generate(ids, prompt_lookup_num_tokens=3, **options)
    torch.testing.assert_close(torch.stack(assisted.logits), torch.stack(plain.logits), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    config = tiny_config("gdn_tiny", "G-*EM+-K", **SMALL | CASES["gated attention"][1])
    config.model = dataclasses.replace(config.model, untie_embeddings_and_output_weights=True, attention_windows=[9])
    folder = tmp_path_factory.mktemp("modeling") / "hf"
    assert write_hf(random_weights(config), None, folder, "fp32") == "primus_hybrid"
    return folder


def load(folder, auto=AutoModelForCausalLM, **options):
    model, report = auto.from_pretrained(folder, trust_remote_code=True, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@pytest.mark.slow
@torch.no_grad()
def test_auto_model_gives_the_hidden_states(exported):
    whole, base, ids = load(exported), load(exported, AutoModel), random_ids(2, 20)
    output, states = whole(ids, output_hidden_states=True), base(ids, output_hidden_states=True)
    assert len(output.hidden_states) == whole.config.num_hidden_layers + 1 == 6
    torch.testing.assert_close(states.hidden_states, output.hidden_states)
    torch.testing.assert_close(whole.lm_head(states.last_hidden_state), output.logits)
    torch.testing.assert_close(output.hidden_states[0], whole.get_input_embeddings()(ids))
    seen = []
    whole.model.layers[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert whole(ids).hidden_states is None
    torch.testing.assert_close(output.hidden_states[1], seen[0])
    torch.testing.assert_close(whole(ids, return_dict=False)[0], output.logits)


@pytest.mark.slow
@pytest.mark.parametrize("auto", [AutoModel, AutoModelForCausalLM])
def test_zero_centred_norms_stay_exact_in_bf16(exported, auto):
    exact, rounded = load(exported, auto), load(exported, auto, dtype=torch.bfloat16)
    for name in ("norm", "layers.0.norm", "layers.2.module.q_norm", "layers.2.module.k_norm"):
        assert torch.equal(*(model.base_model.get_submodule(name).weight for model in (exact, rounded)))
    assert rounded(random_ids(1, 8))[0].dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients_and_keeps_less(exported, reentrant):
    def gradients(model):
        kept, ids = [], random_ids(2, 20)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = model.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}, sum(kept)

    (expected, all_kept), model = gradients(load(exported)), load(exported)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found, kept = gradients(model)
    assert all(gradient is not None for gradient in expected.values())
    torch.testing.assert_close(found, expected)
    assert kept < all_kept / 10


def fine_tune(model, folder):
    """The losses on the training rows before and after."""
    rows = [{"input_ids": ids, "labels": ids} for ids in random_ids(4, 12)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    arguments = TrainingArguments(folder, max_steps=4, learning_rate=1e-2, logging_steps=1, use_cpu=True, **options)
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    assert trainer.predict(rows).predictions.shape == (4, 12, 257)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(before, abs=1e-3)
    trainer.save_model(folder / "tuned")
    return before, trainer.evaluate()["eval_loss"]


@pytest.mark.slow
def test_trainer_fine_tunes_and_saves_a_folder_that_loads(exported, tmp_path):
    model, ids = load(exported), random_ids(4, 12)
    before, after = fine_tune(model, tmp_path)
    assert after < before - 1
    assert load(tmp_path / "tuned")(ids, labels=ids).loss.item() == pytest.approx(after, abs=1e-4)
    assert "AutoModel" in json.loads((tmp_path / "tuned/config.json").read_text())["auto_map"]
    assert hf_model(read_hf(tmp_path / "tuned"))(ids, labels=ids).loss.item() == pytest.approx(after, abs=1e-4)


@pytest.mark.slow
def test_lora_reaches_every_linear_and_merges(exported, tmp_path, monkeypatch):
    import peft

    def fused(*args, **kwargs):
        raise AssertionError("This kernel would pass over the adapter of out_proj.")

    monkeypatch.setattr(modeling_mamba2, "mamba2_split_conv1d_scan_combined", fused)
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model, ids = peft.get_peft_model(load(exported), adapters), random_ids(4, 12)
    before, after = fine_tune(model, tmp_path)
    assert after < before - 0.3
    moved = [weight.any() for name, weight in model.named_parameters() if "lora_B" in name]
    assert len(moved) > 30 and all(moved)
    loaded = peft.PeftModel.from_pretrained(load(exported), tmp_path / "tuned")
    assert loaded.generate(input_ids=ids, max_new_tokens=2).shape == (4, 14)
    assert loaded.merge_and_unload()(ids, labels=ids).loss.item() == pytest.approx(after, abs=1e-3)
