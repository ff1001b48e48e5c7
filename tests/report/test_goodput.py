"""Where the time went, on a history whose answer is worked out by hand."""

import json

import pytest
from support import cli
from test_report_page import make_run, page_of

from primus_hybrid.run import RunFolder
from primus_hybrid.run.attempts import Attempt, Times


@pytest.fixture
def run(tmp_path):
    """Steps take 10 s. The first attempt hangs after step 30, and the third goes on from step 20."""
    run = RunFolder(make_run(tmp_path / "run", 60))
    first = Times(50, 0, 30, steps=300, warm_up=20, saves=10, evaluation=15, data_wait=5)
    attempts = [
        Attempt("7", 0, 460, None, first, "failed", "<b>Rank 3</b> has hung.", "gpu0"),
        Attempt("7", 460, 480, 20),
        Attempt("7", 600, 950, 20, Times(640, 20, 50, steps=300, saves=10), "stopped", "SIGINT"),
        Attempt("8", 90000, 90130, 50, Times(90030, 50, 60, steps=100), "finished"),
    ]
    for number, attempt in enumerate(attempts, start=1):
        attempt.write(run.attempt_file(number))
    return run


def test_every_second_is_counted_once_but_for_the_users_own_pause(run):
    report = json.loads(cli("report", run, "--json").ok.out)
    (own,) = report["runs"]
    assert own["seconds"] == {
        "training": 600,
        "start_up": 70 + 20 + 40 + 30,
        "repeated_steps": 100,
        "saves": 20,
        "evaluation": 15,
        "data_wait": 5,
        "ending": 60,
        "downtime": 120,
    }
    assert report["goodput"] == own["goodput"] == pytest.approx(600 / (950 + 130))
    assert [(failure["step"], failure["host"]) for failure in own["failures"]] == [(30, "gpu0"), (None, None)]
    assert not (run.path / "report.html").exists()


def test_the_page_shows_it_and_a_record_that_was_cut_short_is_left_out(run, tmp_path):
    run.attempt_file(5).write_text('{"job": "8", "be')
    page = page_of(tmp_path, run.path, make_run(tmp_path / "of an earlier release", 3))
    assert "<td>55.6%</td><td>4</td>" in page
    assert "&lt;b&gt;Rank 3" in page and "The launcher was killed." in page
