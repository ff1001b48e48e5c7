"""The Python interface. Importing it is light; torch and Megatron-Core load with the first model."""

import copy
from typing import TYPE_CHECKING

from primus_hybrid.config import Config
from primus_hybrid.config.pattern import LAYER_NAMES
from primus_hybrid.shapes import LayerShape
from primus_hybrid.shapes.stack import SHAPES

if TYPE_CHECKING:
    from primus_hybrid.layers.base import Layer


def train(config: Config, *, nproc: int | None = None, force: bool = False) -> None:
    """Trains or resumes the run, as `primus-cli train` does. `force` tries a run that the planner says cannot fit."""
    from primus_hybrid.launch.start import launch

    launch(copy.deepcopy(config), nproc, force)


def register_mixer(symbol: str, shape: type[LayerShape], layer: type["Layer"]) -> None:
    """Makes a capital letter usable in `hybrid_layer_pattern`. Call it before `load_config`."""
    from primus_hybrid.layers.sublayer import LAYERS

    if len(symbol) != 1 or not symbol.isupper() or SHAPES.get(symbol, shape) is not shape:
        raise ValueError(f"A mixer's symbol is one capital letter other than {', '.join(SHAPES)}, not {symbol!r}.")
    LAYER_NAMES[symbol], SHAPES[symbol], LAYERS[shape] = layer.__name__, shape, layer
