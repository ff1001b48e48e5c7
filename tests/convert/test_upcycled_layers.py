"""The pieces of `upcycle`, on random models that transformers makes and judges."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from their_models import their_model
from transformers import AutoModelForCausalLM

from primus_hybrid import export, load_config, make_hybrid
from primus_hybrid.convert.hf.export import write_hf
from primus_hybrid.convert.source import open_source
from primus_hybrid.data.samples import Rows
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.upcycle.attention import latent_start, normed_start
from primus_hybrid.upcycle.calibration import AttentionCalibration
from primus_hybrid.upcycle.choice import highest, scored, sink_layers
from primus_hybrid.upcycle.design import Design, InferenceMemory
from primus_hybrid.upcycle.passes import Calibrator
from primus_hybrid.upcycle.probes import Probes
from primus_hybrid.upcycle.stages import TokenBudget, stages
from primus_hybrid.upcycle.standalone import StandaloneLayer, Stream, read_sublayer, single

SMALL = {"data": "builtin:pydoc", "tokenizer": "bytes", "samples": 4, "seq_length": 32}
TRANSFORMERS = ["llama", "qwen2 windows", "qwen3", "granite without Mamba2"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def lesson_of(folder, case="llama", **changes):
    """The first attention layer, on random inputs that share a direction as those of a trained model do."""
    their_model(folder, case, **changes)
    weights = open_source(folder).weights
    values = torch.randn(16, 64, 64, generator=torch.Generator().manual_seed(0))
    values[..., 0] = 12
    stream = Stream(values, (torch.arange(64) == 0).repeat(16, 1))
    return weights.model, AttentionCalibration.of(
        StandaloneLayer(single(weights.model, 0), read_sublayer(weights, 0)), stream
    )[0]


@pytest.mark.parametrize("case", TRANSFORMERS)
def test_a_layers_figures_are_those_of_transformers_with_that_layer_replaced(case, tmp_path):
    theirs, teacher = their_model(tmp_path / "teacher", case), open_source(tmp_path / "teacher").weights
    tokens = np.random.default_rng(0).integers(256, size=(6, 33))
    starts, tokenizer = np.zeros(tokens.shape, bool), load_tokenizer("bytes")
    probes = Probes.of(Rows.of_text(tokens[4:], starts[4:]), 1, tokenizer, 0)
    calibrator = Calibrator(
        teacher, Design(teacher.model), tokens[:4], starts[:4], probes, tmp_path, torch.device("cpu")
    )
    trial = calibrator.try_each_layer()
    write_hf(calibrator.hybrid([1]), tokenizer, tmp_path / "hybrid", "fp32", [])
    hybrid = AutoModelForCausalLM.from_pretrained(tmp_path / "hybrid", trust_remote_code=True)

    ids = torch.from_numpy(probes.tokens)
    assert ids[2, :16].equal(ids[2, 16:32])
    taught, own = (model(ids[:, :-1]).logits.log_softmax(-1) for model in (theirs, hybrid))
    for found, predicted in ((trial.teacher, taught), (trial.swapped[0], own)):
        losses = F.nll_loss(predicted.mT, ids[:, 1:], reduction="none")
        kl = F.kl_div(predicted[:2], taught[:2], reduction="sum", log_target=True) / 64
        expected = torch.stack([losses[:2].mean(), kl, losses[2, 16:].mean()]).tolist()
        assert dataclasses.astuple(found) == pytest.approx(expected, abs=1e-4)


def test_the_layer_that_builds_a_sink_is_found_and_distillation_leaves_it(tmp_path):
    """Its MLP answers to one token alone, and each document begins with that one."""
    theirs = their_model(tmp_path, "llama", num_hidden_layers=4)
    tokens = np.random.default_rng(0).integers(1, 256, size=(4, 33)) * (np.arange(33) > 0)
    mlp, seen = theirs.model.layers[1].mlp, []
    with mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0])):
        theirs(torch.from_numpy(tokens))
    mlp.gate_proj.weight[0] = mlp.up_proj.weight[0] = 60 * seen[0] / seen[0].square().sum()
    theirs.save_pretrained(tmp_path)
    teacher, starts = open_source(tmp_path).weights, np.zeros(tokens.shape, bool)
    probes, design = Probes.of(Rows.of_text(tokens, starts), 1, load_tokenizer("bytes"), 0), Design(teacher.model)
    trial = Calibrator(teacher, design, tokens, starts, probes, tmp_path, torch.device("cpu")).try_each_layer()
    assert sink_layers(trial.prominences) == [1]
    align, distill = (it.settings(design.student([3]), "G", [2], 1)["freeze"] for it in stages(TokenBudget(), 32))
    assert set(distill) - set(align) == {"layers.2.*"}


def test_a_teachers_mup_does_not_scale_the_recipes_rates():
    plain = load_config("quickstart", ["model=llama_tiny"]).model
    under_mup = dataclasses.replace(plain, use_mup=True, mup_base_hidden_size=32)
    assert Design(under_mup).student([0]) == Design(plain).student([0])


def test_the_lags_are_those_of_transformers_attention(tmp_path):
    theirs = their_model(tmp_path, "llama")
    theirs.set_attn_implementation("eager")
    weights, ids = open_source(tmp_path).weights, torch.randint(256, (1, 24))
    stream = Stream(weights.read("embedding")[ids], torch.arange(24)[None] == 0)
    calibration, _ = AttentionCalibration.of(
        StandaloneLayer(single(weights.model, 0), read_sublayer(weights, 0)), stream
    )
    shares = theirs(ids, output_attentions=True).attentions[0][0, :, 1:, 1:]
    by_lag = torch.stack([shares.diagonal(-lag, 1, 2).sum(-1) for lag in range(24)], 1)
    torch.testing.assert_close(calibration.lags, by_lag / by_lag.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("llama yarn by length", {"num_key_value_heads": 1}),
        ("qwen2", {"num_key_value_heads": 1}),
        ("granite without Mamba2", {"position_embedding_type": "nope", "num_key_value_heads": 2}),
    ],
)
def test_mla_of_full_rank_is_the_attention_where_one_rotated_key_can_be(case, changes, tmp_path):
    """What is left comes from the latent's norm. It holds in bf16 too, since no weight has an extreme size."""
    model, calibration = lesson_of(tmp_path, case, **changes)
    student = dataclasses.replace(
        Design(model, attention="mla").student([0, 1]), kv_lora_rank=32 * model.num_query_groups - 8
    )
    mixer = latent_start(calibration, single(student, 0))
    assert calibration.error(mixer) < 0.01
    assert all(1e-2 < tensor.square().mean().sqrt() < 1e2 for tensor in mixer.tensors.values())
    rounded = StandaloneLayer(mixer.model, {name: tensor.bfloat16().float() for name, tensor in mixer.tensors.items()})
    assert calibration.error(rounded) < 0.01


