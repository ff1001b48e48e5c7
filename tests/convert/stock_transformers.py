"""Loads exports as a user would, in a process that cannot import our package, and prints what it finds as JSON."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion


@torch.no_grad()
def examine(folder: Path, text: str) -> dict:
    remote = (folder / "modeling_primus_hybrid.py").exists()
    inputs = AutoTokenizer.from_pretrained(folder, trust_remote_code=remote)(text, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=remote)
    ids = inputs.input_ids[0]
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    cached, uncached = (model.generate(**inputs, use_cache=use, **options).logits for use in (True, False))

    def sums(tensors: dict) -> list[float]:
        return sorted(tensor.double().abs().sum().item() for tensor in tensors.values())

    loaded = revert_weight_conversion(model, model.state_dict())
    mtp = f"model.layers.{model.config.num_hidden_layers}." if model.config.model_type == "bailing_hybrid" else "none"
    stored = {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if mtp not in name}
    if model.config.tie_word_embeddings and "lm_head.weight" not in stored:
        del loaded["lm_head.weight"]
    return {
        "model_type": model.config.model_type,
        "token_ids": ids.tolist(),
        "logprobs": model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).flatten().tolist(),
        "cache_error": (torch.stack(cached) - torch.stack(uncached)).abs().max().item(),
        "loaded_sums": sums(loaded),
        "stored_sums": sums(stored),
    }


if __name__ == "__main__":
    sys.modules["primus_hybrid"] = None
    text, *folders = sys.argv[1:]
    print(json.dumps({folder: examine(Path(folder), text) for folder in folders}))
