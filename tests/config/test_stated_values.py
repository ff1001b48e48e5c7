"""What is stated is kept apart from what follows: in dumps, in programs, in references, sweeps and own presets."""

import copy
import dataclasses
import pickle

import pytest
import yaml
from support import cli, notes_of

from primus_hybrid import Config, UserError, load_config
from primus_hybrid.config import config_yaml, read_run_config
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.resolve import config_of, finish
from primus_hybrid.config.sweep import combinations
from primus_hybrid.config.timeline import Timeline
from primus_hybrid.shapes import ModelShape

KDA = "kda_1B_BF16-pretrain"


def test_a_dump_follows_new_data_and_a_new_rate_and_honours_an_edit(tmp_path):
    (dump := tmp_path / "dump.yaml").write_text(text := cli("train", "--config", KDA, "--dry-run").ok.out)
    config = load_config(dump, ["train_data_path=corpus.jsonl", "lr=1e-5"])
    assert config.training.train_iters * config.tokens_per_step == pytest.approx(1e10, rel=1e-4)
    assert (config.optimizer.min_lr, config.training.micro_batch_size, config.data.mock_data) == (1e-6, "auto", False)
    dump.write_text(text.replace("train_iters: 50", "train_iters: 70"))
    assert load_config(dump, ["train_data_path=corpus.jsonl"]).training.train_iters == 70


def test_what_a_program_sets_is_stated():
    config = load_config(KDA)
    config.optimizer.lr = 1e-5
    config.data.train_data_path.append("corpus.jsonl")
    config.training.global_batch_size *= 2
    for version in (config, copy.deepcopy(config), pickle.loads(pickle.dumps(config)), dataclasses.replace(config)):
        finished = finish(version)
        assert (finished.optimizer.min_lr, finished.optimizer.lr_warmup_iters) == (1e-6, 100)
        assert finished.training.train_iters * finished.tokens_per_step == pytest.approx(1e10, rel=1e-4)
    config.optimizer.min_lr = config.optimizer.min_lr
    with pytest.raises(UserError, match="above lr"):
        finish(config)
    with pytest.raises(dataclasses.FrozenInstanceError):
        finished.optimizer.lr = 1


@pytest.mark.parametrize(
    ("section", "name", "value", "message"),
    [
        ("optimizer", "lrr", 1, "Did you mean optimizer.lr"),
        ("optimizer", "lr", -1, "at least 0"),
        (None, "lr", 1, "config.optimizer.lr"),
    ],
)
def test_a_programs_mistake_is_refused(section, name, value, message):
    config = load_config("quickstart")
    setattr(getattr(config, section) if section else config, name, value)
    with pytest.raises(UserError, match=message):
        finish(config)


def test_a_config_built_by_hand_is_finished_too():
    assert finish(Config(model=load_config("quickstart").model)).training.train_iters == 50


def test_a_setting_may_name_others(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: quickstart\nrun_dir: runs/${preset}-${optimizer.lr}-${min_lr}-${HOME}\n"
        "lr_decay_iters: ${train_iters}\nvalid_data_path: ${train_data_path}\nkeep_steps: [5, '${train_iters}']\n"
    )
    config = load_config(tmp_path / "mine.yaml", ["lr=0.5", "train_tokens=20480", "seed=${seq_length}"])
    assert config.checkpoint.run_dir == "runs/hylo_llama_kda_tiny-0.5-0.05-${HOME}"
    assert (config.optimizer.lr_decay_iters, config.checkpoint.keep_steps, config.training.seed) == (10, [5, 10], 256)
    assert config.data.valid_data_path == ["builtin:pydoc"]
    with pytest.raises(UserError, match="circle: lr -> min_lr -> lr"):
        load_config("quickstart", ["lr=${min_lr}"])
    with pytest.raises(UserError, match="must be a whole number"):
        load_config("quickstart", ["seed=${preset}"])


def test_a_saved_config_and_a_primus_file_keep_their_text(tmp_path, monkeypatch):
    saved = config_yaml(load_config("quickstart")).replace("wandb_exp_name: null", "wandb_exp_name: ${lr}")
    (tmp_path / "config.yaml").write_text(saved)
    assert load_config(tmp_path).logging.wandb_exp_name == read_run_config(tmp_path).logging.wandb_exp_name == "${lr}"
    monkeypatch.setenv("lr", "a variable")
    trainer = {"model": "gdn_tiny.yaml", "overrides": {"wandb_exp_name": "${lr}"}}
    (tmp_path / "primus.yaml").write_text(yaml.safe_dump({"modules": {"pre_trainer": trainer}}))
    assert load_config(tmp_path / "primus.yaml").logging.wandb_exp_name == "a variable"


