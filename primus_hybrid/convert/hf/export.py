"""Writes a folder that transformers loads."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from tqdm import tqdm
from transformers import PreTrainedConfig, PreTrainedModel

from primus_hybrid import log
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.gguf.vocabulary import split_name
from primus_hybrid.convert.hf.card import model_card
from primus_hybrid.convert.hf.configs import hf_config, model_class
from primus_hybrid.convert.hf.forms import Form, choose_form
from primus_hybrid.convert.naming import Rule
from primus_hybrid.convert.targets import REMOTE_CODE, hf_obstacle
from primus_hybrid.convert.weights import Weights
from primus_hybrid.data.tokenizer import BYTES, Tokenizer
from primus_hybrid.errors import UserError

SHARD_BYTES = 2 * 10**9
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _changes_words(form: Form, tokenizer: Tokenizer | None) -> bool:
    """Whether `AutoTokenizer` would split text otherwise for this class than the tokenizer does."""
    imposed = form.record.imposed_split
    return bool(tokenizer and imposed and split_name(tokenizer) != imposed)


def form_of(model: ModelConfig, tokenizer: Tokenizer | None = None, native: bool = False) -> Form:
    """A class that would change the tokenizer's words is taken only by a model that was imported from it."""
    if obstacle := hf_obstacle(model):
        raise UserError(obstacle)
    form = choose_form(model, native)
    changes_words = tokenizer and tokenizer.fingerprint != BYTES and _changes_words(form, tokenizer)
    return choose_form(model, native=True) if changes_words and model.preset != form.model_type else form


def _config(form: Form, generation: dict) -> PreTrainedConfig:
    config = hf_config(form.model, form.model_type, generation.get("eos_token_id"), generation.get("bos_token_id"))
    # Where the head is stored only for servers that never tie it, transformers keeps it tied.
    config.tie_word_embeddings = form.record.ties and form.head_is_embedding
    return config


def hf_tensors(weights: Weights, native: bool = False) -> dict[str, torch.Tensor]:
    """Every tensor of the export at once, in fp32."""
    form = form_of(weights.model, native=native)
    fitted = form.fit(weights)
    return {name: rule.make(fitted) for name, rule in form.record.namings[0].rules(form.model).items()}


def hf_model(weights: Weights, dtype: torch.dtype = torch.float32, native: bool = False) -> PreTrainedModel:
    """The model that an export would load as, with no file in between."""
    form, tensors = form_of(weights.model, native=native), hf_tensors(weights, native)
    config = _config(form, {})
    return model_class(form.model_type).from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)


def write_hf(
    weights: Weights,
    tokenizer: Tokenizer | None,
    folder: Path,
    dtype: str,
    history: Sequence[str] = (),
    shard_bytes: int = SHARD_BYTES,
    native: bool = False,
) -> str:
    """Holds one shard in memory at a time. Returns the model type."""
    form = form_of(weights.model, tokenizer, native)
    model_type = form.model_type
    if _changes_words(form, tokenizer):
        advice = (
            f"For {model_type}, AutoTokenizer normalises and splits text as Qwen does, and this tokenizer does not. "
            "Load it with PreTrainedTokenizerFast."
        )
        log.note(advice)
        history = [*history, advice]
    fitted = form.fit(weights)
    rules = form.record.namings[0].rules(fitted.model)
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
    config = _config(form, generation)
    config.dtype = DTYPES[dtype]
    config.save_pretrained(folder)
    fields = json.loads((folder / "config.json").read_text())
    for name, value in form.further_fields().items():
        if value is None:
            del fields[name]
        else:
            fields[name] = value
    (folder / "config.json").write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
    if tokenizer:
        _within_positions(tokenizer, form.model).save(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    if model_type == REMOTE_CODE:
        shutil.copyfile(Path(__file__).with_name("modeling_primus_hybrid.py"), folder / "modeling_primus_hybrid.py")
    (folder / "README.md").write_text(model_card(form, tokenizer, history), "utf-8")
    # safetensors makes its files readable by their owner only.
    for file in shards:
        shutil.copymode(folder / "README.md", folder / file)
    return model_type


def _within_positions(tokenizer: Tokenizer, model: ModelConfig) -> Tokenizer:
    """Tools cut texts to the tokenizer's `model_max_length`."""
    positions = model.num_learned_positions
    if not positions:
        return tokenizer
    stated = tokenizer.settings.get("model_max_length") or positions
    return tokenizer.with_settings({"model_max_length": min(stated, positions)})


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
