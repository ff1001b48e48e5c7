"""Shards that are damaged, or that another tokenizer made, do not train. Sound ones from Megatron's own writer do."""

import os
import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest
from support import cli, train, warnings_of
from tokenizer_cases import LINES, chat_tokenizer, write_jsonl

from primus_hybrid.config import load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.data.indexed import IndexedReader
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.training.corpus import open_corpus

BYTES = load_tokenizer("bytes")
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = [text[:600] for text in sorted(set(topics.values()))]
TINY = ["model=llama_tiny", "hybrid_layer_pattern=*-", "hidden_size=16", "ffn_hidden_size=16", "train_iters=1"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corpus_of(*words):
    return open_corpus(finish(load_config("quickstart", ["train_data_path=shard", *words])))


def megatron_shard(documents):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder("shard.bin", dtype=np.int32)
    for ids in documents:
        builder.add_document(np.array(ids), [len(ids)])
    builder.finalize("shard.idx")


def overwrite(name, at, content):
    with open(name, "r+b") as file:
        file.seek(at)
        file.write(content)


@pytest.fixture
def shard(tmp_path):
    texts = [f"Document {number} of many." for number in range(6000)]
    prepare([write_jsonl(tmp_path / "text.jsonl", texts)], "shard", BYTES)
    return [[*text.encode(), 256] for text in texts]


@pytest.mark.parametrize("ending", [".bin", ".idx"])
def test_damage_anywhere_is_refused_or_changes_nothing_that_is_read(tmp_path, shard, ending):
    tokens, starts = np.concatenate(shard), np.cumsum([0, *map(len, shard[:-1])])
    sound, random = (tmp_path / f"shard{ending}").read_bytes(), np.random.default_rng(0)
    outcomes = set()
    for at in random.integers(len(sound) - 64, size=12):
        (tmp_path / f"shard{ending}").write_bytes(sound)
        overwrite(f"shard{ending}", at, random.bytes(64))
        for first in range(0, len(tokens) - 999, 999):
            try:
                reader = IndexedReader(tmp_path / "shard")
                read = reader.tokens(first, 999).tolist(), reader.document_starts(first, 999)
            except UserError as error:
                outcomes.add(f"shard{ending} is damaged" in str(error))
                continue
            assert read == (tokens[first : first + 999].tolist(), [s for s in starts if first <= s < first + 999])
    assert outcomes == {True}


def test_a_download_that_was_cut_off_is_refused_before_the_start(shard):
    size = os.path.getsize("shard.bin")
    overwrite("shard.bin", size - 5000, bytes(5000))
    with pytest.raises(UserError, match=r"shard\.bin is damaged near byte"):
        corpus_of("trust_shards=true")
    os.remove("shard.crc32")
    overwrite("shard.bin", size // 2, bytes(size - size // 2))
    with pytest.raises(UserError, match=r"thousands of zeros.*trust_shards=true"):
        corpus_of()
    assert corpus_of("trust_shards=true").train.read(0, 64)[0].min() == 0


def test_an_index_whose_end_was_never_written_is_refused():
    megatron_shard([list(text.encode()) for text in PROSE])
    overwrite("shard.idx", os.path.getsize("shard.idx") - 80, bytes(80))
    with pytest.raises(UserError, match=r"shard\.idx is cut short"):
        corpus_of()


@pytest.mark.parametrize("name", ["bytes", GPT2, SMOLLM])
@pytest.mark.parametrize("ending", ["token", "", ".", "\n", " the"])
def test_sound_shards_train_with_or_without_end_tokens(name, ending):
    tokenizer = load_tokenizer(name)
    texts = [*PROSE, "漢字と仮名🙂。" * 40]
    ids = [
        [*tokenizer.encode(it), tokenizer.eod] if ending == "token" else tokenizer.encode(it + ending) for it in texts
    ]
    megatron_shard(ids)
    assert not warnings_of(corpus_of, f"tokenizer_model={name}")


@pytest.mark.parametrize(
    ("ending", "sign"), [([2], "end in the id 2"), ([], "reads its ids"), ([50256], "reads its ids")]
)
def test_another_tokenizers_shards_train_only_if_that_is_meant(ending, sign):
    theirs = load_tokenizer(SMOLLM)
    megatron_shard([theirs.encode(text) + ending for text in PROSE])
    with pytest.raises(UserError, match=f"{sign}.*trust_shards=true"):
        corpus_of(f"tokenizer_model={GPT2}")
    assert sign in warnings_of(corpus_of, f"tokenizer_model={GPT2}", "trust_shards=true")[0]


def test_one_foreign_shard_among_many_is_found(tmp_path):
    (tmp_path / "many").mkdir()
    for end, numbers in ((256, range(100)), (1, [37])):
        megatron_shard([[*text.encode(), end] for text in PROSE[:8]])
        for number in numbers:
            for ending in ("bin", "idx"):
                shutil.copy(f"shard.{ending}", f"many/{number}.{ending}")
    sources = Sources(["many"], "train")
    sources.open(BYTES)
    assert [doubt.finding.split()[0] for doubt in sources.doubts] == ["many/37.bin"]


def test_a_loaded_model_takes_no_shards_that_lack_its_start_token(tmp_path):
    tokenizer = load_tokenizer(folder := str(chat_tokenizer(tmp_path / "tok")))
    write_jsonl(tmp_path / "text.jsonl", LINES[:40])
    train("base", *TINY, "train_data_path=text.jsonl", f"tokenizer_model={folder}").ok
    megatron_shard([[*tokenizer.encode(text), tokenizer.eod] for text in LINES[40:80]])
    words = ["load=base", "train_data_path=shard", "train_iters=1"]
    train("more", *words).refused("do not begin with", "trust_shards=true")
    assert not (tmp_path / "more/metrics.jsonl").exists()
    cli("eval", "base", "--data", "shard").refused("do not begin with", "--trust-shards")
    cli("eval", "base", "--data", "shard", "--trust-shards").ok
    train("more", *words, "trust_shards=true").ok
