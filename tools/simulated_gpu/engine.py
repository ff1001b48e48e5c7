"""A stand-in for Transformer Engine's compiled extension, so that its own Python runs unchanged.

Each function returns new tensors of the sizes and types that the compiled one would, and computes nothing. A function
that is not written here raises when it is called.
"""

import enum
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

ENVIRONMENT = {"NVTE_PROJECT_BUILDING": "1"}
"""Transformer Engine's own switch for not loading its libraries."""
FP8_ALIGNMENT = 16


class _Names(type):
    """A class or an enumeration of the extension, of which the Python only ever mentions members."""

    def __getattr__(cls, name: str) -> int:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"The stand-in for Transformer Engine's extension has no {cls.__name__}.")


def _torch_type(dtype: Any) -> Any:
    constants = sys.modules["transformer_engine.pytorch.constants"]
    return next(ours for ours, theirs in constants.TE_DType.items() if int(theirs) == int(dtype))


def _size(x: Any) -> tuple[int, ...]:
    """An FP8 tensor may hold only its transpose, whose first axis is the tensor's last."""
    if not hasattr(x, "_fp8_dtype"):
        return tuple(x.shape)
    return (*x._transpose.shape[1:], len(x._transpose)) if x._data is None else tuple(x._data.shape)


def _matrix(x: Any) -> tuple[int, int]:
    """Rows and columns, with the leading axes flattened. cuBLAS refuses FP8 matrices of other sizes."""
    rows, columns = math.prod(_size(x)[:-1]), _size(x)[-1]
    if hasattr(x, "_fp8_dtype") and (rows % 8 or columns % FP8_ALIGNMENT):
        raise RuntimeError(f"An FP8 product cannot take a matrix of {rows} x {columns}.")
    return rows, columns


def _product_size(a: Any, transpose_a: bool, b: Any, transpose_b: bool) -> tuple[int, ...]:
    """As in cuBLAS, whose matrices lie by columns, the result is `b @ a`."""
    (inner, columns), (rows, other) = _matrix(a)[:: -1 if transpose_a else 1], _matrix(b)[:: -1 if transpose_b else 1]
    if inner != other:
        raise RuntimeError(f"Matrices of {_size(a)} and {_size(b)} cannot be multiplied.")
    return (rows, columns) if transpose_b else (*_size(b)[:-1], columns)


def generic_gemm(a: Any, transpose_a: bool, b: Any, transpose_b: bool, out: Any, *rest: Any, **_: Any) -> list[Any]:
    import torch

    size, dtype = _product_size(a, transpose_a, b, transpose_b), rest[1]
    if out is None:
        out = torch.empty(size, dtype=a.dtype if dtype is None else _torch_type(dtype), device="cuda")
    return [out, None, None, None]


def te_general_grouped_gemm(
    a: Sequence[Any], transpose_a: bool, b: Sequence[Any], transpose_b: bool, *rest: Any
) -> Any:
    for left, right in zip(a, b, strict=True):
        _product_size(left, transpose_a, right, transpose_b)
    return rest[3]


def create_empty_quantized_tensor(quantizer: Any, shape: Sequence[int], dtype: Any, *_: Any) -> Any:
    """On Hopper, FP8 values by rows and by columns are two arrays."""
    import torch
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Tensor, Float8TensorStorage

    def values(wanted: bool, *size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device="cuda") if wanted else None

    parts = {
        "data": values(quantizer.rowwise_usage, *shape),
        "data_transpose": values(quantizer.columnwise_usage, shape[-1], *shape[:-1]),
        "fp8_scale_inv": torch.empty(1, device="cuda"),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return Float8TensorStorage(fake_dtype=dtype, **parts)
    return Float8Tensor(shape=tuple(shape), dtype=dtype, **parts)


def quantize(x: Any, quantizer: Any, out: Any = None, *_: Any) -> Any:
    return create_empty_quantized_tensor(quantizer, x.shape, x.dtype) if out is None else out


def split_quantize(x: Any, sizes: Sequence[int], quantizers: Sequence[Any], *_: Any, **__: Any) -> list[Any]:
    return [quantize(part, quantizer) for part, quantizer in zip(x.split(list(sizes)), quantizers, strict=True)]


def fp8_transpose(data: Any, dtype: Any, out: Any = None) -> Any:
    return data.new_empty(data.shape[-1], *data.shape[:-1]) if out is None else out


def rmsnorm_fwd(x: Any, weight: Any, *_: Any) -> list[Any]:
    return [x.new_empty(x.shape), None, x.new_empty(x.shape[:-1].numel(), dtype=sys.modules["torch"].float32)]


def rmsnorm_bwd(d_out: Any, x: Any, scales: Any, weight: Any, *_: Any) -> list[Any]:
    return [x.new_empty(x.shape), weight.new_empty(weight.shape)]


def _extension(version: tuple[int, ...]) -> ModuleType:
    module: Any = ModuleType("transformer_engine_torch")
    functions = (generic_gemm, te_general_grouped_gemm, create_empty_quantized_tensor, quantize, split_quantize)
    vars(module).update({f.__name__: f for f in (*functions, fp8_transpose, rmsnorm_fwd, rmsnorm_bwd)})
    types = ["kByte", "kInt32", "kFloat32", "kFloat16", "kBFloat16", "kFloat8E4M3", "kFloat8E5M2", "kFloat4E2M1"]
    attention = ["No_Backend", "F16_arbitrary_seqlen", "FP8"] + (["F16_max512_seqlen"] if version < (2, 21) else [])
    enumerations = {
        "DType": types + (["kFloat8E8M0", "kFloat8UE5M3"] if version >= (2, 21) else []),
        "NVTE_Fused_Attn_Backend": [f"NVTE_{name}" for name in attention],
        # The Python indexes its lists of quantizers by these two.
        "FP8FwdTensors": [f"GEMM{n}_{role}" for n in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")],
        "FP8BwdTensors": [f"GRAD_{role}{n}" for n in (1, 2, 3) for role in ("OUTPUT", "INPUT")],
    }
    vars(module).update({name: enum.IntEnum(name, members, start=0) for name, members in enumerations.items()})
    module.get_cublasLt_version = lambda: 130000
    module.get_cudnn_version = lambda: 92000
    module.get_num_cublas_streams = lambda: 4
    module.__all__ = [name for name in vars(module) if not name.startswith("_")]

    def missing(name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(module).setdefault(name, _Names(name, (), {}))

    module.__getattr__ = missing
    return module


def replace_extension(common: Any) -> None:
    def load(framework: str) -> None:
        if framework != "torch":
            raise ImportError(framework)
        version = tuple(int(part) for part in common.version("transformer-engine").split(".")[:2])
        sys.modules["transformer_engine_torch"] = _extension(version)

    common.load_framework_extension = load
