"""What `auto` means for Transformer Engine and for the scans' states, in a new run and in one that goes on."""

import json
import shutil

import pytest
from support import ROOT, cli

from primus_hybrid import UserError, load_config
from primus_hybrid.config import config_yaml
from primus_hybrid.config.compose import read_layers
from primus_hybrid.config.resolve import finish
from primus_hybrid.hardware.devices import GIB
from primus_hybrid.launch.dry_run import dry_run
from primus_hybrid.planning import machine
from primus_hybrid.planning.machine import profile_budget, uses_transformer_engine
from primus_hybrid.planning.plan import USABLE_SHARE, make_plan

MAIN = "hylo_llama_kda_1B_BF16-pretrain"
ENGINE = "transformer_impl=transformer_engine"


@pytest.fixture
def engine_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda name: name == "transformer_engine" or None)
    monkeypatch.setattr(machine, "runs_on_gpu", lambda config: True)


def planned(*words, name=MAIN):
    config = finish(load_config(name, ["hardware=h100", *words]))
    return make_plan(config, 8, profile_budget(config), gpu=True)


def begun(folder, *words):
    """The words that resume a run which began with these."""
    resuming = [f"run_dir={folder}"]
    config = dry_run(read_layers(MAIN, ["hardware=h100", *resuming, *words]), 8)
    config.run.step_folder(1).mkdir(parents=True)
    config.run.config_file.write_text(config_yaml(config))
    return resuming


def test_an_installed_engine_is_used_only_when_it_is_asked_for(engine_beside_a_gpu):
    assert not uses_transformer_engine(load_config(MAIN))
    assert not uses_transformer_engine(load_config(MAIN, ["transformer_impl=auto", "precision=fp8"]))
    assert uses_transformer_engine(load_config(MAIN, [ENGINE]))


@pytest.mark.parametrize(("first", "kept"), [([], "local"), ([ENGINE], "transformer_engine")])
def test_a_resumed_run_keeps_its_linears(tmp_path, first, kept):
    resuming = begun(tmp_path, *first)
    assert planned(*resuming).config.training.transformer_impl == kept
    (again := tmp_path / "again.yaml").write_text(config_yaml(planned(*resuming).config))
    assert load_config(again, [f"run_dir={tmp_path / 'new'}"]).training.transformer_impl == kept
    assert planned(*resuming, "transformer_impl=local").config.training.transformer_impl == "local"


def test_a_run_of_the_first_release_keeps_the_meaning_that_auto_had(tmp_path, engine_beside_a_gpu):
    run = shutil.copytree(ROOT / "tests/data/format_2/first", tmp_path / "run")
    resumed = finish(load_config(run / "config.yaml", [f"run_dir={run}"]))
    assert uses_transformer_engine(resumed) and resumed.training.keep_scan_states is False
    (run / "config.yaml").write_text(config_yaml(resumed))
    assert uses_transformer_engine(finish(load_config(run / "config.yaml", [f"run_dir={run}"])))
    assert not uses_transformer_engine(finish(load_config(run / "config.yaml", [f"run_dir={tmp_path / 'new'}"])))


def test_states_are_kept_only_in_memory_that_the_micro_batch_leaves():
    never, always = (planned("micro_batch_size=2", f"keep_scan_states={value}") for value in ("false", "true"))
    assert never.memory.total < always.memory.total
    for spare, expected in ((1.001, always), (0.999, never)):
        budget = f"memory_budget_gib={spare * always.memory.total / USABLE_SHARE / GIB}"
        auto = planned(budget)
        assert (auto.keep_scan_states, auto.memory) == (expected.keep_scan_states, expected.memory)
        assert (auto.micro_batch_size, auto.config.training.recompute_granularity) == (2, None)
    assert planned(budget, "keep_scan_states=true").micro_batch_size == 1


def test_nothing_is_kept_where_no_kernel_would():
    assert not planned("micro_batch_size=1", name="hylo_llama_mamba_1B_BF16-pretrain").keep_scan_states
    assert not planned("micro_batch_size=1", "kernel_backend=chunked").keep_scan_states
    assert dry_run(read_layers("quickstart"), 1).training.keep_scan_states is False


def test_a_resumed_run_goes_without_states_if_it_did_and_drops_them_if_it_must(tmp_path):
    without = begun(tmp_path / "without", "micro_batch_size=1", "keep_scan_states=false")
    assert not planned(*without, "micro_batch_size=1").keep_scan_states
    assert planned(*without, "micro_batch_size=1", "keep_scan_states=auto").keep_scan_states
    assert planned(*without, "micro_batch_size=1", "hardware=h200").keep_scan_states
    keeping = begun(tmp_path / "keeping", "micro_batch_size=1")
    roomy = planned(*keeping, "micro_batch_size=1")
    tight = planned(*keeping, "micro_batch_size=1", f"memory_budget_gib={roomy.memory.total / GIB / 0.91}")
    assert roomy.keep_scan_states and tight.fits and not tight.keep_scan_states


def test_plan_and_a_dry_run_say_what_was_chosen():
    words = ["--config", MAIN, "hardware=h100", "micro_batch_size=1"]
    assert "their states are kept (keep_scan_states=true, chosen" in cli("plan", *words).ok.out
    assert json.loads(cli("plan", *words, "keep_scan_states=false", "--json").ok.out)["keep_scan_states"] is False
    assert "  keep_scan_states: true\n" in cli("train", *words, "--dry-run").ok.out
    with pytest.raises(UserError, match="true or false or auto"):
        load_config(MAIN, ["keep_scan_states=maybe"])
