"""An import uses, names or refuses everything in a folder, whichever program wrote it and wherever it lies."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from convert_cases import random_ids, random_run, tiny_config
from safetensors.torch import load_file, save_file
from support import messages_of
from their_models import LLAMA3, edit_config, their_model

from primus_hybrid import load_model
from primus_hybrid.convert.conversion import convert
from primus_hybrid.convert.hf.export import hf_model
from primus_hybrid.convert.hf.reader import read_hf
from primus_hybrid.errors import UserError

IDS = random_ids(length=20)


def add_tensors(folder, **tensors):
    file = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(stored | tensors, file, metadata={"format": "pt"})


def gap(folder, theirs):
    return (hf_model(read_hf(folder))(IDS, use_cache=False).logits - theirs(IDS, use_cache=False).logits).abs().max()


def test_what_is_left_out_is_named_also_without_the_check(tmp_path):
    their_model(folder := tmp_path / "theirs", "llama")
    rope = LLAMA3 | {"finetuned": True}
    edit_config(folder, attention_dropout=0.1, a_key_of_another_program=3, rope_parameters=rope)
    add_tensors(folder, **{"mtp.fc.weight": torch.ones(2, 3), "model.rotary_emb.inv_freq": torch.ones(8)})
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    notes = " ".join(convert(folder, "checkpoint", tmp_path / "run", verify=False).notes)
    for named in ("a_key_of_another_program", "attention_dropout", "(mtp.*) are left out: 6", "inv_freq", "consolid"):
        assert named in notes
    assert "rope_parameters.finetuned" in notes
    assert not any(used in notes for used in ("rope_theta", "hidden_size", "rms_norm_eps", "hidden_act"))


@pytest.mark.parametrize("differs", [True, False])
def test_a_stored_head_is_tied_only_where_transformers_ties_it(tmp_path, differs):
    theirs = their_model(tmp_path, "llama")
    add_tensors(tmp_path, **{"lm_head.weight": theirs.lm_head.weight.detach() * (1 + differs)})
    weights, notes = read_hf(tmp_path), messages_of(read_hf, tmp_path)
    assert weights.model.untie_embeddings_and_output_weights == differs == any("lm_head" in note for note in notes)
    assert gap(tmp_path, type(theirs).from_pretrained(tmp_path)) < 1e-4


def test_a_single_file_wins_over_stale_shards_as_in_transformers(tmp_path):
    theirs = their_model(tmp_path / "new", "llama")
    their_model(tmp_path / "old", "llama", initializer_range=0.1).save_pretrained(tmp_path, max_shard_size="100KB")
    shutil.copy(tmp_path / "new/model.safetensors", tmp_path)
    assert gap(tmp_path, theirs) < 1e-4 and gap(tmp_path, type(theirs).from_pretrained(tmp_path)) < 1e-4
    assert any("model-00001" in note for note in messages_of(read_hf, tmp_path))


@pytest.mark.parametrize(
    "case, changes, cause",
    [
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"num_hidden_layers": 1}, r"model\.layers\.1\..* has no counterpart"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"model_type": "llama"}, r"k_proj\.bias has no counterpart"),
        ("qwen3 windows", {"use_sliding_window": False}, "no sliding_window"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act='gelu'"),
        ("nemotron_h", {"mamba_dt_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron_h latent", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("mamba2", {"norm_eps": 1e-3}, "norm_eps=0.001 and transformers' layer_norm_epsilon"),
    ],
)
def test_a_setting_that_we_cannot_follow_is_refused(tmp_path, case, changes, cause):
    their_model(tmp_path, case)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=cause):
        read_hf(tmp_path)


def test_tensors_that_we_cannot_follow_are_refused(tmp_path):
    their_model(tmp_path, "llama")
    for damage, cause in [
        ({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, "Quantised"),
        ({"model.language_model.norm.weight": torch.ones(64)}, "one tensor twice"),
    ]:
        add_tensors(tmp_path, **damage)
        with pytest.raises(UserError, match=cause):
            read_hf(tmp_path).read("final_norm")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="PEFT adapter"):
        read_hf(tmp_path)


@pytest.mark.slow
def test_flas_mamba2_keeps_its_epsilon_and_its_stored_weights(tmp_path):
    from fla.models import Mamba2Config

    theirs = their_model(folder := tmp_path / "theirs", "mamba2", layer_norm_epsilon=0.01)
    sizes = {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 2, "head_dim": 16, "state_size": 8}
    Mamba2Config(**sizes, norm_eps=0.01, rescale_prenorm_residual=True).save_pretrained(folder)
    assert convert(folder, "checkpoint", tmp_path / "run").max_logit_difference < 1e-4
    assert (load_model(tmp_path / "run", cpu=True).logits(IDS) - theirs(IDS, use_cache=False).logits).abs().max() < 1e-4
    for name, value in {"norm_before_gate": True, "dt_limit": (0.0, 0.1), "rmsnorm": False, "D_has_hdim": True}.items():
        Mamba2Config(**sizes, **{name: value}).save_pretrained(folder)
        with pytest.raises(UserError, match=f"{name}="):
            read_hf(folder)


def test_state_spaces_own_format_is_imported(tmp_path):
    theirs = their_model(tmp_path / "theirs", "mamba2", vocab_size=272, tie_word_embeddings=True)
    (folder := tmp_path / "native").mkdir()
    tensors = {name.replace("embeddings", "embedding"): tensor for name, tensor in theirs.state_dict().items()}
    torch.save(tensors, folder / "pytorch_model.bin")
    layer = {"layer": "Mamba2", "headdim": 16, "d_state": 8}
    config = {"d_model": 64, "n_layer": 2, "vocab_size": 257, "pad_vocab_size_multiple": 16, "ssm_cfg": layer}
    (folder / "config.json").write_text(json.dumps(config | {"d_intermediate": 0, "attn_layer_idx": []}))
    assert convert(folder, "checkpoint", tmp_path / "run").max_logit_difference < 1e-4
    assert gap(folder, theirs) < 1e-4
    for change, cause in [
        ({"ssm_cfg": {}}, "layer='Mamba1'"),
        ({"ssm_cfg": layer | {"norm_before_gate": True}}, "norm_before_gate"),
        ({"attn_layer_idx": [1]}, "attn_layer_idx"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=cause):
            read_hf(folder)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors | {"function": json.dumps}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="runs no code"):
        read_hf(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that is served as `someone/model`, and the cache that its files arrive in."""
    served, cache = tmp_path / "served", tmp_path / "models--someone--model/snapshots/0123abc"
    cache.mkdir(parents=True)

    def one_file(name, file, revision=None):
        if name != "someone/model" or not (served / file).exists():
            raise FileNotFoundError(f"404 for {name}/{file}")
        return shutil.copy(served / file, cache)

    def snapshot(name, **_):
        one_file(name, "config.json")
        return cache

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", one_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.chdir(tmp_path)
    return served, cache


