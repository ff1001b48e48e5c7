"""Runs saved by earlier releases. Never regenerate these fixtures: add a new folder with a new format version.

`run_format_1` has every kind of layer, and was saved at step 2 by four ranks with TP=2. Its prepared data is
`data/format_1`.

`runs_format_1` holds three runs that were stopped at step 3, with their configs and prepared data: a blend that
validates, a run loaded from it, and one from a Primus file. `went_on.json` is what that release logged on resuming.

`text_format_1` holds another such run, on a Hub-style folder and on data prepared from it, whose tokenizer has a start
token and a class that rebuilds it. That release read the test file and the licence, missed the `.xz`, and
added no start token.

`data/format_2` holds the runs of `FORMAT_2_RUNS` as version 0.1.0 left them, with prepared text and prepared
conversations. The branch was stopped at step 5 and the others at step 3. `went_on.json` is what it logged on resuming.
"""

import json
import shutil

import pytest
from support import ROOT, cli, losses, records

from primus_hybrid import open_run
from primus_hybrid.config import config_yaml, load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.data.tokenizer import load_tokenizer

FORMAT_2_RUNS = {
    "first": "",
    "branch": "branch=first@3 global_batch_size=2 train_data_path=[0.2,sums,0.8,words.jsonl]",
    "loaded": "load=first@3 seed=7 seq_length=32 train_iters=6",
    "taught": "load=first@3 objective=distill teacher=first@3 distill_ce_weight=0.25 freeze=[embedding] seed=8 "
    "optimizer=muon",
    "tuned": "load=first@3 train_data_path=chat valid_data_path=[] tokenizer_model=./chat_tokenizer seq_length=32 "
    "train_iters=6",
}
"""What each run added to `--config mine.yaml`."""


def assert_logged(run, expected):
    for metric, values in expected.items():
        assert [record.get(metric) for record in records(run)] == pytest.approx(values, abs=1e-5), metric


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/run_format_1", tmp_path / "moved")


def test_format_1_gives_its_log_probabilities(run):
    scored = json.loads(cli("eval", run, "--text", "Hello", "--json").ok.out)
    assert scored["logprobs"] == pytest.approx([-5.719872, -4.941939, -6.125581, -4.942205], abs=1e-4)


@pytest.mark.parametrize("folder", ["fixtures/run_format_1", "data/format_2/first"])
def test_a_stored_run_recovers_by_itself_like_a_new_one(folder):
    assert "max_restarts: 0" in (ROOT / "tests" / folder / "config.yaml").read_text()
    assert open_run(ROOT / "tests" / folder).config.parallel.max_restarts is None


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
    assert_logged(folder / name, json.loads((folder / "went_on.json").read_text())[name.replace("branch", "blend")])


def test_primuss_start_is_that_of_a_released_run_which_keeps_saying_so(tmp_path):
    """The first steps show the start. Later ones magnify each CPU's rounding, also in the release's own code."""
    folder = shutil.copytree(ROOT / "tests/fixtures/runs_format_1", tmp_path / "runs")
    cli(
        "train", "--config", "mine.yaml", "run_dir=again", "init_method=primus", "train_on_held_out=true", cwd=folder
    ).ok
    released = json.loads((folder / "went_on.json").read_text())["blend"]["loss"]
    assert losses(folder / "again")[:3] == pytest.approx(released[:3])
    resumed, new = (load_config(folder / "mine.yaml", [f"run_dir={folder / name}"]) for name in ("blend", "new"))
    assert (finish(resumed).model.init_method, finish(new).model.init_method) == ("primus", "quiet")


