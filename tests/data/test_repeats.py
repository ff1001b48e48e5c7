"""Generated repeats, alone and in a run."""

import numpy as np
import pytest
from support import losses, train
from tokenizer_cases import write_jsonl

from primus_hybrid.config import load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.data.repeats import repeat_sample
from primus_hybrid.training.corpus import open_corpus
from primus_hybrid.training.step_samples import step_samples

TINY = ["model=llama_tiny", "hybrid_layer_pattern=*-", "hidden_size=16", "ffn_hidden_size=16"]


@pytest.mark.parametrize("start", [(), (3,)])
@pytest.mark.parametrize(
    ("length", "least", "most"), [(9, 1, 4), (65, 5, 32), (256, 21, 128), (1025, 32, 192), (4097, 32, 2048)]
)
def test_each_document_is_random_tokens_twice(length, least, most, start):
    halves = []
    for seed in range(300):
        tokens, starts = repeat_sample(np.random.default_rng(seed), length, np.arange(10, 500), start)
        assert tokens.shape == starts.shape == (length,) and starts[0]
        for document in np.split(tokens, np.flatnonzero(starts[1:]) + 1):
            if len(text := document[len(start) :].tolist()) > 1:
                assert tuple(document[: len(start)]) == start and min(text) >= 10
                assert text[: len(text) // 2] == text[len(text) // 2 :]
                halves.append(len(text) // 2)
    assert least <= min(halves) <= least + 1 and 0.95 * most <= max(halves) <= most


def test_repeats_push_no_sample_out_and_stay_out_of_validation():
    def opened(*words):
        config = finish(load_config("quickstart", ["seq_length=64", "split=9,1", *words]))
        return (corpus := open_corpus(config)).samples(config), corpus.valid[0][0].read(0, 8)[0]

    (plain, valid), (mixed, mixed_valid) = opened(), opened("repeat_share=0.25")
    tokens = mixed.read(0, 40)[0]
    assert np.array_equal(np.delete(tokens, slice(3, None, 4), 0), plain.read(0, 30)[0])
    assert len({row.tobytes() for row in tokens[3::4]}) == 10 and tokens[3::4].max() < 256
    assert np.array_equal(valid, mixed_valid)
    assert not np.array_equal(opened("repeat_share=0.25", "seed=5")[0].read(3, 1)[0][0], tokens[3])


@pytest.mark.slow
def test_a_resume_and_a_new_blend_go_on_where_the_corpus_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [f"{name}{number} " * 20 for number in range(50)])
    words = [*TINY, "train_data_path=a.jsonl", "repeat_share=0.3", "train_iters=4", "save_interval=2", "keep_steps=2"]
    said = train("whole", *words).ok.out
    assert "generated repeats" in said and "30.0%" in said and "70.0%" in said
    train("same", *words, "branch=whole@2").ok
    assert losses("same") == losses("whole")
    train("more", *words, "branch=whole@2", "train_data_path=[1,a.jsonl,1,b.jsonl]").ok

    def texts(run, source):
        samples = (sample for step in range(1, 5) for sample in step_samples(f"{run}@{step}")["samples"])
        return [sample["token_ids"] for sample in samples if sample["source"] == source]

    assert texts("more", "generated repeats") == texts("whole", "generated repeats")
    assert [len(texts("more", source)) for source in ("generated repeats", "a.jsonl", "b.jsonl")] == [4, 9, 3]
    assert texts("more", "a.jsonl") == texts("whole", "a.jsonl")[:9]
