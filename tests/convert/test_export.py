"""What `convert --to hf` and `generate` promise besides the logits."""

import json

import pytest
import torch
from convert_cases import FAMILIES, PUBLIC, random_ids, random_run, random_weights, slow_but, tiny_config
from safetensors.torch import load_file
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import tokenization_auto

from primus_hybrid import generate, load_model
from primus_hybrid.config import load_config
from primus_hybrid.config.catalog import preset_names
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.convert.conversion import convert
from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.hf.configs import hf_config, model_class
from primus_hybrid.convert.hf.export import hf_model, hf_tensors, write_hf
from primus_hybrid.convert.hf.forms import Form, choose_form
from primus_hybrid.convert.hf.names import plain_spelling
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.convert.weights import Weights
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import RunError, UserError


@pytest.fixture
def run(tmp_path):
    return random_run(tmp_path / "run", tiny_config("hylo_llama_kda_tiny", "+-K-"))


FULL_SIZE = [name for name in preset_names("model") if not name.endswith("_tiny")]


@pytest.mark.parametrize("preset", slow_but(FULL_SIZE, *set(FULL_SIZE) - {"qwen3_next_80B"}))
def test_full_size_presets_have_the_names_and_shapes_of_their_class(preset):
    weights = Weights.shapes_only(load_config("quickstart", [f"model={preset}", "mock_data=true"]).model)
    form = choose_form(weights.model)
    model_type = form.model_type
    assert (model_type == REMOTE_CODE) == preset.startswith(("hylo_llama_gdn", "hylo_llama_mamba"))
    config = hf_config(form.model, model_type)
    with torch.device("meta"):
        model = model_class(model_type)(config)
    theirs = revert_weight_conversion(model, model.state_dict())
    if config.tie_word_embeddings:
        del theirs["lm_head.weight"]
    ours = hf_tensors(weights)
    mtp = [name for name in ours if model_type == "bailing_hybrid" and f"layers.{config.num_hidden_layers}." in name]
    assert bool(mtp) == (preset == "ling_3_flash")
    shapes = {plain_spelling(name): tensor.shape for name, tensor in ours.items() if name not in mtp}
    their_shapes = {plain_spelling(name): tensor.shape for name, tensor in theirs.items()}
    if model_type == "olmo_hybrid":  # transformers joins three convolutions as it loads, and saves equal thirds.
        for both in (shapes, their_shapes):
            both["convolved"] = sum(both.pop(name)[0] for name in list(both) if "conv1d" in name)
    assert shapes == their_shapes


@pytest.mark.parametrize("preset", slow_but(FAMILIES | PUBLIC, *FAMILIES))
def test_a_bf16_export_keeps_decays_and_biases_in_fp32(tmp_path, preset):
    result = convert(random_run(tmp_path / "run", tiny_config(preset)), "hf", tmp_path / "hf", dtype="bf16")
    assert result.max_logit_difference > 0
    tensors = load_file(tmp_path / "hf/model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("A_log", "bias", ".D", "norm.weight")):
            assert tensor.dtype == torch.float32, name
        elif "proj" in name or "embed" in name:
            assert tensor.dtype == torch.bfloat16, name
    model = model_class(result.kind).from_pretrained(tmp_path / "hf")
    assert model.dtype == torch.bfloat16 and model(random_ids(length=8)).logits.isfinite().all()


def test_shards_stay_under_their_limit_and_load(tmp_path):
    weights = random_weights(tiny_config("gdn_tiny"))
    write_hf(weights, None, tmp_path / "hf", "fp32", shard_bytes=10**6)
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())
    sizes = [sum(t.nbytes for t in load_file(file).values()) for file in (tmp_path / "hf").glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) <= 10**6 and sum(sizes) == index["metadata"]["total_size"]
    loaded = model_class("qwen3_5_text").from_pretrained(tmp_path / "hf")
    assert torch.allclose(loaded(random_ids()).logits, hf_model(weights)(random_ids()).logits, atol=1e-5)


