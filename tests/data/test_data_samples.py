import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_cases import open_samples

from primus_hybrid.data import memo, shards
from primus_hybrid.data.indexed import IndexedReader, indexed_writer
from primus_hybrid.data.order import interleave, permute
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.samples import SyntheticSamples
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.data.tokenizing import write_shard
from primus_hybrid.errors import UserError

BYTES = load_tokenizer("bytes")
FORMAT_1 = Path(__file__).parent / "format_1" / "corpus"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def write_with_megatron(prefix: Path, documents, dtype=np.int32) -> str:
    """Each document is a list of sequences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in documents:
        builder.add_document([token for part in sequences for token in part], [len(part) for part in sequences])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def write_corpus(path: Path, texts) -> str:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def opened(*paths, seq_length=4, seed=0, **options):
    return open_samples([str(path) for path in paths], BYTES, seq_length=seq_length, seed=seed, **options)


@seeded
@given(
    shape=st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=3), min_size=1, max_size=10),
    seq_length=st.integers(1, 40),
    seed=st.integers(0, 2**32),
    pass_number=st.sampled_from([0, 1, 10**15]),
    shuffle=st.booleans(),
)
def test_packing(tmp_path_factory, shape, seq_length, seed, pass_number, shuffle):
    """Each token's id is its position, so a sample shows where it was cut from."""
    shape = [[1], *shape]
    ids = iter(range(256))
    documents = [[[next(ids) for _ in range(length)] for length in lengths] for lengths in shape]
    total = sum(map(sum, shape))
    first_tokens = [0, *accumulate(map(sum, shape))]
    prefix = write_with_megatron(tmp_path_factory.mktemp("packing") / "data", documents)
    samples = opened(prefix, seq_length=seq_length, seed=seed, shuffle=shuffle)
    first = pass_number * samples.samples_per_pass
    tokens, starts = samples.read(first, samples.samples_per_pass)

    assert np.array_equal(tokens, (tokens[:, :1] + np.arange(seq_length + 1)) % total)
    assert np.array_equal(starts, np.isin(tokens, first_tokens))
    if total > seq_length:
        targets = tokens[:, 1:].ravel().tolist()
        assert len(set(targets)) == len(targets) >= total - seq_length
    if not shuffle:
        assert tokens[:, 0].tolist() == [row * seq_length for row in range(len(tokens))]
    again = opened(prefix, seq_length=seq_length, seed=seed, shuffle=shuffle)
    assert np.array_equal(again.read(first + len(tokens) - 1, 1)[0][0], tokens[-1])


@seeded
@given(size=st.integers(1, 300), key=st.integers(0, 2**64))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(position, size, key) for position in range(size)) == list(range(size))


@seeded
@given(weights=st.lists(st.integers(1, 1000), min_size=1, max_size=8))
def test_a_blend_takes_each_source_in_order_and_in_proportion(weights):
    counts = [0] * len(weights)
    for position in range(300):
        source, before = interleave(position, [0, *accumulate(weights)])
        assert before == counts[source]
        counts[source] += 1
        assert np.abs(np.array(counts) - (position + 1) * np.array(weights) / sum(weights)).max() < 3


def test_seeds_and_passes_give_other_orders(tmp_path):
    prefix = write_with_megatron(tmp_path / "data", [[list(range(201))]])
    orders = [opened(prefix, seed=seed).read(first, 50)[0][:, 0] for seed, first in [(0, 0), (0, 50), (1, 0)]]
    steps = [np.diff(order) % 201 for order in orders]
    assert all((step == 4).mean() < 0.2 for step in steps)
    assert (steps[0] == steps[1]).mean() < 0.2 and (steps[0] == steps[2]).mean() < 0.2


def test_blends_follow_weights_or_sizes(tmp_path):
    ones = write_with_megatron(tmp_path / "ones", [[[1] * 41]], np.uint16)
    twos = write_with_megatron(tmp_path / "twos", [[[2] * 161]])
    assert (opened("0.75", f"{ones}.bin", "0.25", f"{twos}.idx").read(10**12, 100)[0][:, 0] == 1).sum() == 75
    assert (opened(ones, twos).read(0, 100)[0][:, 0] == 1).sum() == 20
    assert opened(3, ones, 1, twos).fingerprint == opened(0.75, ones, 0.25, twos).fingerprint
    assert opened(3, ones, 1, twos).fingerprint != opened(1, ones, 3, twos).fingerprint
    for blend in (["0.5", ones, twos], ["-1", ones, "2", twos], ["0", ones]):
        with pytest.raises(UserError, match="blend"):
            opened(*blend)


