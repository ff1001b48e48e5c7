"""This process's device, kernels and process groups."""

import datetime
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from primus_hybrid.compat import cpu, triton_offline
from primus_hybrid.compat.megatron import (
    allow_mtp_without_transformer_engine,
    allow_transformer_engine_prereleases,
    route_with_transformer_engine,
)
from primus_hybrid.config import Config
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.network import set_interfaces
from primus_hybrid.kernels import Kernels, load_kernels
from primus_hybrid.kernels.fp8 import fp8_format
from primus_hybrid.planning.layout import virtual_stages
from primus_hybrid.planning.machine import interprets_kernels, kernel_backend, runs_on_gpu, uses_transformer_engine

_current_layout: tuple[Any, ...] | None = None


@dataclass
class Runtime:
    device: torch.device
    kernels: Kernels
    groups: ProcessGroupCollection
    transformer_engine: Any
    """Megatron-Core's provider of Transformer Engine modules, or None."""


def _device(config: Config) -> torch.device:
    if not runs_on_gpu(config):
        cpu.install()
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install the torch build for it "
            "(see docs/install.md), or add hardware=cpu."
        )
    cpu.uninstall()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def _init_distributed(device: torch.device, timeout: datetime.timedelta) -> None:
    backend = "gloo" if device.type == "cpu" else "nccl"
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        set_interfaces(None, 0, 1)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        return
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    # The launcher's store outlives a restart, and with it the addresses of the ranks that died.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    set_interfaces(store, rank, world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)


def _make_groups(config: Config) -> None:
    global _current_layout
    parallel = config.parallel
    layout = (
        parallel.tensor_model_parallel_size,
        parallel.pipeline_model_parallel_size,
        virtual_stages(config),
        parallel.context_parallel_size,
        parallel.expert_model_parallel_size,
    )
    if layout == _current_layout and parallel_state.is_initialized():
        return
    if parallel_state.is_initialized():
        allow_transformer_engine_prereleases()
        parallel_state.destroy_model_parallel()
    tp, pp, chunks, cp, ep = _current_layout = layout
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        chunks if chunks > 1 else None,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=parallel.collective_timeout.total_seconds() / 60,
        create_gloo_process_groups=False,
    )


def join_ranks(config: Config) -> torch.device:
    """Joins the other ranks, if the environment names any. Gives this rank's device."""
    device = _device(config)
    if not dist.is_initialized():
        _init_distributed(device, config.parallel.collective_timeout)
    return device


def start_runtime(config: Config) -> Runtime:
    """Forms the groups of the config's layout."""
    device = join_ranks(config)
    _make_groups(config)
    allow_mtp_without_transformer_engine()
    # Nothing in the model is random, but Megatron's recompute and MTP insist on seeded generators.
    model_parallel_cuda_manual_seed(config.training.seed)
    transformer_engine = None
    if uses_transformer_engine(config):
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        transformer_engine = TESpecProvider()
    route_with_transformer_engine(transformer_engine is not None)
    if interprets_kernels(config):
        triton_offline.interpret()
    kernels = kernels_for(config, device, transformer_engine)
    return Runtime(device, kernels, ProcessGroupCollection.use_mpu_process_groups(), transformer_engine)


def kernels_for(config: Config, device: torch.device, transformer_engine: Any) -> Kernels:
    hardware = config.hardware
    return load_kernels(
        kernel_backend(config),
        max_triton_stages=hardware.max_triton_stages,
        hopper_workaround=hardware.hopper_workaround,
        unfused=config.training.unfused,
        keep_scan_states=config.training.keeps_scan_states,
        fp8=fp8_format(device) if config.training.precision == "fp8" and transformer_engine is None else None,
    )
