"""An answer that has no token of its own would score as certain."""

import numpy as np
import pytest
import tokenizers

from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.requests import Answer


def test_a_choice_that_merges_with_its_question_is_encoded_alone_and_an_empty_one_is_refused():
    pytest.importorskip("lm_eval", reason="needs lm-eval: uv sync --group lm-eval")
    from lm_eval.api.instance import Instance

    from primus_hybrid.evaluation.harness import HybridLM

    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"<end>": 0, ":": 1, "C": 2, ":C": 3}, [(":", "C")]))
    asked = []

    def score(requests):
        asked.extend(request.tokens.tolist() for request in requests)
        return [Answer(np.full(request.scored, -2.0), np.zeros(request.scored, int)) for request in requests]

    def likelihood(choice):
        return model.loglikelihood([Instance("loglikelihood", {}, (":", choice), 0)])

    model = HybridLM(score, None, Tokenizer("merging", backend, "<end>"), 16, print)
    assert (likelihood("C"), asked) == ([(-2.0, False)], [[1, 2]])
    with pytest.raises(UserError, match="has no token"):
        likelihood("")
