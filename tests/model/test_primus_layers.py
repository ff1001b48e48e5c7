"""LayerNorm, two latent norms, Mamba2 without a pre-norm and learned positions, against other people's code."""

import dataclasses
import json
import sys

import numpy as np
import pytest
import torch
import transformers
from layout_runs import PRIMUS
from support import ROOT, cli, on_ranks, train
from torch import nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from primus_hybrid import build_model, load_config
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.requests import Prompt, Request
from primus_hybrid.kernels import Documents
from primus_hybrid.planning.passes import layer_passes
from primus_hybrid.shapes import ModelShape
from primus_hybrid.upcycle.design import require_a_transformer

sys.path.append(str(ROOT / "tests/convert"))
from convert_cases import our_model, random_ids, random_run, random_weights, tiny_config

LAYER_NORM, TWO_NORMS = {"normalization": "LayerNorm"}, {"mla_second_latent_norm": True}
SMALL = {"hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 2, "layernorm_epsilon": 0.05}


def built(preset, pattern, **settings):
    config = tiny_config(preset, pattern, **SMALL | settings)
    weights = random_weights(config)
    return our_model(config, weights), weights.read


def layer_norm(read, name, eps):
    norm = nn.LayerNorm(len(read(name)), eps)
    norm.load_state_dict({"weight": read(name), "bias": read(f"{name}_bias")})
    return norm


@torch.no_grad()
def test_a_transformer_with_layer_norms_is_stablelm():
    heads = {"num_query_groups": 1, "kv_channels": 16, "rotary_base": 10000.0, "rotary_percent": 0.25}
    model, read = built("llama_tiny", "*-", **LAYER_NORM, **heads)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.StableLmConfig(vocab_size=257, num_hidden_layers=1, **sizes)
    theirs = transformers.StableLmForCausalLM(config)
    block, attention = theirs.model.layers[0], theirs.model.layers[0].self_attn
    theirs.model.embed_tokens.weight.data = theirs.lm_head.weight.data = read("embedding")
    block.input_layernorm = layer_norm(read, "layers.0.norm", 0.05)
    block.post_attention_layernorm = layer_norm(read, "layers.1.norm", 0.05)
    theirs.model.norm = layer_norm(read, "final_norm", 0.05)
    for name, rows in zip("qkv", read("layers.0.qkv_proj").split([32, 16, 16]), strict=True):
        getattr(attention, f"{name}_proj").weight.data = rows
    attention.o_proj.weight.data = read("layers.0.o_proj")
    block.mlp.load_state_dict({f"{name}_proj.weight": read(f"layers.1.{name}_proj") for name in ("gate", "up", "down")})
    ids = random_ids(2, 20)
    torch.testing.assert_close(model.logits(ids), theirs(ids).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("isolates", [True, False])
@torch.no_grad()
def test_learned_positions_are_gpt2s_and_count_from_an_isolated_documents_start(isolates):
    model, read = built("llama_tiny", "-", **LAYER_NORM, num_learned_positions=20)
    model.config.data.reset_at_documents = isolates
    model.chunks[0].decoder.layers[0].multiplier = 0
    config = transformers.GPT2Config(vocab_size=257, n_positions=20, n_embd=32, n_layer=0, n_head=1)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.transformer.wte.weight.data = read("embedding")
    theirs.transformer.wpe.weight.data = read("position_embedding")
    theirs.transformer.ln_f = layer_norm(read, "final_norm", 0.05)
    ids, starts = random_ids(2, 20), (torch.arange(20) == 7).expand(2, -1)
    texts = ids.split([7, 13], 1) if isolates else [ids]
    expected = torch.cat([theirs(text, use_cache=False).logits for text in texts], 1)
    torch.testing.assert_close(model.logits(ids, starts), expected, atol=1e-5, rtol=0)


@torch.no_grad()
def test_each_latent_passes_its_a_norm_and_then_its_b_norm():
    sizes = {"q_lora_rank": 24, "kv_lora_rank": 16, "v_head_dim": 8}
    settings = {"qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "rope_type": "none", "mla_layernorm_epsilon": 0.2}
    model, read = built("gdn_tiny", "+", **LAYER_NORM, **TWO_NORMS, **sizes, **settings)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
    config = transformers.DeepseekV3Config(hidden_size=32, **sizes, **heads, attn_implementation="sdpa")
    theirs = DeepseekV3Attention(config, 0)
    for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"):
        getattr(theirs, name).weight.data = read("layers.0." + name.removesuffix("_with_mqa"))
    for latent in ("q", "kv"):
        norms = [layer_norm(read, f"layers.0.{latent}_{stage}_norm", 0.2) for stage in "ab"]
        setattr(theirs, f"{latent}_a_layernorm", nn.Sequential(*norms))
    x = torch.randn(1, 20, 32, generator=torch.Generator().manual_seed(0))
    expected = theirs(x, position_embeddings=(torch.ones(1, 20, 4), torch.zeros(1, 20, 4)), attention_mask=None)[0]
    found = model.chunks[0].decoder.layers[0].layer(x.transpose(0, 1), Documents.whole_rows(1, 20, x.device))
    torch.testing.assert_close(found.transpose(0, 1), expected, atol=1e-5, rtol=0)


def test_a_layer_norm_in_bf16_sums_its_gradients_over_many_tokens_exactly():
    from primus_hybrid.layers.norms import normalise

    generator = torch.Generator().manual_seed(0)
    x, d_out = (torch.randn(16384, 16, generator=generator).add(0.3).bfloat16() for _ in range(2))
    wide, narrow = nn.LayerNorm(16), nn.LayerNorm(16).bfloat16()
    wide(x.float()).backward(d_out.float())
    normalise(None, x, narrow.weight, narrow.bias, narrow.eps).backward(d_out)
    for ours, right in zip(narrow.parameters(), wide.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, right.grad.bfloat16())


UNUSED_NORM = 2 * 2048
"""Primus keeps a LayerNorm that nothing reads in each KDA mixer of these sizes."""
AS_BUILT = [
    ("kda_1B", LAYER_NORM | {"kda_gate_bias": True}, 1_175_288_064 - 16 * UNUSED_NORM),
    ("mamba_370M", LAYER_NORM | {"num_learned_positions": 2048, "vocab_size": 50304}, 370_510_336),
    ("gdn_1B", LAYER_NORM, 1_203_509_760),
    ("hylo_llama_kda_1B", LAYER_NORM | TWO_NORMS | {"kda_gate_bias": True}, 1_432_009_088 - 12 * UNUSED_NORM),
    ("hylo_llama_mamba_300M", {"mamba_pre_norm": False}, 356_724_736),
    ("hylo_llama_mamba_1B", LAYER_NORM | TWO_NORMS, 1_286_971_520),
    ("hylo_llama_mamba_3B", TWO_NORMS, 3_377_323_240),
    ("hylo_llama_mamba_8B", TWO_NORMS | {"ffn_hidden_size": 14436}, 7_899_013_888),
]


@pytest.mark.parametrize(("preset", "settings", "count"), AS_BUILT, ids=[case[0] for case in AS_BUILT])
def test_the_parameters_are_as_many_as_primus_builds(preset, settings, count):
    model = dataclasses.replace(tiny_config(preset).model, **{"vocab_size": 128256} | settings)
    assert ModelShape.from_model(model).parameters() == count


def one_update_without_gradients():
    from primus_hybrid.model.optimizer import Optimizer

    model = build_model(load_config("quickstart", [*PRIMUS, "seq_length=64", "optimizer=muon", "weight_decay=0.5"]))
    initial, optimizer = model.whole_tensors(), Optimizer(model)
    optimizer.fill(lambda part: torch.ones(part.region.shape))
    optimizer.zero_grad()
    optimizer.update(0.1, float(optimizer.grad_norm()))
    states = {part.name: set(state) for part, _, state in optimizer.local_states()}
    return initial, model.whole_tensors(), states


def test_biases_start_at_zero_and_do_not_decay_and_positions_are_trained_as_the_embedding_is():
    initial, updated, states = on_ranks(1, one_update_without_gradients)[0]
    biases = [name for name in initial if name.endswith("norm_bias")]
    kinds = {name.rpartition(".")[2].removesuffix("norm_bias") for name in biases}
    assert kinds == {"", "final_", "o_", "q_", "k_", "q_a_", "q_b_", "kv_a_", "kv_b_"}
    for name in biases:
        assert not initial[name].any() and (updated[name] == 1).all(), name
    assert updated["position_embedding"].unique() == updated["embedding"].unique() < 1
    assert states["position_embedding"] == states["embedding"] != states["layers.0.q_proj"]


def test_the_backward_pass_reaches_back_to_whatever_is_trained():
    def backward(frozen):
        words = [*PRIMUS, "hybrid_layer_pattern=M--", f"freeze=[embedding,layers.0.*,{frozen}]"]
        return [passes.backward for passes in layer_passes(load_config("quickstart", words))]

    assert backward("layers.1.*") == [True, True, True]
    assert backward("position_embedding,layers.1.*") == [False, False, True]
    assert backward("position_embedding,layers.1.*_proj,layers.1.norm") == [False, True, True]


def test_texts_fill_the_table_of_positions_and_go_no_further():
    from primus_hybrid.evaluation.decoder import Decoder
    from primus_hybrid.evaluation.scorer import Scorer

    model, _ = built("gdn_tiny", "G-", num_learned_positions=10)
    scorer, ids = Scorer.for_length(model, 10), random_ids(1, 12)
    with torch.no_grad():
        expected = model.logits(ids[:, :10])[0].log_softmax(-1).gather(1, ids[0, 1:11, None])[:, 0]
    # The micro-batch is filled up with more tokens than there are positions.
    (answer,) = scorer([Request(ids[0, :11].numpy(), 10)])
    np.testing.assert_allclose(answer.logprobs, expected, atol=1e-5)
    decoder = Decoder(scorer, load_tokenizer("bytes"))
    assert len(decoder([Prompt([1, 2, 3], 7)])[0]) == 7
    for too_long in (
        lambda: scorer([Request(ids[0].numpy(), 1)]),
        lambda: decoder([Prompt([1, 2, 3], 8)]),
        lambda: model.logits(ids[:, :11]),
        lambda: Scorer.for_length(model, 11),
    ):
        with pytest.raises(UserError, match="needs 11 positions, but the model has num_learned_positions=10"):
            too_long()


@pytest.mark.parametrize("settings", [LAYER_NORM, {"num_learned_positions": 64}], ids=str)
def test_upcycling_refuses_what_its_calibration_would_miss(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        require_a_transformer(tiny_config("llama_tiny", **settings).model, "teacher")


@pytest.mark.slow
def test_the_commands_keep_within_the_learned_positions(tmp_path):
    train(tmp_path / "long", "num_learned_positions=31").refused("seq_length=32", "num_learned_positions=31")
    with_mtp = train(tmp_path / "mtp", "num_learned_positions=32", "hybrid_layer_pattern=G-/-")
    with_mtp.refused("num_learned_positions=null", "hybrid_layer_pattern")
    run = random_run(tmp_path / "run", tiny_config("gdn_tiny", "G-", **SMALL, num_learned_positions=16))
    assert "loss" in cli("eval", run, "--text", "a short text", "--json").ok.out
    cli("eval", run, "--text", "a text that is longer than the table").refused("num_learned_positions=16")
    cli("generate", run, "--prompt", "ten tokens", "--max-new-tokens", 7).refused("num_learned_positions=16")
    cli("convert", run, "--to", "gguf", "--out", tmp_path / "it.gguf").refused("num_learned_positions=null")
    assert "trust_remote_code" in cli("convert", run, "--to", "hf", "--out", tmp_path / "hf").ok.out
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert config["max_position_embeddings"] == config["settings"]["max_position_embeddings"] == 16
    assert load_tokenizer(str(tmp_path / "hf")).settings["model_max_length"] == 16
