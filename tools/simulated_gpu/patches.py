"""What has to change above the driver, because it needs values, peers or a compiler. Each patch follows an import."""

import functools
import importlib.machinery
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from simulated_gpu import engine, probes


def _without_peers(dist: Any) -> None:
    """An object sent through device memory would arrive as zeros, so each rank hears its own from all others."""
    gather, new_group = dist.all_gather_object, dist.new_group

    def all_gather_object(objects: list[Any], own: Any, group: Any = None) -> None:
        if dist.get_backend(group) == "gloo":
            gather(objects, own, group)
        else:
            objects[:] = [own] * len(objects)

    def new_group_here(ranks: list[int] | None = None, **settings: Any) -> Any:
        return new_group([0] if settings.get("backend") == "gloo" else ranks, **settings)

    dist.all_gather_object = all_gather_object
    if os.environ.get("SIMULATED_ALONE"):
        dist.new_group = new_group_here
        dist.rendezvous = lambda *_, **__: iter([(dist.HashStore(), 0, int(os.environ["WORLD_SIZE"]))])


def _even_load(module: Any) -> None:
    """The host reads how many tokens each expert has, and sizes its tensors by that."""
    dispatcher = module.MoEAlltoAllTokenDispatcher
    read = dispatcher._maybe_dtoh_and_synchronize

    def read_even(self: Any, point: str, counts: Any = None) -> Any:
        counts = read(self, point, counts)
        if counts.is_cuda:
            return counts
        # Every rank sends as many tokens to an expert as every other. The first experts take what does not divide.
        each, rest = divmod(self.num_out_tokens, self.num_experts)
        sent = module.torch.full((self.num_experts,), each)
        sent[:rest] += 1
        own = sent[self.local_expert_indices]
        counts[:], self.num_global_tokens_per_local_expert[:] = own * self.ep_size, own
        if self.ep_size > 1:
            self.input_splits[:], self.output_splits[:] = sent.view(self.ep_size, -1).sum(1).numpy(), int(own.sum())
        return counts

    dispatcher._maybe_dtoh_and_synchronize = read_even


def _gemm_accumulation_works(module: Any) -> None:
    """The probe still runs, but it could not read the right answer."""
    probe = module.has_one_call
    module.has_one_call = lambda *arguments: probe(*arguments) or True


def _no_cudnn(attention: Any) -> None:
    attention.FIXED_LENGTH.remove(attention.SDPBackend.CUDNN_ATTENTION)


def _no_initial_values(init: Any) -> None:
    """Drawing them takes minutes for a large model, and the device would drop them."""
    init.initial_tensor = lambda name, spec, config: init.torch.empty(spec.shape, device="cpu")


def _tokens_count(step: Any) -> None:
    """Their number arrives as 0, for which every step would be skipped."""
    by_name = step.Stepper._by_name
    step.Stepper._by_name = lambda stepper, sums: by_name(stepper, sums) | {"tokens": 1}


def _stop_flags_arrive(state: Any) -> None:
    """They would come back from the device as zeros, so they also go over gloo."""
    on_device = state.Training._max_over_ranks

    def max_over_ranks(training: Any, values: list[float]) -> list[float]:
        on_device(training, values)
        return [max(column) for column in zip(*state.from_all_ranks(values, training.cpu_group), strict=True)]

    state.Training._max_over_ranks = max_over_ranks


PATCHES: dict[str, Callable[[Any], None]] = {
    "torch.distributed": _without_peers,
    "triton.runtime.jit": probes.watch_launches,
    "triton.runtime.autotuner": probes.watch_tuning,
    "megatron.core.transformer.moe.token_dispatcher": _even_load,
    "transformer_engine.common": engine.replace_extension,
    "primus_hybrid.kernels.attention": _no_cudnn,
    "primus_hybrid.kernels.check": probes.watch_check,
    "primus_hybrid.kernels.gemm_accumulation": _gemm_accumulation_works,
    "primus_hybrid.model.init": _no_initial_values,
    "primus_hybrid.model.kernel_check": functools.partial(probes.watch_check, name="check_fusions"),
    "primus_hybrid.training.state": _stop_flags_arrive,
    "primus_hybrid.training.step": _tokens_count,
    "primus_hybrid.training.trainer": probes.watch_steps,
}


class _PatchingFinder:
    """Finds a module as Python would, and patches it once it has run."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target) if name in PATCHES else None
        if spec is not None:
            spec.loader.exec_module = functools.partial(_run_and_patch, spec.loader.exec_module)
        return spec


def _run_and_patch(run: Callable[[ModuleType], None], module: ModuleType) -> None:
    run(module)
    PATCHES[module.__name__](module)


def install() -> None:
    os.environ.update(engine.ENVIRONMENT)
    sys.meta_path.insert(0, _PatchingFinder)
