import json
import re
from pathlib import Path

import pytest

from primus_hybrid.config import config_yaml, load_config
from primus_hybrid.errors import UserError
from primus_hybrid.report.charts import CHARTS, COLOURS, draw
from primus_hybrid.report.page import write_report
from primus_hybrid.report.runs import RunData


def make_run(folder: Path, steps: int, *overrides: str, extra=lambda step: {}) -> Path:
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(config_yaml(load_config("quickstart", overrides)))
    constant = {"grad_norm": 1.0, "lr": 1e-3, "tokens_per_s": 5000.0, "tflops": 0.05, "memory_bytes": 3 * 2**29}
    rows = (
        {"step": step, "tokens": 2048 * step, "loss": 2 + 1 / step, **constant, **extra(step)}
        for step in range(1, steps + 1)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def page_of(tmp_path: Path, *runs: Path) -> str:
    write_report(runs, tmp_path / "report.html")
    return (tmp_path / "report.html").read_text()


def test_runs_are_overlaid_and_their_differences_listed(tmp_path):
    validated = {"val_loss": 2.25, "val_bits_per_byte": 3.25}
    first = make_run(tmp_path / "a/run", 10, extra=lambda step: validated if step == 10 else {})
    second = make_run(tmp_path / "b/run", 5, "lr=0.5", "min_lr=0", extra=lambda step: {"expert_load": 1.5})
    page = page_of(tmp_path, first, second)
    charts = dict(re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", page, re.S))
    assert list(charts) == [chart.title for chart in CHARTS[:8]]
    drawn = {title: [colour in svg for colour in COLOURS[:2]] for title, svg in charts.items()}
    assert drawn["Training loss"] == [True, True]
    assert drawn["Validation loss"] == [True, False] and drawn["Expert load"] == [False, True]
    assert "a/run" in page and "<td>2.2500</td><td>5,000</td><td>0.05</td><td>1.50</td>" in page
    differences = page.partition('id="differences"')[2].partition("</table>")[0]
    assert re.findall(r"<tr><th>(\w+\.\w+)</th>", differences) == ["optimizer.lr", "optimizer.min_lr"]
    assert not re.search(r'<script|<link|src=|href="[^#]', page)


def test_users_text_is_escaped(tmp_path):
    first = make_run(tmp_path / "<img onerror=x> $a_$", 1, "wandb_project=<script>alert(1)</script>")
    page = page_of(tmp_path, first, make_run(tmp_path / "漢字", 1))
    assert "<script" not in page and "<img" not in page
    assert "&lt;script&gt;alert(1)" in page and "&lt;img onerror=x&gt; $a_$" in page and "漢字" in page


def test_skipped_steps_and_a_half_written_line_are_tolerated(tmp_path):
    skipped = {"skipped": True, "loss": None, "grad_norm": float("nan")}
    folder = make_run(tmp_path / "run", 4, extra=lambda step: skipped if step == 2 else {})
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tok')
    assert RunData.read(folder).series("grad_norm")[0].tolist() == [2048, 6144, 8192]
    assert "<td>1</td></tr>" in page_of(tmp_path, folder)


def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path):
    run = RunData.read(make_run(tmp_path / "run", 50_000, extra=lambda step: {"loss": 9.0} if step == 30_001 else {}))
    svg = draw(CHARTS[0], [run])
    assert len(svg) < 100_000 and ">9</text>" in svg


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        page_of(tmp_path, tmp_path)
    folder = make_run(tmp_path / "run", 0)
    with pytest.raises(UserError, match="no step yet"):
        page_of(tmp_path, folder)
    (folder / "metrics.jsonl").write_text('{"step": 1, "tokens": 8}\nbroken\n')
    with pytest.raises(UserError, match=r"metrics\.jsonl, line 2"):
        page_of(tmp_path, folder)
    with pytest.raises(UserError, match="html"):
        write_report([folder], folder / "metrics.jsonl")
