"""Reading a file of recorded kernel shapes, and the names of the back ends to replay it on. Free of torch."""

from pathlib import Path
from typing import Any

from primus_hybrid.config.files import parse_yaml, read_yaml
from primus_hybrid.errors import UserError

SCAN_SIZES = ("rows", "length", "heads", "key_heads", "key_dim", "value_dim")
SIZES = dict.fromkeys(["kda", "gdn", "state_space"], SCAN_SIZES) | {"grouped_linear": ("inputs", "outputs")}
RIVALS = ("fla_torch_chunk", "fla_torch_recurrent", "transformers_chunk", "transformers_recurrent")
"""Other projects' PyTorch versions of KDA."""
SETTINGS = {"reference": (), "chunked": ("chunk",), "fla": ("max_triton_stages", "broadcast_decay")}


def _is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def _fault(shape: Any) -> str | None:
    if not isinstance(shape, dict) or str(shape.get("kernel")) not in SIZES:
        return f"kernel must be one of {', '.join(SIZES)}"
    if wrong := [name for name in (*SIZES[shape["kernel"]], "calls") if not _is_count(shape.get(name))]:
        return f"{wrong[0]} must be a whole number of at least 1"
    if shape.get("dtype") not in ("float32", "bfloat16") or not isinstance(shape.get("backward"), bool):
        return "dtype must be float32 or bfloat16, and backward true or false"
    scan, split = shape["kernel"] != "grouped_linear", shape.get("split")
    if not (split and isinstance(split, list) and all(_is_count(size, least=int(scan)) for size in split)):
        return "split must list the lengths of the documents, or the tokens of each expert"
    if scan and (sum(split) != shape["rows"] * shape["length"] or shape["heads"] % shape["key_heads"]):
        return "split must add up to rows x length, and key_heads must divide heads"
    return None


def read_shapes(path: Path) -> list[dict[str, Any]]:
    document = read_yaml(path)
    shapes = document.get("shapes")
    if document.get("format") != 1 or not shapes or not isinstance(shapes, list):
        raise UserError(f"{path} holds no kernel shapes. Record some with `train record_kernel_shapes={path}`.")
    for number, shape in enumerate(shapes, 1):
        if fault := _fault(shape):
            raise UserError(f"{path}, shape {number}: {fault}.")
    return shapes


def parse_back_end(text: str) -> tuple[str, dict[str, Any]]:
    """`NAME` or `NAME:SETTING=VALUE,...`."""
    name, _, listed = text.partition(":")
    if name not in SETTINGS and name not in RIVALS:
        raise UserError(f"There are no kernels called {name!r}. Choose from: {', '.join([*SETTINGS, *RIVALS])}.")
    settings = {}
    for key, _, written in (pair.partition("=") for pair in listed.split(",") if pair):
        if key not in SETTINGS.get(name, ()):
            raise UserError(f"{name} has no setting {key!r}. It has: {', '.join(SETTINGS.get(name) or ['none'])}.")
        value = settings[key] = parse_yaml(written, text)
        if key == "broadcast_decay":
            if not isinstance(value, bool):
                raise UserError(f"{text}: broadcast_decay must be true or false.")
        elif not _is_count(value) or (key == "chunk" and value & (value - 1)):
            raise UserError(f"{text}: {key} must be {'a power of two' if key == 'chunk' else 'at least 1'}.")
    return name, settings


def describe_shape(shape: dict[str, Any]) -> str:
    if shape["kernel"] == "grouped_linear":
        sizes = f"{len(shape['split'])} experts, {sum(shape['split'])} tokens, {shape['inputs']}->{shape['outputs']}"
    else:
        sizes = "{rows}x{length}, {key_heads}x{key_dim} -> {heads}x{value_dim}".format(**shape)
        if len(shape["split"]) > shape["rows"]:
            sizes += f", {len(shape['split'])} documents"
    return f"{shape['kernel']} {shape['dtype']} {sizes}{'' if shape['backward'] else ', forward only'}"
