"""`width=N`: the layers of values with their model scaled to another width."""

from collections.abc import Collection
from dataclasses import replace

from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.interpolation import Reference
from primus_hybrid.config.layers import RUN_DIR, WIDTH, Layers, Values, without
from primus_hybrid.config.proportions import SIZES, scaled_sizes
from primus_hybrid.config.schema import BARE_NAMES, default_value
from primus_hybrid.errors import UserError

HIDDEN_SIZE = "model.hidden_size"


def at_width(values: Values, stated: Collection[str] = ()) -> Values:
    """The values with the model scaled from `hidden_size` to `width`. Doing so again changes nothing.

    The `stated` sizes stay, and so do those that refer to another setting.
    """
    model = Resolver(values)
    width = model["width"]
    if width in (None, model["hidden_size"]):
        return values
    if HIDDEN_SIZE in stated:
        raise _two_widths(width, model["hidden_size"])
    references = {name for name in SIZES if isinstance(values.get(name), Reference)} - {HIDDEN_SIZE}
    kept = [bare for bare, name in BARE_NAMES.items() if name in stated or name in references]
    return values | {BARE_NAMES[name]: size for name, size in scaled_sizes(model, width, kept).items()}


def _two_widths(width: int, hidden_size: int) -> UserError:
    return UserError(
        f"width={width} and hidden_size={hidden_size} both say how wide the model is. Give width alone to scale the "
        "other sizes too, or width=null to leave them."
    )


def check_saved_width(saved: Values, where: str) -> None:
    """If they differ, one was edited, and the other sizes may belong to either."""
    width, hidden_size = saved.get(WIDTH), saved.get(HIDDEN_SIZE)
    if width and hidden_size and width != hidden_size:
        raise UserError(
            f"{where}: width is {width}, but hidden_size is {hidden_size}. Set width to null there. To scale this "
            "model, give width=N on the command line."
        )


def widened(layers: Layers) -> Layers:
    """The layers with their model at `width`, and with a default run folder that is named after it.

    Each size is replaced in the layer that holds it. It is scaled from its first value, so rounding never adds up.
    """
    values = layers.values | layers.unscaled
    model = Resolver(values)
    if not (model["width"] or layers.unscaled):
        return layers
    stated = set(without(layers.user, set(layers.unscaled)))
    if HIDDEN_SIZE in stated and WIDTH in layers.user and model["width"]:
        raise _two_widths(model["width"], model["hidden_size"])
    unscaled = {name: values.get(name, default_value(name)) for name in SIZES if name not in stated}
    at_new_width = at_width(values | unscaled, stated)
    scaled = {name: at_new_width[name] for name in unscaled}
    if RUN_DIR in layers.defaults:
        unscaled[RUN_DIR] = values[RUN_DIR]
        is_another_width = model["width"] not in (None, model["hidden_size"])
        scaled[RUN_DIR] = f"{values[RUN_DIR]}-width{model['width']}" if is_another_width else values[RUN_DIR]

    def updated(layer: Values) -> Values:
        return {name: scaled.get(name, value) for name, value in layer.items()}

    defaults = layers.defaults | without(scaled, {*layers.saved, *layers.user})
    return replace(layers, defaults=defaults, saved=updated(layers.saved), user=updated(layers.user), unscaled=unscaled)
