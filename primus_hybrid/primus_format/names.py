"""Primus's name for each of our tensors, with its plain layers and with Transformer Engine's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from primus_hybrid.errors import UserError
from primus_hybrid.primus_format.tensors import StoredTensor
from primus_hybrid.units import some

Table = dict[str, tuple[str, ...]]
"""Primus's tensors in the order of its parameters. Each holds the rows of these tensors of ours, one after another."""

EMBEDDING, POSITIONS = "embedding.word_embeddings.weight", "embedding.position_embeddings.weight"
OUTPUT = "output_layer.weight"
_IN_LAYER = re.compile(r"decoder\.layers\.(\d{1,6})\.(.+)")


def _norm(module: str, ours: str) -> Table:
    return {f"{module}.weight": (ours,), f"{module}.bias": (f"{ours}_bias",)}


def _linear(module: str, *ours: str, norm: str = "") -> Table:
    """Transformer Engine keeps the norm before a linear layer inside it."""
    inside: Table = {f"{module}.layer_norm_weight": (norm,), f"{module}.layer_norm_bias": (f"{norm}_bias",)}
    return (inside if norm else {}) | {f"{module}.weight": ours}


_BEFORE: Table = {EMBEDDING: ("embedding",), POSITIONS: ("position_embedding",)}
_AFTER: Table = _norm("decoder.final_norm", "final_norm") | {OUTPUT: ("output",)}
LAYERS: dict[str, Table] = {
    "K": {
        "mixer.A_log": ("A_log",),
        "mixer.dt_bias": ("dt_bias",),
        **_linear("mixer.in_proj", "q_proj", "k_proj", "v_proj", "f_a_proj", "g_a_proj", "b_proj", norm="norm"),
        "mixer.conv1d.weight": ("q_conv", "k_conv", "v_conv"),
        "mixer.gate_norm.weight": (),  # Primus builds this norm and never calls it.
        "mixer.gate_norm.bias": (),
        "mixer.f_b_proj.weight": ("f_b_proj",),
        "mixer.g_b_proj.weight": ("g_b_proj",),
        "mixer.g_b_proj.bias": ("g_bias",),
        **_norm("mixer.out_norm", "o_norm"),
        "mixer.out_proj.weight": ("o_proj",),
        **_norm("norm", "norm"),
    },
    "G": {
        "mixer.dt_bias": ("dt_bias",),
        "mixer.A_log": ("A_log",),
        **_linear("mixer.in_proj", "q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj", norm="norm"),
        "mixer.conv1d.weight": ("q_conv", "k_conv", "v_conv"),
        **_norm("mixer.out_norm", "o_norm"),
        "mixer.out_proj.weight": ("o_proj",),
        **_norm("norm", "norm"),
    },
    "M": {
        "mixer.dt_bias": ("dt_bias",),
        "mixer.A_log": ("A_log",),
        "mixer.D": ("D",),
        **_linear("mixer.in_proj", "z_proj", "x_proj", "B_proj", "C_proj", "dt_proj", norm="norm"),
        "mixer.conv1d.weight": ("x_conv", "B_conv", "C_conv"),
        "mixer.conv1d.bias": ("x_conv_bias", "B_conv_bias", "C_conv_bias"),
        "mixer.norm.weight": ("o_norm",),
        "mixer.out_proj.weight": ("o_proj",),
        **_norm("norm", "norm"),
    },
    "+": {
        **_norm("input_layernorm", "norm"),
        **_linear("self_attention.linear_proj", "o_proj"),
        **_linear("self_attention.linear_q_proj", "q_proj"),
        **_linear("self_attention.linear_q_down_proj", "q_a_proj"),
        **_linear("self_attention.linear_q_up_proj", "q_b_proj", norm="q_b_norm"),
        **_linear("self_attention.linear_kv_down_proj", "kv_a_proj"),
        **_linear("self_attention.linear_kv_up_proj", "kv_b_proj", norm="kv_b_norm"),
        **_norm("self_attention.q_layernorm", "q_a_norm"),
        **_norm("self_attention.kv_layernorm", "kv_a_norm"),
    },
    "-": {
        **_norm("pre_mlp_layernorm", "norm"),
        **_linear("mlp.linear_fc1", "gate_proj", "up_proj", norm="norm"),
        **_linear("mlp.linear_fc2", "down_proj"),
    },
}
_SIGNS = {
    "mixer.f_b_proj.weight": "K",
    "mixer.D": "M",
    "mixer.out_norm.weight": "G",
    "self_attention.linear_kv_up_proj.weight": "+",
    "mlp.linear_fc1.weight": "-",
}
"""The first of these tensors that a sublayer has tells its kind."""


