"""A model that transformers made comes in with its logits and gradients, and goes back to its class."""

import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from convert_cases import our_model, random_ids, slow_but, tiny_config
from their_models import CLASSES, their_model

from primus_hybrid.config import load_config
from primus_hybrid.convert.conversion import convert
from primus_hybrid.convert.hf.configs import config_class, model_class
from primus_hybrid.convert.hf.reader import read_hf
from primus_hybrid.shapes import ModelShape

STEP = 1e4
"""So long that rounding does not show in the difference of two sets of weights."""
IDS = random_ids(2, 40)


def backward(logits: torch.Tensor) -> None:
    F.cross_entropy(logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()).backward()


@pytest.mark.parametrize("case", slow_but(CLASSES, "qwen3_next", "nemotron_h latent", "qwen3 windows"))
def test_logits_and_gradients_survive_import_and_logits_export(tmp_path, case):
    theirs = their_model(tmp_path / "theirs", case)
    weights = read_hf(tmp_path / "theirs")
    in_fp32 = tiny_config("llama_tiny")
    in_fp32.model = dataclasses.replace(weights.model, moe_aux_loss_coeff=0.0)  # Theirs is off unless asked for.
    ours = our_model(in_fp32, weights)
    expected, found = theirs(IDS, use_cache=False).logits, ours.logits(IDS)
    assert expected.std() > 0.5 and (found - expected).abs().max() < 1e-4
    backward(expected)
    backward(found)
    assert ModelShape.from_model(weights.model).parameters() == theirs.num_parameters()

    # Their gradient reaches our names as the difference that it makes to an import.
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0 if parameter.grad is None else STEP * parameter.grad
    theirs.save_pretrained(tmp_path / "stepped")
    stepped = read_hf(tmp_path / "stepped")
    gradients = ours.whole_tensors(lambda param: param.grad)
    for name, spec in ModelShape.from_model(weights.model).tensors().items():
        if spec.trained:
            gradient = (stepped.read(name) - weights.read(name)) / STEP
            assert gradient.any() or ".experts." in name, name
            assert (gradients[name] - gradient).abs().max() <= 1e-4 * gradient.abs().max(), name

    assert convert(tmp_path / "theirs", "checkpoint", tmp_path / "run", tokenizer="bytes").max_logit_difference < 1e-4
    assert convert(tmp_path / "run", "hf", tmp_path / "back", dtype="fp32").max_logit_difference < 1e-4
    back = type(theirs).from_pretrained(tmp_path / "back")
    assert json.loads((tmp_path / "back/config.json").read_text())["model_type"] == theirs.config.model_type
    assert (back(IDS).logits - expected).abs().max() < 1e-4
    assert back.num_parameters() == theirs.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "qwen3_next", "nemotron_h latent", "olmo_hybrid", "granite"])
def test_tensors_may_be_stored_as_transformers_holds_them_in_memory(tmp_path, case):
    theirs = their_model(tmp_path / "usual", case)
    theirs.save_pretrained(tmp_path / "as held", save_original_format=False)
    usual, as_held = read_hf(tmp_path / "usual"), read_hf(tmp_path / "as held")
    for name in ModelShape.from_model(usual.model).tensors():
        assert torch.equal(usual.read(name), as_held.read(name)), name


@pytest.mark.slow
@pytest.mark.parametrize("case, prefix", [("qwen3_5_text", "Qwen3_5"), ("qwen3_5_moe_text", "Qwen3_5Moe")])
def test_qwens_text_model_comes_out_of_its_vision_model(tmp_path, case, prefix):
    text = their_model(tmp_path / "text", case, tie_word_embeddings=False)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    wrapper = getattr(transformers, f"{prefix}ForConditionalGeneration")
    config = wrapper.config_class(text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=True)
    whole = wrapper(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")

    result = convert(tmp_path / "whole", "hf", tmp_path / "back")
    seeing = sum(parameter.numel() for parameter in whole.model.visual.parameters())
    assert f"The tensors of the vision model (model.visual.*) are left out: {seeing:,} values." in result.notes
    assert any("vision_config" in note for note in result.notes)
    back = model_class(case).from_pretrained(tmp_path / "back")
    assert result.kind == case and back.num_parameters() == whole.num_parameters() - seeing
    assert (back(IDS).logits - whole(IDS).logits).abs().max() < 1e-4


def stack(pattern: str, **kinds: str) -> list[str]:
    meanings = {"*": "full_attention", "M": "linear_attention", "-": kinds.get("mlp")}
    return [meanings[symbol] for symbol in pattern if meanings.get(symbol)]


@pytest.mark.parametrize(
    "preset, model_type, changes",
    [
        ("qwen3_5_9B", "qwen3_5_text", lambda _: {}),
        ("qwen3_next_80B", "qwen3_next", lambda _: {}),
        ("olmo_hybrid_7B", "olmo_hybrid", lambda _: {}),
        ("nemotron_h_8B", "nemotron_h", lambda pattern: {"layers_block_type": stack(pattern, mlp="mlp")}),
        ("hybrid_moe_39B", "granitemoehybrid", lambda pattern: {"layer_types": stack(pattern)}),
    ],
)
def test_a_full_size_preset_has_the_parameters_of_its_classes_defaults(preset, model_type, changes):
    model = load_config("quickstart", [f"model={preset}", "mock_data=true"]).model
    with torch.device("meta"):
        theirs = model_class(model_type)(config_class(model_type)(**changes(model.pattern.trunk)))
    assert ModelShape.from_model(model).parameters() == theirs.num_parameters()
