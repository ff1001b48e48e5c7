"""Nothing that a simulation writes passes for training, and it spoils no real run."""

import sys

import pytest
from simulated_runs import MARKS, TINY, forked, simulate, two_steps
from support import ROOT, SHORT, cli, records, train

pytestmark = MARKS


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("simulated")
    two_steps(*TINY, "mock_data=false", "save_checkpoints=true", f"run_dir={run_dir}").result.ok
    return run_dir


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def test_every_line_is_marked_and_no_dashboard_is_written(simulated):
    assert [record["simulated"] for record in records(simulated)] == [True, True]
    assert not list(simulated.rglob("*tfevents*"))


def test_it_is_not_resumed_loaded_exported_or_reported(simulated, tmp_path):
    before = contents(simulated)
    for words in (
        ["train", "--config", *TINY, "mock_data=false", "train_iters=4", f"run_dir={simulated}"],
        ["train", "--config", simulated / "config.yaml", "hardware=cpu", "train_iters=4"],
        ["train", "--config", "quickstart", f"load={simulated}", f"run_dir={tmp_path / 'next'}"],
        ["convert", simulated, "--to", "hf", "--out", tmp_path / "hf"],
        ["generate", simulated, "--prompt", "a"],
        ["eval", simulated, "--text", "Hello"],
        ["report", simulated],
        ["report", simulated, "--json"],
    ):
        cli(*words).refused("simulated run")
    assert contents(simulated) == before and not (tmp_path / "hf").exists()


def test_a_simulation_does_not_export_either(simulated, tmp_path):
    forked(["convert", simulated, "--to", "hf", "--out", tmp_path / "hf"]).result.refused("simulated")


@pytest.mark.parametrize("saved", ["true", "false"])
def test_a_real_run_is_left_alone(tmp_path, saved):
    train(tmp_path, "train_iters=1", f"save_checkpoints={saved}").ok
    before = contents(tmp_path)
    two_steps("quickstart", *SHORT, f"run_dir={tmp_path}").result.refused("holds a real run")
    assert contents(tmp_path) == before


def test_the_tool_refuses_what_it_cannot_run():
    simulate().refused("give a command")
    simulate("primus-clii").refused("There is no command primus-clii")
    simulate("--gpus", 0, "true").refused("at least 1")
    assert simulate("sh", "-c", "exit 7").code == 7


@pytest.mark.extended
def test_the_gpu_tests_run_without_a_crash_and_do_not_pass():
    # Each test with some of its parameters. The GPU check's simulated run launches every kernel, the families' runs
    # take whole rows, and Muon leaves some weights to AdamW.
    some = "(gdn or not test_a_kernel) and not whole and not adam"
    options = ["-m", "gpu", "-k", some, "-n0", "-rs", "-p", "no:cacheprovider"]
    result = simulate(sys.executable, "-m", "pytest", *options, cwd=ROOT).ok
    assert "ran on a simulated GPU" in result.out and "needs a GPU" not in result.out and "passed" not in result.out
