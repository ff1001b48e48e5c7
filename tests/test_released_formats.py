"""Runs saved by earlier releases. Never regenerate these fixtures: add a new folder with a new format version.

`run_format_1` has every kind of layer, and was saved at step 2 by four ranks with TP=2. Its prepared data is
`data/format_1`.

`runs_format_1` holds three runs that were stopped at step 3, with their configs and prepared data: a blend that
validates, a run loaded from it, and one from a Primus file. `went_on.json` is what that release logged on resuming.
"""

import json
import shutil

import pytest
from support import ROOT, cli, losses, records

from primus_hybrid.config import config_yaml, load_config
from primus_hybrid.config.finish import finish


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/run_format_1", tmp_path / "moved")


def test_format_1_gives_its_log_probabilities(run):
    scored = json.loads(cli("eval", run, "--text", "Hello", "--json").ok.out)
    assert scored["logprobs"] == pytest.approx([-5.719872, -4.941939, -6.125581, -4.942205], abs=1e-4)


def test_format_1_resumes_with_its_optimizer_and_data_position(run):
    data = f"train_data_path={ROOT / 'tests/data/format_1/corpus'}"
    cli("train", "--config", run, data, "tensor_model_parallel_size=1", cwd=run.parent).ok
    assert losses(run) == pytest.approx([5.920271, 5.496062, 5.320921, 5.217331], abs=1e-4)
    cli("report", run, "--out", run / "report.html").ok


@pytest.mark.parametrize(
    ("source", "name"), [("MI300X/{}.yaml", "micro_batch_size"), ("{}", "max_micro_batch_size")], ids=["path", "name"]
)
def test_a_run_keeps_the_defaults_that_it_began_with(tmp_path, source, name):
    """This overlay's micro-batch was 4 in the first release, and every GPU overlapped its reduction."""

    def config(*words):
        experiment = source.format("hylo_llama_kda_1B_BF16-pretrain")
        return load_config(experiment, ["hardware=mi300x", f"run_dir={tmp_path}", *words])

    def resumed(*words):
        now = finish(config(*words))
        return getattr(now.training, name), now.parallel.overlap_grad_reduce

    assert resumed() == (8, False)
    (tmp_path / "checkpoints/step_00000001").mkdir(parents=True)
    without_origin = config_yaml(config(f"{name}=4", "overlap_grad_reduce=true")).partition("origin:")[0]
    (tmp_path / "config.yaml").write_text(without_origin)
    assert resumed() == (4, True)
    assert resumed(f"{name}=2", "overlap_grad_reduce=false") == (2, False)
    assert resumed("hardware=mi355x")[0] == 8


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("blend", "--config mine.yaml run_dir=blend"),
        ("blend", "--config blend exit_interval=null"),
        ("branch", "--config mine.yaml run_dir=branch branch=blend@3"),
        ("loaded", "--config mine.yaml run_dir=loaded load=blend@3 seed=7"),
        ("primus", "--config primus.yaml"),
    ],
)
def test_a_released_run_goes_on_to_the_losses_that_its_release_logged(tmp_path, name, words):
    """The Primus file is silent on its rate, warm-up, weight decay and batch, whose defaults have changed since."""
    folder = shutil.copytree(ROOT / "tests/fixtures/runs_format_1", tmp_path / "runs")
    cli("train", *words.split(), cwd=folder).ok
    expected = json.loads((folder / "went_on.json").read_text())[name.replace("branch", "blend")]
    for metric, values in expected.items():
        assert [record.get(metric) for record in records(folder / name)] == pytest.approx(values, abs=1e-5), metric


def test_a_released_runs_derived_values_follow_a_new_rate(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/runs_format_1", tmp_path / "runs")
    assert load_config(folder / "blend", ["lr=1e-4"]).optimizer.min_lr == 1e-5
    assert load_config(folder / "blend", ["train_tokens=1024"]).training.train_iters == 16
