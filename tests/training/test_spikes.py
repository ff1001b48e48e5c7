"""A planted spike: one document of noise lies among sums."""

import json
import re
import shlex

import pytest
from support import cli, records, train

RUN = ("hybrid_layer_pattern=G-", "hidden_size=32", "train_data_path=corpus.jsonl", "train_iters=50", "lr=1e-2")
RUN += ("save_interval=10", "seed=3", "diagnostics_interval=5")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spike")
    texts = [f"{n % 7} and 1 make {n % 7 + 1}." for n in range(420)]
    texts[200] = "".join(chr(0x4E00 + n * 7919 % 20000) for n in range(21)) + "\x1b[2J"
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    train("run", *RUN, cwd=folder).ok
    return folder


@pytest.fixture(scope="module")
def spikes(home):
    cli("report", "run", cwd=home).ok
    return [int(step) for step in re.findall(r"primus-cli batch run@(\d+)", (home / "run/report.html").read_text())]


def test_it_is_found_shown_and_passed(home, spikes):
    assert spikes
    for step in spikes:
        shown = cli("batch", f"run@{step}", cwd=home).ok.out
        assert "corpus.jsonl, document 201" in shown and "\x1b" not in shown
    back = [f"branch=run@{(spikes[0] - 1) // 10 * 10}", f"iterations_to_skip={spikes}", "run_dir=passed"]
    cli("train", "--config", "run", *back, cwd=home).ok
    cli("report", "passed", cwd=home).ok
    page = (home / "passed/report.html").read_text()
    assert "Spikes in the loss" not in page
    assert all(
        words in page for words in ("mark-branch", "mark-skip", "mark-change", "Branched from run@", "State RMS")
    )


def test_the_guard_skips_it_alike_in_any_layout_and_after_a_resume(home, spikes):
    guarded = [*RUN, "spike_sigma=6", "spike_window=10"]
    train("one", *guarded, cwd=home).ok
    train("two", *guarded, "--nproc=2", "context_parallel_size=2", f"exit_interval={spikes[0] - 1}", cwd=home).ok
    train("two", *guarded, "--nproc=2", cwd=home).ok
    for run in ("one", "two"):
        assert [r["step"] for r in records(home / run) if r.get("skip_reason") == "spike"] == spikes


def test_too_many_end_the_run_with_a_command_that_goes_back(home, spikes):
    ended = train("it's strict", *RUN, "spike_sigma=6", "spike_window=10", "max_spikes_in_a_row=0", cwd=home)
    command = shlex.split(ended.refused(f"On steps {spikes[0]},", code=1).err.splitlines()[-1])
    cli(*command[1:], f"train_iters={spikes[0]}", cwd=home).ok
    assert records(home / f"it's strict-from-{(spikes[0] - 1) // 10 * 10}")[-1]["skip_reason"] == "asked"
