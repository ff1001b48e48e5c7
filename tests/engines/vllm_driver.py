"""The half of `in_vllm.py` that runs in vLLM's environment: reads FOLDER/cases.json and writes FOLDER/N.json."""

import gc
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm_on_cpu
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CONTEXT = 128
PROMPT_LENGTHS = (7, 100, 18, 1)
NEW_TOKENS = 4
STEP_TOKENS = 76
"""The long prompt crosses a kernel's chunk of 64 in the first step. Its rest shares the next with a decoded token."""
CASE_SECONDS = 900

OPTIONS: dict[str, Any] = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_num_seqs": len(PROMPT_LENGTHS),
    "max_num_batched_tokens": STEP_TOKENS,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": False,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 2**27,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def ask_vllm(case: dict[str, Any], config: dict[str, Any]) -> list[Any]:
    from vllm import LLM, SamplingParams

    ranks = case["tensor_parallel_size"]
    options: dict[str, Any] = OPTIONS | {
        "max_model_len": min(CONTEXT, config.get("max_position_embeddings") or CONTEXT),
        "tensor_parallel_size": ranks,
        "distributed_executor_backend": "uni" if ranks == 1 else "mp",
    }
    options |= case["options"]
    engine = LLM(case["folder"], **options)
    try:
        generator = torch.Generator().manual_seed(1)
        lengths = [min(length, options["max_model_len"] - NEW_TOKENS) for length in PROMPT_LENGTHS]
        prompts = [torch.randint(config["vocab_size"], (length,), generator=generator).tolist() for length in lengths]
        greedy = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "detokenize": False, "logprobs": -1}
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        answers = engine.generate(requests, SamplingParams(**greedy, prompt_logprobs=-1), use_tqdm=False)
        if options["enable_prefix_caching"]:
            # A request for the prompt's log-probabilities does not read the cache.
            again = {"prompt_token_ids": max(prompts, key=len)}
            answers += engine.generate(again, SamplingParams(**greedy), use_tqdm=False)
        return answers
    finally:
        engine.llm_engine.engine_core.shutdown()


def load_in_transformers(folder: str, config: dict[str, Any]) -> transformers.PreTrainedModel:
    """Not by the Auto classes, in which vLLM has registered configs of its own."""
    model_class: Any
    if shipped := config.get("auto_map", {}).get("AutoModelForCausalLM"):
        model_class = get_class_from_dynamic_module(shipped, folder)
    else:
        model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]])
    return model_class.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def largest_error(answer: Any, model: transformers.PreTrainedModel) -> float:
    new = answer.outputs[0]
    assert len(new.logprobs) == NEW_TOKENS
    rows = [*(answer.prompt_logprobs or [])[1:], *new.logprobs]
    ids = torch.tensor([[*answer.prompt_token_ids, *new.token_ids[:-1]]])
    expected = model(ids, use_cache=False).logits[0, -len(rows) :].log_softmax(-1)
    assert expected.isfinite().all()
    vocabulary = range(expected.shape[-1])
    found = torch.tensor([[row[token].logprob if token in row else torch.nan for token in vocabulary] for row in rows])
    return (found - expected).abs().nan_to_num(torch.inf, torch.inf).max().item()


def is_fault_of_the_harness(error: Exception) -> bool:
    """A compiled kernel has no stand-in, or a stand-in has failed."""
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return "_OpNamespace" in str(error) or raised_in.name in ("vllm_kernels.py", "vllm_on_cpu.py")


def run_case(case: dict[str, Any], result: Path) -> None:
    start = time.monotonic()
    config = json.loads(Path(case["folder"], "config.json").read_text())
    outcome: dict[str, Any]
    if not case["interpret_kda"]:
        vllm_on_cpu.replace_kda_scans()
    try:
        answers = ask_vllm(case, config)
    except Exception as error:
        if is_fault_of_the_harness(error):
            raise
        traceback.print_exc()
        outcome = {"refusal": f"{type(error).__name__}: {error}"}
    else:
        model = load_in_transformers(case["folder"], config)
        outcome = {
            "error": max(largest_error(answer, model) for answer in answers),
            "cached_tokens": answers[-1].num_cached_tokens or 0,
        }
    result.write_text(json.dumps(outcome | {"seconds": time.monotonic() - start}))


def main(scratch: Path) -> None:
    os.environ[vllm_on_cpu.UNFAITHFUL] = str(scratch / "unfaithful")
    vllm_on_cpu.install()
    gc.freeze()
    for index, case in enumerate(json.loads((scratch / "cases.json").read_text())):
        # An engine leaves global state behind, so each has a process of its own.
        child = multiprocessing.get_context("fork").Process(target=run_case, args=(case, scratch / f"{index}.json"))
        child.start()
        child.join(CASE_SECONDS)
        if child.exitcode != 0:
            ending = "hung" if child.exitcode is None else f"ended with status {child.exitcode}"
            child.kill()
            sys.exit(f"The process for {case['folder']} {ending}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
