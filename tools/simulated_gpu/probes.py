"""What the simulation can observe of a step: its peak memory, the host's waits, and the Triton kernels it launches."""

import ctypes
import hashlib
import json
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GRID_LIMITS = (2**31 - 1, 65535, 65535)

Launch = tuple[str, str, Any]
"""A kernel's name, the key under which Triton keeps that binary of it, and the key under which it was tuned."""
_listeners: list[set[Launch]] = []
_checked: set[Launch] = set()
_tuning_key: list[Any] = []


@contextmanager
def _listening(launches: set[Launch]) -> Iterator[None]:
    _listeners.append(launches)
    try:
        yield
    finally:
        _listeners.pop()


@dataclass
class _Binary:
    """Stands for a compiled kernel, and refuses what CUDA would."""

    name: str
    key: str
    function = packed_metadata = None

    def launch_metadata(self, *_: Any) -> None:
        pass

    def run(self, *arguments: Any) -> None:
        if any(size > limit for size, limit in zip(arguments, GRID_LIMITS, strict=False)):
            raise RuntimeError(f"{self.name} has the grid {arguments[:3]}, which is beyond CUDA's limits.")
        if not all(getattr(argument, "is_cuda", True) for argument in arguments):
            raise ValueError(f"{self.name} was given a tensor that is not on the GPU.")
        for launches in _listeners:
            launches.add((self.name, self.key, _tuning_key[-1] if _tuning_key else None))


def watch_launches(jit: Any) -> None:
    """Triton binds and specialises each call as usual, but compiles nothing."""

    def compile_nothing(kernel: Any, key: str, signature: Any, device: int, *_: Any) -> _Binary:
        binary = kernel.device_caches[device][0][key] = _Binary(kernel.__name__, f"{kernel.module} {key}")
        # An empty file in the simulation's own cache, so that what a GPU would have compiled can be counted.
        folder = Path(os.environ["TRITON_CACHE_DIR"], hashlib.sha256(repr(binary).encode()).hexdigest())
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{binary.name}.cubin").touch()
        return binary

    jit.JITFunction._do_compile = compile_nothing


class _Choices(dict):
    """An autotuner's choices. The same binary counts as another under another key: a real GPU may choose otherwise."""

    def __getitem__(self, key: Any) -> Any:
        _tuning_key[-1] = key
        return super().__getitem__(key)


def watch_tuning(module: Any) -> None:
    run = module.Autotuner.run

    def run_watched(autotuner: Any, *args: Any, **kwargs: Any) -> Any:
        autotuner.cache = _Choices(autotuner.cache)
        _tuning_key.append(None)
        try:
            return run(autotuner, *args, **kwargs)
        finally:
            _tuning_key.pop()

    module.Autotuner.run = run_watched
    module.Autotuner._bench = lambda *_, **__: [0.0, 0.0, 0.0]


def watch_check(module: Any, name: str = "check_use") -> None:
    check = getattr(module, name)

    def check_watched(*args: Any, **kwargs: Any) -> Any:
        with _listening(_checked):
            return check(*args, **kwargs)

    setattr(module, name, check_watched)


@contextmanager
def _counting_waits(waits: Counter[str]) -> Iterator[None]:
    """Counts them by the innermost function outside torch."""

    @ctypes.CFUNCTYPE(None)
    def count() -> None:
        callers = [frame for frame in traceback.extract_stack()[:-1] if "/torch/" not in frame.filename]
        waits[f"{Path(callers[-1].filename).stem}.{callers[-1].name}" if callers else "torch"] += 1

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "simulated_on_wait")
    hook.value = ctypes.cast(count, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None


def _report(step: int, peak: int, waits: Counter[str], launches: set[Launch]) -> None:
    rank, unchecked = int(os.environ.get("RANK", 0)), sorted({name for name, *_ in launches - _checked})
    places = ", ".join(f"{count} in {place}" for place, count in waits.items())
    sys.stderr.write(
        f"simulated: rank {rank}, step {step}: peak {peak / 2**30:.2f} GiB; {waits.total()} waits ({places}); "
        f"{len(launches)} Triton binaries, {'UNCHECKED: ' + ', '.join(unchecked) if unchecked else 'all checked'}\n"
    )
    if path := os.environ.get("SIMULATED_REPORT"):
        record = {"simulated": True, "rank": rank, "step": step, "peak_bytes": peak, "waits": waits}
        record |= {"kernels": sorted(name for name, *_ in launches), "unchecked": unchecked}
        with open(path, "a") as file:
            file.write(json.dumps(record) + "\n")


def watch_steps(module: Any) -> None:
    take_step = module.Trainer._step

    def step_watched(trainer: Any) -> Any:
        if trainer.stepper.device.type != "cuda":
            return take_step(trainer)
        waits: Counter[str] = Counter()
        launches: set[Launch] = set()
        with _counting_waits(waits), _listening(launches):
            record = take_step(trainer)
        _report(record["step"], module.torch.cuda.max_memory_allocated(), waits, launches)
        return record

    module.Trainer._step = step_watched
