"""Data in a bucket, against moto. The disk is the reference."""

import contextlib
import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from buckets import SECRET, behind_a_proxy
from support import cli

from primus_hybrid import load_config
from primus_hybrid.bucket import Location, Outage, _explained
from primus_hybrid.config.compose import read_layers
from primus_hybrid.data import parts, ranges
from primus_hybrid.data.blend import leads_to_data
from primus_hybrid.data.files import list_files
from primus_hybrid.data.overlap import held_out_in_training
from primus_hybrid.data.parts import prepare_parts
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.samples import BlendedSamples, packed
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.stream import TRAINING, VALIDATION
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.data.tokenizing import Reading
from primus_hybrid.errors import UserError
from primus_hybrid.launch.prepare import ThisMachine, prepare_run
from primus_hybrid.training.corpus import open_corpus

BYTES = load_tokenizer("bytes")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.glob("*:"))


def texts(seed, count=60):
    draw = random.Random(seed)
    return ["".join(draw.choices("abcdef ", k=draw.choice([5, 40, 900]))) + "." for _ in range(count)]


def json_lines(seed, count=60):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts(seed, count)).encode()


def shard(prefix, seed, count=60):
    Path(f"{seed}.jsonl").write_bytes(json_lines(seed, count))
    prepare([f"{seed}.jsonl"], prefix, BYTES)


def opened(*words, purpose="train", tokenizer=BYTES, **options):
    sources = Sources(words, purpose, **options)
    sources.open(tokenizer)
    return sources


def samples(*words, share=TRAINING, length=64, **options):
    return BlendedSamples(packed(opened(*words, **options).sources, share, length, seed=1))


def assert_same(ours, theirs):
    assert ours.fingerprint == theirs.fingerprint
    assert [it.stream.identity for it in ours.sources] == [it.stream.identity for it in theirs.sources]
    for first in (0, 8, 16, 24, 3):
        np.testing.assert_array_equal(ours.rows(first, 4), theirs.rows(first, 4))
    assert [it.number for it in ours.place(5).documents] == [it.number for it in theirs.place(5).documents]


def test_a_blend_gives_the_samples_of_the_disk(bucket):
    shard("data/web/a", 1)
    shard("data/web/deep/b c", 2)
    shard("data/code", 3)
    bucket.put_folder(Path("data"), "data")
    for words in (["0.7", "web={}/web/", "0.3", "{}/code"], ["{}/**/[ab]*.idx", "{}/code.bin"]):
        on_disk, in_bucket = ([word.format(root) for word in words] for root in ("data", f"{bucket.url}/data"))
        assert_same(samples(*in_bucket), samples(*on_disk))
    held_out = {"split": (8, 2), "share": VALIDATION}
    assert_same(
        samples(f"{bucket.url}/data/code", "data/web", **held_out), samples("data/code", "data/web", **held_out)
    )


@pytest.mark.parametrize("name", ["", "/", "/*", "/**", "/*/*.jsonl", "/**/*.jsonl", "/test/*", "/train/0.jsonl"])
def test_a_folder_or_a_glob_means_the_files_that_it_means_on_a_disk(bucket, name):
    for file in ("README.md", ".git/a.jsonl", "train/0.jsonl", "train/y=1/1.jsonl", "train-2.jsonl", "test/0.jsonl"):
        Path("hub", file).parent.mkdir(parents=True, exist_ok=True)
        Path("hub", file).write_text("{}")
    bucket.put_folder(Path("hub"), "hub")
    bucket.put("hub/train/", b"")
    ours, theirs = (list_files([f"{root}hub{name}"], "train") for root in (f"{bucket.url}/", ""))
    assert [(path.key, kind) for path, kind in ours.entries] == [(str(path), kind) for path, kind in theirs.entries]
    assert json.dumps(ours.left_out).replace(f"{bucket.url}/", "") == json.dumps(theirs.left_out)


def test_conversations_train_with_the_tokenizer_copy_in_the_bucket(bucket):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    chatty = BYTES.with_settings({"chat_template": template + "{{ '<assistant>' if add_generation_prompt }}"})
    records = [{"prompt": text[:9], "completion": text[:20]} for text in texts(1)]
    Path("chat.json").write_text(json.dumps(records))
    prepare(["chat.json"], "chat", chatty)
    prepare(["chat.json"], f"{bucket.url}/chat", chatty)
    shutil.move(next(Path().glob("tokenizer-*")), "copy")
    (copy,) = {key.split("/")[0] for key in bucket.keys("tokenizer-")}
    fetched = load_tokenizer(f"{bucket.url}/{copy}")
    assert fetched.files() == load_tokenizer("copy").files()
    assert_same(
        samples(f"{bucket.url}/chat", tokenizer=fetched, length=128), samples("chat", tokenizer=chatty, length=128)
    )


