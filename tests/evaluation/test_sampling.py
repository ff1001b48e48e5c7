"""Sampling against transformers' filters, and the sampling arguments of lm-eval's tasks."""

import pytest
import torch

from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.requests import Sampling
from primus_hybrid.evaluation.sampling import probabilities, sample

LOGITS = 2 * torch.randn(12, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7), Sampling(2, top_k=5), Sampling(1.5, top_p=0.8), Sampling(3, 9, 0.9, 0.4)], ids=repr
)
def test_tokens_come_as_often_as_transformers_would_draw_them(sampling):
    from transformers.generation import logits_process as filters

    scores = filters.TemperatureLogitsWarper(float(sampling.temperature))(None, LOGITS[None])
    scores = filters.TopKLogitsWarper(sampling.top_k or 99)(None, scores)
    scores = filters.MinPLogitsWarper(sampling.min_p)(None, filters.TopPLogitsWarper(sampling.top_p)(None, scores))
    expected, shares = scores[0].softmax(-1), probabilities(LOGITS, sampling).float()
    torch.testing.assert_close(shares / shares.sum(), expected)
    counts = torch.stack([sample(LOGITS, sampling, seed) for seed in range(1000)]).bincount(minlength=12)
    assert ((counts - 1000 * expected).abs() <= 4 * (1000 * expected).sqrt()).all()


def test_the_smallest_settings_take_the_likeliest_token():
    for sampling in (Sampling(1e-300), Sampling(9, top_p=1e-300), Sampling(9, top_k=1), Sampling(9, min_p=1)):
        assert {int(sample(LOGITS, sampling, seed)) for seed in range(9)} == {int(LOGITS.argmax())}


def asked_by(*arguments):
    pytest.importorskip("lm_eval", reason="needs lm-eval: uv sync --group lm-eval")
    from lm_eval.api.instance import Instance

    from primus_hybrid.evaluation.harness import HybridLM

    asked = []
    model = HybridLM(None, lambda it: asked.extend(it) or [[]] * len(it), load_tokenizer("bytes"), 300, print, seed=0)
    model.generate_until([Instance("generate_until", {}, ("a", it), 0) for it in arguments])
    return asked


def test_a_tasks_sampling_arguments_are_obeyed_and_its_repeats_differ():
    filters = {"top_k": 7, "top_p": 0.9, "min_p": 0.1}
    asked = asked_by({"temperature": 0.6, **filters}, {"do_sample": True}, {"do_sample": False, **filters}, {})
    assert [it.sampling for it in asked] == [Sampling(0.6, 7, 0.9, 0.1), Sampling(1), Sampling(0), Sampling(0)]
    assert len({it.seed for it in asked}) == 4


@pytest.mark.parametrize(
    "name, value",
    [
        ("num_beams", 4),
        ("repetition_penalty", 1.1),
        ("typical_p", 0.5),
        ("top_p", 0),
        ("top_k", "x"),
        ("max_gen_toks", 0),
    ],
)
def test_any_other_is_refused_by_name(name, value):
    with pytest.raises(UserError, match=f"{name}={value!r}"):
        asked_by({"do_sample": True, name: value})
