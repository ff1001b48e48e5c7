"""Reads a transformers or FLA folder as one of our models. Nothing in the folder is executed."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from primus_hybrid import log
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import Slot
from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.hf.configs import model_class
from primus_hybrid.convert.hf.dialects import read_config_and_keys
from primus_hybrid.convert.hf.names import plain_spelling
from primus_hybrid.convert.hf.settings import model_settings
from primus_hybrid.convert.hf.stored import StoredTensors
from primus_hybrid.convert.naming import Naming
from primus_hybrid.convert.weights import Weights
from primus_hybrid.errors import UserError
from primus_hybrid.shapes import ModelShape

_HEAD = "lm_head.weight"
_LEFT_OUT = {
    r"model\.visual\.": "the vision model (model.visual.*)",
    r"mtp\.": "multi-token prediction (mtp.*)",
    r".*\.inv_freq$": "RoPE's frequencies (*.inv_freq), which follow from the config",
}
"""Stored tensors that transformers' language models do not use either."""


def read_hf_config(folder: Path) -> Any:
    """The config of the folder's language model."""
    return read_config_and_keys(folder)[0]


def load_hf_model(folder: str | Path) -> Any:
    """An export as its class in transformers. The Auto classes give FLA's `mamba2` once training has imported FLA."""
    return model_class(read_hf_config(Path(folder)).model_type).from_pretrained(folder)


def read_hf(folder: Path) -> Weights:
    """Notes name every setting, tensor and file of weights that is left out."""
    (config, stated), stored = read_config_and_keys(folder), StoredTensors(folder)
    model, unused = model_settings(config, stated, stored.shapes)
    if unused:
        log.note(f"These keys of config.json do not change the logits of text, and are left out: {', '.join(unused)}.")
    if stored.unread_files:
        log.note(f"These files are no part of the model, and are left out: {', '.join(stored.unread_files)}.")
    namings = ARCHITECTURES[config.model_type].namings
    if not model.untie_embeddings_and_output_weights and _has_its_own_head(stored, namings[0]):
        model = dataclasses.replace(model, untie_embeddings_and_output_weights=True)
        log.note(f"{_HEAD} differs from the embedding, so it is kept in spite of tie_word_embeddings.")
    naming, expected = _naming_of(folder, stored, namings, model)
    _other_tensors(folder, stored, expected)
    weights = naming.read_backwards(model, stored.read)
    kept = _sublayers_that_act(weights)
    if dropped := len(model.pattern.trunk) - len(kept):
        log.note(f"Sublayers of zeros, as an export adds them, are left out: {dropped}.")
    return weights.rearranged(kept)


def _has_its_own_head(stored: StoredTensors, naming: Naming) -> bool:
    """transformers then leaves the two untied."""
    embedding = plain_spelling(next(name for name, row in naming.top.items() if row == "embedding"))
    if not {embedding, _HEAD} <= stored.shapes.keys():
        return False
    return not torch.equal(stored.read(_HEAD).float(), stored.read(embedding).float())


def _naming_of(
    folder: Path, stored: StoredTensors, namings: Sequence[Naming], model: ModelConfig
) -> tuple[Naming, set[str]]:
    """The one that the files follow, and its names. If there is none, the error is about the nearest."""
    meta, failures = Weights.shapes_only(model), []
    for naming in namings:
        rules = naming.rules(model)
        faults = []
        for name, rule in rules.items():
            shape, found = tuple(rule.make(meta).shape), stored.shapes.get(plain_spelling(name))
            if found != shape:
                fault = "is missing" if found is None else f"has the shape {found}"
                faults.append(f"{folder}: {name} {fault}, but config.json calls for {shape}.")
        if not faults:
            return naming, set(map(plain_spelling, rules))
        failures.append(faults)
    raise UserError(min(failures, key=len)[0])


def _other_tensors(folder: Path, stored: StoredTensors, expected: set[str]) -> None:
    """Names or refuses them. A head that is among them is a copy of the embedding."""
    counts = Counter[str]()
    for name in sorted(stored.shapes.keys() - expected - {_HEAD}):
        size: int = math.prod(stored.shapes[name])
        part = next((part for pattern, part in _LEFT_OUT.items() if re.match(pattern, name)), None)
        if part is None and size:
            raise UserError(
                f"{folder}: the tensor {stored.stored_name(name)} has no counterpart in the model that config.json "
                "describes, so it cannot be imported."
            )
        counts[part or stored.stored_name(name)] += size
    for part, count in counts.items():
        if count:
            log.note(f"The tensors of {part} are left out: {count:,} values.")


def _sublayers_that_act(weights: Weights) -> list[Slot]:
    """Layers of zeros would get no gradient, and only cost time. Beside post-norm blocks, a layer's place matters."""
    trunk, shape = weights.model.pattern.trunk, ModelShape.from_model(weights.model)

    def acts(index: int, symbol: str) -> bool:
        matrix = {"-": "down_proj", "E": "router"}.get(symbol, "o_proj")
        norm = shape.sublayer_norm(shape.layers[index])
        return any(weights.read(f"layers.{index}.{name}").any() for name in (*norm, matrix))

    everything: list[Slot] = [(symbol, index) for index, symbol in enumerate(trunk)]
    if weights.model.post_norm_attention_blocks:
        return everything
    return [(symbol, index) for index, symbol in enumerate(trunk) if acts(index, symbol)] or everything
