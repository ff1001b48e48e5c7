"""The models and optimizers in Primus's checkpoints."""

import numpy as np
import pytest
import torch
from primus_cases import (
    GDN,
    ITERATION,
    KDA,
    KINDS,
    MAIN,
    MAMBA,
    SAMPLES,
    copy_of,
    everything_in,
    logit_error,
    main_file,
    primus_file,
    random_state,
    weights_of,
    weights_only,
    with_biases,
    with_second_latent_norms,
    with_transformer_engine,
    write_fsdp_dtensor,
    write_torch,
    write_torch_dist,
)
from support import cli

from primus_hybrid import UserError, export
from primus_hybrid.checkpoint import open_checkpoint, writer
from primus_hybrid.checkpoint.region import Region
from primus_hybrid.config import ModelConfig
from primus_hybrid.config.catalog import preset_values
from primus_hybrid.config.primus_model import model_settings
from primus_hybrid.convert.source import open_source
from primus_hybrid.primus_format.archive import load_archive
from primus_hybrid.primus_format.names import sections
from primus_hybrid.primus_format.tensors import Chunk, StoredTensor
from primus_hybrid.shapes import ModelShape

LAYER = "decoder.layers.2."


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in found if not torch.equal(found[key], expected[key])] == []


@pytest.mark.parametrize("sample", [*KDA, *GDN, MAMBA])
def test_the_bf16_weights_give_primus_s_logits_and_the_masters_round_to_them(sample):
    rounded, exact = weights_only(SAMPLES / sample), open_checkpoint(SAMPLES / sample)
    assert logit_error(rounded, sample) < 1e-4
    assert all(torch.equal(exact.read(name).bfloat16().float(), rounded.read(name)) for name in exact.specs)
    assert not torch.equal(exact.read("layers.3.up_proj"), rounded.read("layers.3.up_proj"))
    assert (exact.step, exact.manifest.optimizer_steps, rounded.manifest.optimizer_steps) == (3, 3, None)


@pytest.mark.parametrize("group", [KDA, GDN])
def test_one_run_has_the_same_state_in_every_format(group):
    first, *others = (everything_in(open_checkpoint(SAMPLES / sample)) for sample in group)
    for other in others:
        for key, values in first.items():
            assert values.any(), key
            torch.testing.assert_close(other[key], values, rtol=0, atol=1e-5 * values.abs().max().item())


def test_the_plain_optimizer_s_state_is_what_torch_reads():
    """The embedding is the first parameter with weight decay, and the final norm the last one without."""
    checkpoint, saved = open_checkpoint(SAMPLES / KDA[0]), main_file(KDA[0])["optimizer"]
    for name, index, group, place in (("embedding", 0, 0, 0), ("final_norm", 25, 1, -1)):
        theirs = saved["optimizer"]["state"][index] | {"weight": saved["fp32_from_fp16_params"][group][place]}
        assert all(torch.equal(checkpoint.read(name, kind), theirs[kind]) for kind in KINDS)


def test_the_schedule_and_adam_s_settings_are_the_optimizer_s_and_not_the_arguments():
    args, optimizer = main_file(KDA[0])["args"], open_checkpoint(SAMPLES / KDA[2]).config.optimizer
    assert (args.weight_decay, args.adam_beta2, args.lr_warmup_iters) == (0.01, 0.999, 0)
    assert (optimizer.weight_decay, optimizer.adam_beta2, optimizer.lr_warmup_iters) == (0.1, 0.95, 2)


def as_built(weights):
    return with_biases(with_second_latent_norms(with_transformer_engine(weights)))


@pytest.mark.parametrize("sample", [KDA[0], GDN[0], MAMBA])
def test_transformer_engine_s_names_give_the_same_logits(sample, tmp_path):
    checkpoint = open_checkpoint(write_torch(tmp_path / "a", sample, with_transformer_engine(weights_of(sample))))
    assert logit_error(checkpoint, sample) < 1e-4
    assert checkpoint.left_out == ([f"{LAYER}mixer.gate_norm.weight"] if sample in KDA else [])


