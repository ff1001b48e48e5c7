"""Builds the library that stands in for NVIDIA's driver, runtime, cuBLAS and NCCL, and an `nvidia-smi` to match."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

NAME = "NVIDIA H100 (simulated)"
LIBRARY = "libcuda.so.1"
MAKE_HANDLES = ("cudaStreamCreate", "cudaEventCreate", "cublasCreate", "cublasLtCreate", "ncclCommInitRank")
REAL = {"cudaGetErrorName", "cudaGetErrorString", "cublasLtGetVersion", "ncclGetErrorString", "ncclGetVersion"}
"""These need no device."""


class CannotSimulate(Exception):
    pass


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise CannotSimulate(f"This Python has no {name}. Run the tool with the project's: uv run tools/simulate_gpu")
    return Path(spec.origin).parent


def _functions(torch: Path, headers: Path) -> set[str]:
    """Those that torch is linked against, and the driver's, which torch and Triton look up as they run."""
    libraries = [torch / "lib" / f"lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    linked = subprocess.run(["nm", "-Du", *libraries], check=True, capture_output=True, text=True).stdout
    declared = re.findall(r"\bcu(?!GetProc|GetExport)[A-Z]\w+", (headers / "cuda.h").read_text())
    return {*re.findall(r" ((?:__cuda|cuda|cublas|nccl)[A-Z]\w+)", linked), *declared}


def build(folder: Path, gpus: int, mebibytes: int) -> None:
    torch = _package("torch")
    headers = torch.parent / "nvidia/cu13/include"
    if not (headers / "cuda.h").exists():
        raise CannotSimulate("The simulation needs a CUDA 13 build of torch from PyPI, such as `uv sync` installs.")
    if missing := [tool for tool in ("gcc", "nm") if not shutil.which(tool)]:
        raise CannotSimulate(f"The simulation needs {' and '.join(missing)}. Install a C compiler and binutils.")
    source = Path(__file__).with_name("driver.c").read_text()
    for name in sorted(_functions(torch, headers) - REAL - set(re.findall(r"\w+", source))):
        source += f"MAKES_HANDLE({name})\n" if name.startswith(MAKE_HANDLES) else f"int {name}() {{ return 0; }}\n"
    options = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{LIBRARY}", "-o", str(folder / LIBRARY)]
    options += [f'-DNAME="{NAME}"', f"-DGPUS={gpus}", f"-DBYTES={mebibytes << 20}UL"]
    options += [f"-I{headers}", f"-I{_package('triton') / 'backends/nvidia/include'}"]
    subprocess.run(["gcc", *options, "-xc", "-"], input=source, text=True, check=True)
    (folder / "nvidia-smi").write_text("#!/bin/sh\n" + f"echo '{NAME}, {mebibytes}'\n" * gpus)
    (folder / "nvidia-smi").chmod(0o755)
