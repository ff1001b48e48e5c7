"""What all layers are built from. A layer names tensors of its shape; their sharding and checkpoint keys follow."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
    set_tensor_model_parallel_attributes,
)
from megatron.core.tensor_parallel.mappings import all_to_all
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from primus_hybrid.config import ModelConfig
from primus_hybrid.kernels import Documents, Kernels
from primus_hybrid.kernels.cached import CachedKernels
from primus_hybrid.kernels.shared_gradient import reshaped, split_projection
from primus_hybrid.layers.linear import ColumnLinear, Fp8ColumnLinear, Fp8RowLinear, RowLinear
from primus_hybrid.layers.norms import normalise
from primus_hybrid.shapes import LayerShape, TensorSpec
from primus_hybrid.shapes.base import FP8_ALIGNMENT, fp8_rows


@dataclass(frozen=True)
class LayerContext:
    model: ModelConfig
    megatron: TransformerConfig
    groups: ProcessGroupCollection
    kernels: Kernels
    transformer_engine: Any = None
    """Megatron-Core's provider of Transformer Engine modules, if the run uses them."""
    layer_number: int = 1
    in_mtp: bool = False
    passes_state: bool = False
    """Whether the recurrent layers keep their tokens under context parallelism."""

    def linear_class(self, column: bool, local_shape: Sequence[int]) -> type:
        # A matrix that FP8 GEMMs cannot take stays in bf16.
        provider = self.transformer_engine
        is_misaligned = self.megatron.fp8 and any(size % FP8_ALIGNMENT for size in local_shape)
        if provider is None or is_misaligned:
            return ColumnLinear if column else RowLinear
        return provider.column_parallel_linear() if column else provider.row_parallel_linear()


