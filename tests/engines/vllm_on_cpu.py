"""Makes vLLM's wheel from PyPI, which has only CUDA kernels, run on a CPU. It patches internals of one version.

Config parsing, model classes, weight loading, the scheduler, the caches and the sampler stay vLLM's own, and its
Triton kernels run in Triton's interpreter. With `ENVIRONMENT` of in_vllm.py set, this file is also the `vllm` command.
"""

import ast
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
import vllm_kernels as kernels
from torch import Tensor
from triton.runtime import autotuner, interpreter

UNFAITHFUL = kernels.UNFAITHFUL


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _after(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Calls `action` with a method's arguments each time that method has run."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def extended(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action(*args, **kwargs)
        return result

    setattr(owner, name, extended)


def _adapt_interpreter() -> None:
    def keep_one_config(tuner: Any, *_: Any, **__: Any) -> None:
        tuner.configs = tuner.configs[:1]

    def visit_loop(transformer: Any, loop: ast.For) -> ast.AST:
        """A compiled loop's counter is a tensor, as the interpreter makes of any value that is assigned."""
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
            counter = ast.unparse(loop.target)
            assignment = ast.increment_lineno(ast.parse(f"{counter} = {counter}"), loop.lineno - 1)
            loop.body = assignment.body + loop.body
        return transformer.generic_visit(loop)

    _after(autotuner.Autotuner, "__init__", keep_one_config)
    interpreter.ASTTransformer.visit_For = visit_loop
    np.seterr(all="ignore")  # Kernels overflow in lanes that they then mask.


def _rebind_triton_aliases(*_: Any, **__: Any) -> None:
    """The interpreter replaces `tl.exp` while a kernel runs, but not a module's `exp = tl.exp`."""

    def late_bound(name: str) -> Callable[[Any], Any]:
        return lambda x: getattr(tl, name)(x)

    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        for name in ("exp", "exp2", "log", "log2"):
            if getattr(vars(module).get(name), "__triton_builtin__", False):
                setattr(module, name, late_bound(name))


def _replace_kernels() -> None:
    # These would choose further compiled kernels, on some machines only.
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    compiled: Any = torch.ops._C
    compiled.init_cpu_memory_env = _nothing
    # vLLM's activation looks its kernel up even where it runs its PyTorch form.
    compiled.silu_and_mul = lambda *_: kernels.require(False, "custom_ops")
    from vllm import _cpu_ops

    _cpu_ops.cpu_attn_get_scheduler_metadata = _nothing
    for name, kernel in vars(kernels).items():
        if "cpu" in name:
            assert hasattr(_cpu_ops, name), name
            setattr(_cpu_ops, name, kernel)


def _adapt_gated_delta_net() -> None:
    """vLLM's CPU kernel takes only bf16 and a beta below 1. Its GPU kernels have neither limit."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

    def core(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
        context = get_forward_context()
        if context.attn_metadata is not None:
            layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
            kernels.gated_delta_net(layer, context.attn_metadata[layer.prefix], mixed_qkv, b, a, core_attn_out)

    layer_class = qwen_gdn_linear_attn.QwenGatedDeltaNetAttention
    build = layer_class.__init__

    @functools.wraps(build)
    def build_with_any_beta(layer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if not getattr(config, "linear_allow_neg_eigval", False):
            return build(layer, config, *args, **kwargs)
        config.linear_allow_neg_eigval = False
        build(layer, config, *args, **kwargs)
        config.linear_allow_neg_eigval, layer.beta_scale = True, 2.0

    gdn_attention.cpu_gdn_attention_core = core
    layer_class.__init__ = build_with_any_beta


def _adapt_latent_attention() -> None:
    """The CPU kernel takes one head size and one block size. The check of sizes that GPUs share stays in force."""
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend

    CPUMLABackend.get_supported_head_sizes = classmethod(lambda _: [])
    CPUMLABackend.supports_block_size = classmethod(lambda *_: True)


def _adapt_experts() -> None:
    """vLLM's CPU kernel takes no SwiGLU limit, and only some widths. Its Triton kernel for GPUs takes all."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    CPUUnquantizedExperts.apply = kernels.routed_experts
    CPUUnquantizedExperts.process_weights_after_loading = _nothing
    CPUUnquantizedExperts._supports_activation = staticmethod(lambda _: True)
    CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda *_: (True, None))


def _choose_kimi_class() -> None:
    """Kimi Linear has a class for each vendor. A CPU would get NVIDIA's, which needs CUTLASS."""
    from vllm import ModelRegistry

    module = "vllm.models.kimi_k3.amd.linear"
    ModelRegistry.register_model("KimiLinearForCausalLM", f"{module}:KimiLinearForCausalLM")
    # It asks which AMD GPU this is.
    importlib.import_module(module).KimiMoE.process_weights_after_loading = _nothing


def replace_kda_scans() -> None:
    """In the layer that Ling and the plugin share. Interpreted, each such layer costs about 20 seconds."""
    from vllm.model_executor.models import bailing_moe_v3

    bailing_moe_v3.chunk_kda = bailing_moe_v3.fused_recurrent_kda = kernels.kda


def _stay_in_forks() -> None:
    """A process that is spawned would lack these patches, and import everything again."""
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform

    _after(CpuPlatform, "check_and_update_config", lambda *_: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork"))
    CpuPlatform.check_and_update_config = staticmethod(CpuPlatform.check_and_update_config)
    registry._run_in_subprocess = lambda inspect: inspect()


def install() -> None:
    _adapt_interpreter()
    _replace_kernels()
    # It must be imported before the layers, because it puts placeholders into torch.cuda.
    from vllm.v1.worker.cpu_worker import CPUWorker

    _after(CPUWorker, "load_model", _rebind_triton_aliases)
    _adapt_gated_delta_net()
    _adapt_latent_attention()
    _adapt_experts()
    _choose_kimi_class()
    _stay_in_forks()
    for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core", "vllm.model_executor.models.bailing_moe_v3"):
        importlib.import_module(module)


if __name__ == "__main__":
    install()
    importlib.import_module("vllm.entrypoints.cli.main").main()
