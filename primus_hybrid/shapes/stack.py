"""The whole model as a sum of its layers."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.errors import UserError
from primus_hybrid.shapes.attention import AttentionShape
from primus_hybrid.shapes.base import LayerShape, Role, TensorSpec, norm_specs, rows_spec
from primus_hybrid.shapes.feed_forward import MoEShape

_KNOWN: dict[str, "ModelShape"] = {}
"""A search over layouts asks for the same model's shape thousands of times."""


def padded_vocab_size(vocab_size: int, tp: int) -> int:
    """Rows of the embedding in memory. Checkpoints, exports and the softmax never see the padding."""
    multiple = 128 * tp
    return -(-vocab_size // multiple) * multiple


@dataclass(frozen=True)
class ModelShape:
    hidden: int
    vocab_size: int
    tied: bool
    layers: tuple[LayerShape, ...]
    mtp_blocks: tuple[tuple[LayerShape, ...], ...]
    fp32_norms: bool = False
    layer_norms: bool = False
    positions: int | None = None
    """Rows of the table of learned positions, if there is one."""

    @classmethod
    def from_model(cls, model: ModelConfig) -> "ModelShape":
        settings = repr(vars(model))
        if settings not in _KNOWN:
            _KNOWN[settings] = cls._build(model)
        return _KNOWN[settings]

    @classmethod
    def _build(cls, model: ModelConfig) -> Self:
        # These differ from layer to layer, so they are told which of their kind they are.
        numbered = {"E": MoEShape.from_model, "*": AttentionShape.from_model}
        counts = {symbol: itertools.count() for symbol in numbered}

        def shapes(symbols: str) -> tuple[LayerShape, ...]:
            return tuple(
                numbered[symbol](model, next(counts[symbol]))
                if symbol in numbered
                else KINDS[symbol].shape_class.from_model(model)
                for symbol in symbols
            )

        pattern = model.pattern
        if model.num_learned_positions and pattern.mtp_depth:
            raise UserError(
                "Megatron-Core's multi-token prediction takes no learned positions. Give num_learned_positions=null, "
                "or leave the blocks after / out of hybrid_layer_pattern."
            )
        layers = shapes(pattern.trunk)
        blocks = tuple(shapes(pattern.mtp) for _ in range(pattern.mtp_depth))
        tied = not model.untie_embeddings_and_output_weights
        return cls(
            model.hidden_size,
            model.vocab_size,
            tied,
            layers,
            blocks,
            model.layernorm_zero_centered_gamma,
            model.has_layer_norms,
            model.num_learned_positions,
        )

    def check_length(self, tokens: int, what: str, remedy: str) -> None:
        """Refuses a text that goes beyond the learned positions."""
        if self.positions and tokens > self.positions:
            raise UserError(
                f"{what} needs {tokens} positions, but the model has num_learned_positions={self.positions}. {remedy}"
            )

    def check_seq_length(self, length: int) -> None:
        self.check_length(length, f"seq_length={length}", f"Give a seq_length of at most {self.positions}.")

    @property
    def all_layers(self) -> tuple[LayerShape, ...]:
        return (*self.layers, *itertools.chain(*self.mtp_blocks))

    def specs(self) -> dict[str, TensorSpec]:
        """Every tensor by its checkpoint name, a layer's experts as one entry."""
        return self._specs

    def _norm(self, name: str, role: Role = "input") -> dict[str, TensorSpec]:
        return norm_specs(name, self.hidden, self.layer_norms, fp32=self.fp32_norms, role=role)

    def _final_norm(self, prefix: str) -> dict[str, TensorSpec]:
        """Under muP its scale takes the factor on the logits, which a tied head could not."""
        return self._norm(prefix + "final_norm", role="output")

    def sublayer_norm(self, layer: LayerShape) -> dict[str, TensorSpec]:
        """The tensors that a sublayer has beside those of its layer."""
        return self._norm("norm") if layer.has_stream_norm() else {}

    def input_tables(self) -> dict[str, TensorSpec]:
        """The tensors from which the residual stream begins."""
        tables = {"embedding": rows_spec(self.vocab_size, self.hidden, role="input")}
        if self.positions:
            tables["position_embedding"] = rows_spec(self.positions, self.hidden, split=None, role="input")
        return tables

    @cached_property
    def _specs(self) -> dict[str, TensorSpec]:
        def stack(prefix: str, layers: tuple[LayerShape, ...]) -> dict[str, TensorSpec]:
            return {
                f"{prefix}layers.{index}.{name}": spec
                for index, layer in enumerate(layers)
                for name, spec in (self.sublayer_norm(layer) | layer.specs).items()
            }

        specs = self.input_tables() | stack("", self.layers) | self._final_norm("")
        if not self.tied:
            specs["output"] = specs["embedding"]
        for depth, block in enumerate(self.mtp_blocks):
            prefix = f"mtp.{depth}."
            for name in ("enorm", "hnorm"):
                specs |= self._norm(prefix + name)
            specs |= self._final_norm(prefix)
            specs |= {prefix + "eh_proj": TensorSpec((self.hidden, 2 * self.hidden)), **stack(prefix, block)}
        return specs

    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor by its checkpoint name, each expert on its own."""
        return {
            name.format(expert): spec for name, spec in self._specs.items() for expert in range(max(spec.experts, 1))
        }

    def parameters(self) -> int:
        return sum(spec.size for spec in self._specs.values() if spec.trained)

    def active_parameters(self) -> int:
        idle = sum(layer.idle_parameters for layer in self.all_layers if isinstance(layer, MoEShape))
        return self.parameters() - idle

    def head_flops(self, seq_length: int) -> float:
        """FLOPs a token after the trunk: the output head, and every MTP block with its own use of that head."""
        head = 6 * self.vocab_size * self.hidden
        return head + sum(
            head + 12 * self.hidden**2 + sum(layer.flops(seq_length) for layer in block) for block in self.mtp_blocks
        )

    def flops_per_token(self, seq_length: int) -> float:
        return sum(layer.flops(seq_length) for layer in self.layers) + self.head_flops(seq_length)
