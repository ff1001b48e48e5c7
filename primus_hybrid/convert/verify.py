"""Reloads a conversion's result and compares its logits with the source's."""

import gc
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from primus_hybrid.checkpoint import Checkpoint, open_checkpoint
from primus_hybrid.convert.gguf import llama_logits
from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.hf.configs import model_class
from primus_hybrid.convert.hf.reader import read_hf_config
from primus_hybrid.convert.source import ModelSource
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.data.tokenizer.core import SAMPLE_TEXT as TEXT
from primus_hybrid.errors import RunError
from primus_hybrid.hardware.memory import free_host_memory
from primus_hybrid.model.loading import model_of
from primus_hybrid.shapes import ModelShape

TOKENS = 80
FP32_TOLERANCE = 1e-3
# How far rounding moves the logits differs widely between models, so it is measured: the source runs again
# with noise of this relative size on its matrices (for mxfp4 too, where the experts alone are coarser than that).
ROUNDING = {"fp32": 0, "bf16": 2**-9, "q8_0": 2**-7, "mxfp4": 2**-5}
# Sound exports of the tiny families and of kda_1B differ by 0.4 to 0.9 times as much as that run.
ROUNDING_MARGIN = 2
# One model in fp32 at a time, with room for the tensors that a rewrite adds and for those being loaded.
BYTES_PER_PARAMETER = 10

Model = tuple[Callable[[Tensor], Tensor], Iterable[Tensor]]
"""From ids [1, length] to logits, and the weights."""


@torch.no_grad()
def verify(source: ModelSource, to: str, result: Path, dtype: str) -> tuple[float | None, str]:
    """The largest difference of a logit, or None if it cannot be measured here, and a line that says which."""
    if reason := _obstacle(source, to):
        return None, f"Not verified: {reason}."
    text_ids = source.tokenizer.encode_prompt(TEXT) if source.tokenizer else []
    filler = torch.randint(source.weights.model.vocab_size, (TOKENS,), generator=torch.Generator().manual_seed(0))
    length = min(TOKENS, source.weights.model.num_learned_positions or TOKENS)
    ids = torch.tensor([(text_ids + filler.tolist())[:length]])
    expected, rounded = _source_logits(source, ids, ROUNDING[dtype])
    gc.collect()
    if to == "gguf":
        logits, their_ids = llama_logits.run_llama_cpp(result, ids[0].tolist(), TEXT if source.tokenizer else None)
        if their_ids != text_ids:
            raise RunError("llama.cpp tokenizes text differently from the run's tokenizer. Nothing was written.")
        found = torch.from_numpy(logits)
    else:
        if to == "hf" and source.tokenizer and _transformers_ids(result) != text_ids + source.tokenizer.appended:
            raise RunError("transformers tokenizes text differently from the run's tokenizer. Nothing was written.")
        forward, _ = _hf_model(result, ours=True) if to == "hf" else _run_model(open_checkpoint(result))
        found = forward(ids)

    def error(logits: Tensor) -> float:
        """The root mean square difference as a share of the logits' spread."""
        errors = ((logits - expected).square().mean(-1) / expected.var(-1)).sqrt()
        # Rounding sends a few tokens to other experts, which is no fault of the conversion.
        rerouted = dtype != "fp32" and "E" in source.weights.model.pattern.trunk
        return (errors.median() if rerouted else errors.mean()).item()

    largest, limit = (found - expected).abs().max().item(), FP32_TOLERANCE + ROUNDING_MARGIN * error(rounded)
    summary = (
        f"over {length} tokens the logits differ by at most {largest:.1e}, "
        f"and typically by {error(found):.1e} of their spread ({dtype} allows this model {limit:.1e})"
    )
    if not error(found) <= limit:
        raise RunError(
            f"The result does not match {source}: {summary}. Nothing was written. "
            "--dtype fp32 rules out rounding, and --no-verify keeps the result as it is."
        )
    return largest, f"Verified: {summary}."


def _obstacle(source: ModelSource, to: str) -> str | None:
    needed = BYTES_PER_PARAMETER * ModelShape.from_model(source.weights.model).parameters()
    if needed > free_host_memory():
        return f"that takes about {needed / 2**30:.0f} GiB of free memory"
    if to == "gguf" and not llama_logits.is_installed():
        return "that takes llama.cpp (pip install llama-cpp-python)"
    if not source.checkpoint and ARCHITECTURES[read_hf_config(source.folder).model_type].classes is None:
        return "FLA's own classes do not run on a CPU"
    return None


def _source_logits(source: ModelSource, ids: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    forward, weights = _run_model(source.checkpoint) if source.checkpoint else _hf_model(source.folder)
    exact = forward(ids)
    if not noise:
        return exact, exact
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        if weight.ndim > 1:
            weight.mul_(torch.empty_like(weight).normal_(1, noise, generator=generator))
    return exact, forward(ids)


def _transformers_ids(folder: Path) -> list[int]:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, config=read_hf_config(folder))
    return tokenizer(TEXT).input_ids


def _run_model(checkpoint: Checkpoint) -> Model:
    model = model_of(checkpoint, cpu=True)
    return model.logits, model.parameters()


def _hf_model(folder: Path, ours: bool = False) -> Model:
    """Code in the folder runs only if we have just written it, and then as a user would run it."""
    config = read_hf_config(folder)
    loader: Any = model_class(config.model_type)
    options: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
    if not ours:
        options["config"] = config
    if not ours and config.model_type == "mamba2":
        options["key_mapping"] = {r"\.embedding\.": ".embeddings."}  # As state-spaces spells it.
    if ours and config.model_type == REMOTE_CODE:
        loader, options["trust_remote_code"] = AutoModelForCausalLM, True
    model, report = loader.from_pretrained(folder, **options)
    if report["missing_keys"]:
        raise RunError(f"transformers finds no weights for {sorted(report['missing_keys'])[:3]} in {folder}.")
    # A purely recurrent model that we did not write may be unable to keep a cache.
    return lambda ids: model(ids, use_cache=ours).logits, model.parameters()
