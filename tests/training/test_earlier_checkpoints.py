"""Going on from a checkpoint that is damaged, or that a release with other losses saved."""

import os
import shutil

import pytest
from support import ROOT, cli

from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import set_aside

CORRECTED = "the losses may differ from those of the release"


@pytest.fixture(autouse=True)
def released_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format_2", tmp_path / "runs"))


def go_on(run, step):
    return cli("train", "--config", run, f"exit_interval={step}").ok.out


def test_a_corrected_loss_is_named_at_the_first_resume_only():
    first = go_on("tuned", 4)
    assert CORRECTED in first and "padding no longer counts" in first
    assert CORRECTED not in go_on("tuned", 5)


def test_a_run_whose_newest_step_is_damaged_does_not_stand_for_an_older_one():
    assert CORRECTED not in go_on("first", 4)
    run, _ = RunFolder.parse("first")
    os.truncate(next(run.step_folder(4).glob("*.safetensors")), 100)
    with pytest.raises(UserError, match=r"is truncated.*first@3"):
        open_checkpoint("first")
    cli("train", "--config", "mine.yaml", "load=first", "run_dir=new").refused("is truncated", "first@3")
    set_aside(run, 4)
    with pytest.raises(UserError, match=r"step 4, is damaged.*first@3"):
        open_checkpoint("first")
    assert open_checkpoint("first@3").step == 3