@pytest.mark.parametrize("sample", [KDA[0], GDN[0], MAMBA])
def test_every_format_holds_the_same_layer_norms_and_state_whatever_its_buckets(sample, tmp_path):
    weights = as_built(weights_of(sample))
    if sample == MAMBA:
        weights[f"{LAYER}mixer.A_log"] = weights[f"{LAYER}mixer.A_log"].float()  # It has a buffer of its own.
    state = random_state(weights)
    named = open_checkpoint(write_fsdp_dtensor(tmp_path / "named", sample, weights, state))
    model = named.config.model
    assert (model.normalization, model.mla_second_latent_norm, model.linear_normalization) == ("LayerNorm", True, None)
    assert (named.manifest.optimizer_steps, named.config.optimizer.adam_beta2) == (3, 0.95)
    for ours, theirs in {
        "layers.0.kv_a_norm_bias": "decoder.layers.0.self_attention.kv_layernorm.bias",
        "layers.0.q_b_norm": "decoder.layers.0.self_attention.linear_q_up_proj.layer_norm_weight",
        "layers.3.norm_bias": "decoder.layers.3.mlp.linear_fc1.layer_norm_bias",
    }.items():
        assert torch.equal(named.read(ours, "exp_avg"), state[theirs]["exp_avg"])
    gate, up = state["decoder.layers.3.mlp.linear_fc1.weight"]["param"].chunk(2)
    assert torch.equal(named.read("layers.3.gate_proj"), gate) and torch.equal(named.read("layers.3.up_proj"), up)
    # With a size of 1, every parameter ends a bucket, and many of those are no multiple of 64.
    for size in (None, 1, 20, 1000):
        for write in (write_torch, write_torch_dist):
            folder = write(tmp_path / f"{write.__name__}_{size}", sample, weights, state, size)
            assert_equal(everything_in(open_checkpoint(folder)), everything_in(named))


def test_a_latent_s_only_norm_may_lie_in_the_linear_layer(tmp_path):
    weights = weights_of(KDA[0])
    for latent in ("q", "kv"):
        scale = weights.pop(f"decoder.layers.0.self_attention.{latent}_layernorm.weight")
        weights[f"decoder.layers.0.self_attention.linear_{latent}_up_proj.layer_norm_weight"] = scale
    assert logit_error(open_checkpoint(write_torch(tmp_path / "a", KDA[0], weights)), KDA[0]) < 1e-4


def test_kda_s_padded_input_projection_loses_only_its_padding(tmp_path):
    weights, name = weights_of(KDA[0]), f"{LAYER}mixer.in_proj.weight"
    weights[name] = torch.cat([weights[name], torch.ones(60, 32, dtype=torch.bfloat16)])
    checkpoint = weights_only(write_torch(tmp_path / "a", KDA[0], weights))
    assert logit_error(checkpoint, KDA[0]) < 1e-4
    assert checkpoint.left_out == [f"the last 60 rows of {name}"]


def test_fla_s_fused_gate_makes_one_rms_norm_among_layer_norms(tmp_path):
    weights = with_biases(weights_of(KDA[0]), but=["out_norm.weight"])
    folder = write_torch(tmp_path / "a", KDA[0], weights)
    model = open_checkpoint(folder).config.model
    assert (model.normalization, model.linear_normalization) == ("LayerNorm", "RMSNorm")
    assert export(folder, tmp_path / "hf", dtype="fp32").max_logit_difference < 1e-4


def test_a_region_of_chunks_that_tensor_parallelism_has_cut(tmp_path):
    whole, chunks = torch.arange(48.0).view(6, 8), []
    for top, left in ((0, 4), (3, 0), (0, 0), (3, 4)):
        torch.save(whole[top : top + 3, left : left + 4], tmp_path / f"{top}{left}.pt")
        block = load_archive(tmp_path / f"{top}{left}.pt")
        chunks.append(Chunk((top, left), (3, 4), lambda block=block: block))
    assert StoredTensor("a", (6, 8), "float32", tuple(chunks)).values.part(13, 22).read().tolist() == list(
        range(13, 35)
    )
    with pytest.raises(UserError, match="lacks a part of a"):
        StoredTensor("a", (6, 8), "float32", tuple(chunks[1:])).values.read()
    checkpoint, region = open_checkpoint(SAMPLES / GDN[1]), Region((3, 16), (20, 16))
    assert torch.equal(checkpoint.read("layers.2.v_proj", region=region), checkpoint.read("layers.2.v_proj")[3:23, 16:])


def test_masters_are_rounded_as_torch_rounds_them(tmp_path):
    bits = np.random.default_rng(0).integers(0, 0x7F00, 4000, np.uint32) << 16
    near_ties = np.concatenate([bits | low | sign for low in (0x7FFF, 0x8000, 0x8001) for sign in (0, 1 << 31)])
    masters = torch.from_numpy(near_ties.view(np.float32))
    torch.save(
        [masters, masters.bfloat16(), (masters.view(torch.int32) >> 16).short().view(torch.bfloat16)], tmp_path / "a"
    )
    exact, rounded, cut = (StoredTensor.whole("", block).values for block in load_archive(tmp_path / "a"))
    assert exact.rounds_to(rounded) and not exact.rounds_to(cut)


