"""Check this machine: versions, devices and their speed, kernels, and combinations known to go wrong.

Started on every node of a job, in any way that `train` is, it also tests an all-reduce across the nodes, measures
the links, and names the ranks that are slower than the others.

    srun --nodes 4 --ntasks-per-node 1 primus-cli doctor
"""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import sys
from importlib import metadata

from primus_hybrid.cli.options import positive

PACKAGES = ("primus-hybrid", "torch", "megatron-core", "fla-core", "transformers", "transformer-engine", "wandb")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--nproc", type=positive, metavar="N", help="ranks on this node (default: one per visible GPU)")
    parser.add_argument(
        "--timeout", type=positive, default=120, metavar="S", help="seconds for the test across nodes (default: 120)"
    )


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.config import catalog, load_config
    from primus_hybrid.errors import RunError
    from primus_hybrid.hardware.devices import GIB, visible_gpus
    from primus_hybrid.hardware.doctor import Setup, findings
    from primus_hybrid.hardware.topology import adopt_slurm_step
    from primus_hybrid.launch.node_check import check_nodes
    from primus_hybrid.launch.speed_check import RankSpeeds, matmul_tflops, outliers, speed_lines
    from primus_hybrid.planning.machine import (
        apply_environment,
        kernel_backend,
        machine_budget,
        requested_topology,
        runs_on_gpu,
    )

    config, own_variables = load_config(catalog.QUICKSTART), dict(os.environ)
    apply_environment(config)
    adopt_slurm_step()
    topology = requested_topology(config, args.nproc)
    # First, while the nodes are still in step.
    network = check_nodes(
        topology, runs_on_gpu(config), args.timeout, even_alone=bool(args.nproc) or runs_on_gpu(config)
    )
    if topology.launched and os.environ.get("LOCAL_RANK", "0") != "0":
        # One rank reports for its node. A launcher would kill it if this one failed first.
        if network.problem:
            print(f"problem: rank {os.environ['RANK']}: {network.problem}", file=sys.stderr)
        return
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
    backend, checks, speeds = kernel_backend(config), [], network.speeds
    if not any(finding.fatal for finding in found):
        kernels = load_kernels(backend, max_triton_stages=hardware.max_triton_stages)
        device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
        checks = check_kernels(kernels, torch.device(device), dtype)
        if network.ranks == 1:
            speeds = [RankSpeeds(0, network.host, 0, matmul_tflops(device))]
    devices = [f"{gpu.name}, {gpu.memory_bytes / GIB:.0f} GiB" for gpu in visible_gpus()] or [
        f"CPU, {os.cpu_count()} cores"
    ]
    if args.json:
        report: dict[str, object] = {
            "versions": versions,
            "devices": devices,
            "profile": hardware.profile,
            "backend": backend,
        }
        report |= {"kernels": {c.name: c.ok for c in checks}, "findings": [vars(f) for f in found]}
        report |= {"speeds": [vars(rank) for rank in speeds], "outliers": [vars(slow) for slow in outliers(speeds)]}
        report["network"] = {name: value for name, value in dataclasses.asdict(network).items() if name != "speeds"}
        print(json.dumps(report))
    else:
        print("versions: " + ", ".join(f"{name} {number}" for name, number in versions.items()))
        print(f"devices: {'; '.join(devices)}")
        print(f"hardware: profile {hardware.profile}, {backend} kernels, budget {machine_budget(config, 1)}")
        for name, variable in hardware.environment.items():
            print(f"  {name}={os.environ.get(name, '')}  {'Yours.' if name in own_variables else variable.reason}")
        for check in checks:
            print(f"  {check.name:28}{check.error:.1e}  {'ok' if check.ok else f'FAILED: {check.detail}'}")
        print("\n".join([*network.lines(), *speed_lines(speeds)]))
        for finding in found:
            print(f"{'problem' if finding.fatal else 'note'}: {finding.text}")
    if network.problem:
        raise RunError(network.problem)
    if not all(check.ok for check in checks):
        raise RunError("Some kernels disagree with the reference. Try another Triton, or kernel_backend=chunked.")
    if any(finding.fatal for finding in found):
        raise RunError("This machine cannot train until the problems that were named are mended.")
