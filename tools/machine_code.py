"""Figures from the machine code of a compiled Triton kernel, for AMD's GPUs and NVIDIA's."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

from networkx import DiGraph, strongly_connected_components
from triton import knobs

from primus_hybrid.compat import store_hazard

AMD_ACCESS = re.compile(r"(?:global|buffer|flat)_(load|store)_(?:lds_)?[su]?(dwordx\d|dword|short|byte)")
AMD_BYTES = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4, "short": 2, "byte": 1}
NVIDIA_LINE = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(@\S+\s+)?([A-Z][\w.]*)([^;]*);")
NVIDIA_BITS = re.compile(r"\.[US]?(128|64|16|8)\b")
NVIDIA_REGISTERS = 65536
"""Of one streaming multiprocessor."""


@dataclass(frozen=True)
class Step:
    """One instruction, in terms that both vendors share."""

    kind: str
    """load or store (of global memory), barrier or other."""
    size: int = 0
    """The bytes that one thread loads or stores."""
    jump: int | None = None
    """The index of the instruction that it may go to."""
    goes_on: bool = True
    """Whether the next instruction may follow it."""


@dataclass(frozen=True)
class MachineCode:
    text: str
    steps: list[Step]
    registers: int
    spilled_bytes: int
    resident_warps: int
    """On one processor, as far as the registers allow."""

    @property
    def longest_loop(self) -> list[Step]:
        """All instructions of the largest loop, on whichever branch."""
        edges = [(index, step.jump) for index, step in enumerate(self.steps) if step.jump is not None]
        edges += [(index, index + 1) for index, step in enumerate(self.steps) if step.goes_on]
        loop = max(strongly_connected_components(DiGraph(edges)), key=len)
        return [self.steps[index] for index in sorted(loop)] if len(loop) > 1 else []


def bytes_by_width(steps: list[Step]) -> dict[int, int]:
    """The bytes that a thread moves in loads and stores of each width, the widest first."""
    counts = Counter(step.size for step in steps if step.size)
    return {size: size * counts[size] for size in sorted(counts, reverse=True)}


def _amd(text: str) -> MachineCode:
    code, labels = store_hazard.parse(text)

    def step(name: str, operands: str) -> Step:
        if access := AMD_ACCESS.match(name):
            return Step(access[1], AMD_BYTES[access[2]])
        kind = "barrier" if name == "s_barrier" else "other"
        return Step(kind, jump=labels.get(operands), goes_on=name not in ("s_branch", "s_endpgm"))

    stated = {name: int(value) for name, value in re.findall(r"; (\w+): (\d+)", text)}
    steps = [step(*instruction) for instruction in code]
    return MachineCode(text, steps, stated["TotalNumVgprs"], stated["ScratchSize"], 4 * stated["Occupancy"])


def _nvidia(cubin: bytes) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage, text = (
            subprocess.run([tool.path, option, file.name], capture_output=True, text=True, check=True).stdout
            for tool, option in ((knobs.nvidia.cuobjdump, "-res-usage"), (knobs.nvidia.nvdisasm, "-c"))
        )
    code: list[tuple[str, ...]] = []
    labels = {}
    for line in text.splitlines():
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = len(code)
        elif (instruction := NVIDIA_LINE.match(line)) and instruction[2] != "NOP":
            code.append(instruction.groups())

    def step(condition: str | None, name: str, operands: str) -> Step:
        opcode, bits = name.partition(".")[0], NVIDIA_BITS.search(name)
        if opcode in ("LDG", "LDGSTS", "STG"):
            return Step("store" if opcode == "STG" else "load", int(bits[1]) // 8 if bits else 4)
        if opcode in ("BRA", "EXIT"):
            label = operands.rpartition("(")[2].strip(") ")
            return Step("other", jump=labels.get(label), goes_on=bool(condition) or "," in operands)
        return Step("barrier" if opcode == "BAR" else "other")

    stated = {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}
    allocated = -(-stated["REG"] // 8) * 8
    warps = min(NVIDIA_REGISTERS // (32 * allocated), 64)
    return MachineCode(text, [step(*instruction) for instruction in code], stated["REG"], stated["STACK"], warps)


def machine_code(binary: Any) -> MachineCode:
    return _amd(binary.asm["amdgcn"]) if "amdgcn" in binary.asm else _nvidia(binary.asm["cubin"])
