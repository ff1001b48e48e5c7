"""Runs exported folders in vLLM's own engine on a CPU, and compares its log-probabilities with transformers'.

    python tests/engines/in_vllm.py FOLDER... [--tensor-parallel-size 2] [--options JSON] [--interpret-kda] [--verbose]

vLLM lives in an environment of its own, which `.ci/engines` makes. PRIMUS_VLLM_PYTHON names another one's Python.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pytest

HERE = Path(__file__).resolve().parent
PYTHON = Path(os.environ.get("PRIMUS_VLLM_PYTHON") or HERE.parents[1] / ".venv-vllm/bin/python")
NEEDS_VLLM = [
    pytest.mark.slow,
    pytest.mark.extended,
    pytest.mark.skipif(not PYTHON.exists(), reason="needs vLLM: run .ci/engines"),
]
"""The `pytestmark` of a file that calls `compare_in_vllm`."""

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TQDM_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "0",
    # Nothing leaves this machine. Without an address, vLLM looks for its own by way of a public one.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclasses.dataclass(frozen=True)
class Case:
    folder: Path | str
    tensor_parallel_size: int = 1
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Arguments of `vllm.LLM` that JSON can hold."""
    interpret_kda: bool = False
    """Ling and the plugin run vLLM's own Triton scans, at about 20 seconds a layer. Kimi Linear always does."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    error: float | None = None
    """The largest difference of any log-probability from transformers'. Infinite for a NaN, None after a refusal."""
    refusal: str | None = None
    """The exception that vLLM raised, at its start or at a request."""
    cached_tokens: int = 0
    """With `enable_prefix_caching`, how many tokens of a further request came from the cache."""
    seconds: float = dataclasses.field(default=0.0, compare=False)


def compare_in_vllm(cases: list[Case], verbose: bool = False) -> list[Outcome]:
    """Imports vLLM once, which takes longer than most cases. Raises if the fault is not vLLM's but the harness's."""
    with tempfile.TemporaryDirectory() as scratch:
        requests = [dataclasses.asdict(case) | {"folder": str(Path(case.folder).resolve())} for case in cases]
        Path(scratch, "cases.json").write_text(json.dumps(requests))
        caches = dict.fromkeys(("HF_MODULES_CACHE", "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"), scratch)
        environment = os.environ | ENVIRONMENT | caches | {"VLLM_LOGGING_LEVEL": "INFO" if verbose else "WARNING"}
        environment.pop("PYTHONPATH", None)
        log = Path(scratch, "log")
        with log.open("w") as file:
            output = None if verbose else file
            command = [str(PYTHON), str(HERE / "vllm_driver.py"), scratch]
            done = subprocess.run(command, env=environment, stdout=output, stderr=output, cwd=scratch)
        if done.returncode or Path(scratch, "unfaithful").exists():
            raise RuntimeError(f"The vLLM harness failed:\n{log.read_text()[-6000:]}")
        return [Outcome(**json.loads(Path(scratch, f"{index}.json").read_text())) for index in range(len(cases))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--options", type=json.loads, default={}, help="arguments of vllm.LLM, as JSON")
    parser.add_argument("--interpret-kda", action="store_true", help="run vLLM's own KDA kernels, slowly")
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log and tracebacks")
    arguments = parser.parse_args()
    shared = arguments.tensor_parallel_size, arguments.options, arguments.interpret_kda
    cases = [Case(folder, *shared) for folder in arguments.folders]
    for case, outcome in zip(cases, compare_in_vllm(cases, arguments.verbose), strict=True):
        result = f"refused: {outcome.refusal}" if outcome.error is None else f"error {outcome.error:.1e}"
        cached = f", {outcome.cached_tokens} tokens from the prefix cache" if outcome.cached_tokens else ""
        print(f"{case.folder}: {result}{cached} ({outcome.seconds:.0f} s)")


if __name__ == "__main__":
    main()
