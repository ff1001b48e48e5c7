"""Finding the GPU, its profile and its variables, on mocked machines."""

import json
import os
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
from support import cli, train

from primus_hybrid import load_config
from primus_hybrid.config import catalog, config_yaml
from primus_hybrid.hardware import devices
from primus_hybrid.hardware.devices import GIB
from primus_hybrid.hardware.doctor import Setup, findings
from primus_hybrid.planning import machine as planning_machine
from primus_hybrid.planning.machine import apply_environment, kernel_backend, machine_budget, requested_topology


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(devices, "KFD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(devices, "_has_a_driver", lambda: False)

    def install(model, gibibytes, count=8):
        if isinstance(model, str):
            (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + f"echo '{model}, {gibibytes * 1024}'\n" * count)
            (tmp_path / "nvidia-smi").chmod(0o755)
        for index, version in enumerate([0] + [model] * count if isinstance(model, int) else []):
            bank = tmp_path / "nodes" / str(index) / "mem_banks" / "0"
            bank.mkdir(parents=True)
            (bank.parent.parent / "properties").write_text(f"simd_count 1216\ngfx_target_version {version}\n")
            (bank / "properties").write_text(f"heap_type 1\nsize_in_bytes {gibibytes * GIB}\n")
        devices.visible_gpus.cache_clear()

    yield install
    devices.visible_gpus.cache_clear()


@pytest.mark.parametrize(
    ("model", "gibibytes", "profile"),
    [
        (90402, 191, "mi300x"),
        (90402, 255, "mi325x"),
        (90500, 287, "mi355x"),
        (90010, 64, "generic"),
        ("NVIDIA H100 80GB HBM3", 79, "h100"),
        ("NVIDIA H200", 140, "h200"),
        ("NVIDIA GeForce RTX 4090", 24, "generic"),
    ],
)
def test_the_gpu_is_detected(machine, model, gibibytes, profile):
    machine(model, gibibytes)
    config = load_config("quickstart")
    assert (config.hardware.profile, kernel_backend(config)) == (profile, "fla")
    assert machine_budget(config, 8).bytes == gibibytes * GIB
    assert requested_topology(config, None).ranks == 8
    assert kernel_backend(load_config("quickstart", ["hardware=cpu"])) == "chunked"


@pytest.mark.parametrize(
    ("name", "arch", "profile"), [("NVIDIA H100", None, "h100"), ("AMD Instinct", "gfx942:sramecc+:xnack-", "mi300x")]
)
def test_a_gpu_that_only_torch_sees_is_used(machine, tmp_path, monkeypatch, name, arch, profile):
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace as Of\nprint('a warning')\n"
        f"gpu, version = Of(name={name!r}, total_memory={190 * GIB}, gcnArchName={arch!r}), Of(hip={arch!r})\n"
        "cuda = Of(is_available=lambda: True, device_count=lambda: 2, get_device_properties=lambda index: gpu)\n"
    )
    monkeypatch.setattr(devices, "_has_a_driver", lambda: True)
    monkeypatch.setattr(subprocess, "run", partial(subprocess.run, env={"PYTHONPATH": str(tmp_path)}))
    devices.visible_gpus.cache_clear()
    config = load_config("quickstart")
    assert (config.hardware.profile, kernel_backend(config), requested_topology(config, None).ranks) == (
        profile,
        "fla",
        2,
    )


def test_a_gpus_profile_without_a_gpu_says_that_it_trains_on_the_cpu(tmp_path):
    assert "no GPU is visible, so this trains on the CPU" in train(tmp_path, "hardware=h100", "train_iters=1").ok.out


@pytest.mark.parametrize(
    ("words", "overlaps"),
    [
        ("hardware=h100", True),
        ("hardware=mi300x", False),
        ("hardware=mi355x", False),
        ("hardware=mi300x overlap_grad_reduce=true", True),
        ("hardware=mi300x overlap_param_gather=true", True),
        ("hardware=mi300x use_distributed_optimizer=false", True),
    ],
)
def test_instinct_gpus_do_not_overlap_beside_the_distributed_optimizer_unasked(words, overlaps):
    assert load_config("quickstart", words.split()).parallel.overlap_grad_reduce == overlaps


@pytest.mark.parametrize(
    ("words", "triton", "expected"),
    [
        ("hardware=h100", "3.6.0", True),
        ("hardware=h200", "3.7.0+git4f2a", True),
        ("hardware=h100", "3.7.1", False),
        ("hardware=mi300x", "3.6.0", False),
        ("hardware=h100 hopper_workaround=false", "3.6.0", False),
    ],
)
def test_the_planner_knows_when_the_hopper_workaround_applies(monkeypatch, words, triton, expected):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [SimpleNamespace(version=triton)])
    uncached = planning_machine._triton_needs_the_workaround.__wrapped__
    monkeypatch.setattr(planning_machine, "_triton_needs_the_workaround", uncached)
    assert planning_machine.uses_hopper_workaround(load_config("quickstart", words.split())) == expected


def test_a_detected_gpu_picks_its_overlay_and_only_visible_ones_count(machine):
    os.environ["HIP_VISIBLE_DEVICES"] = "2,5"
    machine(90402, 191)
    config = load_config("kda_1B_BF16-pretrain.yaml")
    assert (config.training.global_batch_size, requested_topology(config, None).ranks) == (448, 2)


def test_a_saved_config_detects_the_next_machine_but_keeps_a_stated_budget(machine, tmp_path):
    (tmp_path / "saved.yaml").write_text(config_yaml(load_config("quickstart", ["memory_budget_gib=50"])))
    machine(110501, 1, count=1)
    config = load_config(tmp_path / "saved.yaml")
    assert config.hardware.profile == "strix_halo"
    assert str(machine_budget(config, 1)) == "50 GiB (stated by memory_budget_gib)"


def test_the_users_variables_win(machine):
    machine(90500, 287)
    os.environ.update(GPU_MAX_HW_QUEUES="8", PYTORCH_HIP_ALLOC_CONF="max_split_size_mb:64")
    apply_environment(load_config("quickstart"))
    assert (os.environ["GPU_MAX_HW_QUEUES"], os.environ["RCCL_WARP_SPEED_AUTO"]) == ("8", "0")
    assert "PYTORCH_ALLOC_CONF" not in os.environ


@pytest.mark.parametrize("name", catalog.preset_names("hardware"))
def test_every_variable_has_its_reason(name):
    assert all(
        variable.reason for variable in load_config("quickstart", [f"hardware={name}"]).hardware.environment.values()
    )


def test_doctor_knows_bad_combinations():
    def found(profile, triton, sees_gpu=True, **environment):
        versions = {"triton": triton, "megatron-core": "0.21.0", "fla-core": "0.6.2"}
        return " ".join(finding.text for finding in findings(Setup(profile, versions, sees_gpu, False, environment)))

    assert "3.7.1 or later" in found("h100", "3.6.0")
    assert ("Mamba2" in found("h100", "3.6.0"), "GDN" in found("h100", "3.6.0")) == (True, False)
    assert found("h100", "3.7.1") == found("mi300x", "3.6.0") == ""
    assert "a ROCm build" in found("mi300x", "3.6.0", sees_gpu=False)
    assert "MoE" in found("mi300x", "3.6.0", PYTORCH_TUNABLEOP_TUNING="1")


def test_doctor_checks_this_machine():
    report = json.loads(cli("doctor", "--json").ok.out)
    assert (report["versions"]["megatron-core"], report["backend"]) == ("0.21.0", "chunked")
    assert report["kernels"]["kda, packed"]
