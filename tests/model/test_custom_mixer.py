import os
import runpy
import sys

import pytest
from support import ROOT, SHORT, losses, on_ranks


def run_recipe(*overrides):
    sys.argv = ["custom_mixer.py", *SHORT, "train_iters=4", "lr=1e-3", *overrides]
    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["RANK"]
    runpy.run_path(str(ROOT / "recipes" / "custom_mixer.py"), run_name="__main__")


def test_a_mixer_from_another_file_trains_and_resumes_in_any_layout(tmp_path):
    on_ranks(1, run_recipe, f"run_dir={tmp_path / 'one'}")
    for layout in ("tensor_model_parallel_size=2", "context_parallel_size=2"):
        on_ranks(2, run_recipe, f"run_dir={tmp_path / 'two'}", layout, "exit_interval=2")
    assert losses(tmp_path / "one")[-1] < losses(tmp_path / "one")[0] - 0.3
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)
