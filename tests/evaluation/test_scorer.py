"""Requests that share micro-batches and ranks, against each one alone in one process."""

import sys

import numpy as np
import pytest
from support import PUBLIC_FAMILIES, ROOT, on_ranks

from primus_hybrid.evaluation.requests import Request

sys.path.append(str(ROOT / "tests/convert"))

LENGTHS = [(97, 96), (2, 1), (70, 0), (40, 16), (33, 3), (5, 4), (64, 9), (65, 64), (9, 1), (81, 30)]
REQUESTS = [Request(np.random.default_rng(size).integers(257, size=size), scored) for size, scored in LENGTHS]
MIXED = ["model=gdn_tiny", "hybrid_layer_pattern=KGM*+-*E", "attention_windows=[6,0]", "logits_scaling=0.5"]
MIXED += ["hidden_size=64", "ffn_hidden_size=64", "mamba_head_dim=16", "num_experts=4", "moe_ffn_hidden_size=32"]
LAYOUTS = {
    "DP, TP": (4, ["tensor_model_parallel_size=2", "sequence_parallel=true"]),
    "PP, EP": (4, ["pipeline_model_parallel_size=2", "expert_model_parallel_size=2"]),
    "CP by heads": (2, ["context_parallel_size=2", "linear_cp_mode=headwise"]),
    "CP by state": (2, ["context_parallel_size=2", "linear_cp_mode=chunkwise"]),
    "CP by state, thrice": (3, ["context_parallel_size=3", "linear_cp_mode=chunkwise"]),
}


def random_model(words):
    from convert_cases import our_model, random_weights

    from primus_hybrid import load_config

    fixed = ["hardware=cpu", "seq_length=96", "micro_batch_size=1", "reset_at_documents=false"]
    config = load_config("quickstart", [*words, *fixed])
    return our_model(config, random_weights(config))


def together(words):
    from primus_hybrid.evaluation.scorer import Scorer

    return Scorer(random_model(words), 96)(REQUESTS)


def alone(words):
    import torch

    model = random_model(words)
    with torch.no_grad():
        return [model.logits(torch.tensor(one.tokens[None, :-1]))[0].log_softmax(-1).numpy() for one in REQUESTS]


def check(answers, expected):
    for request, answer, logprobs in zip(REQUESTS, answers, expected, strict=True):
        places = np.arange(len(logprobs) - request.scored, len(logprobs))
        np.testing.assert_allclose(answer.logprobs, logprobs[places, request.tokens[places + 1]], atol=1e-4, rtol=0)
        assert answer.likeliest.tolist() == logprobs[places].argmax(-1).tolist()


def both(words):
    return together(words), alone(words)


@pytest.mark.parametrize(
    "words",
    [pytest.param(MIXED, id="mixed")]
    + [pytest.param([f"model={name}"], id=name, marks=pytest.mark.slow) for name in [*PUBLIC_FAMILIES, "ling_tiny"]],
)
def test_packed_requests_do_not_see_each_other(words):
    check(*on_ranks(1, both, words)[0])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_gets_one_processs_answers(layout):
    ranks, words = LAYOUTS[layout]
    [expected] = on_ranks(1, alone, MIXED)
    for answers in on_ranks(ranks, together, [*MIXED, *words]):
        check(answers, expected)
