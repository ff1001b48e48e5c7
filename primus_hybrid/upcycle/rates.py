"""How fast each tensor of a new mixer should learn, relative to its own size. Free of torch."""

from primus_hybrid.config import ModelConfig
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.shapes import ModelShape

RATE = 0.01
"""The largest step of a value, as a share of its tensor's root mean square, with one sample a step."""
BETAS = (0.8, 0.95)
_RECURRENT = {
    **dict.fromkeys(("q_proj", "k_proj", "B_proj", "C_proj"), 3.0),
    **dict.fromkeys(("v_proj", "x_proj", "o_proj"), 0.6),
    **dict.fromkeys(("g_proj", "z_proj"), 1.4),
    **dict.fromkeys(("b_proj", *(f"{name}_conv" for name in "qkvxBC")), 4.0),
    **dict.fromkeys(("a_proj", "f_proj", "dt_proj"), 10.0),
}
_ATTENTION = {"+": 0.3, "*": 0.1}
"""Attention starts close to the teacher's, and a recurrent mixer's rate would throw that away."""


def multiplier(symbol: str, tensor: str) -> float:
    return _ATTENTION.get(symbol) or _RECURRENT.get(tensor, 1.0)


def lr_multipliers(model: ModelConfig, symbols: str) -> list[str]:
    """The same for the trainer, for these kinds of mixer in a model."""
    layers = dict(zip(model.pattern.trunk, ModelShape.from_model(model).layers, strict=True))
    return [
        f"{KINDS[symbol].name.lower()}.{tensor}={multiplier(symbol, tensor)}"
        for symbol in symbols
        if symbol in layers
        for tensor in (["*"] if symbol in _ATTENTION else layers[symbol].specs)
        if multiplier(symbol, tensor) != 1
    ]
