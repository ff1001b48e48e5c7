"""The presets and experiments that ship with the package."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from primus_hybrid.config.keys import nearest
from primus_hybrid.errors import UserError

PACKAGE = Path(__file__).parent.parent
PRESETS = PACKAGE / "presets"
# The wheel carries the experiments inside the package; a checkout keeps them at its top.
EXPERIMENTS = next(
    path for path in (PACKAGE / "examples/configs", PACKAGE.parent / "examples/configs") if path.is_dir()
)
PRIMUS_EXPERIMENT_NAMES = {"mamba_370M-pretrain": "mamba_370M_BF16-pretrain"}
_composed: dict[tuple[str, str], dict[str, Any]] = {}


def _stems(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


@cache
def preset_names(group: str) -> list[str]:
    return _stems(PRESETS / group)


def experiment_names() -> list[str]:
    return _stems(EXPERIMENTS)


def overlay_paths() -> list[Path]:
    return sorted(EXPERIMENTS.glob("*/*.yaml"))


def _refuse_retired_name(name: str, experiment: bool) -> None:
    """Primus renamed its `zebra_*` and `*_pure` files and kept no aliases."""
    if "zebra" not in name and "_pure" not in name:
        return
    mixer = match[0] if (match := re.search("kda|gdn|mamba", name)) else "mamba"
    size = match[0] if (match := re.search(r"\d+[MB]", name)) else "1B"
    new = f"{mixer}_{size}" if "_pure" in name else f"hylo_llama_{mixer}_{size}"
    if experiment:
        new += "_BF16-100B-pretrain.yaml" if "100B" in name or "exp7" in name else "_BF16-pretrain.yaml"
    raise UserError(f"{name} is a retired Primus name. It is now {new}.")


def preset_name(group: str, name: str) -> str:
    """The shipped preset that `name` means. Primus's `hylo_kda_1B_hybrid.yaml` is `hylo_llama_kda_1B`."""
    name = name.removesuffix(".yaml")
    _refuse_retired_name(name, experiment=False)
    ours = re.sub(r"^hylo_(\w+)_hybrid$", r"hylo_llama_\1", name) if group == "model" else name.lower()
    if ours not in preset_names(group):
        raise UserError(
            f"There is no {group} preset {name!r}. Did you mean {nearest(ours, preset_names(group))}? "
            "`primus-cli presets` lists them."
        )
    return ours


def compose_presets(*wanted: tuple[str, str]) -> None:
    """Composes each (group, name) with its bases. Starting Hydra costs more than a preset, so ask for many at once."""
    if missing := [preset for preset in dict.fromkeys(wanted) if preset not in _composed]:
        # A caller's own Hydra application keeps its state.
        outer, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
        try:
            with initialize_config_dir(str(PRESETS), version_base="1.3"):
                composed = compose(overrides=[f"+{group}@p{n}={name}" for n, (group, name) in enumerate(missing)])
        finally:
            GlobalHydra.instance().hydra = outer
        for (group, name), values in zip(missing, (composed[f"p{n}"] for n in range(len(missing))), strict=True):
            plain: Any = OmegaConf.to_container(values)
            _composed[group, name] = plain | {"preset" if group == "model" else "profile": name}


def preset_values(group: str, name: str) -> dict[str, Any]:
    compose_presets((group, name))
    return _composed[group, name]


def find_experiment(name: str, folder: Path = Path()) -> tuple[Path, bool]:
    """The file that `name` means, and whether it was the bare name of a shipped experiment."""
    stem = name.removesuffix(".yaml")
    for path in (folder / Path(name).expanduser(), folder / f"{stem}.yaml", folder / name / "config.yaml"):
        if path.is_file():
            return path, False
    stem = re.sub(r"^(\./)?examples/(megatron/)?configs/", "", stem)
    base = Path(stem).name
    shipped = (EXPERIMENTS / stem).with_name(f"{PRIMUS_EXPERIMENT_NAMES.get(base, base)}.yaml")
    if shipped.is_file():
        return shipped, "/" not in stem
    _refuse_retired_name(base, experiment=True)
    raise UserError(
        f"There is no config file or experiment {name!r}. Did you mean {nearest(base, experiment_names())}.yaml? "
        "`primus-cli presets` lists them."
    )
