"""`prepare` as a job array, after a kill, and over bad records."""

import gzip
import json
import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, messages_of, plant, warnings_of
from tokenizer_cases import LINES, write_jsonl

from primus_hybrid.data import parts
from primus_hybrid.data.parts import parse_job, prepare_parts
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.data.tokenizing import Reading
from primus_hybrid.errors import UserError
from primus_hybrid.scratch import scratch_beside

BYTES = load_tokenizer("bytes")
READING = Reading(BYTES)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = write_jsonl(tmp_path / "corpus/a.jsonl", LINES[:300]).read_bytes()
    (tmp_path / "corpus/b.jsonl.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "corpus/c.jsonl").write_bytes(b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n")[:-2])
    (tmp_path / "corpus/d.jsonl").touch()
    pq.write_table(table := pa.table({"text": LINES[:700]}), "corpus/e.parquet", row_group_size=300)
    with pa.ipc.new_file("corpus/f.arrow", table.schema) as writer:
        writer.write_table(table, 100)


def tokens_of(source):
    (opened,) = Sources([source], "train").open(BYTES)
    stream = opened.streams[0]
    return np.concatenate([tokens for tokens, _ in stream.read(0, stream.num_tokens)]).tolist()


@pytest.mark.parametrize("jobs", [1, 2, 7, 60])
def test_the_parts_hold_what_one_prepare_writes(jobs):
    whole = prepare(["corpus"], "whole", BYTES)
    summaries = [prepare_parts(["corpus"], "out", READING, job, jobs) for job in reversed(range(jobs))]
    assert tokens_of("out") == np.fromfile("whole.bin", np.uint16).tolist()
    assert sum(summary["documents"] for summary in summaries) == whole["documents"] == 2300


def test_a_folder_trains_only_when_every_job_is_done():
    prepare_parts(["corpus"], "out", READING, 1, 3)
    for source in ("out", "out/*.idx"):
        with pytest.raises(UserError, match="--shard 0/3, 2/3"):
            tokens_of(source)
    assert tokens_of("out/part-00001-of-00003")


def die_in_the_third_part():
    parts.PART_BYTES = 30_000
    kill = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    plant("primus_hybrid.data.indexed.IndexedWriter.commit", lambda _, prefix, *__: "00002-of" in prefix.name, kill)


def test_a_killed_job_goes_on_and_leaves_nothing_behind(tmp_path, monkeypatch):
    words = ["prepare", "corpus", "--out", "out", "--tokenizer", "bytes", "--shard", "1/1"]
    assert cli(*words, prepare=die_in_the_third_part).code == -signal.SIGKILL
    assert list(tmp_path.glob("out/.*partial*"))
    done = {path: path.stat().st_ino for path in tmp_path.glob("out/*.bin")}
    monkeypatch.setattr(parts, "PART_BYTES", 30_000)
    assert "2 of this job's" in messages_of(prepare_parts, ["corpus"], "out", READING, 0, 1)[0]
    assert done.items() < {path: path.stat().st_ino for path in tmp_path.glob("out/*.bin")}.items()
    assert not list(tmp_path.glob("out/.*partial*"))
    assert tokens_of("out") == tokens_of("corpus")


def test_only_an_abandoned_scratch_folder_of_ours_is_removed(tmp_path):
    for name, file in (("12345678", "bin"), ("my_notes", "notes.txt")):
        (folder := tmp_path / f".out.partial-{name}").mkdir()
        (folder / file).touch()
    with scratch_beside(tmp_path / "out") as live, scratch_beside(tmp_path / "out") as second:
        assert {*tmp_path.glob(".out.*")} == {live, second, tmp_path / ".out.partial-my_notes"}


def test_parts_of_another_corpus_are_replaced_only_when_asked(tmp_path):
    prepare_parts(["corpus"], "out", READING, 0, 2)
    with pytest.raises(UserError, match="--overwrite"):
        prepare_parts(["corpus"], "out", READING, 0, 1)
    prepare_parts(["corpus"], "out", READING, 0, 1, overwrite=True)
    assert [path.name for path in tmp_path.glob("out/*.bin")] == ["part-00000-of-00001.bin"]
    prepare(["corpus"], "out/mine", BYTES)
    with pytest.raises(UserError, match="holds other data"):
        prepare_parts(["corpus"], "out", READING, 0, 1, overwrite=True)


@pytest.mark.parametrize("text", ["3/2", "0/0", "1", "-1/2", "/4"])
def test_a_job_that_does_not_exist_is_refused(text):
    with pytest.raises(UserError, match="not I/N"):
        parse_job(text)


BAD_LINES = [b'{"text": null}', b'{"text": "\\ud800"}', b'{"text": "caf\xe9"}', b'{"body": "a"}', b'{"text": "cu']


@pytest.mark.parametrize("jobs", [None, 3])
def test_bad_records_are_skipped_on_request_and_each_is_named(tmp_path, jobs):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/a.jsonl").write_bytes(b"".join(b'{"text": "good"}\n' * 99 + bad + b"\n" for bad in BAD_LINES))
    column = pa.array([b"good", b"caf\xe9", None, b" "]).view(pa.string())
    pq.write_table(pa.table({"text": column}), "bad/b.parquet")
    words = ["prepare", "bad", "--out", "out", "--tokenizer", "bytes", "--json"]
    cli(*words).refused("a.jsonl, line 100", "--skip-bad-records")
    shards = [["--shard", f"{job}/{jobs}"] for job in range(jobs)] if jobs else [[]]
    summaries = [json.loads(cli(*words, "--skip-bad-records", *shard).ok.out) for shard in shards]
    assert [sum(it[name] for it in summaries) for name in ("documents", "skipped_records", "blank_records")] == [
        496,
        7,
        1,
    ]
    named = [line.partition(":")[0] for log in sorted(tmp_path.rglob("*.log")) for line in log.read_text().splitlines()]
    lines = [f"bad/a.jsonl, line {number}00" for number in range(1, 6)]
    assert named == [*lines, "bad/b.parquet, row 2", "bad/b.parquet, row 3"]
    assert "skipped: 7" in warnings_of(Sources(["out"], "train").open, BYTES)[0]


def test_a_file_with_no_good_record_is_not_skipped():
    with pytest.raises(UserError, match="no field 'body'"):
        prepare(["corpus/a.jsonl"], "out", BYTES, text_field="body", skip_bad_records=True)
