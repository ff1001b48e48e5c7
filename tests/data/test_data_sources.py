"""Every file of a source is used, named as left out, or refused."""

import bz2
import cProfile
import gzip
import lzma
import os
import pstats
import resource
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd
from sample_cases import open_samples
from tokenizer_cases import write_jsonl

from primus_hybrid import log
from primus_hybrid.config import load_config
from primus_hybrid.data import memo, shards
from primus_hybrid.data.blend import parse_blend
from primus_hybrid.data.files import list_files
from primus_hybrid.data.parts import prepare_parts
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.shards import split_points
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.splits import named_beside_training, split_of
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.data.tokenizing import Reading
from primus_hybrid.errors import UserError

BYTES = load_tokenizer("bytes")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(tmp_path, *names):
    """Each file holds one document, which is its name."""
    for name in names:
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        line = write_jsonl(tmp_path / "line.jsonl", [name]).read_bytes()
        header = b"text\n" if name.endswith("sv") else b""
        packers = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}
        if path.suffix == ".parquet":
            pq.write_table(pa.table({"text": [name]}), path)
        elif path.suffix == ".bin":
            prepare([tmp_path / "line.jsonl"], path, BYTES)
            for ending in (".meta.json", ".crc32"):
                os.remove(path.with_suffix(ending))
        else:
            path.write_bytes(packers.get(path.suffix, bytes)(line if ".json" in name else header + name.encode()))


def read(*words, purpose="train", share=0, **options):
    """The documents, and all that was said."""
    with log.captured() as said:
        streams = [source.streams[share] for source in Sources(words, purpose, **options).open(BYTES)]
    tokens = np.concatenate([part for stream in streams for part, _ in stream.read(0, stream.num_tokens)])
    return BYTES.decode(tokens).split(BYTES.eod_token)[:-1], " ".join(said.texts)


@pytest.mark.parametrize(
    ("used", "left_out"),
    [
        ("a.bin sub/b.bin", "README.md notes.txt stats.json .gitattributes"),
        ("a.jsonl b.jsonl.bz2 c.jsonl.xz d.json.gz e.jsonl.zst", "LICENSE about.md table.csv a.jsonl.idx more.zip"),
        ("data/a.parquet", "LICENSE.txt README.md urls.txt dataset_infos.json"),
        ("a.txt b.md", "README.md LICENSE-MIT.txt"),
        (
            "data/train-00000-of-00001.parquet",
            "data/validation-00000-of-00001.parquet data/test-00000-of-00001.parquet",
        ),
        ("c4-train.0.json.gz latest.jsonl", "c4-validation.0.json.gz dev/0.jsonl split=test/0.jsonl"),
        ("train/0.jsonl train_test/train.jsonl", "test/how-to-train.jsonl train_test/test.jsonl"),
        ("train_text_document.bin", "valid_text_document.bin"),
        ("cooking.jsonl software-testing/0.jsonl unit-test-guides.jsonl web-dev.jsonl", "test.jsonl"),
        ("blood-test.txt how-to-train-a-dog.txt input-validation.md", "validation/0.txt"),
        ("0.jsonl 1.jsonl", "c4-val.0.json.gz eval_set.jsonl"),
        ("wiki.txt", "wiki.valid.txt wiki_dev.txt"),
        ("news_train.jsonl", "web-dev.jsonl"),
        ("train-00000-of-00001-2a1df75c.parquet", "validation-00000-of-00001-134b8fd0.parquet"),
        ("0.parquet", "test-00000-of-00001-a8f3c9e1.parquet"),
        ("train_big.jsonl", "test_de.jsonl val_small.jsonl"),
        ("plays_train.txt", "sonnets_val.txt"),
        ("train/cooking.jsonl train/dev-tools/0.jsonl train/web-dev.jsonl", "test/0.jsonl train/val.jsonl"),
        ("training_data/train_big.jsonl", "training_data/val_small.jsonl"),
        ("corpus.jsonl threshold_outputs.jsonl", "Holdout/0.jsonl held_out.jsonl testset.jsonl"),
        ("a.csv b.tsv", "README.md"),
        ("a.txt", "metadata.csv"),
    ],
)
@pytest.mark.parametrize("source", ["corpus", "corpus/", "corpus/*"])
def test_each_file_is_used_or_named(tmp_path, used, left_out, source):
    used, left_out = ([f"corpus/{name}" for name in names.split()] for names in (used, left_out))
    write(tmp_path, *used, *(name for name in left_out if not name.endswith(".idx")))
    for name in left_out:
        (tmp_path / name).touch()
    documents, said = read(source)
    assert documents == used
    assert [name for name in left_out if name not in said and not ("*" in source and "/." in name)] == []


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("README.md", "holds no corpus files"),
        ("a.bin a.jsonl", "both tokenized shards and records"),
        ("test.jsonl valid.jsonl", "holds no training files"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, cause):
    write(tmp_path, *(f"corpus/{name}" for name in names.split()))
    with pytest.raises(UserError, match=cause):
        read("corpus")