@pytest.mark.parametrize("form", ["", f"/{ITERATION}", "@3"])
def test_a_folder_may_be_named_in_each_usual_way(form, tmp_path):
    copy_of(GDN[1], tmp_path / "my run" / "checkpoints")
    (tmp_path / "my run" / "checkpoints" / "latest_checkpointed_iteration.txt").write_text("\ufeff3\r\n")
    (tmp_path / "my run" / "checkpoints" / "iter_0000006").mkdir()  # Primus was stopped while it saved.
    assert open_checkpoint(f"{tmp_path}/my run/checkpoints{form}").step == 3
    assert open_checkpoint(tmp_path / "my run").step == 3


def test_convert_keeps_the_step_and_the_whole_state_in_files_of_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "IMPORT_FILE_BYTES", 10_000)
    result = export(SAMPLES / KDA[2], tmp_path / "run", to="checkpoint")
    converted, source = open_checkpoint(tmp_path / "run"), open_checkpoint(SAMPLES / KDA[2])
    assert (result.step, converted.step, converted.manifest.optimizer_steps) == (3, 3, 3)
    assert len(converted.manifest.files) > 20 and converted.config.values() == source.config.values()
    assert_equal(everything_in(converted), everything_in(source))


@pytest.mark.parametrize("sample", [KDA[2], GDN[1], MAMBA])
def test_an_export_gives_primus_s_logits_in_transformers(sample, tmp_path):
    import json

    from transformers import AutoModelForCausalLM

    export(SAMPLES / sample, tmp_path / "hf", dtype="fp32", weights_only=True, verify=False)
    expected = json.loads((SAMPLES / sample / "expected.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    logits = model(torch.tensor([expected["tokens"]]), use_cache=False).logits[0]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), rtol=0, atol=1e-4)


def test_a_checkpoint_without_arguments_takes_them_from_the_primus_file(tmp_path):
    folder = copy_of(KDA[0], tmp_path / "consolidated")
    torch.save({"model": weights_of(KDA[0]), "iteration": 3, "args": None}, folder / MAIN)
    words = ["convert", folder, "--to", "checkpoint", "--out", tmp_path / "run"]
    cli(*words).refused("holds no arguments", "--config")
    cli(*words, "--config", primus_file(tmp_path / "other.yaml")).refused("the model's sizes give it")
    names = ["num_attention_heads", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"]
    names += [
        "layernorm_epsilon",
        *(name for name in vars(ModelConfig()) if name.startswith("linear_") and "head" in name),
    ]
    sizes = {name: getattr(main_file(KDA[0])["args"], name) for name in names}
    assert "Go on after step 3" in cli(*words, "--config", primus_file(tmp_path / "own.yaml", **sizes)).ok.out
    assert logit_error(open_checkpoint(tmp_path / "run"), KDA[0]) < 1e-4


def test_the_saved_tokenizer_comes_along_if_it_can_be_had(tmp_path):
    from primus_hybrid.data.tokenizer import load_tokenizer

    load_tokenizer("bytes").save(tmp_path / "tokenizer")
    weights = weights_of(KDA[0])
    weights["embedding.word_embeddings.weight"] = torch.zeros(384, 32, dtype=torch.bfloat16)
    for name, has_it in (("tokenizer", True), ("gone", False)):
        named = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(tmp_path / name)}
        assert bool(open_source(write_torch(tmp_path / f"with_{name}", KDA[0], weights, **named)).tokenizer) is has_it


def shapes_that_primus_builds(sizes, pattern, layer_norm, engine):
    """From its modules' constructors, under the names of the plain layers or of Transformer Engine's."""
    s, shapes = sizes, {}

    def norm(module, width, separator="."):
        shapes.update({f"{module}{separator}{leaf}": (width,) for leaf in ("weight", "bias")[: 1 + layer_norm]})

    hidden = s.hidden_size
    shapes["embedding.word_embeddings.weight"] = (s.vocab_size, hidden)
    for index, symbol in enumerate(pattern):
        at = f"decoder.layers.{index}."
        if symbol == "-":
            norm(f"{at}mlp.linear_fc1.layer_norm", hidden, "_") if engine else norm(f"{at}pre_mlp_layernorm", hidden)
            shapes[f"{at}mlp.linear_fc1.weight"] = (2 * s.ffn_hidden_size, hidden)
            shapes[f"{at}mlp.linear_fc2.weight"] = (hidden, s.ffn_hidden_size)
            continue
        if symbol == "+":
            norm(f"{at}input_layernorm", hidden)
            at, heads, rope = f"{at}self_attention.", s.num_attention_heads, s.qk_pos_emb_head_dim
            shapes[f"{at}linear_proj.weight"] = (hidden, heads * s.v_head_dim)
            for name, rank, more, width in (("q", s.q_lora_rank, 0, rope), ("kv", s.kv_lora_rank, rope, s.v_head_dim)):
                shapes[f"{at}linear_{name}_down_proj.weight"] = (rank + more, hidden)
                shapes[f"{at}linear_{name}_up_proj.weight"] = (heads * (s.qk_head_dim + width), rank)
                norm(f"{at}{name}_layernorm", rank)
                if engine:
                    norm(f"{at}linear_{name}_up_proj.layer_norm", rank, "_")
            continue
        if engine:
            norm(f"{at}mixer.in_proj.layer_norm", hidden, "_")
        elif symbol != "M":
            norm(f"{at}norm", hidden)
        at += "mixer."
        if symbol == "M":
            inner = s.mamba_width
            heads, conv = inner // s.mamba_head_dim, inner + 2 * s.mamba_num_groups * s.mamba_state_dim
            own = {"D": (heads,), "dt_bias": (heads,), "conv1d.bias": (conv,), "norm.weight": (inner,)}
            projected = inner + heads
        else:
            heads, key, value = s.linear_num_value_heads, s.linear_key_head_dim, s.linear_value_head_dim
            inner, conv = heads * value, 2 * s.linear_num_key_heads * key + heads * value
            own, projected = {"dt_bias": (heads,)}, inner + 2 * heads
            norm(f"{at}out_norm", value)
        if symbol == "K":
            own = {"dt_bias": (heads * key,), "f_b_proj.weight": (heads * key, value)}
            own |= {"g_b_proj.weight": (inner, value), "g_b_proj.bias": (inner,)}
            projected = 2 * value + heads
            if engine:
                norm(f"{at}gate_norm", hidden)
        own |= {"A_log": (heads,), "in_proj.weight": (conv + projected, hidden), "conv1d.weight": (conv, 1, 4)}
        shapes |= {at + name: shape for name, shape in (own | {"out_proj.weight": (hidden, inner)}).items()}
    norm("decoder.final_norm", hidden)
    return shapes


# The counts were worked out from Primus's own files and layers.
@pytest.mark.parametrize(
    ("preset", "layer_norm", "engine", "changes", "parameters"),
    [
        ("kda_300M", False, False, {}, 303_549_280),
        ("kda_1B", True, True, {}, 1_175_288_064),
        ("gdn_300M", False, False, {}, 307_767_232),
        ("gdn_1B", False, True, {}, 1_203_441_152),
        ("mamba_370M", True, True, {"vocab_size": 50304}, 370_510_336),
        ("hylo_llama_gdn_300M", False, False, {}, 309_280_624),
        ("hylo_llama_gdn_1B", True, True, {"hybrid_layer_pattern": "G-" * 16, "vocab_size": 32000}, 1_006_377_472),
        ("hylo_llama_kda_1B", True, True, {}, 1_432_009_088),
        ("hylo_llama_mamba_300M", False, False, {}, 356_724_736),
        ("hylo_llama_mamba_1B", True, True, {}, 1_286_971_520),
        ("hylo_llama_mamba_3B", False, True, {}, 3_377_323_240),
        ("hylo_llama_mamba_8B", False, True, {"ffn_hidden_size": 14436}, 7_899_013_888),
    ],
)
def test_each_of_primus_s_presets_comes_in_with_every_parameter(preset, layer_norm, engine, changes, parameters):
    sizes = ModelConfig(**preset_values("model", preset) | changes)
    shapes = shapes_that_primus_builds(sizes, sizes.hybrid_layer_pattern, layer_norm, engine)
    if preset == "mamba_370M":
        shapes["embedding.position_embeddings.weight"] = (2048, 1024)
    weights = {name: StoredTensor(name, shape, "bfloat16", ()) for name, shape in shapes.items()}
    assert sum(tensor.size for tensor in weights.values()) == parameters
    settings = model_settings(weights, vars(sizes))
    shape = ModelShape.from_model(ModelConfig(**{name: it for name, it in settings.items() if it is not None}))
    _, unused = sections(weights, {name: spec.shape for name, spec in shape.tensors().items()})
    assert all("gate_norm" in name for name in unused)
    assert shape.parameters() == parameters - sum(weights[name].size for name in unused)
