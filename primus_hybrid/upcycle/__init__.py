"""A trained Transformer as a hybrid: its shape, calibrated mixers, and the choice of the layers that keep attention."""

from pathlib import Path
from typing import Any

from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.hardware.devices import visible_gpus
from primus_hybrid.upcycle.result import Request, Upcycled


def make_hybrid(
    source: str | Path, out: str | Path, *, data: str | Path, overwrite: bool = False, **options: Any
) -> Upcycled:
    """Writes what `primus-cli upcycle` does. The options are its flags, and the result's fields those of `--json`."""
    request = Request(**options)
    import_megatron(cpu=not visible_gpus())
    from primus_hybrid.upcycle.hybrid import upcycle

    return upcycle(str(source), str(data), Path(out).expanduser(), request, overwrite)
