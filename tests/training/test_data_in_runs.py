"""Blends, splits and branches, through the real command."""

import gzip
import json
import math
import re
import shutil
from dataclasses import asdict

import pytest
from support import cli, losses, records, train, warnings_of
from tokenizer_cases import LINES, chat_tokenizer, write_jsonl

from primus_hybrid import log
from primus_hybrid.config import load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.data import files, overlap, position
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.training.corpus import open_corpus
from primus_hybrid.training.step_samples import step_samples

TINY = ["model=llama_tiny", "hybrid_layer_pattern=*-", "hidden_size=16", "ffn_hidden_size=16"]
BLEND = "train_data_path=[3,web,1,code=code/*.jsonl]"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """A document is one character over and over, which no other document has."""
    monkeypatch.chdir(tmp_path)
    letters = map(chr, range(35, 127))
    for name in ("0", "1", "code/a", "code/b", "good", "hub/train-0", "hub/validation-0", "hub/test-0"):
        write_jsonl(tmp_path / f"{name}.jsonl", [next(letters) * (20 + 7 * size) for size in range(10)])
    for name in "01":
        prepare([f"{name}.jsonl"], f"web/{name}", load_tokenizer("bytes"))
    (tmp_path / "links").mkdir()
    for path in (tmp_path / "web").iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)


def characters(*files, documents=slice(None)):
    return {json.loads(line)["text"][0] for name in files for line in open(f"{name}.jsonl").readlines()[documents]}


def seen(samples, count):
    return set(map(chr, set(samples.read(0, count)[0].ravel().tolist()) - {256}))


CUT, FLAT = ("0", "1", "code/a", "code/b"), "train_data_path=[web,code]"


@pytest.mark.parametrize("seq_length", [7, 32, 700])
@pytest.mark.parametrize(
    ("words", "trained", "validated"),
    [
        ([BLEND, "split=7,2,1"], (CUT, slice(7)), (CUT, slice(7, 9))),
        (["train_data_path=links", "valid_data_path=web/1"], (["0"], slice(10)), (["1"], slice(10))),
        ([FLAT, "split=9,1"], (CUT, slice(9)), (CUT, slice(9, 10))),
        (
            ["train_data_path=hub", "valid_data_path=hub"],
            (["hub/train-0"], slice(10)),
            (["hub/validation-0"], slice(10)),
        ),
        ([FLAT, "valid_data_path=[web/1,code/b.jsonl]"], (CUT[::2], slice(10)), (CUT[1::2], slice(10))),
    ],
)
def test_no_validation_document_is_ever_in_a_training_batch(words, trained, validated, seq_length):
    with log.captured() as said:
        corpus = open_corpus(finish(load_config("quickstart", [*words, f"seq_length={seq_length}"])))
    in_training = seen(corpus.train, 12 * corpus.train.samples_per_pass)
    in_validation = set().union(*(seen(samples, 4 * samples.samples_per_pass) for samples, _ in corpus.valid))
    assert in_training == characters(*trained[0], documents=trained[1])
    assert in_validation == characters(*validated[0], documents=validated[1])
    assert not in_training & in_validation and all(it.levelname == "INFO" for it in said.records)


