"""Reports of sweeps and ladders, from folders whose metrics are made by hand."""

import json
import re

import pytest

from primus_hybrid.cli import main
from primus_hybrid.config import config_yaml
from primus_hybrid.config.resolve import config_of
from primus_hybrid.config.sweep import combinations
from primus_hybrid.launch.ladder import LadderRequest, prepare_ladder


def write_run(config, val_loss, last_step=None):
    """It has 0.5 more halfway."""
    last = last_step or config.training.train_iters
    points = {1: 5.5, last // 2: val_loss and val_loss + 0.5, last: val_loss}
    records = [
        {"step": step, "tokens": config.tokens_after(step), "loss": loss, "val_loss": loss}
        for step, loss in points.items()
    ]
    config.run.path.mkdir(parents=True, exist_ok=True)
    config.run.config_file.write_text(config_yaml(config))
    config.run.metrics_file.path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def report(capsys):
    def figures(*words):
        capsys.readouterr()
        assert main(["report", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return figures


def sweep(folder, *words):
    runs = combinations("quickstart", [f"run_dir={folder}", "split=9,1", *words])
    return {run.name: config_of(run.layers) for run in runs}


def test_the_best_of_a_sweep_is_the_best_mean_over_its_seeds(tmp_path, report):
    runs = sweep(tmp_path, "lr=1e-3,3e-3,1e-2,3e-2", "seed=1,2")
    for config, loss in zip(runs.values(), [2.6, 2.7, 2.0, 2.1, 1.9, 2.4, None, 1.0], strict=True):
        write_run(config, loss, 50 if loss == 1.0 else None)
    figures = report(tmp_path)
    assert [trial["values"] for trial in figures["ranking"]] == [{"lr": 3e-3}, {"lr": 1e-2}, {"lr": 1e-3}]
    assert figures["best"]["loss"] == pytest.approx(2.05) and len(figures["runs"]) == 8 and "goodput" in figures
    assert [trial["tokens_to_loss"] / 2048 for trial in figures["ranking"]] == [100, 150, 200]
    assert figures["left_out"] == {
        "lr=0.03_seed=1": "it has no finite validation loss at its last step",
        "lr=0.03_seed=2": "it is unfinished, at step 50 of 200",
    }
    together = report(tmp_path, tmp_path / "lr=0.01_seed=1")
    assert (set(together), len(together["runs"])) == ({"goodput", "runs"}, 9)


def test_a_sweeps_page_draws_each_swept_value_and_keeps_the_users_text_as_text(tmp_path, capsys):
    runs = sweep(tmp_path, "lr=1e-3,3e-3", "wandb_project=<script>$a_$,<img src=x>")
    for config, loss in zip(runs.values(), [2.4, 2.3, 2.1, 2.2], strict=True):
        write_run(config, loss)
    assert main(["report", str(tmp_path)]) == 0
    said, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert "The best is lr=0.003 wandb_project=<script>$a_$, with a validation loss of 2.1000." in said
    assert "the largest lr of the sweep" in said
    charts = dict(re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", page, re.S))
    assert ">0.003</text>" in charts["Validation loss against lr"]
    assert "&lt;script&gt;$a_$" in charts["Validation loss against wandb_project"]
    assert "<script" not in page and "<img" not in page


def test_a_setting_whose_name_ends_a_swept_ones_is_not_swept(tmp_path, report):
    for config in sweep(tmp_path, "width=32,64", "lr=auto", "min_lr=0,1e-4", "ffn_hidden_size=64,128").values():
        write_run(config, 2.0)
    assert list(report(tmp_path)["best"]["values"]) == ["ffn_hidden_size", "min_lr", "width"]


def test_losses_that_measure_different_things_have_no_best(tmp_path, report):
    for config in sweep(tmp_path, "seq_length=64,128").values():
        write_run(config, 2.0)
    figures = report(tmp_path)
    assert figures["best"] is None and "another seq_length" in figures["reason"]


def law(rung):
    return 1 + 30 / rung.parameters**0.35 + 60 / rung.tokens**0.3


@pytest.fixture
def ladder(tmp_path):
    words = [f"run_dir={tmp_path}", "split=9,1", "train_iters=2000", "width=192", "hybrid_layer_pattern=K-"]
    ladder = prepare_ladder(LadderRequest("quickstart", words, None, (32, 48, 64, 96), None, (), None), lambda _: 1)
    ladder.write()
    return ladder


def test_a_ladder_predicts_its_experiment_from_the_folder_alone(tmp_path_factory, ladder, report, capsys):
    for rung in ladder.record.rungs:
        write_run(ladder.plans[rung.name].config, law(rung))
    expected = law(ladder.record.experiment)
    write_run(ladder.experiment, 1.25 * expected)
    moved = ladder.folder.rename(tmp_path_factory.mktemp("elsewhere") / "moved")
    figures = report(moved, "--out", moved / "page.html")
    low, high = figures["predicted_loss_interval"]
    assert low < figures["predicted_loss"] == pytest.approx(expected, rel=1e-3) and expected < high
    assert (figures["reason"], figures["left_out"], figures["measured_loss"]) == (None, {}, 1.25 * expected)
    assert figures["held_out"]["run"] == ladder.record.rungs[-1].name and figures["estimated_gpu_hours"] > 0
    page = (moved / "page.html").read_text()
    for part in (f"is {expected:.4f} (95% interval", "off by -20.00%", "The planner estimates", "against compute"):
        assert part in page


def test_unfinished_and_diverged_rungs_are_left_out_by_name(ladder, report):
    rungs = ladder.record.rungs
    figures = report(ladder.folder)
    assert (figures["predicted_loss"], figures["runs"], len(figures["left_out"])) == (None, [], 12)
    assert main(["report", str(ladder.folder)]) == 2

    spoilt = {0: (5.6, None), 5: (4.0, None), 8: (None, None), 11: (2.0, 10)}
    for index, rung in enumerate(rungs):
        write_run(ladder.plans[rung.name].config, *spoilt.get(index, [law(rung)]))
    figures = report(ladder.folder)
    assert list(figures["left_out"]) == [rungs[index].name for index in spoilt]
    reasons = ["no lower than at its first step", "far above", "no finite validation loss", "unfinished"]
    assert all(part in reason for part, reason in zip(reasons, figures["left_out"].values(), strict=True))
    assert figures["predicted_loss"] == pytest.approx(law(ladder.record.experiment), rel=1e-3)

    write_run(ladder.plans[rungs[1].name].config, 2.0, rungs[1].steps + 1)
    figures = report(ladder.folder)
    assert "trained beyond" in figures["left_out"][rungs[1].name]
    assert (figures["predicted_loss"], figures["predicted_loss_interval"]) == (None, None)
    assert "There are 7" in figures["reason"]


@pytest.mark.parametrize("damage", [lambda text: text[:99], lambda text: text.replace('"experiment",', '"../run",')])
def test_a_damaged_record_is_refused(ladder, capsys, damage):
    file = ladder.folder / "ladder.json"
    file.write_text(damage(file.read_text()))
    assert main(["report", str(ladder.folder), "--json"]) == 2
    assert "ladder.json is not a ladder's record" in capsys.readouterr().err
