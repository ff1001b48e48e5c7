"""Writes a folder that transformers loads, with its model card."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from tqdm import tqdm
from transformers import PreTrainedModel

from primus_hybrid import log
from primus_hybrid.checkpoint.reader import without_markup
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.gguf.vocabulary import split_name
from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.hf.configs import hf_config, model_class
from primus_hybrid.convert.naming import Rule
from primus_hybrid.convert.targets import REMOTE_CODE, hf_model_type, hf_obstacle
from primus_hybrid.convert.weights import Weights
from primus_hybrid.data.tokenizer import BYTES, Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.shapes import ModelShape


def _about_text(tokenizer: Tokenizer | None) -> list[str]:
    if not tokenizer:
        return ["The folder holds no tokenizer."]
    start = "The tokenizer begins each text with its start token" if tokenizer.start else "A text has no start token"
    notes = [f"{start}, and the end-of-sequence token separates documents."]
    if tokenizer.appended:
        notes.append("The tokenizer also ends each text that it is given, so take that token off a prompt.")
    if tokenizer.settings.get("chat_template"):
        notes.append("The tokenizer has a chat template, which suits the model only if it was tuned with it.")
    return notes


def model_card(
    model: ModelConfig, fitted: ModelConfig, model_type: str, tokenizer: Tokenizer | None, history: Sequence[str]
) -> str:
    trunk = model.pattern.trunk
    layers = ", ".join(f"{trunk.count(symbol)} {kind.name}" for symbol, kind in KINDS.items() if symbol in trunk)
    trained, stored = (ModelShape.from_model(version).parameters() for version in (model, fitted))
    remote = ", trust_remote_code=True" if model_type == REMOTE_CODE else ""
    prompt = f"[:, :-{len(tokenizer.appended)}]" if tokenizer and tokenizer.appended else ""
    notes = _about_text(tokenizer)
    if stored != trained:
        notes.append(f"The files hold {stored:,} parameters: the same logits, in the form that this class needs.")
    if model.pattern.mtp:
        kept = "stored, though transformers does not run them" if fitted.pattern.mtp else "left out"
        notes.append(f"The multi-token prediction weights are {kept}.")
    if model_type == "mamba2":
        notes.append("If your program imports `fla`, load with `transformers.Mamba2ForCausalLM`: FLA takes the name.")
    return f"""---
library_name: transformers
pipeline_tag: text-generation
---

# {without_markup(model.preset)}

{" ".join([f"A language model of {trained:,} parameters ({layers} layers).", *history])}
Its model type is `{model_type}`, and it needs transformers 5.27 or later.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path{remote})
model = AutoModelForCausalLM.from_pretrained(path{remote})
prompt = tokenizer("The", return_tensors="pt").input_ids{prompt}
print(tokenizer.decode(model.generate(prompt, max_new_tokens=40)[0]))
```

{" ".join(notes)}
"""


SHARD_BYTES = 2 * 10**9
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _changes_words(model_type: str, tokenizer: Tokenizer | None) -> bool:
    """Whether `AutoTokenizer` would split text otherwise for this class than the tokenizer does."""
    imposed = ARCHITECTURES[model_type].imposed_split
    return bool(tokenizer and imposed and split_name(tokenizer) != imposed)


def _model_type(model: ModelConfig, tokenizer: Tokenizer | None = None) -> str:
    """A class that would change the tokenizer's words is taken only by a model that was imported from it."""
    if obstacle := hf_obstacle(model):
        raise UserError(obstacle)
    model_type = hf_model_type(model)
    changes_words = tokenizer and tokenizer.fingerprint != BYTES and _changes_words(model_type, tokenizer)
    return REMOTE_CODE if changes_words and model.preset != model_type else model_type


def fit(weights: Weights, model_type: str) -> Weights:
    """The same function as a model that this class can hold."""
    return ARCHITECTURES[model_type].fit(weights)


def hf_tensors(weights: Weights) -> dict[str, torch.Tensor]:
    """Every tensor of the export at once, in fp32."""
    model_type = _model_type(weights.model)
    fitted = fit(weights, model_type)
    return {name: rule.make(fitted) for name, rule in ARCHITECTURES[model_type].namings[0].rules(fitted.model).items()}


def hf_model(weights: Weights, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The model that an export would load as, with no file in between."""
    model_type = _model_type(weights.model)
    config = hf_config(fit(weights, model_type).model, model_type)
    return model_class(model_type).from_pretrained(None, config=config, state_dict=hf_tensors(weights), dtype=dtype)


def write_hf(
    weights: Weights,
    tokenizer: Tokenizer | None,
    folder: Path,
    dtype: str,
    history: Sequence[str] = (),
    shard_bytes: int = SHARD_BYTES,
) -> str:
    """Holds one shard in memory at a time. Returns the model type."""
    model_type = _model_type(weights.model, tokenizer)
    if _changes_words(model_type, tokenizer):
        advice = (
            f"For {model_type}, AutoTokenizer normalises and splits text as Qwen does, and this tokenizer does not. "
            "Load it with PreTrainedTokenizerFast."
        )
        log.note(advice)
        history = [*history, advice]
    fitted = fit(weights, model_type)
    rules = ARCHITECTURES[model_type].namings[0].rules(fitted.model)
    folder.mkdir()

    def make(rule: Rule, source: Weights) -> torch.Tensor:
        return rule.make(source).to(torch.float32 if rule.needs_fp32 else DTYPES[dtype]).contiguous()

    shapes = Weights.shapes_only(fitted.model)
    sizes = {name: make(rule, shapes).nbytes for name, rule in rules.items()}
    shards = _plan_shards(sizes, shard_bytes)
    with tqdm(total=sum(sizes.values()), unit="B", unit_scale=True, desc="Writing", disable=None, leave=False) as bar:
        for file, names in shards.items():
            tensors: dict[str, torch.Tensor] = {}
            for name in names:
                tensors[name] = _unshared(make(rules[name], fitted), tensors)
                bar.update(sizes[name])
            save_file(tensors, folder / file, metadata={"format": "pt"})
    if len(shards) > 1:
        files = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    generation = tokenizer.generation_settings if tokenizer else {}
    config = hf_config(fitted.model, model_type, generation.get("eos_token_id"), generation.get("bos_token_id"))
    config.dtype = DTYPES[dtype]
    config.save_pretrained(folder)
    if further := ARCHITECTURES[model_type].for_other_readers(fitted.model):
        fields = json.loads((folder / "config.json").read_text()) | further
        (folder / "config.json").write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
    if tokenizer:
        tokenizer.save(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    if model_type == REMOTE_CODE:
        shutil.copyfile(Path(__file__).with_name("modeling_primus_hybrid.py"), folder / "modeling_primus_hybrid.py")
    (folder / "README.md").write_text(model_card(weights.model, fitted.model, model_type, tokenizer, history), "utf-8")
    # safetensors makes its files readable by their owner only.
    for file in shards:
        shutil.copymode(folder / "README.md", folder / file)
    return model_type


def _unshared(tensor: torch.Tensor, others: dict[str, torch.Tensor]) -> torch.Tensor:
    """safetensors refuses two names for one buffer, as an embedding and the head untied from it can be."""
    return tensor.clone() if any(tensor.data_ptr() == other.data_ptr() for other in others.values()) else tensor


def _plan_shards(sizes: dict[str, int], limit: int) -> dict[str, list[str]]:
    shards: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if used and used + size > limit:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)}