def corpus_of(*words):
    return open_corpus(finish(load_config("quickstart", list(words))))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("train_data_path=good.jsonl valid_data_path=good.jsonl", "good.jsonl"),
        ("train_data_path=web valid_data_path=1.jsonl", "1.jsonl"),
        ("train_data_path=1.jsonl valid_data_path=web", "web"),
        ("train_data_path=[web,1.jsonl] split=8,2", "1.jsonl"),
        ("train_data_path=code valid_data_path=copy.jsonl.gz", "copy.jsonl.gz"),
        ("train_data_path=far/moved valid_data_path=1.jsonl", "1.jsonl"),
        ("train_data_path=code valid_data_path=tail.jsonl", "tail.jsonl"),
        ("train_data_path=[hub/test-0.jsonl,hub/train-0.jsonl]", "hub/test-0.jsonl"),
    ],
)
def test_held_out_text_is_trained_on_only_if_that_is_meant(tmp_path, words, named):
    lines = (tmp_path / "code/b.jsonl").read_bytes()
    (tmp_path / "copy.jsonl.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "tail.jsonl").write_bytes(b"".join(lines.splitlines(keepends=True)[-3:]))
    shutil.copytree("web", "far/moved")
    with pytest.raises(UserError, match=rf"{re.escape(named)}.*train_on_held_out=true"):
        corpus_of(*words.split())
    (warning,) = warnings_of(corpus_of, *words.split(), "train_on_held_out=true")
    assert named in warning


def test_a_copied_stretch_is_found_in_a_large_corpus_and_a_repeated_document_is_no_leak(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "MOST_DOCUMENTS", 64)
    texts = [f"Document {number}." for number in range(3000)]
    write_jsonl(tmp_path / "large.jsonl", texts[:2000])
    write_jsonl(tmp_path / "copied.jsonl", texts[700:760])
    write_jsonl(tmp_path / "own.jsonl", texts[1999:2040])
    assert not warnings_of(corpus_of, "train_data_path=large.jsonl", "valid_data_path=own.jsonl")
    with pytest.raises(UserError, match=r"text of copied\.jsonl too"):
        corpus_of("train_data_path=large.jsonl", "valid_data_path=[own.jsonl,copied.jsonl]")


def test_a_folder_that_is_given_for_both_is_divided_by_any_splits_word(tmp_path):
    shutil.copy("good.jsonl", "code/web-dev.jsonl")
    corpus = corpus_of("train_data_path=code", "valid_data_path=code", "seq_length=32")
    assert seen(corpus.train, 400) == characters("code/a", "code/b")
    assert seen(corpus.valid[0][0], 100) == characters("good")


def test_a_run_resumes_on_data_that_it_has_begun_on_but_takes_no_new_leak():
    words = [*TINY, "train_data_path=web", "valid_data_path=1.jsonl"]
    train("run", *words, "train_iters=1", "train_on_held_out=true").ok
    assert "warning: Training reads" in train("run", *words, "train_iters=2").ok.out
    train("run", *words, "train_iters=3", "valid_data_path=0.jsonl").refused("0.jsonl", "train_on_held_out")


def as_version_0_1_0():
    """It held out each name that has a split's word, and did not record how it read."""
    files.splits_of = lambda names: list(map(files.split_of, names))
    position.DataState.saved = lambda self: {k: v for k, v in asdict(self).items() if k != "records_version"}


def test_a_run_whose_files_were_misread_resumes_at_its_step_and_says_so_once(tmp_path):
    shutil.copy("good.jsonl", "code/web-dev.jsonl")
    words = [*TINY, "train_data_path=[1,web,1,code]", "train_iters=30"]
    train("run", *words, "exit_interval=2", prepare=as_version_0_1_0).ok
    shutil.copytree("run", "edited")
    said = train("run", *words, "exit_interval=4").ok.out
    assert "resuming after step 2" in said and "misread code" in said and "web goes on after 4 samples" in said
    assert "misread" not in train("run", *words, "exit_interval=5").ok.out
    texts = [sample["text"] for step in range(3, 30) for sample in step_samples(f"run@{step}")["samples"]]
    assert characters("good") & set("".join(texts))
    train("edited", *words, "train_data_path=[3,web,1,code]").refused("holds another run")
    prepare(["good.jsonl"], "web/1", load_tokenizer("bytes"), overwrite=True)
    train("edited", *words).refused("has changed")


def test_the_table_shows_each_source_and_warns_of_repeats(tmp_path):
    (tmp_path / "web/README.md").touch()
    words = ["train_data_path=[1,web,9,code,0,good.jsonl]", "split=8,2", "train_iters=40", "exit_interval=1"]
    said = train("run", *TINY, *words).ok.out
    rows = [line.split() for line in said.splitlines() if " training " in line]
    assert rows == [
        ["web", "training", "2", "16", "728", "10.0%", "0.703"],
        ["code", "training", "2", "16", "728", "90.0%", "6.33"],
    ]
    assert "warning: The run repeats code 6.3 times." in said and "good.jsonl has the weight 0" in said
    assert "web/README.md" in said and "web/README.md" in (tmp_path / "run/data_sources.txt").read_text()


def test_each_sources_loss_is_what_it_gets_alone_and_in_any_layout(tmp_path):
    for name, texts in (("prose", ["naïve 漢字 " * 4 + "ab"] * 4), ("sums", ["1+1=2, " * 4 + "abcd"] * 3)):
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
    words = [*TINY, BLEND, "valid_data_path=[prose.jsonl,sums.jsonl]", "train_iters=2"]
    train("run", *words).ok
    train("wide", *words, "micro_batch_size=1", "--nproc=2").ok
    last, wide = records(tmp_path / "run")[-1], records(tmp_path / "wide")[-1]
    logged = {name: value for name, value in last.items() if name.startswith("val_")}
    assert {name: wide[name] for name in logged} == pytest.approx(logged, abs=1e-5)
    train("prose", *TINY, BLEND, "valid_data_path=prose.jsonl", "train_iters=2").ok
    assert last["val_loss/prose"] == pytest.approx(records(tmp_path / "prose")[-1]["val_loss"], abs=1e-6)
    assert last["val_loss"] == pytest.approx((7 * last["val_loss/prose"] + 3 * last["val_loss/sums"]) / 10, abs=1e-6)
    # Three samples of 32 targets cover the three documents of 32 bytes but for three tokens, so 93 or 94 are bytes.
    bytes_covered = 96 * last["val_loss/sums"] / math.log(2) / last["val_bits_per_byte/sums"]
    assert round(bytes_covered, 6) in (93, 94)
    assert (
        "Validation loss by source" in (cli("report", "run", "--out", "r.html").ok and tmp_path / "r.html").read_text()
    )


def by_source(run, steps):
    found = {}
    for sample in (sample for step in steps for sample in step_samples(f"{run}@{step}")["samples"]):
        found.setdefault(sample["source"], []).append(sample["token_ids"])
    return found


def test_a_branch_changes_the_blend_and_each_source_goes_on_from_where_it_was(tmp_path):
    common = [*TINY, "train_iters=40", "save_interval=3"]
    train("parent", *common, BLEND, "exit_interval=3").ok
    second = ["branch=parent@3", "train_data_path=[1,good.jsonl,3,code]", "exit_interval=6"]
    train("parent", *common, second[1]).refused("holds another run", "branch=parent@3")
    assert "good begins, code goes on after 3 samples" in train("second", *common, *second).ok.out
    third = ["branch=second@6", "train_data_path=[1,web,1,good.jsonl]", "global_batch_size=8"]
    train("third", *common, *third, "exit_interval=9").ok
    straight, branched = by_source("parent", range(1, 41)), by_source("third", range(1, 10))
    assert {name: len(samples) for name, samples in branched.items()} == {"web": 21, "code": 12, "good.jsonl": 15}
    assert branched["web"] == straight["web"][:21] and branched["code"] == straight["code"][:12]
    assert branched["good.jsonl"][:8] == by_source("second", range(4, 12))["good.jsonl"]
    train("stopped", *common, *third, "exit_interval=7").ok
    shutil.rmtree("second")
    cli("train", "--config", "stopped", "exit_interval=9").ok
    assert losses(tmp_path / "stopped") == losses(tmp_path / "third")


def test_a_branch_may_not_change_the_split_or_what_a_source_holds():
    train("parent", *TINY, BLEND, "train_iters=1", "split=8,2").ok
    words = [*TINY, "branch=parent@1", "train_iters=2"]
    train("other", *words, "split=7,3").refused("split was")
    train("other", *words, "train_data_path=[3,web,1,code=good.jsonl]").refused("code holds other data")
    shutil.copy("good.jsonl", "code")
    train("other", *words, "train_data_path=[3,web,1,more=code/*.jsonl]").refused("more holds other data")


def test_prepared_data_brings_its_tokenizer_along(tmp_path):
    write_jsonl(tmp_path / "c.jsonl", LINES[:40])
    for job in "01":
        cli("prepare", "c.jsonl", "--out", "c", "--tokenizer", chat_tokenizer(tmp_path / "tok"), f"--shard={job}/2").ok
    shutil.rmtree("tok")
    words = [*TINY, "train_data_path=c"]
    assert re.search(r"vocab_size: 259\b", train("run", *words, "--dry-run").ok.out)
    train("run", *words, "tokenizer_model=bytes").refused("was made with tokenizer")
    assert "Left out" not in train("run", *words, "train_iters=1").ok.out
    shutil.rmtree(next(tmp_path.glob("c/tokenizer-*")))
    train("run", *words, "train_iters=2").ok
    assert load_tokenizer("run/tokenizer").start == [256]


def test_a_config_that_names_no_tokenizer_does_not_get_bytes(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: gdn_small\ntrain_data_path: good.jsonl\ntrain_iters: 1\n")
    for words in ([], ["--dry-run"]):
        cli("train", "--config", "mine.yaml", *words).refused("No tokenizer is given")


def test_a_bad_record_stops_a_run_unless_it_is_to_be_skipped(tmp_path):
    write_jsonl(tmp_path / "c.jsonl", ["some text " * 9, None])
    words = [*TINY, "train_data_path=c.jsonl", "train_iters=1"]
    train("run", *words).refused("c.jsonl, line 2", "skip_bad_records=true")
    assert "bad records that were skipped: 1" in train("run", *words, "skip_bad_records=true").ok.out