def test_a_larger_latent_is_closer(tmp_path):
    model, calibration = lesson_of(tmp_path)
    students = (Design(model, attention="mla", kv_rank=rank).student([0]) for rank in (4, 16, 40))
    small, middle, large = (calibration.error(latent_start(calibration, single(it, 0))) for it in students)
    assert 1 > small > middle > large


@pytest.mark.parametrize(("case", "most"), [("qwen3", 1e-10), ("llama yarn by length", 0.15)])
def test_qwens_form_is_exact_for_a_teacher_with_its_norms_and_else_close(case, most, tmp_path):
    model, calibration = lesson_of(tmp_path, case)
    assert calibration.error(normed_start(calibration, single(Design(model, stock=True).student([0]), 0))) < most


def test_the_layer_that_copies_is_kept_although_text_would_drop_it():
    text, copy = [0.05, 0.04, 0.01, 0.03], [0.1, -0.2, 5.0, 0.0]
    assert highest(scored([0] * 4, text, copy, copies=True), 2) == [0, 2]
    assert highest(scored([0] * 4, text, copy, copies=False), 2) == [0, 1]


@pytest.mark.parametrize(
    ("case", "options", "model_type", "architecture"),
    [
        ("qwen3", {"mixer": "gdn"}, "qwen3_5_text", "qwen35"),
        ("llama yarn by length", {"mixer": "gdn"}, "qwen3_5_text", "qwen35"),
        ("llama yarn by length", {"mixer": "mamba"}, "granitemoehybrid", "granitehybrid"),
        ("llama yarn by length", {"mixer": "kda", "attention": "mla"}, "bailing_hybrid", "bailingmoe3"),
    ],
)
def test_the_stock_forms_reach_a_class_and_llama_cpp(case, options, model_type, architecture, tmp_path):
    their_model(tmp_path / "teacher", case)
    make_hybrid(tmp_path / "teacher", tmp_path / "run", keep=1, stock=True, **options, **SMALL)
    exported = export(tmp_path / "run", tmp_path / "hf")
    assert (exported.kind, exported.verification[:8]) == (model_type, "Verified")
    assert export(tmp_path / "run", tmp_path / "model.gguf", to="gguf").kind == architecture