def sublayers(weights: dict[str, StoredTensor]) -> list[tuple[str, dict[str, StoredTensor]]]:
    """The symbol of each sublayer, and its tensors by their names within it."""
    tensors: dict[int, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in weights.items():
        if match := _IN_LAYER.fullmatch(name):
            tensors[int(match[1])][match[2]] = tensor
    found = []
    for index in range(max(tensors, default=0) + 1):
        symbol = next((symbol for sign, symbol in _SIGNS.items() if sign in tensors[index]), None)
        if not symbol:
            raise UserError(
                f"decoder.layers.{index} of the checkpoint is no KDA, GDN, Mamba2, MLA or MLP of Primus's hybrids. "
                f"It has {some(list(tensors[index]), 4) or 'no tensors'}."
            )
        found.append((symbol, tensors[index]))
    return found


def table_of(weights: dict[str, StoredTensor]) -> Table:
    """For the tensors of this checkpoint. It refuses any that has no meaning here."""
    table = dict(_BEFORE)
    for index, (symbol, _) in enumerate(sublayers(weights)):
        for theirs, ours in LAYERS[symbol].items():
            table[f"decoder.layers.{index}.{theirs}"] = tuple(f"layers.{index}.{name}" for name in ours)
    table |= _AFTER
    _refuse_extra([name for name in weights if name not in table])
    return {theirs: ours for theirs, ours in table.items() if theirs in weights}


def _refuse_extra(names: Iterable[str]) -> None:
    if extra := list(names):
        raise UserError(f"The checkpoint holds {some(extra, 3)}, for which its model has no place here.")


@dataclass(frozen=True)
class Section:
    """One of our tensors is `size` values from `start` in Primus's flattened tensor `source`."""

    source: str
    start: int
    size: int


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _padding_rows(theirs: str, ours: tuple[str, ...], rows: int, needed: int) -> int:
    """Primus pads KDA's input projection with rows that it never reads, where hipBLASLt has no kernel for its size."""
    is_kda_input = theirs.endswith("in_proj.weight") and ours[-1].endswith("b_proj")
    return max(rows - needed, 0) if is_kda_input else 0


def sections(
    weights: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]]
) -> tuple[dict[str, Section], list[str]]:
    """Where each of our tensors lies, given their shapes, and what of the checkpoint's the model never used."""
    found, unused = dict[str, Section](), []
    for theirs, ours in table_of(weights).items():
        if not ours:
            unused.append(theirs)
            continue
        # A latent's only norm is its first, wherever Primus keeps it.
        ours = tuple(name if name in shapes else name.replace("_b_norm", "_a_norm") for name in ours)
        if any(name not in shapes or name in found for name in ours):
            _refuse_extra([theirs])
        shape, rows = weights[theirs].shape, sum(shapes[name][0] for name in ours)
        padding = _padding_rows(theirs, ours, max(shape[:1], default=0), rows)
        needed = (rows + padding, *shapes[ours[0]][1:])
        if _without_ones(shape) != _without_ones(needed):
            raise UserError(
                f"{theirs} of the checkpoint has the shape {shape}, but the model's sizes give it {needed}."
            )
        if padding:
            unused.append(f"the last {padding} rows of {theirs}")
        start = 0
        for name in ours:
            found[name] = Section(theirs, start, math.prod(shapes[name]))
            start += found[name].size
    if missing := [name for name in shapes if name not in found]:
        raise UserError(f"The checkpoint has no tensor for {some(missing, 3)}, which its model needs here.")
    return found, unused