def test_a_folder_is_refused_when_most_of_it_or_half_a_shard_would_go_unread(tmp_path):
    write(tmp_path, "tables/notes.txt", "shards/a.bin", "shards/b.bin")
    (tmp_path / "tables/all.csv").write_bytes(bytes(2**21))
    (tmp_path / "shards/b.idx").unlink()
    for name, cause in (("tables", r"Most of tables .* tables/all\.csv"), ("shards", r"b\.idx is missing")):
        with pytest.raises(UserError, match=cause):
            read(name)


def test_shards_beside_the_text_that_they_were_made_from_do_not_double_it(tmp_path):
    write(tmp_path, "corpus/a.jsonl")
    prepare(["corpus"], "corpus/tokens", BYTES)
    documents, said = read("corpus")
    assert documents == ["corpus/a.jsonl"] and "corpus/tokens.bin" in said
    (tmp_path / "corpus/a.jsonl").unlink()
    write(tmp_path, "corpus/notes.txt")
    assert read("corpus")[0] == ["corpus/a.jsonl"]


def test_validation_takes_its_own_files_and_training_leaves_them(tmp_path):
    write(tmp_path, "hub/train-0.jsonl", "hub/validation-0.jsonl", "hub/test-0.jsonl", "flat/a.jsonl", "flat/b.jsonl")
    assert read("hub", purpose="validate")[0] == ["hub/validation-0.jsonl"]
    assert read("hub/test-*")[0] == read("hub/test-0.jsonl")[0] == ["hub/test-0.jsonl"]
    write(tmp_path, "sets/train-set/train-0.jsonl", "sets/train-set/test-0.jsonl")
    assert read("sets/train*/*")[0] == ["sets/train-set/train-0.jsonl"]
    (doubt,) = Sources(["hub/train-0.jsonl", "hub/test-0.jsonl"], "train").doubts
    assert doubt.finding.endswith("training files: hub/test-0.jsonl.")
    documents, said = read("flat", validated=Sources(["./flat/b.jsonl"], "validate").real_paths)
    assert documents == ["flat/a.jsonl"] and "valid_data_path: flat/b.jsonl" in said


def test_the_splits_are_those_that_datasets_finds(tmp_path):
    from datasets.data_files import SPLIT_KEYWORDS, DataFilesDict, get_data_patterns

    forms = ("{}.jsonl", "wiki_{}.jsonl", "a.{}.0.jsonl", "{}3.jsonl", "{} set.jsonl")
    write(
        tmp_path, *(f"hub/{form.format(word)}" for words in SPLIT_KEYWORDS.values() for word in words for form in forms)
    )
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path / "hub")), str(tmp_path / "hub"))
    expected = {os.path.basename(file): str(split) for split, files in theirs.items() for file in files}
    assert {name: split_of(name) for name in os.listdir("hub")} == expected


