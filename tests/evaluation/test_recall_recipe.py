"""The comparison that the manual shows."""

import runpy
import sys

import pytest
from support import ROOT, on_ranks

import primus_hybrid
from primus_hybrid.shapes import ModelShape


def after_the_recipe(folder):
    sys.argv = ["recall.py", "--out", str(folder)]
    runpy.run_path(str(ROOT / "recipes/recall.py"), run_name="__main__")
    runs = [primus_hybrid.open_run(folder / name) for name in ("hybrid", "recurrent")]
    found = [[row["accuracy"] for row in primus_hybrid.evaluate(run, recall=True, seed=1)["recall"]] for run in runs]
    return *found, [ModelShape.from_model(run.config.model).parameters() for run in runs]


@pytest.mark.slow
@pytest.mark.extended
def test_recall_tells_a_hybrid_from_a_recurrent_model_of_its_size(tmp_path):
    [(hybrid, recurrent, sizes)] = on_ranks(1, after_the_recipe, tmp_path)
    assert sizes == [83_852, 85_528]
    assert min(hybrid) > 0.8 and max(recurrent) < 0.2
