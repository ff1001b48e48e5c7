"""`convert --to hf --native` keeps a model's size, and what earlier versions wrote still imports."""

import dataclasses
import math

import pytest
import torch
from convert_cases import our_model, random_ids, random_weights, slow_but, tiny_config
from safetensors.torch import load_file
from support import ROOT

from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.hf.configs import hf_config
from primus_hybrid.convert.hf.export import hf_model, write_hf
from primus_hybrid.convert.hf.modeling_primus_hybrid import PrimusHybridForCausalLM
from primus_hybrid.convert.hf.reader import load_hf_model, read_hf
from primus_hybrid.convert.weights import Weights
from primus_hybrid.shapes import ModelShape

PRESETS = sorted(path.stem for path in (ROOT / "primus_hybrid/presets/model").glob("*.yaml"))
EARLIER_EXPORT = ROOT / "tests/fixtures/hf_export_0_1"
"""Written by version 0.1.0, which padded KDA's heads and multiplied its gates out, with the logits that it gave."""


def exported_shapes(model):
    record = ARCHITECTURES["primus_hybrid"]
    fitted = record.fit(Weights.shapes_only(model))
    return fitted.model, {name: rule.make(fitted).shape for name, rule in record.namings[0].rules(fitted.model).items()}


@pytest.mark.parametrize("preset", slow_but(PRESETS, "hylo_llama_kda_1B"))
def test_the_files_and_the_class_hold_exactly_the_trained_values(preset):
    model = tiny_config(preset).model
    # tiny_config gives a preset the vocabulary of its data.
    model = dataclasses.replace(model, vocab_size=128256)
    trained = {
        name: spec for name, spec in ModelShape.from_model(model).tensors().items() if not name.startswith("mtp")
    }
    fitted, stored = exported_shapes(model)
    assert sum(map(math.prod, stored.values())) == sum(math.prod(spec.shape) for spec in trained.values())
    with torch.device("meta"):
        held = PrimusHybridForCausalLM(hf_config(fitted, "primus_hybrid")).state_dict()
    if not model.untie_embeddings_and_output_weights:
        del held["lm_head.weight"]
    assert {name: tensor.shape for name, tensor in held.items()} == stored
    if preset == "hylo_llama_kda_1B":
        assert round(sum(map(math.prod, stored.values())) / 1e6) == 1432


@pytest.mark.parametrize("preset", slow_but([name for name in PRESETS if name.endswith("_tiny")]))
@torch.no_grad()
def test_a_tiny_preset_keeps_its_logits_and_comes_back_as_it_was(preset, tmp_path):
    config, ids = tiny_config(preset), random_ids()
    weights = random_weights(config)
    assert write_hf(weights, None, tmp_path / "hf", "fp32", native=True) == "primus_hybrid"
    expected = our_model(config, weights).logits(ids)
    torch.testing.assert_close(load_hf_model(tmp_path / "hf")(ids).logits, expected, atol=1e-4, rtol=0)
    back = read_hf(tmp_path / "hf")
    assert back.model.pattern.trunk == config.model.pattern.trunk
    for name in ModelShape.from_model(back.model).tensors():
        assert torch.equal(back.read(name), weights.read(name)), name


@torch.no_grad()
def test_an_export_of_the_first_release_gives_the_logits_that_it_gave():
    recorded = load_file(EARLIER_EXPORT / "logits.safetensors")
    weights, config = read_hf(EARLIER_EXPORT / "hf"), tiny_config("gdn_tiny")
    config.model = weights.model
    for logits in (
        our_model(config, weights).logits(recorded["ids"]),
        hf_model(weights, native=True)(recorded["ids"]).logits,
        load_hf_model(EARLIER_EXPORT / "hf")(recorded["ids"]).logits,
    ):
        torch.testing.assert_close(logits, recorded["logits"], atol=1e-4, rtol=0)