def test_the_shipped_modeling_file_ignores_left_padding():
    model, ids = hf_model(random_weights(tiny_config("hylo_llama_gdn_tiny", "+-G-M"))), random_ids(2, 12)
    mask = torch.ones_like(ids)
    mask[0, :5] = 0
    together = model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False)
    alone = model.generate(ids[:1, 5:], max_new_tokens=6, do_sample=False)
    assert torch.equal(together[0, 5:], alone[0])


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_mismatch_is_a_failure_and_leaves_nothing(tmp_path, run, monkeypatch, dtype):
    def fit_with_a_wrong_sign(form, weights, fit=Form.fit):
        return fit(form, weights).edited(lambda _, name, read: -read(name) if name == "A_log" else read(name))

    monkeypatch.setattr(Form, "fit", fit_with_a_wrong_sign)
    with pytest.raises(RunError, match="does not match"):
        convert(run, "hf", tmp_path / "hf", dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_verification_is_skipped_aloud_when_memory_is_short(tmp_path, run, monkeypatch):
    monkeypatch.setattr("primus_hybrid.convert.verify.BYTES_PER_PARAMETER", 10**9)
    result = convert(run, "hf", tmp_path / "hf")
    assert result.max_logit_difference is None and "GiB of free memory" in result.verification


@pytest.mark.parametrize("to", ["hf", "checkpoint"])
def test_overwrite_replaces_only_what_we_wrote(tmp_path, run, to):
    convert(run, to, out := tmp_path / "out", verify=False)
    (mine := out / "notes/scores.csv").parent.mkdir()
    mine.write_text("mine")
    with pytest.raises(UserError, match=r"notes/scores\.csv"):
        convert(run, to, out, verify=False, overwrite=True)
    assert mine.read_text() == "mine"
    mine.unlink()
    convert(run, to, out, verify=False, overwrite=True)
    (out / ".primus-hybrid.json").unlink()
    with pytest.raises(UserError, match="not an earlier result"):
        convert(run, to, out, verify=False, overwrite=True)


def test_another_programs_model_is_never_replaced(tmp_path, run):
    (out := tmp_path / "theirs").mkdir()
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (out / name).write_text("theirs")
        with pytest.raises(UserError, match="not an earlier result"):
            convert(run, "hf", out, verify=False, overwrite=True)


def test_nothing_is_overwritten_unasked(tmp_path, run):
    convert(run, "hf", tmp_path / "hf", verify=False)
    with pytest.raises(UserError, match="--overwrite"):
        convert(run, "hf", tmp_path / "hf", verify=False)
    convert(run, "hf", tmp_path / "hf", verify=False, overwrite=True)
    for source, to, out, cause in [
        (run, "hf", tmp_path, "not an earlier result"),
        (run, "gguf", run / "config.yaml", "not an earlier result"),
        (run, "checkpoint", run, "not an earlier result"),
        (tmp_path / "hf", "hf", tmp_path / "hf", "holds the source"),
        (run, "gguf", tmp_path / "hf", "is a folder"),
    ]:
        with pytest.raises(UserError, match=cause):
            convert(source, to, out, overwrite=True)


@pytest.mark.slow
def test_qwen2_is_not_chosen_where_auto_tokenizer_would_split_other_words(tmp_path):
    tokenizer, text = load_tokenizer("openai-community/gpt2"), "In 1984 IT'S 365 days."
    weights = random_weights(tiny_config("llama_tiny", "*-", add_qkv_bias=True, vocab_size=tokenizer.vocab_size))
    assert write_hf(weights, tokenizer, tmp_path / "new", "bf16") == REMOTE_CODE
    assert write_hf(weights.with_settings(preset="qwen2"), tokenizer, tmp_path / "imported", "bf16") == "qwen2"
    assert "PreTrainedTokenizerFast" in (tmp_path / "imported/README.md").read_text()

    def ids(loader, name):
        return loader.from_pretrained(tmp_path / name, trust_remote_code=True)(text).input_ids

    assert ids(AutoTokenizer, "new") == ids(PreTrainedTokenizerFast, "imported") == tokenizer.encode(text)
    assert ids(AutoTokenizer, "imported") != tokenizer.encode(text)


def test_every_type_whose_tokenizer_transformers_overrides_is_known():
    imposing = {name for name, record in ARCHITECTURES.items() if record.imposed_split}
    assert imposing == tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS & ARCHITECTURES.keys()


def test_a_mixer_of_the_users_own_is_refused(monkeypatch):
    monkeypatch.setitem(KINDS, "X", KINDS["K"])
    with pytest.raises(UserError, match="no layer for X"):
        hf_model(Weights(tiny_config("kda_tiny", "X-K-").model, {}.__getitem__))


def test_other_mistakes_are_named(tmp_path, run):
    with pytest.raises(UserError, match="no --dtype q8_0"):
        convert(run, "hf", tmp_path / "hf", dtype="q8_0")
    with pytest.raises(UserError, match="no checkpoint"):
        convert(tmp_path / "absent", "hf", tmp_path / "hf")
    synthetic = random_run(tmp_path / "synthetic", tiny_config("kda_tiny", "K"), tokenizer=None)
    with pytest.raises(UserError, match="has only 257"):
        convert(synthetic, "hf", tmp_path / "hf", tokenizer="openai-community/gpt2")
    with pytest.raises(UserError, match="no tokenizer"):
        generate(synthetic, "a")


@pytest.mark.parametrize(
    "preset, pattern, settings",
    [("kda_tiny", "K-", {}), ("kda_tiny", "K-", {"kda_gate_bias": True}), ("hylo_llama_mamba_tiny", "M+-", {})],
)
def test_greedy_generation_with_a_cache_follows_our_logits(tmp_path, preset, pattern, settings):
    run = random_run(
        tmp_path / "run", tiny_config(preset, pattern, untie_embeddings_and_output_weights=True, **settings)
    )
    new = generate(run, "Hello", max_new_tokens=12, temperature=0)["token_ids"]
    logits = load_model(run, cpu=True).logits(torch.tensor([[*b"Hello", *new]]))
    assert len(set(new)) > 3 and logits[0, 4:-1].argmax(-1).tolist() == new


def test_sampling_follows_the_seed_and_streams_its_text(run, capsys):
    first = generate(run, "é", max_new_tokens=20, temperature=2, seed=1, stream=True)
    assert capsys.readouterr().out == f"é{first['text']}\n"
    assert generate(run, "é", max_new_tokens=20, temperature=2, seed=1) == first
    assert generate(run, "é", max_new_tokens=20, temperature=2, seed=2) != first
