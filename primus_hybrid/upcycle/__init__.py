"""A trained Transformer as a hybrid: its shape, calibrated mixers, and the choice of the layers that keep attention."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.hardware.devices import visible_gpus
from primus_hybrid.upcycle.result import Upcycled, UpcycleOptions
from primus_hybrid.upcycle.stages import TokenBudget


def make_hybrid(
    source: str | Path, out: str | Path, *, data: str | Path, overwrite: bool = False, **options: Any
) -> Upcycled:
    """Writes what `primus-cli upcycle` does. The options are its flags, and the result's fields those of `--json`."""
    request = UpcycleOptions(**options)
    import_megatron(cpu=not visible_gpus())
    from primus_hybrid.upcycle.hybrid import upcycle

    return upcycle(str(source), str(data), Path(out).expanduser(), request, overwrite)


def upcycle_and_train(
    source: str | Path,
    out: str | Path,
    *,
    data: str | Path,
    held_out: str | None = None,
    align_tokens: int = TokenBudget.align_tokens,
    distill_tokens: int = TokenBudget.distill_tokens,
    distill_length: int = TokenBudget.distill_length,
    nproc: int = 1,
    overrides: Sequence[str] = (),
    **options: Any,
) -> None:
    """Calibrates as `make_hybrid` does with these options, then aligns, distils and exports. A second call resumes."""
    request, budget = UpcycleOptions(**options), TokenBudget(align_tokens, distill_tokens, distill_length)
    import_megatron(cpu=not visible_gpus())
    from primus_hybrid.upcycle.recipe import Recipe

    Recipe(str(source), str(data), Path(out).expanduser(), request, budget, held_out, nproc, overrides).run()
