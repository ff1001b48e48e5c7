"""Where a Primus file starts: what its `save`, `load` and `finetune` mean as our `branch` or `load`."""

from pathlib import Path
from typing import Any

from primus_hybrid import log
from primus_hybrid.config.primus_keys import plain
from primus_hybrid.primus_format import holds_checkpoints, holds_weights_only
from primus_hybrid.run import RunFolder


def _own_places(flat: dict[str, Any], run_dir: str) -> list[Path]:
    """Primus saves in the run folder, or in some releases where `save` says."""
    places = [Path(run_dir, "checkpoints")]
    if plain(flat.get("save")):
        places.append(Path(str(flat["save"])).expanduser())
    return places


def _going_on_from(reference: str) -> dict[str, Any]:
    """Mere weights have no step to go on from."""
    return {"load" if holds_weights_only(RunFolder.named(reference)[0].path) else "branch": reference}


def _from_another_run(load: str, flat: dict[str, Any]) -> dict[str, Any]:
    """Megatron goes on from `load`, unless `finetune` is set. Primus sets that where a file asks for neither."""
    if "finetune" not in flat and not plain(flat.get("auto_continue_train")):
        log.note("finetune is true by default, as in Primus. finetune=false goes on from the step that load has.")
        return {"load": load}
    return {"load": load} if plain(flat.get("finetune")) else _going_on_from(load)


def start_of(flat: dict[str, Any], run_dir: str, typed: dict[str, str]) -> dict[str, Any]:
    """Our `load` or `branch`, or neither, for the file's settings. As for any run here, its own checkpoints come first.

    `typed` is the command line, whose `load` and `branch=null` win over those.
    """
    own = _own_places(flat, run_dir)
    starts_afresh = "branch" in typed and plain(typed["branch"]) is None
    saved = None if starts_afresh else next((str(place) for place in own if holds_checkpoints(place)), None)
    if plain(flat.get("load")) is None:
        return _going_on_from(saved) if saved else {}
    load = str(flat["load"])
    source = RunFolder.named(load)[0]
    if any(source.is_same(RunFolder(place)) for place in own):
        if saved:
            return _going_on_from(load if holds_checkpoints(source.path) else saved)
        if not starts_afresh:
            log.note(f"load: {load} is where this run saves. It resumes from there without being told.")
        return {}
    if saved and "load" not in typed:
        log.note(f"load: {load} is left out, because the run has saved in {saved} since.")
        return _going_on_from(saved)
    return {"load": load} if is_ours(load) else _from_another_run(load, flat)


def is_ours(reference: str) -> bool:
    run = RunFolder.named(reference)[0]
    return bool(run.place) or run.config_file.is_file()
