"""Decoding with a cache, against the model that trains."""

import sys

import pytest
import torch
from support import PUBLIC_FAMILIES, ROOT

sys.path.append(str(ROOT / "tests/convert"))
from convert_cases import random_run, tiny_config

from primus_hybrid import generate, load_model
from primus_hybrid.evaluation import generate as generation

PROMPT, NEW = "The class of an object", 14
CASES = {name: (name, None, {}) for name in PUBLIC_FAMILIES} | {
    "windows beside GDN": ("qwen3_5_tiny", "G-*-*-*-", {"attention_windows": [5, 0, len(PROMPT) + NEW // 2]}),
    "windows alone": ("llama_tiny", "*-*-", {"attention_windows": [6, 0]}),
    "one window beside Mamba2": ("granite_hybrid_tiny", "M-*-", {"attention_windows": [7]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_new_token_has_the_training_models_logits(tmp_path, monkeypatch, case):
    preset, pattern, settings = CASES[case]
    run, seen, real = random_run(tmp_path / "run", tiny_config(preset, pattern, **settings)), [], generation.hf_model

    def watched(*arguments):
        model = real(*arguments)
        model.register_forward_hook(
            lambda _, __, given, output: seen.append((given["input_ids"].shape[1], output.logits[0, -1].clone())),
            with_kwargs=True,
        )
        return model

    monkeypatch.setattr(generation, "hf_model", watched)
    new = generate(run, PROMPT, max_new_tokens=NEW, temperature=20.0, top_p=1)["token_ids"]
    lengths, logits = zip(*seen, strict=True)
    assert lengths == (len(PROMPT), *[1] * (NEW - 1))
    expected = load_model(run, cpu=True).logits(torch.tensor([[*PROMPT.encode(), *new[:-1]]]))[0, -NEW:]
    torch.testing.assert_close(torch.stack(logits), expected.detach(), atol=1e-4, rtol=0)
