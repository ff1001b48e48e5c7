"""Repairs to Triton's interpreter, without which it cannot run FLA's kernels, or runs them wrongly in bf16."""

import ast
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import ASTTransformer, InterpretedFunction, InterpreterBuilder, TensorHandle


def _make_counters_tensors() -> None:
    """A compiled loop's counter is a tensor. The interpreter makes it one only if it is assigned to."""

    def visit_loop(transformer: Any, loop: ast.For) -> ast.AST:
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
            counter = ast.unparse(loop.target)
            loop.body[:0] = ast.increment_lineno(ast.parse(f"{counter} = {counter}"), loop.lineno - 1).body
        return transformer.generic_visit(loop)

    ASTTransformer.visit_For = visit_loop


FP8_TYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz}


def _widen(x: TensorHandle) -> TensorHandle:
    if narrow := FP8_TYPES.get(x.dtype.scalar.name):
        return TensorHandle(torch.tensor(x.data).view(narrow).float().numpy(), tl.float32)
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round(data: np.ndarray) -> TensorHandle:
    return TensorHandle(torch.tensor(data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _compute_bf16() -> None:
    """numpy has no bf16, so the interpreter holds the bits as integers, and then does integer arithmetic on them.

    Its own casts to FP8 round otherwise than a GPU's.
    """
    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot
    unary = InterpreterBuilder.unary_op

    def convert(builder: Any, x: TensorHandle, dtype: Any, rounding: Any = None) -> TensorHandle:
        if narrow := FP8_TYPES.get(dtype.scalar.name):
            return TensorHandle(torch.tensor(_widen(x).data).to(narrow).view(torch.uint8).numpy(), dtype.scalar)
        return _round(_widen(x).data) if dtype.scalar == tl.bfloat16 else cast(builder, _widen(x), dtype)

    def combine(builder: Any, left: TensorHandle, right: TensorHandle, operation: Any) -> TensorHandle:
        result = binary(builder, _widen(left), _widen(right), operation)
        return _round(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def apply(builder: Any, x: TensorHandle, operation: Any) -> TensorHandle:
        result = unary(builder, _widen(x), operation)
        return _round(result.data) if x.dtype.scalar == tl.bfloat16 else result

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.binary_op = combine
    InterpreterBuilder.unary_op = apply
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, _widen(a), _widen(b), *rest)
    InterpreterBuilder.get_bf16 = lambda builder, value: _round(np.array([value], dtype=np.float32))


def _know_mi300s_fp8() -> None:
    """The interpreter's table of types, which it installs at each launch, lacks that one."""
    install = interpreter._patch_lang_core

    def install_with_it(language: Any, *rest: Any) -> None:
        install(language, *rest)
        to_ir = language.dtype.to_ir
        language.dtype.to_ir = lambda dtype, builder: dtype if dtype.name == "fp8e4b8" else to_ir(dtype, builder)

    interpreter._patch_lang_core = install_with_it


def _prepare_once_a_launch() -> None:
    """The interpreter inspects all of `triton.language` at every call of a helper, which is most of its time."""
    prepared: set[str] = set()
    launch = InterpretedFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        prepared.clear()
        with np.errstate(all="ignore"):  # Kernels overflow in lanes that they then mask.
            return launch(kernel, *args, **kwargs)

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        if helper.fn.__module__ not in prepared:
            prepared.add(helper.fn.__module__)
            interpreter._patch_lang(helper.fn)
        return helper.rewrite()(*args, **kwargs)

    InterpretedFunction.run, InterpretedFunction.__call__ = run, call


def repair() -> None:
    _make_counters_tensors()
    _compute_bf16()
    _know_mi300s_fp8()
    _prepare_once_a_launch()
    # It multiplies in full precision whatever is asked for, but refuses the name that FLA uses on a GPU.
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3")
    builder.options = replace(builder.options, allowed_dot_input_precisions=precisions)