def test_a_hub_name_is_a_source(tmp_path, hub):
    served, _ = hub
    theirs = their_model(tmp_path / "whole", "qwen2")
    theirs.save_pretrained(served, max_shard_size="100KB")
    result = convert("someone/model", "hf", "back")
    assert result.source == "someone/model" and gap(tmp_path / "back", theirs) < 1e-4
    assert "someone--model" in (tmp_path / "back/README.md").read_text()
    with pytest.raises(UserError, match="no checkpoint here, and cannot be had from the Hugging Face Hub: 404"):
        convert("someone/other", "hf", "other")
    (tmp_path / "someone").mkdir()
    with pytest.raises(UserError, match=r"holds no checkpoint\. Give the folder"):
        convert("someone/model", "hf", "other")


def test_a_class_that_we_lack_is_refused_before_its_weights_come(hub):
    served, cache = hub
    their_model(served, "llama")
    edit_config(served, model_type="falcon_h1")
    with pytest.raises(UserError, match="of type falcon_h1"):
        convert("someone/model", "hf", "back")
    assert [path.name for path in cache.iterdir()] == ["config.json"]


def exported_config(tmp_path, preset, pattern=None, **settings):
    convert(random_run(tmp_path / "run", tiny_config(preset, pattern, **settings)), "hf", tmp_path / "hf", verify=False)
    return json.loads((tmp_path / "hf/config.json").read_text())


def test_kimis_layers_can_be_found_by_linear_attn_config_alone(tmp_path):
    assert exported_config(tmp_path, "kimi_linear_tiny", "K-+EKE", layernorm_epsilon=1e-5)["linear_attn_config"]
    model = read_hf(tmp_path / "hf").model
    edit_config(tmp_path / "hf", "layer_types", "linear_head_dim", "linear_num_heads", "linear_conv_kernel_dim")
    assert read_hf(tmp_path / "hf").model == model


@pytest.mark.parametrize(
    "pattern, name", [("K-+EKE+E", "BailingMoeV3ForCausalLM"), ("K-+EKEK-", "BailingHybridForCausalLM")]
)
def test_ling_has_its_released_name_only_where_the_released_keys_describe_it(tmp_path, pattern, name):
    assert exported_config(tmp_path, "ling_tiny", pattern)["architectures"] == [name]
    if "V3" in name:
        model = read_hf(tmp_path / "hf").model
        edit_config(tmp_path / "hf", "layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads")
        assert read_hf(tmp_path / "hf").model == model