class Layer(MegatronModule):
    """A sublayer without its pre-norm and residual connection.

    `forward` maps [tokens, 1, hidden] to the same shape. The micro-batch is flattened row after row, and a rank holds
    one contiguous slice of it under context and sequence parallelism. `documents` always describes the whole
    micro-batch.
    """

    cacheable = False
    """A class that sets it promises to mix tokens only through `self.kernels`, and to read positions only from
    `documents.positions`. No subclass inherits the promise."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.cacheable = vars(cls).get("cacheable", False)

    def __init__(self, shape: LayerShape, context: LayerContext) -> None:
        super().__init__(context.megatron)
        self.context = context
        self.kernels = context.kernels
        self.tp_group, self.cp_group = context.groups.tp, context.groups.cp
        self.head_ranks = self.cp_group.size()
        """The number of context-parallel ranks that divide the heads between them."""
        self.specs = shape.tensors()
        self.parts: dict[Tensor, list[tuple[str, TensorSpec]]] = {}
        """The named tensors that lie one after another in each parameter."""

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        raise NotImplementedError

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Within it, `forward` takes a `Continuation`, and each context-parallel rank has whole rows of its own."""
        before = self.kernels, self.head_ranks
        self.kernels, self.head_ranks = cast(Kernels, CachedKernels(self.context.kernels)), 1
        try:
            yield
        finally:
            self.kernels, self.head_ranks = before

    @property
    def is_decoding(self) -> bool:
        return isinstance(self.kernels, CachedKernels)

    def local_shape(self, spec: TensorSpec) -> tuple[int, ...]:
        return tuple(n // self.tp_group.size() if axis == spec.split else n for axis, n in enumerate(spec.shape))

    def widths(self, *names: str) -> list[int]:
        """Rows of each named tensor on this tensor-parallel rank."""
        return [self.local_shape(self.specs[name])[0] for name in names]

    def adopt(self, tensor: Tensor, *names: str) -> None:
        """Records that `tensor` holds these named tensors, for initial values, the optimizer and checkpoints."""
        self.parts[tensor] = [(name, self.specs[name]) for name in names]

    def parameter(self, *names: str) -> nn.Parameter:
        """The named tensors as one parameter, joined along their first axis."""
        spec = self.specs[names[0]]
        dtype = torch.float32 if spec.fp32 else self.config.params_dtype
        parameter = nn.Parameter(torch.empty(sum(self.widths(*names)), *self.local_shape(spec)[1:], dtype=dtype))
        if spec.split is not None:
            set_tensor_model_parallel_attributes(parameter, True, spec.split, 1)
        self.adopt(parameter, *names)
        return parameter

    def add_norm(self, name: str) -> None:
        """Makes the parameters `name` and `name_bias`. The second is None unless the shape has a LayerNorm there."""
        bias = f"{name}_bias"
        self.register_parameter(name, self.parameter(name))
        self.register_parameter(bias, self.parameter(bias) if bias in self.specs else None)

    def norm_tensors(self, name: str, by_head: bool = False) -> tuple[Tensor, Tensor | None]:
        """The scale and the bias that `add_norm` made. `by_head` says that each rank applies them to its own heads."""
        weight, bias = getattr(self, name), getattr(self, f"{name}_bias")
        if not by_head:
            return weight, bias
        return self.shared_by_heads(weight), None if bias is None else self.shared_by_heads(bias)

    def column(self, *names: str, from_latent: bool = False) -> nn.Module:
        """The named matrices as one column-parallel linear, over the residual stream or over `whole_latent`."""
        config = self.config
        if from_latent:
            config = copy.copy(config)
            config.sequence_parallel = False
        rows, columns = sum(self.widths(*names)), self.specs[names[0]].shape[1]
        return self._linear(True, names, columns, rows * self.tp_group.size(), config, gather_output=False)

    def row(self, name: str) -> nn.Module:
        """The named matrix as a row-parallel linear."""
        rows, columns = self.specs[name].shape
        return self._linear(False, [name], columns, rows, self.config, input_is_parallel=True)

    def _linear_class(self, column: bool, names: Sequence[str]) -> Callable[..., Any]:
        parts = [(self.specs[name], self.local_shape(self.specs[name])) for name in names]
        if self.kernels.fp8 and (rows := fp8_rows(parts)):
            return partial(Fp8ColumnLinear if column else Fp8RowLinear, kernels=self.kernels, fp8_rows=rows)
        return self.context.linear_class(column, (sum(self.widths(*names)), parts[0][1][1]))

    def _linear(
        self,
        column: bool,
        names: Sequence[str],
        inputs: int,
        outputs: int,
        config: TransformerConfig,
        **kind: bool,
    ) -> nn.Module:
        linear = self._linear_class(column, names)(
            inputs,
            outputs,
            config=config,
            init_method=config.init_method,
            bias=False,
            skip_bias_add=False,
            is_expert=False,
            tp_group=self.tp_group,
            **kind,
        )
        self.adopt(linear.weight, *names)
        return linear

    def project(self, linear: nn.Module, x: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
        """The result of a linear that `column` made, in parts of these widths."""
        if isinstance(linear, Fp8ColumnLinear):
            return linear(x, widths)[0]
        if not self.kernels.fuses("convolution"):
            return linear(x)[0].split(list(widths), -1)
        whole, _ = linear(x, pad_rows=True) if isinstance(linear, ColumnLinear) else linear(x)
        return split_projection(whole, widths)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        documents: Documents,
        head_dim: int | None = None,
        copies: int = 1,
    ) -> tuple[Tensor, ...]:
        """The three parts of a convolution (q, k and v, or x, B and C), for this rank's heads.

        `head_dim` and `copies` are those of `Kernels.conv_split`, and apply only under the `convolution` fusion.
        """
        widths = [self.local_shape(spec)[0] for _, spec in self.parts[weight]]
        own = tuple(width // self.head_ranks for width in widths)
        x, weight = self.to_heads(x, documents, widths), self.for_own_heads(weight)
        bias = None if bias is None else self.for_own_heads(bias)
        if self.kernels.fuses("convolution"):
            return self.kernels.conv_split(x, weight, bias, own, head_dim, copies, documents)
        return self.kernels.causal_conv(x, weight, bias, documents).split(list(own), -1)

    def whole_latent(self, x: Tensor) -> Tensor:
        """All channels of a latent that `column` computed in shares."""
        return x if self.tp_group.size() == 1 else gather_from_tensor_model_parallel_region(x, self.tp_group)

    def shared_by_heads(self, x: Tensor) -> Tensor:
        """Marks a value that every rank applies to its own heads, so that its gradient is summed over the ranks."""
        return x if self.tp_group.size() == 1 else copy_to_tensor_model_parallel_region(x, self.tp_group)

    def norm_across_ranks(self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
        """One norm over the channels of all tensor-parallel ranks. With a bias it is a LayerNorm."""
        ranks, dtype = self.tp_group.size(), x.dtype
        if ranks == 1:
            return normalise(self.kernels, x, weight, bias, eps)
        channels = x.shape[-1] * ranks

        def mean(own_sum: Tensor) -> Tensor:
            total = reduce_from_tensor_model_parallel_region(own_sum.clone(), self.tp_group)
            return self.shared_by_heads(total) / channels

        if bias is not None:
            x = x - mean(x.sum(-1, keepdim=True, dtype=torch.float32))
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
        scaled = x * (mean(squares) + eps).rsqrt() * weight
        return (scaled if bias is None else scaled + bias).to(dtype)

    def to_heads(self, x: Tensor, documents: Documents, widths: Sequence[int] | None = None) -> Tensor:
        """[own tokens, 1, channels] to [rows, length, own channels], by context parallelism's Ulysses all-to-all.

        `widths` are those of the parts joined in x. Each part is divided among the ranks on its own.
        """
        cp = self.head_ranks
        if cp > 1:
            parts = x.flatten(1).split(list(widths or [x.shape[-1]]), -1)
            by_rank = torch.cat([part.unflatten(-1, (cp, -1)).transpose(0, 1) for part in parts], -1)
            x = all_to_all(self.cp_group, by_rank)
        return reshaped(x, documents.rows, documents.length, -1)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The inverse of `to_heads`: [rows, length, ...] to [own tokens, 1, channels]."""
        cp = self.head_ranks
        tokens = x.shape[0] * x.shape[1] // cp
        if cp > 1:
            x = all_to_all(self.cp_group, x.reshape(cp, tokens, -1)).transpose(0, 1)
        return x.reshape(tokens, 1, -1)

    def for_own_heads(self, parameter: Tensor) -> Tensor:
        """The rows of a per-channel or per-head parameter that belong to the channels `to_heads` returned."""
        cp = self.cp_group
        if self.head_ranks == 1:
            return parameter
        widths = [self.local_shape(spec)[0] for _, spec in self.parts[parameter]]
        return torch.cat([part.chunk(cp.size())[cp.rank()] for part in parameter.split(widths)])

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[Any] = (), metadata: dict | None = None
    ) -> dict[str, ShardedTensorFactory]:
        state = self.state_dict(keep_vars=True)
        return {prefix + k: self._factory(prefix, k, v) for k, v in state.items() if not k.endswith("_extra_state")}

    def _factory(self, prefix: str, local_name: str, tensor: Tensor) -> ShardedTensorFactory:
        if tensor not in self.parts:
            raise TypeError(f"{type(self).__name__}.{local_name} was not made by parameter(), column() or row().")
        parts, tp, groups = self.parts[tensor], self.tp_group, self.context.groups

        def build(key: str, data: Tensor, replica_id: Any, flattened_range: slice | None) -> list[ShardedTensor]:
            shapes = [self.local_shape(spec) for _, spec in parts]
            views = data.detach().view(-1).split([math.prod(shape) for shape in shapes])
            return [
                ShardedTensor.from_rank_offsets(
                    key.removesuffix(local_name) + name,
                    view.view(shape),
                    *([] if spec.split is None else [(spec.split, tp.rank(), tp.size())]),
                    replica_id=replica_id,
                )
                for (name, spec), shape, view in zip(parts, shapes, views, strict=True)
            ]

        def merge(loaded: list[Tensor]) -> Tensor:
            return torch.cat([part.flatten() for part in loaded]).view(tensor.shape)

        spec = parts[0][1]
        if spec.experts:
            replica = (0, 0, groups.expt_dp.rank())
        else:
            replica = (0, tp.rank() if spec.split is None else 0, groups.dp_cp.rank())
        return ShardedTensorFactory(prefix + local_name, tensor, build, merge, replica)
