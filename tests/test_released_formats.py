"""Runs saved by earlier releases. Never regenerate these fixtures: add a new folder with a new format version.

`run_format_1` has every kind of layer, and was saved at step 2 by four ranks with TP=2. Its prepared data is
`data/format_1`.
"""

import json
import shutil

import pytest
from support import ROOT, cli, losses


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
