"""Pretraining of hybrid language models on Megatron-Core. The names below are the public interface."""

import importlib
from typing import Any

_HOMES = {
    "load_config": "config",
    "load_with_values": "config.resolve",
    "Config": "config",
    "ModelConfig": "config",
    "build_model": "model.loading",
    "load_model": "model.loading",
    "train": "api",
    "open_run": "api",
    "Run": "api",
    "evaluate": "api",
    "lm_eval_model": "api",
    "generate": "api",
    "export": "api",
    "check_destination": "convert.destination",
    "load_hf_model": "convert.hf.reader",
    "prepare": "data.prepare",
    "find_files": "data.corpus",
    "read_texts": "data.corpus",
    "make_hybrid": "upcycle",
    "upcycle_and_train": "upcycle",
    "add_upcycle_arguments": "cli.upcycle",
    "exit_status": "cli",
    "Callback": "training.callbacks",
    "Objective": "model.objectives",
    "register_mixer": "api",
    "LayerShape": "shapes",
    "TensorSpec": "shapes",
    "Workload": "shapes",
    "Activations": "shapes",
    "Layer": "layers.base",
    "LayerContext": "layers.base",
    "Documents": "kernels",
    "UserError": "errors",
    "RunError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Names load on first use, so that commands which need no torch start quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == "layers.base":
        from primus_hybrid.compat.quiet import import_megatron
        from primus_hybrid.hardware.devices import visible_gpus

        import_megatron(cpu=not visible_gpus())
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
