"""The comparison with the reference kernels that a GPU run passes before its first step."""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from primus_hybrid.compat.aiter_attention import has_aiter
from primus_hybrid.config import Config
from primus_hybrid.errors import RunError
from primus_hybrid.kernels import Kernels
from primus_hybrid.kernels.cache import Cache
from primus_hybrid.kernels.check import KernelCheck, check_errors, check_use, tolerance_for
from primus_hybrid.kernels.interface import SCANS_FROM_STATES
from primus_hybrid.kernels.layouts import packed_rows
from primus_hybrid.kernels.uses import Use, UseRecorder
from primus_hybrid.layers.sublayer import PackedDocuments
from primus_hybrid.model.batch import MicroBatch, micro_batch
from primus_hybrid.model.head import Head
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.runtime import Runtime

Loss = Callable[[Head, MicroBatch], Any]
SWITCHES = {
    "conv_split": "convolution",
    "kda": "decay",
    "state_space": "mamba",
    "skip_gate_norm": "mamba",
    "norm_then_gate": "gates",
    "add_rms_norm": "residual",
    "rotate": "rope",
    "linear_cross_entropy": "loss",
    "grouped_linear": "experts",
    "experts": "experts",
    "embedding": "weight_gradients",
    "routing": "routing",
    "optimizer": "optimizer",
}
"""The name in `unfused` that avoids a kernel, by the first word of its check's name."""


@torch.no_grad()
def kernel_uses(config: Config, runtime: Runtime, loss: Loss | None = None, packs: bool = False) -> list[Use]:
    """What this rank's layers ask of the kernels, found by running a micro-batch forward through a spare model.

    A run that packs documents still meets micro-batches of whole rows, which take other kernels. `packs` says that
    it does so whatever `reset_at_documents` is, as with conversations. Packed rows come first, and are
    like those of training, because a kernel is tuned on its first call.
    """
    recorder, device, groups = UseRecorder(runtime.kernels), runtime.device, runtime.groups
    model = ParallelModel(config, dataclasses.replace(runtime, kernels=cast(Kernels, recorder)))
    generator = torch.Generator(device).manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(0, 0.02, generator=generator)
    size = int(config.training.micro_batch_size), config.training.seq_length + 1
    tokens = np.random.default_rng(0).integers(model.shape.vocab_size, size=size)
    evaluates = config.training.eval_recall or bool(config.training.eval_tasks)  # That always packs its requests.
    meets_packed_rows = config.data.reset_at_documents or evaluates or packs

    def stages(batch: MicroBatch) -> Iterator[nn.Module]:
        """Those after the first are given a random residual stream."""
        own_tokens = batch.tokens.numel() // (groups.tp.size() if config.parallel.sequence_parallel else 1)
        for chunk in model.chunks:
            if not chunk.pre_process:
                stream = torch.empty(
                    own_tokens, 1, model.shape.hidden, dtype=model.megatron.params_dtype, device=device
                )
                chunk.set_input_tensor(stream.normal_(generator=generator))
            yield chunk

    for packed in (True, False) if meets_packed_rows else (False,):
        starts = np.zeros(size, bool)
        if packed:
            starts[:, :-1] = packed_rows(size[0], size[1] - 1, device).starts.numpy()
        scored = np.ones(size, bool)
        scored[:, 0] = not packed  # Such a row's documents are isolated under any setting.
        batch = micro_batch(tokens, starts, config, runtime, scored=scored)
        for chunk in stages(batch):
            if loss:
                model.run_stage(chunk, batch, lambda head: loss(head, batch))  # noqa: B023
            else:
                model.losses(chunk, batch)
    uses = recorder.uses
    if config.training.eval_tasks and not model.uncacheable_layers:
        length = batch.tokens.numel()
        real = min(length, model.shape.positions or length)
        batch.packed = PackedDocuments.of(Cache(1, length, length, device).extend([real], length))
        with model.decoding():
            for chunk in stages(batch):
                model.run_stage(chunk, batch, lambda head: None, mtp=False)
        uses += [use for use in recorder.uses if use.method in SCANS_FROM_STATES]
    return uses


