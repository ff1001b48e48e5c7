"""Cached decoding on the simulated GPU, whose logits mean nothing."""

import pytest
from simulated_runs import MARKS, TINY, forked

pytestmark = MARKS
DECODE = """
import torch
from primus_hybrid import build_model, load_config
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.evaluation.decoder import Decoder
from primus_hybrid.evaluation.requests import Prompt, Sampling
from primus_hybrid.evaluation.sampling import sample
from primus_hybrid.evaluation.scorer import Scorer
from primus_hybrid.model.kernel_check import kernel_uses

model = build_model(load_config({words[0]!r}, {words!r}[1:]))
print(sorted(use.method for use in kernel_uses(model.config, model.runtime) if use.method.endswith("_from")))
prompts = [Prompt([1] * size, most) for size, most in ((150, 2), (3, 4), (70, 1))]
print([len(new) for new in Decoder(Scorer(model, 256), load_tokenizer("bytes"))(prompts)])
assert sample(torch.zeros(257, device="cuda"), Sampling(1, 9, 0.9, 0.1), 2**64 - 1).is_cuda
"""


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_every_mixer_decodes_with_checked_scans(precision):
    words = [*TINY, "model=ling_tiny", "hybrid_layer_pattern=KGM+*-*E", "attention_windows=[6,0]", "eval_tasks=[any]"]
    said = forked(first=DECODE.format(words=[*words, f"precision={precision}"])).result.ok.out
    assert "['delta_rule_from', 'delta_rule_from', 'state_space_from']\n[2, 4, 1]" in said
