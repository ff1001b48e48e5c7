"""The values of a model or hardware preset: one of ours, or one in the user's `--config-dir`, which may extend ours."""

from functools import cache
from pathlib import Path

from primus_hybrid.config import catalog
from primus_hybrid.config.files import HYDRA_VARIABLE, Ancestry, substitute
from primus_hybrid.config.interpolation import value_or_reference
from primus_hybrid.config.origin import PRESET_KEYS, Origin, Values
from primus_hybrid.config.values import flatten
from primus_hybrid.errors import UserError


@cache
def _shipped(group: str, name: str) -> Values:
    return flatten({group: catalog.preset_values(group, name)}, f"{group} preset {name}")


def take_parents(document: dict[str, object]) -> list[object]:
    """Removes and gives what a file builds on, in order, with `_self_` where its own values come in."""
    entries: list[object] = []
    for name in ("extends", "defaults"):
        listed = document.pop(name, None) or []
        entries += listed if isinstance(listed, list) else [listed]
    return entries


def _own(group: str, path: Path, config_dir: Path, ancestry: Ancestry, children: tuple[Path, ...]) -> Origin:
    document = substitute(ancestry.read(path, children), HYDRA_VARIABLE, path)
    entries, origin = take_parents(document), Origin()
    own = Origin(flatten({group: document}, str(path), value_or_reference)).as_stated()
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        name = str(entry).removesuffix("@_here_").removeprefix(f"/{group}/").removesuffix(".yaml")
        parent = config_dir / group / f"{name}.yaml"
        if entry == "_self_":
            origin = origin.then(own)
        elif not isinstance(entry, str):
            raise UserError(f"{path}: defaults lists the names of {group} presets, not {entry!r}.")
        elif parent.is_file() and not parent.samefile(path):
            origin = origin.then(_own(group, parent, config_dir, ancestry, (*children, path)))
        elif name.startswith("base/") and (catalog.PRESETS / group / f"{name}.yaml").is_file():
            origin = origin.then(Origin({k: v for k, v in _shipped(group, name).items() if k != PRESET_KEYS[group]}))
        else:
            origin = origin.then(Origin(_shipped(group, catalog.preset_name(group, name))))
    return origin


def preset(group: str, name: str, config_dir: Path | None = None) -> Origin:
    """A hardware preset of the user's goes by the name of the profile that it extends, which says what device it is."""
    if not config_dir or name not in catalog.own_names(config_dir, group):
        return Origin(_shipped(group, name))
    own = _own(group, config_dir / group / f"{name}.yaml", config_dir, Ancestry(), ())
    if group == "model":
        return own.then(Origin({"model.preset": name}).as_stated())
    return own if "hardware.profile" in own.values else Origin(_shipped(group, "generic")).then(own)