def test_a_config_that_is_larger_than_a_file_may_be_is_read_back(tmp_path):
    config = load_config("quickstart")
    config.data.train_data_path = [f"/{'a long folder name/' * 10}{number}" for number in range(6000)]
    (tmp_path / "config.yaml").write_text(config_yaml(finish(config)))
    assert (tmp_path / "config.yaml").stat().st_size > 2**20
    assert load_config(tmp_path).data.train_data_path == config.data.train_data_path


def swept(*words):
    return {run.name: config_of(run.layers) for run in combinations("quickstart", words)}


def test_commas_sweep_scalars_and_keep_lists():
    runs = swept("seed=range(1,3)", "lr=1e-3,3e-3", "keep_steps=10,20", "wandb_exp_name='a,b'", "run_dir=sweep")
    assert sorted(runs) == ["lr=0.001_seed=1", "lr=0.001_seed=2", "lr=0.003_seed=1", "lr=0.003_seed=2"]
    config = runs["lr=0.003_seed=1"]
    assert (config.optimizer.lr, config.training.seed, config.checkpoint.keep_steps) == (3e-3, 1, [10, 20])
    assert (config.logging.wandb_exp_name, config.checkpoint.run_dir) == ("a,b", "sweep/lr=0.003_seed=1")
    assert [c.checkpoint.keep_steps for c in swept("keep_steps=[1,2],[3,4]").values()] == [[1, 2], [3, 4]]
    folders = [c.checkpoint.run_dir for c in swept("model=choice(gdn_tiny, kda_tiny)").values()]
    assert folders == ["runs/quickstart/model=gdn_tiny", "runs/quickstart/model=kda_tiny"]
    assert len({c.run.path.parent for c in swept("hybrid_layer_pattern=K-/K,K-|K,K*").values()}) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lr=1e-3,0.001", "twice"),
        ("lr=1e-3,fast", "must be a number"),
        ("run_dir=a,b", "cannot be swept"),
        ("seed=range(0,5000)", "1 to 1000"),
    ],
)
def test_a_bad_sweep_is_refused_whole(words, message):
    with pytest.raises(UserError, match=message):
        swept(words)


def test_own_presets_and_experiments_extend_ours(tmp_path):
    files = {
        "model/wide.yaml": "defaults: [narrow, _self_]\nhidden_size: 256\n",
        "model/narrow.yaml": "defaults: [base/tiny@_here_, _self_]\nhybrid_layer_pattern: G-\n",
        "model/gdn_tiny.yaml": "extends: gdn_tiny\nffn_hidden_size: 64\n",
        "hardware/laptop.yaml": "defaults: [cpu]\npeak_tflops: 2\n",
        "quickstart.yaml": "defaults: [quickstart, {model: wide}, _self_]\nlr: 0.5\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig")
    config = load_config("quickstart", ["hardware=laptop"], config_dir=tmp_path)
    assert (config.model.preset, config.model.hidden_size, config.model.linear_key_head_dim) == ("wide", 256, 32)
    assert (config.optimizer.lr, config.training.seq_length) == (0.5, 256)
    assert (config.hardware.profile, config.hardware.peak_tflops) == ("cpu", 2)
    assert load_config(KDA, ["model=gdn_tiny"], config_dir=tmp_path).model.ffn_hidden_size == 64
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/config.yaml").write_text(config_yaml(config))
    assert load_config(tmp_path / "saved") == config
    assert cli("validate", "--config-dir", tmp_path).ok.out.count("ok  ") == 4
    assert "laptop" in cli("presets", "--config-dir", tmp_path).ok.out
    (tmp_path / "model/wide.yaml").write_text("hiden_size: 1\n")
    cli("plan", "--config", "quickstart", "--config-dir", tmp_path).refused("wide.yaml", "model.hidden_size")
    cli("plan", "--config", "quickstart", "--config-dir", tmp_path / "none").refused("not a folder")


@pytest.mark.parametrize("symbol", "KGM+*-E")
def test_a_kind_lists_every_option_that_its_shape_reads(symbol):
    read, model = set(), load_config("quickstart", ["model=ling_tiny", "rope_type=yarn"]).model

    class Watched(type(model)):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    watched = Watched(**dataclasses.asdict(model) | {"hybrid_layer_pattern": symbol})
    read.clear()
    ModelShape._build(watched)
    owned = {option for kind in KINDS.values() for option in kind.options}
    assert set() < read & owned <= set(KINDS[symbol].options)


def test_an_option_of_an_absent_layer_is_named():
    assert "No layer of this model reads mamba_state_dim." in notes_of("quickstart", "mamba_state_dim=8")


def test_a_timeline_counts_the_samples_of_every_step():
    sizes = [4] * 3 + [8] * 2 + [2] * 5
    timeline = Timeline(((3, 4), (5, 8)), 2)
    owners = [step for step, size in enumerate(sizes, start=1) for _ in range(size)]
    assert [timeline.samples(step) for step in range(11)] == [sum(sizes[:step]) for step in range(11)]
    assert [timeline.step_of(count) for count in range(1, len(owners) + 1)] == owners