def test_damaged_changed_and_missing_objects_are_named(bucket):
    shard("data/a", 1)
    bucket.put_folder(Path("data"), "data")
    url, sound = f"{bucket.url}/data/a", bucket.get("data/a.bin")
    opened(url)
    begun = samples(url, length=20_000)
    bucket.put("data/a.bin", sound[:-2] + b"x\0")
    with pytest.raises(UserError, match=f"{url}.bin has changed"):
        begun.rows(0, 1)
    with pytest.raises(UserError, match=f"{url}.bin is damaged"):
        opened(url)
    bucket.client.delete_object(Bucket=bucket.name, Key="data/a.idx")
    with pytest.raises(UserError, match=f"{url}.idx is missing"):
        opened(url)
    with pytest.raises(UserError, match=f"No data at {url}x"):
        opened(f"{url}x")
    assert leads_to_data(f"{bucket.url}/data/") and not leads_to_data(f"{bucket.url}/data/*.jsonl")


def test_held_out_text_is_found_in_a_shard(bucket):
    shard(f"{bucket.url}/web", 1)
    bucket.put("copy.jsonl", json_lines(1))
    bucket.put("other.jsonl", json_lines(2))
    train = opened(f"{bucket.url}/web")
    assert held_out_in_training(train, opened(f"{bucket.url}/copy.jsonl", purpose="validate"))
    assert not held_out_in_training(train, opened(f"{bucket.url}/other.jsonl", purpose="validate"))


def test_an_outage_is_waited_out_for_a_time(bucket, monkeypatch):
    shard("data/a", 1)
    bucket.put_folder(Path("data"), "data")
    with behind_a_proxy(bucket, monkeypatch) as proxy:
        ours, theirs = (samples(f"{root}data", length=20_000) for root in (f"{bucket.url}/", ""))
        proxy.switch_off()
        with monkeypatch.context() as patched, pytest.raises(Outage, match="Cannot reach"):
            patched.setattr(ranges, "PATIENCE_SECONDS", 0)
            ours.rows(0, 2)
        monkeypatch.setattr(ranges, "RETRY_SECONDS", 0)
        monkeypatch.setattr(ranges.log, "warn_at_once", lambda text: proxy.switch_on())
        np.testing.assert_array_equal(ours.rows(0, 2), theirs.rows(0, 2))


@pytest.mark.parametrize("mark", ["PRIMUS_JOB_ID", "TORCHELASTIC_RESTART_COUNT"])
@pytest.mark.parametrize("stage", ["the launcher", "a rank"])
def test_only_a_start_that_nobody_watches_waits_for_the_bucket(bucket, monkeypatch, mark, stage):
    def unreachable(folder):
        raise Outage("Cannot reach it.")

    def start():
        if stage == "a rank":
            return open_corpus(config)
        return prepare_run(read_layers("quickstart", [f"load={bucket.url}/run"]), ThisMachine(1))

    shard(f"{bucket.url}/web", 1)
    config = load_config("quickstart", [f"train_data_path={bucket.url}/web"])
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    monkeypatch.setattr(ranges, "RETRY_SECONDS", 0)
    with pytest.MonkeyPatch.context() as outage:
        monkeypatch.setattr(ranges.log, "warn_at_once", lambda text: outage.undo())
        outage.setattr(Location, "children", unreachable)
        outage.setattr(Location, "list", unreachable)
        with pytest.raises(Outage):
            start()
        monkeypatch.setenv(mark, "1")
        with contextlib.nullcontext() if stage == "a rank" else pytest.raises(UserError, match="no run"):
            start()


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ("Error performing GET http://127.0.0.1/lab/wiki-redirects.bin: error sending request", Outage),
        ("status code: 400 Bad Request: <Code>RequestTimeout</Code>", Outage),
        ("status code: 403 Forbidden: <Code>AccessDenied</Code>", UserError),
        ("Received redirect without LOCATION, this normally indicates an incorrectly configured region", UserError),
    ],
)
def test_only_a_refusal_is_a_mistake(answer, kind):
    assert isinstance(_explained(Exception(answer), Location.parse("s3://lab/a")), kind)


def write_each_format(folder):
    folder.mkdir()
    (folder / "a.jsonl").write_bytes(json_lines(1))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(json_lines(2)))
    table = pa.table({"text": texts(3)})
    pq.write_table(table, folder / "c.parquet", row_group_size=7)
    for name, new in (("d.arrow", pa.ipc.new_stream), ("e.arrow", pa.ipc.new_file)):
        with new(folder / name, table.schema) as writer:
            writer.write_table(table, 11)


def test_prepare_writes_the_files_that_it_writes_on_a_disk(bucket):
    write_each_format(Path("raw"))
    bucket.put_folder(Path("raw"), "raw")
    prepare(["raw"], "data/all", BYTES)
    prepare([f"{bucket.url}/raw"], f"{bucket.url}/data/all", BYTES)
    assert {key: bucket.get(key) for key in bucket.keys("data")} == {
        str(it): it.read_bytes() for it in Path("data").iterdir()
    }