def test_a_released_runs_derived_values_follow_a_new_rate(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/runs_format_1", tmp_path / "runs")
    assert load_config(folder / "blend", ["lr=1e-4"]).optimizer.min_lr == 1e-5
    assert load_config(folder / "blend", ["train_tokens=1024"]).training.train_iters == 16


@pytest.fixture
def text(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/text_format_1", tmp_path / "text")


@pytest.mark.parametrize("start", [[], ["branch=run@3"]], ids=["resume", "branch"])
def test_a_released_run_keeps_its_files_and_ids_and_says_so(text, start):
    words = ["train", "--config", "mine.yaml", f"run_dir={(run := 'branch' if start else 'run')}", *start]
    said = cli(*words, "exit_interval=4", cwd=text).ok.out
    assert "leave out corpus/LICENSE.txt, corpus/test-0.jsonl and read corpus/train-1.jsonl.xz" in said
    assert "would begin each document with <s>" in said
    cli(*words, cwd=text).ok
    assert_logged(text / run, json.loads((text / "went_on.json").read_text()))


def test_a_branch_of_a_released_run_changes_its_blend_and_goes_on_in_each_source(text):
    def from_the_folder(run, steps):
        batches = (json.loads(cli("batch", f"{run}@{step}", "--json", cwd=text).ok.out) for step in steps)
        return [sample["token_ids"] for batch in batches for sample in batch["samples"] if sample["source"] == "corpus"]

    cli(
        "train",
        "--config",
        "mine.yaml",
        "run_dir=new",
        "branch=run@3",
        f"train_data_path=corpus={text}/corpus/",
        "train_on_held_out=true",
        cwd=text,
    ).ok
    assert from_the_folder("new", [3, 4]) == from_the_folder("run", [3, 4, 5])[: len(from_the_folder("run", [3])) + 4]


def test_released_data_keeps_its_ids_until_it_is_overwritten(text):
    before = (text / "prepared.bin").read_bytes()
    words = ["prepare", "corpus", "--out", "prepared", "--tokenizer", "./tokenizer"]
    assert "keeps its files and ids" in cli(*words, cwd=text).ok.out
    assert (text / "prepared.bin").read_bytes() == before
    new = ["run_dir=new", "train_data_path=prepared", "valid_data_path=[]", "train_iters=1"]
    assert "the run tokenizes as that did" in cli("train", "--config", "mine.yaml", *new, cwd=text).ok.out
    ours, released = (load_tokenizer(str(text / run / "tokenizer")) for run in ("new", "run"))
    assert ours.encode_prompt("has   16") == released.encode_prompt("has   16")
    cli(*words, "--overwrite", cwd=text).ok
    assert (text / "prepared.bin").read_bytes()[:2] == (259).to_bytes(2, "little") != before[:2]


def test_naming_a_released_runs_tokenizer_does_not_change_the_ids_of_its_export(text):
    said = cli("convert", "run", "--to", "hf", "--out", "hf", "--tokenizer", "./tokenizer", cwd=text).ok.out
    exported, own = (load_tokenizer(str(text / name)) for name in ("hf", "run/tokenizer"))
    assert "keeps the run's ids" in said and exported.encode_prompt("has   16") == own.encode_prompt("has   16")
    cli("convert", "run", "--to", "hf", "--out", "other", "--tokenizer", "bytes", cwd=text).refused("other ids")


@pytest.fixture
def format_2(tmp_path):
    return shutil.copytree(ROOT / "tests/data/format_2", tmp_path / "moved")


@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_a_run_of_format_2_goes_on_to_the_losses_that_its_release_logged(format_2, name):
    words = ["--config", "mine.yaml", f"run_dir={name}", *FORMAT_2_RUNS[name].split()]
    assert "resuming after step" in cli("train", *words, cwd=format_2).ok.out
    assert_logged(format_2 / name, json.loads((format_2 / "went_on.json").read_text())[name])


@pytest.mark.parametrize("name", ["branch", "taught"])
def test_a_new_run_from_a_checkpoint_of_format_2_logs_what_its_release_did(format_2, name):
    cli("train", "--config", "mine.yaml", "run_dir=new", *FORMAT_2_RUNS[name].split(), cwd=format_2).ok
    assert_logged(format_2 / "new", json.loads((format_2 / "went_on.json").read_text())[name])
