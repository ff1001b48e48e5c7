"""What `load` must leave as it is in a trained model, and what it refuses."""

import shutil

import pytest
from support import notes_of

from primus_hybrid.config import Config, config_yaml, load_config
from primus_hybrid.config.resolve import finish, layers_of
from primus_hybrid.errors import UserError
from primus_hybrid.kernels.recording import RecordingKernels
from primus_hybrid.kernels.reference import ReferenceKernels
from primus_hybrid.launch.prepare import prepare_config
from primus_hybrid.planning.frozen import frozen_tensors
from primus_hybrid.training.resume import check_start

YARN = ["rope_type=yarn", "rotary_scaling_factor=4"]
LLAMA_3 = ["rope_type=llama3", "rotary_scaling_factor=32", "original_max_position_embeddings=8192"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configured(name, *words):
    return finish(load_config("quickstart", [f"run_dir={name}", *words]))


def save(config, step):
    config.run.step_folder(step).mkdir(parents=True)
    config.run.config_file.write_text(config_yaml(config))
    return config


def trained(name, *words):
    return save(configured(name, *words), 1)


def imported(name, *words):
    config = Config(model=configured(name, *words).model)
    config.checkpoint.run_dir = name
    return save(config, 0)


def positions(config):
    return config.model.original_max_position_embeddings, config.model.max_position_embeddings


def test_muon_clips_a_loaded_model_only_as_it_was_clipped_before_or_when_asked():
    def clip(source, *words):
        settings = configured("new", f"load={source}", "optimizer=muon", *words).optimizer
        return settings.qk_clip_threshold if settings.clips_logits else None

    imported("import")
    trained("adam")
    trained("muon", "optimizer=muon", "qk_clip_threshold=300")
    trained("tuned", "load=import", "optimizer=muon")
    assert [clip(source) for source in ("import", "adam", "tuned", "muon")] == [None, None, None, 300]
    assert (clip("import", "qk_clip=true"), clip("import", "qk_clip_threshold=50")) == (100, 50)
    assert clip("muon", "qk_clip=true") == 300
    resumed = configured("tuned", "load=import", "optimizer=muon")
    assert not resumed.optimizer.clips_logits
    assert "qk_clip" not in " ".join(notes_of("quickstart", "run_dir=tuned", "load=import", "optimizer=muon"))


def test_an_imported_expert_bias_stands_still_unless_its_rate_is_stated():
    def rate(name, *words):
        return configured(name, *words).model.moe_router_bias_update_rate

    imported("import", "model=ling_tiny")
    trained("ours", "model=ling_tiny")
    trained("tuned", "load=import")
    assert (rate("new", "load=import"), rate("tuned", "load=import"), rate("new", "load=ours")) == (0, 0, 0.01)
    assert rate("new", "load=import", "moe_router_bias_update_rate=0.002") == 0.002


def test_a_frozen_router_keeps_its_bias():
    config = configured("new", "model=ling_tiny", "freeze=[layers.3.router]")
    assert frozen_tensors(config) == {"layers.3.router", "layers.3.expert_bias"}
    assert "layers.1.expert_bias" not in frozen_tensors(configured("new", "model=qwen3_next_tiny", "freeze=*.router"))


def test_an_extension_builds_on_the_longest_context_of_any_stage():
    imported("import", "max_position_embeddings=32768")
    trained("tuned", "load=import", "seq_length=64")
    trained("again", "load=tuned", "seq_length=32")
    trained("ours", "seq_length=512")
    trained("ours-tuned", "load=ours", "seq_length=64")
    for gone in ("import", "tuned", "ours"):
        shutil.rmtree(gone)
    assert positions(configured("new", "load=again", *YARN)) == (32768, 131072)
    assert positions(configured("new", "load=ours-tuned", *YARN)) == (512, 2048)
    assert positions(configured("new", "load=ours-tuned", "rope_type=llama3", YARN[1])) == (512, 2048)


def test_a_run_without_a_record_of_its_earlier_context_is_followed_to_its_source():
    imported("import", "max_position_embeddings=32768")
    file = trained("tuned", "load=import", "seq_length=64").run.config_file
    file.write_text(file.read_text().replace("  loaded_context_length: 32768\n", ""))
    assert positions(configured("new", "load=tuned", *YARN)) == (32768, 131072)
    shutil.rmtree("import")
    with pytest.raises(UserError, match="original_max_position_embeddings=N"):
        configured("new", "load=tuned", *YARN)
    assert positions(configured("new", "load=tuned", *YARN, "original_max_position_embeddings=100")) == (100, 400)


@pytest.mark.parametrize("own", [LLAMA_3, ["rope_type=none"]], ids=["llama3", "none"])
def test_yarn_does_not_replace_other_positions_unasked(own):
    imported("import", *own)
    with pytest.raises(UserError, match="allow_model_mismatch=true"):
        configured("new", "load=import", *YARN)
    assert configured("new", "load=import", *YARN, "allow_model_mismatch=true").model.rope_type == "yarn"


def test_llama_3s_own_scaling_can_be_raised():
    imported("import", *LLAMA_3)
    assert positions(configured("new", "load=import", "rotary_scaling_factor=64")) == (8192, 262144)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["hybrid_layer_pattern=K-KE"], "no place here, layers.4"),
        (["model=ling_tiny"], "rotary_base was 10000.0 and is 6000000.0"),
        (["model=ling_tiny", "rotary_base=20000"], None),
        (["hybrid_layer_pattern=K-KE+E"], None),
        (YARN, None),
    ],
    ids=["layers", "preset", "stated", "without MTP", "YaRN"],
)
def test_loaded_weights_compute_what_they_did_but_for_what_is_stated(words, cause):
    trained("base", "model=ling_tiny", "rotary_base=10000")
    if cause:
        with pytest.raises(UserError, match=f"(?s){cause}.*allow_model_mismatch=true"):
            check_start(configured("new", "load=base", *words))
        words = [*words, "allow_model_mismatch=true"]
    check_start(configured("new", "load=base", *words))


@pytest.mark.parametrize(
    "words",
    [["load=base"], ["train_iters=51"], ["valid_data_path=valid.jsonl"], ["train_data_path="], ["train_data_path= "]],
)
def test_only_the_bare_demonstration_takes_synthetic_tokens_unasked(words):
    def launch(*more):
        return prepare_config(layers_of(load_config("kda_300M_BF16-pretrain", ["run_dir=new", *more])))

    trained("base")
    assert launch().data.mock_data and launch(*words, "mock_data=true").data.mock_data
    with pytest.raises(UserError, match="mock_data=true"):
        launch(*words)


@pytest.mark.parametrize("name", ["load", "branch"])
def test_an_empty_source_does_not_mean_random_weights(name):
    with pytest.raises(UserError, match=f"{name} is empty"):
        prepare_config(layers_of(load_config("quickstart", [f"{name}="])))


def test_kernel_shapes_replace_only_an_earlier_record(tmp_path):
    config = load_config("quickstart", ["record_kernel_shapes=shapes.yaml"])
    RecordingKernels(ReferenceKernels()).save("shapes.yaml")
    prepare_config(layers_of(config))
    (tmp_path / "shapes.yaml").write_text("defaults: [quickstart]\n")
    with pytest.raises(UserError, match="no such record"):
        prepare_config(layers_of(config))
