"""The planner's time against Primus's published runs, its bytes against the counter, and its use of `tune`."""

import dataclasses
import json
import runpy
import statistics

import pytest
from support import ROOT, cli, on_ranks

from primus_hybrid import load_config
from primus_hybrid.bench import counted_models
from primus_hybrid.bench import tune as tuning
from primus_hybrid.cli import main
from primus_hybrid.config.resolve import editable
from primus_hybrid.planning.forecast import estimated, forecast
from primus_hybrid.planning.machine import profile_budget
from primus_hybrid.planning.measured import Measurement, remember
from primus_hybrid.planning.passes import row_workload
from primus_hybrid.planning.plan import make_plan
from primus_hybrid.planning.traffic import head_traffic, sublayer_traffic
from primus_hybrid.shapes import ModelShape

# Model, micro-batch and tokens/s/GPU of the runs that AMD's Primus published, all on 8 MI300X in bf16.
FITTED = [
    ("gdn_1B", 64, 64 * 2048 / 2.414),  # ZeRO-2 with overlap.
    ("gdn_1B", 64, 64 * 2048 / 2.684),  # ZeRO-2.
    ("gdn_1B", 64, 64 * 2048 / 2.768),  # ZeRO-1.
    ("gdn_1B", 56, 42_400),  # The sweep for the largest batch.
]
HELD_OUT = [
    ("gdn_300M", 128, 183_213),
    ("kda_300M", 128, 178_810),
    ("hylo_llama_gdn_300M", 128, 128 * 2048 / 1.47),
]
# The sweep's speeds follow from the TFLOP/s that it logged. Its `mamba_370M` reached 10% MFU, and is outside the range.
REST_OF_THE_SWEEP = [
    ("kda_1B", 56, 42_200),
    ("hylo_llama_gdn_1B", 14, 42_800),
    ("hylo_llama_kda_1B", 8, 24_100),
    ("hylo_llama_mamba_1B", 12, 32_500),
    ("hylo_llama_mamba_3B", 5, 14_100),
    ("hylo_llama_mamba_8B", 2, 7_070),
]


def forecast_of(model, size, *words):
    words = ["hardware=mi300x", f"micro_batch_size={size}", f"global_batch_size={8 * size}", *words]
    config = load_config(f"{model}_BF16-pretrain", words)
    return estimated(make_plan(config, 8, profile_budget(config), gpu=True))


@pytest.mark.parametrize(("model", "size", "published"), FITTED + HELD_OUT)
def test_the_estimate_is_within_15_percent_of_a_published_run(model, size, published):
    assert forecast_of(model, size).tokens_per_s == pytest.approx(published, rel=0.15)


@pytest.mark.parametrize(("model", "size", "published"), REST_OF_THE_SWEEP)
def test_the_range_holds_the_other_runs(model, size, published):
    speed = forecast_of(model, size)
    assert 1 / speed.spread < published / speed.tokens_per_s < speed.spread


def test_the_efficiencies_are_the_fit():
    excess = statistics.geometric_mean(forecast_of(model, size).tokens_per_s / speed for model, size, speed in FITTED)
    assert excess == pytest.approx(1, abs=0.005), "Divide every profile's four efficiencies by this."


def test_bytes_cost_time_that_flops_alone_would_miss():
    def speed(*words):
        return forecast_of("hylo_llama_kda_1B", 2, *words).tokens_per_s

    assert 1.02 < speed("keep_scan_states=true") / speed("keep_scan_states=false") < 1.06
    assert speed("hardware=mi325x") > speed()
    assert speed("assumed_mfu=0.2", "keep_scan_states=false") == speed("assumed_mfu=0.2", "hardware=mi325x")


def speeds_with_a_registered_mixer():
    runpy.run_path(str(ROOT / "recipes/custom_mixer.py"))
    words = [[], ["pointwise_efficiency=0.05"], ["scan_efficiency=0.05"]]
    return [forecast_of("gdn_1B", 8, "hybrid_layer_pattern=CCCC", "vocab_size=128", *it).tokens_per_s for it in words]


def test_a_registered_mixer_is_planned_without_stating_its_bytes():
    plain, slow_memory, slow_scans = on_ranks(1, speeds_with_a_registered_mixer)[0]
    assert slow_memory < plain == slow_scans


