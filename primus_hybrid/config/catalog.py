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
QUICKSTART = EXPERIMENTS / "quickstart.yaml"
"""By its path, because a file of that name in the working folder comes before it."""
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


def _current_name(name: str, experiment: bool) -> str:
    """Primus has called its hybrids `zebra_*` and its pure models `*_pure`."""
    if not re.match(r"zebra_|(kda|gdn)_\d+[MB]_pure", name):
        return name
    match = re.search("kda|gdn|mamba", name)
    mixer = match[0] if match else "mamba"
    match = re.search(r"\d+[MB]", name)
    size = match[0] if match else "1B"
    model = f"{mixer}_{size}" if "_pure" in name else f"hylo_llama_{mixer}_{size}"
    if not experiment:
        return model
    return model + ("_BF16-100B-pretrain" if "100B" in name or "exp7" in name else "_BF16-pretrain")


def own_names(config_dir: Path | None, group: str = "") -> list[str]:
    """The presets of a group in the user's folder, or with no group the experiments there."""
    if config_dir and not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    return _stems(config_dir / group) if config_dir else []


def preset_name(group: str, name: str, config_dir: Path | None = None) -> str:
    """The preset that `name` means. Primus's `hylo_kda_1B_hybrid.yaml` is `hylo_llama_kda_1B`."""
    name, own = name.removesuffix(".yaml"), own_names(config_dir, group)
    if name in own:
        return name
    ours = name.lower()
    if group == "model":
        ours = re.sub(r"^hylo_(\w+)_hybrid$", r"hylo_llama_\1", _current_name(name, experiment=False))
    if ours not in preset_names(group):
        raise UserError(
            f"There is no {group} preset {name!r}. Did you mean {nearest(ours, [*own, *preset_names(group)])}? "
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


def is_shipped(path: Path) -> bool:
    return path.resolve().is_relative_to(EXPERIMENTS.resolve())


def find_experiment(name: str, child: Path | None = None, config_dir: Path | None = None) -> tuple[Path, bool]:
    """The file that `name` means, and whether it was the bare name of a shipped experiment.

    `child` is the file that names it. One that names itself means the experiment of that name that it hides.
    """
    stem, folder = name.removesuffix(".yaml"), child.parent if child else Path()
    paths = [folder / Path(name).expanduser(), folder / f"{stem}.yaml", folder / name / "config.yaml"]
    found = [path for path in [*paths, *([config_dir / f"{stem}.yaml"] if config_dir else [])] if path.is_file()]
    if other := next((path for path in found if not (child and path.samefile(child))), None):
        return other, False
    stem = re.sub(r"^(\./)?examples/(megatron/)?configs/", "", stem)
    base = _current_name(Path(stem).name, experiment=True)
    shipped = (EXPERIMENTS / stem).with_name(f"{PRIMUS_EXPERIMENT_NAMES.get(base, base)}.yaml")
    if shipped.is_file():
        return shipped, "/" not in stem
    if found:
        return found[0], False
    guess = nearest(base, [*own_names(config_dir), *experiment_names()])
    raise UserError(
        f"There is no config file or experiment {name!r}. Did you mean {guess}.yaml? `primus-cli presets` lists them."
    )
