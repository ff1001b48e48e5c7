"""Reads a transformers or FLA folder as one of our models. Nothing in the folder is executed."""

import json
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

from primus_hybrid.config.checks import check_model
from primus_hybrid.convert.hf.configs import FIELDS, config_class
from primus_hybrid.convert.hf.names import NAMINGS, plain_spelling
from primus_hybrid.convert.hf.settings import FLA_TYPES, model_settings
from primus_hybrid.convert.naming import attention_rows
from primus_hybrid.convert.targets import FEED_FORWARD, REMOTE_CODE, Slot, ranks_groups_by_best_two
from primus_hybrid.convert.weights import Read, Weights
from primus_hybrid.errors import UserError
from primus_hybrid.shapes.attention import AttentionShape


class SafetensorsFolder:
    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        files = sorted(set(_read_json(index).get("weight_map", {}).values())) if index.exists() else []
        self._places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in (folder / name for name in files or ["model.safetensors"]):
            if not path.is_file():
                raise UserError(
                    f"{path} is missing. Import needs all weights in safetensors, as save_pretrained writes."
                )
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        self._places[plain_spelling(name)] = path, name
                        self.shapes[plain_spelling(name)] = tuple(file.get_slice(name).get_shape())
            except SafetensorError as error:
                raise UserError(f"{path} is damaged or cut short ({error}). Copy it again.") from error

    def read(self, name: str) -> torch.Tensor:
        path, stored_name = self._places[plain_spelling(name)]
        # Opened for each tensor, so that mapped pages do not pile up in this process.
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored_name).float()


def _read_json(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from error


def read_hf_config(folder: Path) -> Any:
    fields = _read_json(folder / "config.json")
    model_type = fields.get("model_type")
    if model_type in FLA_TYPES:
        return SimpleNamespace(**fields)
    if model_type not in FIELDS:
        known = ", ".join([*FIELDS, *FLA_TYPES])
        raise UserError(f"{folder} holds a model of type {model_type}. These can be imported: {known}.")
    try:
        return config_class(model_type).from_pretrained(folder)
    except (ValueError, OSError, StrictDataclassError) as error:
        raise UserError(f"transformers refuses {folder / 'config.json'}: {' '.join(str(error).split())}") from error


def read_hf(folder: Path) -> Weights:
    config, files = read_hf_config(folder), SafetensorsFolder(folder)
    try:
        model = model_settings(config, files.shapes)
    except AttributeError as error:
        raise UserError(f"{folder / 'config.json'} lacks the field {error.name}.") from error
    check_model(model)
    if "E" in model.pattern.trunk and config.model_type != REMOTE_CODE and not ranks_groups_by_best_two(model):
        raise UserError(
            f"{folder} ranks expert groups by their best two experts, and Megatron by their best num_experts_per_tok / "
            "topk_group. Only models where that is two can be imported."
        )
    naming = NAMINGS[config.model_type]
    meta = Weights.shapes_only(model)
    _check_tensors(folder, files, {plain_spelling(n): rule.make(meta).shape for n, rule in naming.rules(model).items()})
    weights = naming.read_backwards(model, files.read)
    if config.model_type == "granitemoehybrid":
        weights = _fold_multipliers(weights, config)
    weights = _without_inert_sublayers(weights)
    if config.model_type == "qwen3_5_text" and "*" in weights.model.pattern.trunk:
        raise UserError(
            f"{folder} has Qwen's gated attention layers, which have no counterpart here. "
            "Only models whose layer_types are all linear_attention can be imported."
        )
    return weights


def _check_tensors(folder: Path, files: SafetensorsFolder, expected: dict[str, tuple[int, ...]]) -> None:
    for name, shape in expected.items():
        if files.shapes.get(name) != tuple(shape):
            found = f"has the shape {files.shapes[name]}" if name in files.shapes else "is missing"
            raise UserError(f"{folder}: {name} {found}, but config.json calls for {tuple(shape)}.")
    for name, shape in files.shapes.items():
        idle = math.prod(shape) == 0 or name == "lm_head.weight" or name.endswith("inv_freq") or name.startswith("mtp.")
        if name not in expected and not idle:
            raise UserError(f"{folder}: the tensor {name} has no counterpart here, so the model cannot be imported.")


def _without_inert_sublayers(weights: Weights) -> Weights:
    """Drops the layers of zeros that an export adds. They would get no gradient, and only cost time."""

    def is_inert(index: int, symbol: str) -> bool:
        output = "down_proj" if symbol in FEED_FORWARD else "o_proj"
        return symbol != "E" and not any(weights.read(f"layers.{index}.{name}").any() for name in ("norm", output))

    trunk = weights.model.pattern.trunk
    slots: list[Slot] = [(symbol, index) for index, symbol in enumerate(trunk) if not is_inert(index, symbol)]
    return weights.rearranged(slots)


def _fold_multipliers(weights: Weights, config: Any) -> Weights:
    """Granite scales its embedding, its branches, its attention scores and its logits by constants."""
    attention = AttentionShape.from_model(weights.model)
    tied_scale = 1 if weights.model.untie_embeddings_and_output_weights else config.embedding_multiplier
    factors = {
        "embedding": config.embedding_multiplier,
        "final_norm": 1 / (config.logits_scaling * tied_scale),
        "o_proj": config.residual_multiplier,
        "down_proj": config.residual_multiplier,
    }

    def edit(symbol: str, name: str, read: Read) -> torch.Tensor:
        tensor = read(name) * factors.get(name, 1)
        if name == "qkv_proj":
            queries = attention_rows(attention.num_heads, attention.groups, attention.head_dim)["q"]
            tensor[queries] *= config.attention_multiplier * attention.head_dim**0.5
        return tensor

    return weights.edited(edit)