def planned_over_counted(cases):
    ratios = {}
    for model, pattern, *words in cases:
        words += [f"hybrid_layer_pattern={pattern}", "vocab_size=1024", "hardware=mi300x", "reset_at_documents=false"]
        config = load_config(f"{model}_BF16-pretrain", words)
        work = dataclasses.replace(row_workload(config, gpu=True), rows=65536 // config.training.seq_length)
        layers = ModelShape.from_model(config.model).layers
        planned = sum((sublayer_traffic(config, layer, work) for layer in layers), head_traffic(config, work))
        counted = counted_models.count(config, "gfx942", work.rows, False)["ours"]["kinds"]
        for kind, size in dataclasses.asdict(planned).items():
            if size or counted[kind]["bytes"]:
                ratios[model, *words[:-3], kind] = size / counted[kind]["bytes"]
    return ratios


@pytest.mark.slow
def test_planned_bytes_are_within_a_tenth_of_the_counted_ones():
    cases = [["gdn_1B", "GG"], ["kda_1B", "KK"], ["hylo_llama_kda_1B", "KK"], ["mamba_370M", "MM"]]
    cases += [["gdn_1B", "GG", "keep_scan_states=true"], ["hylo_llama_kda_1B", "KK", "keep_scan_states=true"]]
    cases += [["hylo_llama_mamba_1B", "MM", f"hopper_workaround={value}"] for value in ("false", "true")]
    cases += [["hylo_llama_kda_1B", "++"], ["llama_1B", "**"], ["gdn_1B", "--"], ["gdn_1B", "G-", "precision=fp8"]]
    cases += [["kimi_linear_48B", "EE", "pipeline_model_parallel_size=1", "recompute_granularity=null"]]
    ratios = on_ranks(1, planned_over_counted, cases)[0]
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.1)


def test_plan_prints_a_range_that_is_wider_where_nothing_was_fitted():
    words = ["plan", "--config", "gdn_1B_BF16-pretrain", "--gpus", 8]
    assert "after a fit to Primus's published runs" in cli(*words, "hardware=mi300x").ok.out
    widths = []
    for hardware in ("mi300x", "h100"):
        found = json.loads(cli(*words, f"hardware={hardware}", "--json").ok.out)
        for name in ("seconds", "gpu_hours", "tokens_per_s_per_device"):
            least, most = found[f"estimated_{name}_range"]
            assert least < found[f"estimated_{name}"] < most
        widths.append(most / least)
    assert widths[0] < widths[1]


def test_plan_uses_what_tune_measured_for_these_settings_alone(monkeypatch, tmp_path, capsys):
    def speed(config, *words):
        capsys.readouterr()
        assert main(["plan", "--config", str(config), "--json", *words]) == 0
        found = json.loads(capsys.readouterr().out)
        return found["estimated_tokens_per_s_per_device"] if found["speed_is_measured"] else None

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "run_trial", lambda config, ranks, size, steps: tuning.Trial(size, 1, 700 + size))
    assert speed("quickstart") is None
    assert main(["tune", "--config", "quickstart", "--out", str(overlay := tmp_path / "tuned.yaml")]) == 0
    assert (speed("quickstart"), speed(overlay), speed(overlay, "lr=1e-3")) == pytest.approx((704, 708, 708))
    for other in ("seq_length=128", "model=gdn_tiny", "hardware=h100", "--gpus=2", "recompute_granularity=full"):
        assert speed(overlay, "micro_batch_size=4", other) is None, other
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    assert (speed("quickstart"), speed(overlay)) == (None, pytest.approx(708))
    assert speed(overlay, "micro_batch_size=2") == pytest.approx(708)


def test_a_measured_speed_is_carried_to_another_global_batch(monkeypatch, tmp_path):
    def plan(batch):
        words = [
            "hardware=mi300x",
            "pipeline_model_parallel_size=4",
            "micro_batch_size=1",
            f"global_batch_size={batch}",
        ]
        config = load_config("hylo_llama_mamba_8B_BF16-pretrain", words)
        return make_plan(config, 8, profile_budget(config), gpu=True)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    remember(plan(16).config, 8, Measurement(1, 16, 2 * estimated(plan(16)).tokens_per_s))
    for batch in (2, 16, 512):
        assert forecast(plan(batch), gpu=True).tokens_per_s == pytest.approx(2 * estimated(plan(batch)).tokens_per_s)


@pytest.mark.parametrize("word", ["optimizer=muon", "seq_length=32768", "matmul_efficiency=0.9", "model=mamba_370M"])
def test_the_narrow_range_is_only_for_runs_like_the_published_ones(word):
    assert forecast_of("gdn_1B", 1, word).spread > forecast_of("gdn_1B", 1).spread


def test_a_profile_that_states_no_bandwidth_is_estimated_by_one_share_of_its_peak():
    assert forecast_of("gdn_1B", 8, "memory_gb_per_s=null") == forecast_of("gdn_1B", 8, "assumed_mfu=0.3")


def test_tune_gives_up_the_scans_states_before_it_gives_up_batch_size(monkeypatch):
    def trial(config, ranks, size, steps):
        fits = size <= (4 if config.training.keep_scan_states is False else 1)
        return tuning.Trial(size, 1, 100 + size, "" if fits else "Out of memory")

    monkeypatch.setattr(tuning, "run_trial", trial)
    monkeypatch.setattr(tuning, "runs_on_gpu", lambda config: True)
    config = editable(load_config("gdn_1B_BF16-pretrain", ["hardware=mi300x"]))
    best = tuning.tune(config, 1, profile_budget(config), 1, lambda trial: None)
    assert (best.micro_batch_size, best.keep_scan_states) == (4, False)