def test_our_files_are_byte_for_byte_megatrons(tmp_path):
    prepare([write_corpus(tmp_path / "a.jsonl", ["ab", "c"])], tmp_path / "ours.v1", BYTES)
    write_with_megatron(tmp_path / "theirs", [[[97, 98, 256]], [[99, 256]]], np.uint16)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours.v1{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


def test_a_large_vocabulary_is_stored_whole(tmp_path):
    with indexed_writer(tmp_path / "data", vocab_size=128256) as writer:
        writer.add(np.array([128255, 7]), np.array([2]), np.array([True]))
        writer.commit(tmp_path / "data", {})
    assert np.fromfile(tmp_path / "data.bin", dtype=np.int32).tolist() == [128255, 7]


def test_format_1_keeps_its_content_fingerprint_and_order():
    """A change to any of these would alter, or refuse, every resumed run."""
    samples = opened(FORMAT_1, seq_length=8, seed=1234)
    assert samples.fingerprint == "fdaf25d7696e2d34"
    assert [BYTES.decode(row) for row in samples.read(0, 3)[0]] == ["version 1", "s must op", " format v"]


def test_text_is_prepared_once_and_again_when_it_changes(tmp_path, monkeypatch):
    calls = []

    def slow_prepare(*args, **options):
        calls.append(args)
        time.sleep(0.1)
        write_shard(*args, **options)

    monkeypatch.setattr("primus_hybrid.data.prepare.write_shard", slow_prepare)
    monkeypatch.setattr(memo, "SETTLED_NS", 0)
    path = write_corpus(tmp_path / "a.jsonl", ["first text"])
    with ThreadPoolExecutor(4) as pool:
        streams = pool.map(lambda _: opened(path, cache_dir=tmp_path).sources[0].stream, range(4))
        prefixes = {stream.spans[0].shard.prefix for stream in streams}
    first = opened(path, cache_dir=tmp_path)
    assert opened(shutil.copy(path, tmp_path / "copy.jsonl"), cache_dir=tmp_path).fingerprint == first.fingerprint
    assert len(prefixes) == len(calls) == 1
    write_corpus(tmp_path / "a.jsonl", ["other text"])
    changed = opened(path, cache_dir=tmp_path, shuffle=False)
    assert BYTES.decode(changed.read(0, 1)[0][0]) == "other"
    assert changed.fingerprint != first.fingerprint


def test_the_builtin_corpus_is_english_help_text(tmp_path):
    samples = opened("builtin:pydoc", seq_length=4096, cache_dir=tmp_path)
    assert samples.num_tokens > 400_000
    assert " the " in BYTES.decode(samples.read(0, 1)[0][0])


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda prefix: os.truncate(f"{prefix}.bin", 6), r"data\.bin is truncated"),
        (lambda prefix: os.truncate(f"{prefix}.bin", 0), r"data\.bin is empty"),
        (lambda prefix: os.truncate(f"{prefix}.idx", 40), r"data\.idx is cut short"),
        (lambda prefix: os.truncate(f"{prefix}.idx", 12), r"data\.idx is cut short"),
        (lambda prefix: os.remove(f"{prefix}.idx"), r"data\.idx is missing"),
        (lambda prefix: write_with_megatron(prefix, [[[1]], [[2, 300]]]), "document 2: token id 300 is beyond"),
        (lambda prefix: Path(f"{prefix}.meta.json").write_text('{"format_version": 3}'), "format version 3"),
    ],
)
def test_damaged_indexed_data_is_named(tmp_path, damage, cause):
    prefix = write_with_megatron(tmp_path / "data", [[[1, 2, 3]], [[4]]])
    damage(prefix)
    with pytest.raises(UserError, match=cause):
        opened(prefix)


def test_a_bad_id_that_opening_missed_is_caught_when_read(tmp_path, monkeypatch):
    for name in ("QUICK", "THOROUGH"):
        monkeypatch.setattr(shards, name, shards.Probe(1, 1, 1))
    samples = opened(write_with_megatron(tmp_path / "data", [[[1, 2, -3, 4, 5]]]))
    with pytest.raises(UserError, match="token id -3"):
        samples.read(0, 1)


def test_another_tokenizer_and_a_wrong_path_are_refused(tmp_path):
    with pytest.raises(UserError, match="made with tokenizer bytes"):
        open_samples([str(FORMAT_1)], load_tokenizer("openai-community/gpt2"), seq_length=4, seed=0)
    with pytest.raises(UserError, match="No data at"):
        opened(tmp_path / "absent")


def test_synthetic_samples_are_repeatable_and_predictable():
    tokens, starts = SyntheticSamples(1000, 256, seed=3).read(5, 16)
    assert np.array_equal(SyntheticSamples(1000, 256, seed=3).read(6, 1)[0][0], tokens[1])
    assert not np.array_equal(SyntheticSamples(1000, 256, seed=4).read(5, 16)[0], tokens)
    assert tokens.min() == 0 and tokens.max() == 999 and 2 < starts.sum(axis=1).mean() <= 3
    followers = tokens[:, 1:][tokens[:, :-1] == 0]
    assert np.bincount(followers).max() > 0.7 * len(followers)


@pytest.mark.parametrize("order", [1, -1])
def test_documents_are_found_however_unevenly_they_lie(tmp_path, order):
    lengths = np.array([*[1] * 300, 0, 0, 5000, 0, *range(40), 2][::order])
    starts = lengths.cumsum() - lengths
    with indexed_writer(tmp_path / "data", BYTES.vocab_size) as writer:
        writer.add(np.ones(lengths.sum()), lengths, np.ones(len(lengths), bool))
        writer.commit(tmp_path / "data", {})
    reader = IndexedReader(tmp_path / "data")
    for first in range(0, lengths.sum() - 9, 7):
        assert reader.document_starts(first, 9) == [start for start in starts if first <= start < first + 9]
        assert reader.document_at(first) == (starts <= first).sum()
