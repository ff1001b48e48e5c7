"""Importing torch and Megatron-Core without their notices about optional packages."""

import logging
import os
import warnings


def import_megatron(cpu: bool) -> None:
    """Call before anything else imports Megatron-Core: it decorates functions with `torch.compile` on import."""
    if cpu:
        # Compiling Megatron's small fused functions takes half a minute on a CPU and gains nothing there.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import megatron.core.distributed
            import megatron.core.models.hybrid.hybrid_model
            import megatron.core.optimizer  # noqa: F401
    finally:
        logging.disable(disabled)
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", message="Triton is not supported on current platform")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed")
