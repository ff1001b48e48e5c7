"""One micro-batch's launches, bytes and FLOPs on a chosen GPU, counted without one, and their table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from primus_hybrid.bench.process import Children
from primus_hybrid.config import Config, load_config
from primus_hybrid.errors import UserError
from primus_hybrid.planning.layout import fewest_ranks
from primus_hybrid.shapes import ModelShape


@dataclass(frozen=True)
class Gpu:
    profiles: tuple[str, ...]
    capability: tuple[int, int]
    processors: int


GPUS = {
    "sm90": Gpu(("h100", "h200"), (9, 0), 132),
    "gfx942": Gpu(("mi300x", "mi325x"), (9, 4), 304),
    "gfx950": Gpu(("mi355x",), (9, 5), 256),
}
DEFAULT_TOKENS = 65536
WITHOUT_A_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "WORLD_SIZE": "1"}
KINDS = {"products": "matrix products", "scans": "scans", "attention": "attention", "other": "everything else"}


def _rows(config: Config, tokens: int | None) -> int:
    length, stated = config.training.seq_length, config.training.micro_batch_size
    if tokens is None:
        return max(DEFAULT_TOKENS // length, 1) if stated == "auto" else int(stated)
    if tokens % length:
        raise UserError(f"--tokens is {tokens}, and a row has {length}. Give a multiple of that, or set seq_length.")
    return tokens // length


def count(
    experiment: str,
    overrides: Sequence[str],
    children: Children,
    target: str | None = None,
    tokens: int | None = None,
    peer: bool = True,
) -> dict[str, Any]:
    """Without a `target`, that of the config's hardware, or sm90 if that has none."""
    config = load_config(experiment, list(overrides))
    target = target or next((name for name, gpu in GPUS.items() if config.hardware.profile in gpu.profiles), "sm90")
    if (
        config.training.kernel_backend not in ("auto", "fla")
        or config.training.transformer_impl == "transformer_engine"
    ):
        raise UserError("--counts counts our own GPU kernels. Leave kernel_backend and transformer_impl at auto.")
    rows, length = _rows(config, tokens), config.training.seq_length
    counted = Children(children.logs, children.deadline, WITHOUT_A_GPU).call(
        "counts", experiment=experiment, overrides=list(overrides), target=target, rows=rows, peer=peer
    )
    if "refusal" in counted:
        raise UserError(counted["refusal"])
    return {
        "experiment": experiment,
        "overrides": list(overrides),
        "target": target,
        "precision": config.training.precision,
        "rows": rows,
        "seq_length": length,
        "layout_ignored": fewest_ranks(config) > 1,
        "planned_flops": ModelShape.from_model(config.model).flops_per_token(length) * rows * length,
        **counted,
    }


def _cells(totals: dict[str, Any]) -> str:
    flops = f"{totals['flops'] / 1e12:.4g}" if totals["flops"] else "-"
    return f"{totals['launches']:10,}{totals['bytes'] / 1e9:11.3f}{flops:>10}"


def lines(report: dict[str, Any], by_kernel: bool) -> list[str]:
    names = {"ours": "ours", "fla": "FLA, bf16" if report["precision"] == "fp8" else "FLA"}
    models = {name: report[key] for key, name in names.items() if report[key]}
    titles = f"{'launches':>10}{'GB':>11}{'TFLOP':>10}"

    def line(label: str, *totals: dict[str, Any]) -> str:
        return f"{label:18}" + "".join(map(_cells, totals))

    table = [
        f"One micro-batch of {report['rows']} x {report['seq_length']:,} tokens in {report['documents']:,} documents, "
        f"{report['precision']}, on {report['target']}. These are counts, not times.",
        *(["The whole model is counted on one device, whatever the layout."] if report["layout_ignored"] else []),
        " " * 18 + "".join(f"{name:>10}{'':21}" for name in models).rstrip(),
        " " * 18 + titles * len(models),
        *(line(label, *(model["kinds"][kind] for model in models.values())) for kind, label in KINDS.items()),
        line("all", *models.values()),
        *(line(f"  {part}", *(model["passes"][part] for model in models.values())) for part in ("forward", "backward")),
        f"The planner states {report['planned_flops'] / 1e12:.4g} TFLOP, with scans and attention on whole rows.",
    ]
    for name, model in models.items() if by_kernel else ():
        table += ["", f"{titles}  {'kind':11}kernel of {name}"]
        table += [f"{_cells(kernel)}  {kernel['kind']:11}{kernel['name']}" for kernel in model["kernels"]]
    return table
