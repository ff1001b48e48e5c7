"""Check this machine: versions, devices, kernels against the reference, and combinations known to go wrong."""

import argparse
import contextlib
import json
import os
import platform
from importlib import metadata

PACKAGES = ("primus-hybrid", "torch", "megatron-core", "fla-core", "transformers", "transformer-engine", "wandb")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.config import load_config
    from primus_hybrid.config.devices import GIB, visible_gpus
    from primus_hybrid.errors import RunError
    from primus_hybrid.planning.machine import apply_environment, kernel_backend, machine_budget
    from primus_hybrid.training.doctor import Setup, findings

    config, own_variables = load_config("quickstart"), dict(os.environ)
    apply_environment(config)
    import torch

    from primus_hybrid.kernels import load_kernels
    from primus_hybrid.kernels.check import check_kernels

    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    # ROCm's Triton is installed under several package names.
    with contextlib.suppress(ImportError):
        import triton

        versions["triton"] = triton.__version__
    hardware, on_gpu = config.hardware, torch.cuda.is_available()
    found = list(findings(Setup(hardware.profile, versions, on_gpu, bool(torch.version.hip), own_variables)))
    backend, checks = kernel_backend(config), []
    if not any(finding.fatal for finding in found):
        kernels = load_kernels(backend, max_triton_stages=hardware.max_triton_stages)
        device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
        checks = check_kernels(kernels, torch.device(device), dtype)
    devices = [f"{gpu.name}, {gpu.memory_bytes / GIB:.0f} GiB" for gpu in visible_gpus()] or [
        f"CPU, {os.cpu_count()} cores"
    ]
    if args.json:
        report = {"versions": versions, "devices": devices, "profile": hardware.profile, "backend": backend}
        print(json.dumps(report | {"kernels": {c.name: c.ok for c in checks}, "findings": [vars(f) for f in found]}))
    else:
        print("versions: " + ", ".join(f"{name} {number}" for name, number in versions.items()))
        print(f"devices: {'; '.join(devices)}")
        print(f"hardware: profile {hardware.profile}, {backend} kernels, budget {machine_budget(config, 1)}")
        for name, variable in hardware.environment.items():
            print(f"  {name}={os.environ.get(name, '')}  {'Yours.' if name in own_variables else variable.reason}")
        for check in checks:
            print(f"  {check.name:28}{check.error:.1e}  {'ok' if check.ok else f'FAILED: {check.detail}'}")
        for finding in found:
            print(f"{'problem' if finding.fatal else 'note'}: {finding.text}")
    if not all(check.ok for check in checks):
        raise RunError("Some kernels disagree with the reference. Try another Triton, or kernel_backend=chunked.")
    if any(finding.fatal for finding in found):
        raise RunError("This machine cannot train until the problems that were named are mended.")