def test_prepare_replaces_only_its_own_and_writes_the_index_last(bucket, monkeypatch):
    uploads, upload = [], Location.upload
    monkeypatch.setattr(
        Location, "upload", lambda *args: uploads.append((args[0].key, bucket.keys("a.idx"))) or upload(*args)
    )
    bucket.put("theirs.bin", b"precious")
    text = f"{bucket.url}/text.jsonl"
    for content in (json_lines(1), json_lines(1) + json_lines(2)):
        bucket.put("text.jsonl", content)
        prepare([text], f"{bucket.url}/a", BYTES)
        assert uploads[-2:] == [("a.bin", []), ("a.idx", [])]
    uploads.clear()
    prepare([text], f"{bucket.url}/a", BYTES)
    assert not {"a.bin", "a.idx", "a.crc32"} & dict(uploads).keys()
    bucket.put("text.jsonl", json_lines(3))
    with pytest.raises(UserError, match="may be the only copy"):
        prepare([text], f"{bucket.url}/a", BYTES)
    with pytest.raises(UserError, match=r"theirs\.bin exists"):
        prepare([text], f"{bucket.url}/theirs", BYTES)
    with pytest.raises(UserError, match="holds other data"):
        prepare_parts([text], bucket.url, Reading(BYTES), 0, 1, overwrite=True)
    assert bucket.get("theirs.bin") == b"precious"


def test_parts_resume_and_train_only_when_all_are_there(bucket, monkeypatch):
    write_each_format(Path("raw"))
    bucket.put_folder(Path("raw"), "raw")
    prepare(["raw"], "whole", BYTES)
    monkeypatch.setattr(parts, "PART_BYTES", 30_000)
    inputs, out = [f"{bucket.url}/raw"], f"{bucket.url}/parts"
    prepare_parts(inputs, out, Reading(BYTES), 0, 2)
    with pytest.raises(UserError, match="--shard 1/2"):
        opened(out)
    prepare_parts(inputs, out, Reading(BYTES), 1, 2)
    assert (
        b"".join(bucket.get(key) for key in bucket.keys("parts") if key.endswith(".bin"))
        == Path("whole.bin").read_bytes()
    )
    with monkeypatch.context() as patched:
        patched.setattr(parts, "write_shard", lambda *_, **__: pytest.fail("A finished part was made again."))
        prepare_parts(inputs, out, Reading(BYTES), 0, 2)
    with pytest.raises(UserError, match="--overwrite"):
        prepare_parts(inputs, out, Reading(BYTES), 0, 1)
    monkeypatch.setattr(parts, "PART_BYTES", 2**30)
    prepare_parts(inputs, out, Reading(BYTES), 0, 1, overwrite=True)
    assert {key.split(".")[0] for key in bucket.keys("parts")} == {"parts/part-00000-of-00001"}


@pytest.mark.parametrize(
    ("written", "words", "run"),
    [
        ("s3://lab/web/*.idx", ["s3://lab/web/*.idx"], "web"),
        ("s3://lab/a s3://lab/b", ["s3://lab/a", "s3://lab/b"], "b"),
        ("s3://lab/my text.jsonl", ["s3://lab/my text.jsonl"], "my_text"),
        ("[2,s3://lab/a,1,code=s3://lab/b/]", ["2", "s3://lab/a", "1", "code=s3://lab/b/"], "code"),
    ],
)
def test_a_config_keeps_urls_and_asks_no_bucket(bucket, monkeypatch, written, words, run):
    with behind_a_proxy(bucket, monkeypatch) as proxy:
        config = load_config("quickstart", [f"train_data_path={written}"])
    assert (config.data.train_data_path, config.checkpoint.run_dir) == (words, f"runs/quickstart-{run}")
    assert not proxy.requests


def test_a_url_that_has_lost_a_slash_makes_no_folder():
    Path("a.jsonl").write_bytes(json_lines(1))
    with pytest.raises(UserError, match="two slashes"):
        prepare(["a.jsonl"], Path("s3://lab/a"), BYTES)
    with pytest.raises(UserError, match="two slashes"):
        prepare_parts(["a.jsonl"], "s3:/lab/a", Reading(BYTES), 0, 1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"s3://key:{SECRET}@lab/a", "credentials"),
        (f"s3://lab/a?X-Amz-Signature={SECRET}", "credentials"),
        ("ftp://127.0.0.1/a", "begins with s3://"),
    ],
)
def test_other_urls_are_refused_unseen(bucket, url, cause):
    Path("a.jsonl").write_bytes(json_lines(1))
    for words in (
        ["validate", "--config", "quickstart", f"valid_data_path=web={url}"],
        ["prepare", url, "--out", "a", "--tokenizer", "bytes"],
        ["prepare", "a.jsonl", "--out", url, "--tokenizer", "bytes"],
    ):
        result = cli(*words).refused(cause)
        assert SECRET not in result.out + result.err