def test_what_save_to_disk_writes_is_read_without_its_caches(tmp_path):
    import datasets

    texts = [f"text {number}" for number in range(600)]
    splits = {"train": texts, "test": ["held out"]}
    whole = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()})
    whole.save_to_disk("saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk("saved/train").map(lambda row: {"text": row["text"].upper()})
    documents, said = read("saved")
    assert documents == texts and "saved/test/data-00000-of-00001.arrow" in said


def test_a_dataset_that_was_saved_twice_gives_what_datasets_loads(tmp_path):
    import datasets

    old, new = (datasets.Dataset.from_dict({"text": [f"{age} {n}" for n in range(6)]}) for age in ("old", "new"))
    datasets.DatasetDict(train=old, extra=old).save_to_disk("saved", num_shards={"train": 3, "extra": 1})
    datasets.DatasetDict(train=new).save_to_disk("saved", num_shards={"train": 2})
    for source in ("saved", "saved/train"):
        documents, said = read(source)
        assert documents == list(datasets.load_from_disk("saved")["train"]["text"]) and "00002-of-00003" in said
    os.remove("saved/train/data-00001-of-00002.arrow")
    with pytest.raises(UserError, match=r"data-00001-of-00002\.arrow is missing"):
        read("saved")


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        ("hub/test/0.jsonl hub/train/0.jsonl", "hub/test/0.jsonl"),
        ("0.jsonl 1.jsonl valid.jsonl", "valid.jsonl"),
        ("/dev/shm/web /home/dev/code.jsonl", None),
        ("cooking.jsonl web-dev.jsonl", None),
        ("test-0.jsonl test-1.jsonl", None),
        ("train.jsonl test-*", None),
    ],
)
def test_held_out_files_that_are_named_with_others_are_doubted(names, held_out):
    found = [doubt.finding.rpartition(": ")[2] for doubt in named_beside_training(names.split())]
    assert found == ([f"{held_out}."] if held_out else [])


def test_a_folder_that_is_nearly_all_held_out_by_name_is_doubted(tmp_path):
    write(tmp_path, "topics/news.jsonl")
    write_jsonl(tmp_path / "topics/dev/0.jsonl", ["code"] * 50)
    (doubt,) = Sources(["topics"], "train").doubts
    assert "topics/dev/0.jsonl" in doubt.finding
    write(tmp_path, "topics/train.jsonl")
    assert not Sources(["topics"], "train").doubts


def test_a_note_beside_a_table_is_not_taken_for_the_corpus(tmp_path):
    write(tmp_path, "sheets/notes.txt")
    (tmp_path / "sheets/data.csv").write_text("text\n" + "A row of the corpus.\n" * 50)
    with pytest.raises(UserError, match=r"Most of sheets would be left out, such as sheets/data\.csv"):
        read("sheets")


def test_listing_text_beside_its_shards_looks_at_each_file_a_few_times(tmp_path):
    def calls(files):
        for number in range(files):
            write(tmp_path, f"{files}/{number}.jsonl")
            prepare([f"{files}/{number}.jsonl"], f"{files}/{number}", BYTES)
        with cProfile.Profile() as profile:
            assert len(list_files([str(files)], "train").entries) == files
        return pstats.Stats(profile).total_calls

    assert calls(200) < 11 * calls(20)


def test_a_long_window_of_zstd_is_read(tmp_path):
    line = write_jsonl(tmp_path / "line.jsonl", ["far"]).read_bytes()
    with zstd.open("long.jsonl.zst", "wb", options={zstd.CompressionParameter.window_log: 31}) as file:
        file.write(line)
    with pytest.raises(zstd.ZstdError):
        zstd.decompress((tmp_path / "long.jsonl.zst").read_bytes())
    assert read("long.jsonl.zst")[0] == ["far"]


def test_a_link_back_up_is_not_followed(tmp_path):
    write(tmp_path, "corpus/a.jsonl")
    (tmp_path / "corpus/again").symlink_to(tmp_path / "corpus")
    assert len(list_files(["corpus"], "train").entries) == 1


@pytest.mark.parametrize(
    "written",
    [
        "[3, web=a, web=b/*.jsonl, 1, code]",
        "3 web=a web=b/*.jsonl 1 code",
        "[{name: web, weight: 3, path: [a, b/*.jsonl]}, {weight: 1, path: code}]",
        "{web: {weight: 3, path: [a, b/*.jsonl]}, code: {weight: 1, path: code}}",
    ],
)
def test_every_form_of_a_blend_gives_the_same_sources(tmp_path, written):
    (tmp_path / "mine.yaml").write_text(f"defaults: [quickstart, _self_]\ntrain_data_path: {written}\n")
    sources = parse_blend(load_config("mine.yaml").data.train_data_path)
    assert [(s.name, s.weight, s.paths) for s in sources] == [("web", 3, ("a", "b/*.jsonl")), ("code", 1, ("code",))]