def test_the_cache_and_the_state_are_what_transformers_holds(tmp_path):
    their_model(tmp_path / "teacher", "qwen3")
    result = make_hybrid(tmp_path / "teacher", tmp_path / "run", keep_layers=[1], stock=True, **SMALL)
    export(tmp_path / "run", tmp_path / "hf", verify=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    recurrent, attention = model(torch.arange(10)[None], use_cache=True).past_key_values.layers
    # transformers keeps the convolution's present input too, which the next token does not read.
    state = recurrent.recurrent_states[0].numel() + recurrent.conv_states[0][..., 1:].numel()
    assert result.memory == InferenceMemory((attention.keys.numel() + attention.values.numel()) // 10, state)
    assert result.teacher_memory == InferenceMemory(2 * result.memory.cache_per_token, 0)


def test_experts_and_a_gated_partly_rotated_attention_are_taken(tmp_path):
    their_model(tmp_path / "teacher", "qwen3_next", layer_types=["full_attention"] * 2)
    result = make_hybrid(tmp_path / "teacher", tmp_path / "run", keep_layers=[0], attention="mla", **SMALL)
    assert result.pattern == "+EGE" and result.hybrid.kl < result.teacher.loss / 2
    assert export(tmp_path / "run", tmp_path / "hf").verification.startswith("Verified")


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ("qwen3_5_text", {}, "has GDN layers"),
        ("llama", {"keep": 3}, "has 2 attention layers"),
        ("llama", {"keep": 2}, "would keep their attention as it is"),
        ("llama", {"keep": 1, "keep_layers": [0]}, "Give one of them"),
        ("llama", {"keep_layers": [2]}, "numbered 0 to 1"),
        ("llama", {"keep_layers": [0, 0]}, "layer 0 twice"),
        ("llama", {"mixer": "rwkv"}, "gdn, kda, mamba"),
        ("llama", {"kv_rank": 8}, "Add --attention mla"),
        ("llama", {"attention": "mla", "kv_rank": 48}, "from 2 to 47"),
        ("llama", {"stock": True}, "Llama 3's RoPE scaling"),
        ("llama", {"stock": True, "mixer": "kda"}, "only beside --attention mla"),
        ("llama", {"tokenizer": None}, "has no tokenizer"),
        ("llama", {"seq_length": 8}, "at least 16"),
        ("llama", {"data": "missing.jsonl"}, "missing.jsonl"),
        ("qwen2", {"stock": True}, "add_qkv_bias"),
        ("qwen2 windows", {"stock": True}, "add_qkv_bias"),
        ("qwen3 windows", {"stock": True}, "attention_windows"),
        ("qwen3 windows", {"attention": "mla"}, "attention_windows, which MLA lacks"),
    ],
)
def test_what_cannot_be_built_is_refused_and_nothing_is_written(case, options, words, tmp_path):
    their_model(tmp_path / "teacher", case)
    with pytest.raises(UserError, match=words):
        make_hybrid(tmp_path / "teacher", tmp_path / "run", **SMALL | options)
    assert [path.name for path in tmp_path.iterdir()] == ["teacher"]
