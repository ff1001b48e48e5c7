"""Choosing Muon, and going on from a run that used it."""

import pytest
from safetensors import safe_open
from support import losses, notes_of, records, train

from primus_hybrid import load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.errors import UserError

JOB = ["model=ling_tiny", "hybrid_layer_pattern=KE+-", "train_iters=6", "save_interval=3", "adam_eps=1e-6"]
MUON = ["optimizer=muon", "qk_clip_threshold=0.1", "qk_clip_interval=2", "muon_normalize_rows=true"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("muon") / "run"
    out = train(run, *JOB, *MUON).ok.out
    assert "optimizer: NorMuon for" in out and "AdamW for embedding, q_conv" in out and "QK-clip at 0.1" in out
    return run


@pytest.mark.parametrize("text", ["optimizer: muon", "optimizer: {optimizer: Muon}", "optimizer.optimizer: muon"])
def test_a_file_names_the_optimizer_bare_or_in_its_section(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(f"defaults: [quickstart]\n{text}\n")
    settings = load_config(tmp_path / "mine.yaml").optimizer
    assert (settings.optimizer, settings.lr, settings.clips_logits) == ("muon", 3e-3, True)


def test_mistakes_and_idle_settings_are_named():
    with pytest.raises(UserError, match="Use one of adam, muon"):
        load_config("quickstart", ["optimizer=sgd"])
    with pytest.raises(UserError, match="Give use_distributed_optimizer=true"):
        load_config("quickstart", ["optimizer=muon", "use_distributed_optimizer=false"])
    with pytest.raises(UserError, match=r"names the optimizer is optimizer\.optimizer"):
        load_config("quickstart", ["optimizer.name=muon"])
    config = load_config("quickstart")
    config.optimizer = "muon"
    with pytest.raises(UserError, match=r"set config\.optimizer\.optimizer"):
        finish(config)
    assert notes_of("quickstart", "muon_momentum=0", "qk_clip_threshold=50") == [
        "Without optimizer=muon, nothing reads muon_momentum.",
        "Without qk_clip=true, nothing reads qk_clip_threshold.",
    ]
    assert "no + or * layer" in notes_of("quickstart", "model=gdn_tiny", "qk_clip=true")[0]


def test_each_optimizer_has_a_default_folder_of_its_own():
    folders = [load_config("quickstart", [f"optimizer={name}"]).checkpoint.run_dir for name in ("adam", "muon")]
    assert folders == ["runs/quickstart", "runs/quickstart-muon"]


def test_a_matrix_saves_one_momentum_and_the_logit_is_logged_at_its_interval(whole):
    with safe_open(whole / "checkpoints/step_00000003/part_00000.safetensors", "pt") as file:
        kinds = {
            name: sorted(key.partition("/")[0] for key in file.offset_keys() if key.endswith(f"/layers.0.{name}"))
            for name in ("q_proj", "b_proj")
        }
    assert kinds == {"q_proj": ["momentum", "weight"], "b_proj": ["exp_avg", "exp_avg_sq", "weight"]}
    assert [record["step"] for record in records(whole) if "max_attention_logit" in record] == [2, 4, 6]


def test_a_skipped_step_does_not_cost_a_clip(tmp_path, whole):
    train(tmp_path / "run", f"branch={whole}@3", "iterations_to_skip=[4]").ok
    assert [record["step"] for record in records(tmp_path / "run") if "max_attention_logit" in record] == [2, 5]


def test_normuon_may_begin_or_end_at_a_resume(tmp_path, whole):
    train(tmp_path / "run", f"branch={whole}@3", "muon_normalize_rows=false", "exit_interval=4").ok
    assert "muon_normalize_rows was false" in train(tmp_path / "run", "muon_normalize_rows=true").ok.out
    assert losses(tmp_path / "run")[:4] == losses(whole)[:4] and losses(tmp_path / "run")[4] != losses(whole)[4]


def test_a_branch_goes_on_exactly(tmp_path, whole):
    train(tmp_path / "run", f"branch={whole}@3").ok
    assert losses(tmp_path / "run") == losses(whole)


@pytest.mark.slow
def test_a_run_resumes_in_other_layouts(tmp_path, whole):
    for layout in ("expert_model_parallel_size=2", "tensor_model_parallel_size=2", "pipeline_model_parallel_size=2"):
        train(tmp_path / "run", *JOB, *MUON, layout, "exit_interval=2", "--nproc", 2).ok
    assert losses(tmp_path / "run") == pytest.approx(losses(whole), abs=1e-5)


def test_another_optimizer_takes_the_weights_alone_and_only_by_load(tmp_path, whole):
    train(whole, *JOB, "optimizer=adam").refused("optimizer was muon and is adam", f"load={whole}")
    train(tmp_path / "a", f"branch={whole}@3", "optimizer=adam").refused("optimizer was muon and is adam", "load=")
    out = train(tmp_path / "b", f"load={whole}", "train_iters=3").ok.out
    assert "was trained with optimizer=muon" in out and "from the weights of" in out
    assert "weights alone" not in train(tmp_path / "c", f"load={whole}", "train_iters=3", "no_load_optim=true").ok.out
    assert losses(tmp_path / "b") == losses(tmp_path / "c")
