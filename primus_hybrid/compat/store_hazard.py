"""A guard against a miscompile for gfx942 (MI300X and MI325X).

A wide buffer store reads its registers some cycles after it is issued. Triton's AMD back end can overwrite them before
that, and a few percent of the stored values are then wrong, and may be finite. A kernel whose assembly comes close to
that is compiled again without buffer operations. gfx950 is left alone: there the same cure has given NaN gradients.
"""

import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton.compiler
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars

from primus_hybrid.errors import UserError

WAIT_STATES = 8
"""For so long a store's registers must stay as they are. AMD's manual asks for 2, and the rest is a margin."""
WIDE_STORES = ("buffer_store_dwordx3", "buffer_store_dwordx4")
LABEL = re.compile(r"([.\w]+):")
INSTRUCTION = re.compile(r"\s+([a-z]\w+)([^;]*)")
REGISTERS = re.compile(r"\s*([va])\[?(\d+)(?::(\d+))?")

_compile = triton.compiler.compile
_this_thread = threading.local()


class Instruction(NamedTuple):
    name: str
    operands: str

    @property
    def first_registers(self) -> set[tuple[str, int]]:
        """The vector registers of the first operand: a store's data, and an arithmetic instruction's result."""
        match = REGISTERS.match(self.operands)
        if not match:
            return set()
        kind, first, last = match.groups()
        return {(kind, number) for number in range(int(first), int(last or first) + 1)}


def parse(assembly: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the index of the one that follows each label."""
    instructions: list[Instruction] = []
    labels = {}
    for line in assembly.partition(".amdgpu_metadata")[0].splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif instruction := INSTRUCTION.match(line):
            instructions.append(Instruction(instruction[1], instruction[2].strip()))
    return instructions, labels


def _soon_after(store: int, code: list[Instruction], labels: dict[str, int]) -> Iterator[Instruction]:
    """What may run, on any branch, while the store at this index has yet to read its registers."""
    paths = [(store + 1, 0)]
    while paths:
        index, waited = paths.pop()
        if waited >= WAIT_STATES or index >= len(code):
            continue
        name, operands = code[index]
        if name == "s_endpgm" or (name == "s_waitcnt" and "vmcnt(0)" in operands):
            continue
        yield code[index]
        waited += int(operands) + 1 if name == "s_nop" else 1
        if name.startswith(("s_branch", "s_cbranch")):
            paths.append((labels[operands], waited))
        if name != "s_branch":
            paths.append((index + 1, waited))


def has_store_hazard(assembly: str) -> bool:
    code, labels = parse(assembly)
    return any(
        store.first_registers & later.first_registers
        for index, store in enumerate(code)
        if store.name in WIDE_STORES
        for later in _soon_after(index, code, labels)
        if later.name.startswith("v_")  # Arithmetic. What a load brings arrives far later.
    )


def _compile_safely(*args: Any, **kwargs: Any) -> Any:
    binary = _compile(*args, **kwargs)
    if binary.metadata.target.arch != "gfx942":
        return binary
    if "amdgcn" not in binary.asm:
        raise UserError("gfx942 needs each kernel's assembly. Unset TRITON_STORE_BINARY_ONLY and clear Triton's cache.")
    if not has_store_hazard(binary.asm["amdgcn"]):
        return binary
    # The variables are part of the cache's key. Only this thread's compile changes, for others run beside it.
    variables = get_cache_invalidating_env_vars() | {"AMDGCN_USE_BUFFER_OPS": "false"}
    _this_thread.without_buffer_ops = True
    try:
        return _compile(*args, **(kwargs | {"_env_vars": variables}))
    finally:
        _this_thread.without_buffer_ops = False


def guard_compiles() -> None:
    """Call it before the first launch. It covers every Triton kernel of the process."""
    knob = vars(type(knobs.amd))["use_buffer_ops"]
    knob.get = lambda: type(knob).get(knob) and not getattr(_this_thread, "without_buffer_ops", False)
    triton.compiler.compile = _compile_safely