def check_fusions(config: Config, runtime: Runtime, uses: list[Use]) -> list[KernelCheck]:
    """The kernels that repeating the `uses` does not launch. Each name begins with the kernel's name in `unfused`."""
    kernels, device, model = runtime.kernels, runtime.device, config.model
    if kernels.name != "fla":
        return []
    from primus_hybrid.kernels.gpu import checks

    dtype = torch.float32 if config.training.precision == "fp32" else torch.bfloat16
    # Only a product may round to fewer bits on a GPU.
    exact, rounded = (tolerance_for(torch.device("cpu"), it) for it in (torch.float32, dtype))
    found = []
    if kernels.fuses("optimizer"):
        found.append(check_errors("optimizer", exact, partial(checks.adamw_errors, device)))
    if kernels.fuses("weight_gradients"):
        adding_rows = partial(checks.embedding_errors, model.hidden_size, dtype, device)
        found.append(check_errors("embedding", exact, adding_rows))
    if kernels.fuses("routing") and "E" in model.pattern.symbols:
        width = model.moe_latent_size or model.hidden_size
        sizes = width, model.num_experts, model.moe_router_topk
        found.append(check_errors("routing", rounded, partial(checks.sorting_errors, *sizes, dtype, device)))
        if runtime.groups.ep.size() > 1:
            merging = partial(checks.merging_errors, width, dtype, device)
            found.append(check_errors("routing between ranks", rounded, merging))
    if kernels.fuses("experts") and kernels.fuses("weight_gradients"):
        for weight in (dict(use.arguments)["weight"] for use in uses if use.method == "grouped_linear"):
            adding = partial(checks.main_grad_errors, kernels, weight.shape, weight.dtype, device)
            found.append(check_errors(f"experts of {' x '.join(map(str, weight.shape))}", rounded, adding))
    return found


def check_model_kernels(
    config: Config, runtime: Runtime, loss: Loss | None = None, packs: bool = False
) -> list[KernelCheck]:
    """All ranks call this together. It leaves the random state alone."""
    on_gpu = runtime.device.type == "cuda"
    with torch.random.fork_rng([runtime.device] if on_gpu else []):
        uses = kernel_uses(config, runtime, loss, packs)
    gc.collect()  # The spare model's modules refer to each other.
    checks = [check_use(use, runtime.kernels, runtime.device) for use in uses]
    checks += check_fusions(config, runtime, uses)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return checks


def _advice(checks: list[KernelCheck], runtime: Runtime) -> str:
    """What avoids the failed kernels, as sentences."""
    switches = dict(SWITCHES) if runtime.kernels.name == "fla" else {}
    switches |= {"attention": "aiter"} if has_aiter(runtime.device) else {}
    failed = {check.name.split()[0] for check in checks if not check.ok}
    wanted = {switches[name] for name in failed & switches.keys()} - runtime.kernels.unfused
    advice = [f"Try 'unfused=[{','.join(sorted(wanted | runtime.kernels.unfused))}]'."] if wanted else []
    advice.append("`primus-cli doctor` looks for the cause.")
    if "attention" in failed:
        advice.append("Only kernel_backend=reference has an attention other than torch's.")
    elif runtime.kernels.name == "fla":
        advice.append("kernel_backend=chunked trains without these kernels, more slowly.")
    return " ".join(advice)


def require_right_kernels(
    config: Config, runtime: Runtime, loss: Loss | None = None, packs: bool = False
) -> list[KernelCheck]:
    checks = check_model_kernels(config, runtime, loss, packs)
    if failed := [f"{check.name} ({check.detail}, error {check.error:.2g})" for check in checks if not check.ok]:
        raise RunError(
            f"On this machine the {runtime.kernels.name} kernels disagree with the reference: {'; '.join(failed)}.\n"
            + _advice(checks, runtime)
        )
    return checks
