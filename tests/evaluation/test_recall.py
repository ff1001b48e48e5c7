"""The samples of recall, judged by readers that know nothing of how they were drawn."""

import numpy as np
import pytest
import tokenizers

from primus_hybrid import UserError
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.evaluation.recall import Recall
from primus_hybrid.evaluation.requests import Answer


def reader(window, asked=None):
    """Predicts what followed the longest earlier match of the last few tokens, among the last `window`."""

    def predict(before):
        text = "".join(map(chr, before))
        matches = ((text.rfind(text[-size:], 0, -1), size) for size in (6, 5, 4, 3, 2))
        return next((before[at + size] for at, size in matches if at >= 0 and len(text) - at - size <= window), -1)

    def score(requests):
        if asked is not None:
            asked.extend(list(request.tokens) for request in requests)
        return [
            Answer(np.zeros(one.scored), np.array([predict(one.tokens[:at]) for at in range(-one.scored, 0)]))
            for one in requests
        ]

    return score


def words(count, start=False):
    vocabulary = {word: at for at, word in enumerate(["<s>", "</s>", "?", *(f"w{n}" for n in range(count))])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    backend.add_special_tokens(["<s>", "</s>"])
    if start:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer("words", backend, "</s>")


@pytest.mark.parametrize("tokenizer", [load_tokenizer("bytes"), words(3000, start=True)], ids=["bytes", "words"])
@pytest.mark.parametrize("window", [63, 64, 1000])
def test_a_reader_recalls_exactly_as_far_as_it_sees(tokenizer, window):
    rows = Recall(tokenizer, 200, samples=8).measure(reader(window))
    assert [row["distance"] for row in rows] == [16, 32, 64, 128, 168] * 2
    for row in rows:
        assert row["accuracy"] == 1 if row["distance"] <= window else row["accuracy"] < 0.05, row


def test_an_asked_key_stays_unique_when_the_keys_run_out():
    recall = Recall(words(16), 2048, samples=4)
    for window, accuracy in ((2048, 1), (2000, 0)):
        rows = recall.measure(reader(window))
        assert [row["accuracy"] for row in rows if (row["task"], row["distance"]) == ("lookup", 2016)] == [accuracy]


def test_the_samples_are_ordinary_tokens_that_fit_and_follow_the_seed():
    def samples(seed):
        Recall(words(40, start=True), 64, 3, seed).measure(reader(0, asked := []))
        return asked

    assert samples(1) == samples(1) != samples(2)
    assert all(tokens[0] == 0 and min(tokens[1:]) >= 3 and len(tokens) <= 64 for tokens in samples(1))


def test_too_short_a_context_and_too_few_tokens_are_refused():
    with pytest.raises(UserError, match="seq_length of at least 48"):
        Recall(words(40), 47, 1)
    with pytest.raises(UserError, match="has 5"):
        Recall(words(5), 64, 1)
