"""The project where it is not installed: a bare checkout, and the bundle for a machine without a network."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, SHORT, Result, losses, records

TORCH_211 = [
    *("torch==2.11.0", "triton==3.6.0", "transformers==5.17.0"),
    *("numpy", "pyarrow", "einops", "psutil", "requests"),
]
OFFLINE = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_CACHE_DIR")}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


def test_a_bare_checkout_runs(tmp_path):
    (others := tmp_path / "others").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "primus_hybrid" not in path.name:
            (others / path.name).symlink_to(path)

    def bare(*words, cwd=tmp_path):
        return run(sys.executable, "-S", *words, cwd=cwd, PYTHONPATH=str(others))

    assert "No module named" in bare("-c", "import primus_hybrid").err
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert bare("-m", "primus_hybrid", "--version", cwd=ROOT).ok.out == f"primus-hybrid {version}\n"
    assert "--tiny" in bare(ROOT / "tools/gpu_check", "--help").ok.out
    child = "import checkout, os, sys; os.execl(sys.executable, sys.executable, '-S', '-c', 'import primus_hybrid')"
    bare("-c", child, cwd=ROOT / "tools").ok


@pytest.fixture
def build(monkeypatch, capsys):
    """`tools/bundle FOLDER`, with one small wheel in place of the downloads."""
    monkeypatch.syspath_prepend(ROOT / "tools")
    main = runpy.run_path(str(ROOT / "tools/bundle"))["main"]

    def build(folder, version=1):
        def collect_wheels(wheels, *_):
            wheels.mkdir()
            with zipfile.ZipFile(wheels / f"tqdm-{version}-py3-none-any.whl", "w") as wheel:
                wheel.writestr("tqdm.py", f"version = {version}")

        monkeypatch.setitem(main.__globals__, "collect_wheels", collect_wheels)
        monkeypatch.setattr(sys, "argv", ["bundle", str(folder), f"--arch={os.uname().machine}"])
        return Result(main(), *capsys.readouterr())

    return build


def test_a_second_build_replaces_only_the_first_and_keeps_tritons_cache(build, tmp_path):
    code = "import os, tqdm; print(tqdm.version, os.environ['TRITON_CACHE_DIR'])"
    for version in (1, 2):
        build(tmp_path, version).ok
        printed = run(sys.executable, tmp_path / "run", "python", "-c", code).ok.out
        assert printed == f"{version} {tmp_path / 'cache/triton'}\n"
        if version == 1:
            (tmp_path / "tools/mine").write_text("mine")
    assert [path.name for path in (tmp_path / "wheels").iterdir()] == ["tqdm-2-py3-none-any.whl"]
    assert (tmp_path / "tools/mine").read_text() == "mine"


def test_a_folder_that_is_not_a_bundle_is_left_alone(build, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    build(tmp_path).refused("is not a bundle")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_bundle_says_why_it_cannot_run(build, tmp_path):
    build(tmp_path).ok
    start = [sys.executable, tmp_path / "run"]
    assert run(*start, "python", "-c", "raise SystemExit(7)").code == 7
    run(*start, "gpu_chek").refused("Cannot run gpu_chek")
    run(*start, "--cache", tmp_path / "README.md", "python").refused("--cache")
    run(sys.executable, "-S", tmp_path / "run", "gpu_check").refused("has no torch")
    (tmp_path / "wheels/tqdm-1-py3-none-any.whl").write_bytes(b"cut short")
    run(*start, "gpu_check").refused("damaged")


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
@pytest.mark.extended
def test_the_bundle_trains_beside_torch_211_and_changes_none_of_its_files(tmp_path):
    """The network is cut off wherever the system lets a user do that."""
    offline = OFFLINE if shutil.which("unshare") and run(*OFFLINE, "true").code == 0 else []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        built = pool.submit(run, sys.executable, ROOT / "tools/bundle", tmp_path / "built")
        machine = Path(folder, "machine")
        python = machine / "bin/python"
        run("uv", "venv", "--python", sys.executable, machine, cwd=folder).ok
        run("uv", "pip", "install", "--python", python, f"--cache-dir={folder}/uv", *TORCH_211, cwd=folder).ok
        built.result().ok
        bundle = (tmp_path / "built").rename(tmp_path / "moved here")
        assert sum(path.stat().st_size for path in bundle.rglob("*")) < 12e6
        before = snapshot(machine)
        start = [*offline, python, bundle / "run"]
        train = ["primus-cli", "train", "--config", "quickstart", *SHORT]
        run(*start, *train, "train_iters=8", "run_dir=cpu", cwd=tmp_path).ok
        gpu = ["train_iters=2", "precision=bf16", "run_dir=gpu"]
        run(*start, "simulate_gpu", "--report=steps.jsonl", *train, *gpu, cwd=tmp_path).ok
        assert snapshot(machine) == before
    assert losses(tmp_path / "cpu")[-1] < losses(tmp_path / "cpu")[0] - 0.5
    assert [record["simulated"] for record in records(tmp_path / "gpu")] == [True, True]
    steps = [json.loads(line) for line in (tmp_path / "steps.jsonl").read_text().splitlines()]
    assert [(bool(step["kernels"]), step["unchecked"]) for step in steps] == [(True, [])] * 2
