"""Reloads a conversion's result and compares its logits with the source's."""

import gc
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from primus_hybrid.api import load_model
from primus_hybrid.convert import llama_logits
from primus_hybrid.convert.hf_configs import model_class
from primus_hybrid.convert.hf_import import read_hf_config
from primus_hybrid.convert.hf_settings import FLA_TYPES
from primus_hybrid.convert.source import Source
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.errors import RunError
from primus_hybrid.shapes import ModelShape

TEXT = "It's 2048 now: the quick brown fox,  who'd naïvely jumped 1,234.5 m,\n\n\tsaid 你好 to the lazy dog."
TOKENS = 80
# Limits on the root mean square difference, as a share of the logits' own spread. A wrong name or sign gives tenths.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.05, "q8_0": 0.1, "mxfp4": 0.25}
# One model in fp32 at a time, with room for the tensors that a rewrite adds and for those being loaded.
BYTES_PER_PARAMETER = 8


def verify(source: Source, to: str, result: Path, dtype: str) -> tuple[float | None, str]:
    """The largest difference of a logit, or None if it cannot be measured here, and a line that says which."""
    if reason := _obstacle(source, to):
        return None, f"Not verified: {reason}."
    ids = torch.randint(source.weights.model.vocab_size, (TOKENS,), generator=torch.Generator().manual_seed(0))
    if source.tokenizer:
        text_ids = source.tokenizer.encode(TEXT)
        ids = torch.cat([torch.tensor(text_ids), ids])[:TOKENS]
    expected = _hf_logits(source.folder, ids) if source.step is None else _run_logits(str(source), ids)
    gc.collect()
    if to == "gguf":
        logits, their_ids = llama_logits.run_llama_cpp(result, ids.tolist(), TEXT if source.tokenizer else None)
        if source.tokenizer and their_ids != text_ids:
            raise RunError("llama.cpp tokenizes text differently from the run's tokenizer. Nothing was written.")
        found = torch.from_numpy(logits)
    else:
        found = _hf_logits(result, ids, ours=True) if to == "hf" else _run_logits(result, ids)
    largest = (found - expected).abs().max().item()
    errors = ((found - expected).square().mean(-1) / expected.var(-1)).sqrt()
    # Rounding sends a few tokens to other experts, which is no fault of the conversion.
    rerouted = dtype != "fp32" and "E" in source.weights.model.pattern.trunk
    relative = (errors.median() if rerouted else errors.mean()).item()
    summary = f"logits differ by at most {largest:.1e} over {TOKENS} tokens ({relative:.1e} of their spread)"
    if not relative <= TOLERANCES[dtype]:
        raise RunError(
            f"The result does not match {source}: {summary}, and {dtype} may differ by {TOLERANCES[dtype]:g}. "
            "Nothing was written. --dtype fp32 rules out rounding, and --no-verify keeps the result as it is."
        )
    return largest, f"Verified: {summary}."


def _obstacle(source: Source, to: str) -> str | None:
    needed = BYTES_PER_PARAMETER * ModelShape.from_model(source.weights.model).parameters()
    if needed > psutil.virtual_memory().available:
        return f"that takes about {needed / 2**30:.0f} GiB of free memory"
    if to == "gguf" and not llama_logits.is_installed():
        return "that takes llama.cpp (pip install llama-cpp-python)"
    if source.step is None and read_hf_config(source.folder).model_type in FLA_TYPES:
        return "FLA's own classes do not run on a CPU"
    return None


@torch.no_grad()
def _run_logits(run: str | Path, ids: Tensor) -> Tensor:
    return load_model(run, cpu=True).logits(ids[None])[0]


@torch.no_grad()
def _hf_logits(folder: Path, ids: Tensor, ours: bool = False) -> Tensor:
    """Code in the folder runs only if we have just written it, and then as a user would run it."""
    model_type = read_hf_config(folder).model_type
    loader: Any = model_class(model_type)
    options = {"dtype": torch.float32, "output_loading_info": True}
    if ours and model_type == REMOTE_CODE:
        loader, options["trust_remote_code"] = AutoModelForCausalLM, True
    model, report = loader.from_pretrained(folder, **options)
    if report["missing_keys"]:
        raise RunError(f"transformers finds no weights for {sorted(report['missing_keys'])[:3]} in {folder}.")
    # A purely recurrent model that we did not write may be unable to keep a cache.
    return model(ids[None], use_cache=ours).logits[0]