def test_sources_get_names_of_their_own(tmp_path):
    (tmp_path / "lang=en").mkdir()
    sources = parse_blend(["x/train.jsonl.gz", "y/train.bin", "fine-v1.2/*.parquet", "lang=en"])
    assert [source.name for source in sources] == ["x-train", "y-train", "fine-v1.2", "lang_en"]
    with pytest.raises(UserError, match="Two sources are named a"):
        parse_blend(["1", "a=x", "2", "a=y"])
    with pytest.raises(UserError, match="no key 'wieght'"):
        load_config("quickstart", ["train_data_path=[{path: a, wieght: 2}]"])


@pytest.mark.parametrize("split", ["99,1,0", "949,50,1", "1,1", "0.7,0.2,0.1", "3,1,2"])
def test_a_split_rounds_as_megatron_does(split):
    from megatron.core.datasets import blended_megatron_dataset_config as megatron

    edges = megatron.convert_split_vector_to_split_matrix(megatron.parse_and_normalize_split(split))
    shares = load_config("quickstart", [f"split={split}"]).data.split
    for documents in (*range(1, 1100), 10**9 + 7):
        assert split_points(shares, documents)[1:3] == [round(edge * float(documents)) for edge in edges[1]]


def test_a_split_cuts_each_shard_in_order(tmp_path):
    for name in "ab":
        prepare([write_jsonl(tmp_path / f"text/{name}.jsonl", [f"{name}{n}" for n in range(4)])], f"bins/{name}", BYTES)
    write(tmp_path, *(f"books/{number}.txt" for number in range(4)))
    for source in ("text", "bins"):
        assert read(source, split=[2, 1, 1])[0] == ["a0", "a1", "b0", "b1"]
        assert read(source, split=[2, 1, 1], share=1)[0] == ["a2", "b2"]
    assert read("books", split=[3, 1], share=1)[0] == ["books/3.txt"]
    with pytest.raises(UserError, match="leaves bins nothing to validate on"):
        read("bins", split=[99, 1, 0])
    with pytest.raises(UserError, match="is given twice"):
        read("books", "books/[23].txt", split=[1, 1])


@pytest.fixture
def many(tmp_path):
    write(tmp_path, "many/0.bin")
    for number in range(1, 600):
        for ending in ("bin", "idx"):
            shutil.copy(f"many/0.{ending}", f"many/{number}.{ending}")


def test_more_shards_than_descriptors_are_read(many):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 200, limits[1]))
    try:
        assert read("many")[0] == ["many/0.bin"] * 600
        blend = open_samples([word for n in range(600) for word in ("0.1", f"many/{n}")], BYTES, seq_length=4, seed=0)
        assert {blend.place(index).source for index in range(600)} == {f"many/{n}" for n in range(600)}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_shard_is_surveyed_once_and_again_when_it_changes(many, monkeypatch):
    surveyed, survey = [], shards._survey
    monkeypatch.setattr(shards, "_survey", lambda request: surveyed.append(request.prefix.name) or survey(request))
    monkeypatch.setattr(memo, "SETTLED_NS", 0)
    first, again = (open_samples(["many"], BYTES, seq_length=4, seed=0) for _ in range(2))
    assert len(surveyed) == 600 and first.fingerprint == again.fingerprint
    before = os.stat("many/7.bin")
    with open("many/7.bin", "r+b") as file:
        file.write(b"x")
    os.utime("many/7.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_samples(["many"], BYTES, seq_length=4, seed=0).fingerprint != first.fingerprint
    assert surveyed[600:] == ["7"]
    os.utime("many/0.bin")
    with pytest.raises(UserError, match=r"7\.bin has changed since the run began"):
        first.read(0, first.samples_per_pass)


def test_shards_need_no_cache_folder(tmp_path):
    write(tmp_path, "a.bin")
    assert read("a", cache_dir=tmp_path / "a.bin")[0] == ["a.bin"]


def test_a_folder_behind_a_shard_of_its_name_is_named(tmp_path):
    write(tmp_path, "crawl.bin", "crawl/a.bin")
    assert "crawl/" in read("crawl")[1]
    with pytest.raises(UserError, match="a run would read that instead"):
        prepare_parts(["line.jsonl"], "crawl", Reading(BYTES), 0, 1)
