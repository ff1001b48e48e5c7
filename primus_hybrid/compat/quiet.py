"""Importing torch and Megatron-Core quickly, and without their notices about optional packages."""

import contextlib
import gc
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

_MODULES = (
    "distributed",
    "optimizer",
    "models.hybrid.hybrid_model",
    "models.gpt.experimental_attention_variant_module_specs",
)
_UNUSED = ["mamba_ssm", "causal_conv1d", "flashinfer", "deep_ep"]
"""Megatron-Core and FLA import these wherever they are installed, for layers that we never build. `mamba_ssm` loads
bindings that abort the process in AMD's container."""


@contextlib.contextmanager
def _hidden(packages: list[str]) -> Iterator[None]:
    """Inside, those of the packages that are not loaded yet seem not to be installed."""
    unloaded = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unloaded))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in unloaded:
            del sys.modules[name]


def without_unused_packages() -> contextlib.AbstractContextManager[None]:
    return _hidden(_UNUSED)


def import_megatron(cpu: bool) -> None:
    """Call before anything else imports Megatron-Core: it decorates functions with `torch.compile` on import."""
    # Megatron's own GDN and KDA, which we never build, would spend seconds on importing FLA and transformers.
    # It would import wandb for a logger that we do not use.
    unwanted = ["fla", "wandb", *_UNUSED]
    if cpu:
        # Where these are installed, Megatron calls their GPU kernels whatever the device.
        unwanted += ["transformer_engine", "apex"]
        # Compiling Megatron's small fused functions takes half a minute on a CPU and gains nothing there.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # The imports make a million objects and no garbage, and the collector would go through them again and again.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), _hidden(unwanted):
            for name in _MODULES:
                importlib.import_module(f"megatron.core.{name}")
    finally:
        logging.disable(disabled)
        if collecting:
            gc.enable()
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed")
