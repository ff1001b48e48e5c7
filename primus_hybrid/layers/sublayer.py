"""One entry of the pattern as Megatron-Core's `HybridStack` sees it: a norm, a layer and a residual connection."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.activation_policy.recompute.checkpointing import precision_aware_checkpoint
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from primus_hybrid.config.kinds import kind_of
from primus_hybrid.kernels import Documents
from primus_hybrid.kernels.fp8 import version_of
from primus_hybrid.layers.base import LayerContext
from primus_hybrid.layers.norms import Norm
from primus_hybrid.shapes import AttentionShape, MLPShape, ModelShape, MoEShape


@dataclasses.dataclass
class PackedDocuments(PackedSeqParams):
    """Carries the document boundaries through Megatron-Core to every layer."""

    documents: Documents | None = None

    @classmethod
    def of(cls, documents: Documents) -> "PackedDocuments":
        offsets, longest = documents.offsets, documents.longest
        return cls("thd", offsets, offsets, max_seqlen_q=longest, max_seqlen_kv=longest, documents=documents)


class StreamNorm:
    """Makes a norm of the residual stream. It is a class because Megatron's specs construct nothing else."""

    def __new__(cls, context: LayerContext, config: TransformerConfig, hidden_size: int, eps: float) -> Any:
        fp32, bias = context.model.layernorm_zero_centered_gamma, context.model.has_layer_norms
        if context.transformer_engine is None or fp32 or bias:
            return Norm(context.kernels, config, hidden_size, eps, fp32, bias)
        return context.transformer_engine.layer_norm(rms_norm=True)(config=config, hidden_size=hidden_size, eps=eps)


class Sublayer(MegatronModule):
    def __init__(
        self,
        config: TransformerConfig,
        context: LayerContext,
        shape: ModelShape,
        layer_number: int,
        is_mtp_layer: bool = False,
        name: str = "",
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.layer_number, self.tp_group = layer_number, context.groups.tp
        # MTP blocks differ only in their MoE layers' limits, and Megatron names those layers mtp.layers.DEPTH...
        depth = int(name.split(".")[2]) if is_mtp_layer and name else 0
        *before, own = (shape.mtp_blocks[depth] if is_mtp_layer else shape.layers)[:layer_number]
        mixer = before[-1] if before and isinstance(own, MLPShape | MoEShape) else own
        self.post_norm = context.model.post_norm_attention_blocks and isinstance(mixer, AttentionShape)
        self.pre_norm = own.has_stream_norm() and not self.post_norm
        self.multiplier = context.model.residual_multiplier
        self.label = (f"mtp.{depth}." if is_mtp_layer else "") + f"layers.{layer_number - 1}"
        """How the names of its tensors begin."""
        self.place = layer_number - 1 + (len(shape.layers) + depth * len(shape.mtp_blocks[0]) if is_mtp_layer else 0)
        """Its index in the shape's `all_layers`."""
        self.recomputed = False
        self.norm: Any = None
        if self.pre_norm or self.post_norm:
            self.norm = StreamNorm(context, config, config.hidden_size, config.layernorm_epsilon)
        self.layer = kind_of(own).layer_class(
            own, dataclasses.replace(context, layer_number=layer_number, in_mtp=is_mtp_layer)
        )
        has_our_rms_norm = context.transformer_engine is None and not shape.layer_norms
        self.fused = has_our_rms_norm and context.kernels.fuses("residual")
        self._next_norm: list[nn.Module] = []
        """Empty or one norm. A list keeps torch from taking it for a part of this module."""

    def precede(self, following: "Sublayer") -> None:
        """Lets the next sublayer's norm make this one's residual sum."""
        self._next_norm = [following.norm] if following.pre_norm else []

    def _update(self, x: Tensor, documents: Documents | None) -> Tensor:
        update = self.norm(self.layer(x, documents)) if self.post_norm else self.layer(x, documents)
        return update if self.multiplier == 1 else update * self.multiplier

    def update(self, hidden_states: Tensor, documents: Documents | None) -> Tensor:
        """What it adds to this stream."""
        return self._update(self.norm(hidden_states) if self.pre_norm else hidden_states, documents)

    def forward(self, hidden_states: Tensor, packed_seq_params: PackedDocuments, **_: Any) -> Tensor:
        step = partial(self._step, documents=packed_seq_params.documents)
        if self.recomputed and torch.is_grad_enabled() and self._has_backward(hidden_states):
            # After frozen weights the stream has no gradient, and the checkpoint would then give this layer none.
            stream = hidden_states if hidden_states.requires_grad else hidden_states.detach().requires_grad_()
            return precision_aware_checkpoint(step, self.config, self.tp_group, stream)
        return step(hidden_states)

    def _has_backward(self, hidden_states: Tensor) -> bool:
        return hidden_states.requires_grad or any(weight.requires_grad for weight in self.parameters())

    def _step(self, hidden_states: Tensor, documents: Documents | None) -> Tensor:
        if not self.fused:
            return hidden_states + self.update(hidden_states, documents)
        # Megatron passes one tensor from sublayer to sublayer, so its norm rides on it. A hook may have changed it.
        normed, version = vars(hidden_states).pop("normed", (None, None))
        if not self.pre_norm:
            normed = hidden_states
        elif version != version_of(hidden_states):
            normed, hidden_states = self.norm(hidden_states, with_sum=True)
        update = self._update(normed, documents)
        if not self._next_norm:
            return hidden_states + update
        normed, hidden_states = self._next_norm[0](hidden_states, update, with_sum=True)
        vars(hidden_states)["normed"] = normed, version_of(hidden_states)
        return hidden_states

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[Any] = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        inner = {name: value for name, value in state.items() if name.startswith(f"{prefix}layer.")}
        replace_prefix_for_sharding(inner, f"{prefix}layer.", prefix)
        return state
