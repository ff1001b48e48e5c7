"""Runs with either major version of transformers. Saves each folder's logits, or why it cannot give any."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "The committee met on Tuesday, and after a long debate it agreed to publish the report in the spring. " * 12

results = {}
for folder in sys.argv[2:]:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=True, output_loading_info=True
        )
        ids = torch.randint(257, (1, 70), generator=torch.Generator().manual_seed(1))
        if model.config.vocab_size > 257:
            ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
        with torch.no_grad():
            output = model(ids, labels=ids, use_cache=False)
        results[folder] = {"logits": output.logits[..., :257].clone(), "loss": output.loss.item()}
    except Exception as error:
        results[folder] = {"refusal": f"{type(error).__name__}: {error}"}
torch.save(results, sys.argv[1])
