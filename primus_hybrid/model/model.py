"""The model as one rank holds it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.models.hybrid.hybrid_block import HybridStack
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel import VocabParallelEmbedding
from torch import Tensor, nn

from primus_hybrid.checkpoint import Checkpoint
from primus_hybrid.compat.cpu import passing_for_cuda
from primus_hybrid.compat.megatron import Router, await_weights, drop_unused_head, recompute_after_frozen_embedding
from primus_hybrid.config import Config
from primus_hybrid.config.kinds import kind_of
from primus_hybrid.layers.base import LayerContext
from primus_hybrid.layers.linear import Embedding
from primus_hybrid.layers.sublayer import Sublayer
from primus_hybrid.model.batch import MicroBatch, micro_batch
from primus_hybrid.model.head import Head
from primus_hybrid.model.init import initial_tensor
from primus_hybrid.model.runtime import Runtime
from primus_hybrid.model.slices import ParamSlice, find_slices
from primus_hybrid.model.specs import megatron_pattern, stack_spec, transformer_config
from primus_hybrid.planning.layout import passes_state, recomputed_layers, virtual_stages
from primus_hybrid.shapes import ModelShape, padded_vocab_size

Values = Callable[[ParamSlice], Tensor]
"""Gives a slice's fp32 values."""


def _tables(chunk: HybridModel) -> Iterator[tuple[str, Tensor]]:
    if hasattr(chunk, "embedding"):
        yield "embedding", chunk.embedding.word_embeddings.weight
    if chunk.post_process and (weight := chunk.output_layer.weight) is not None:
        yield "embedding" if chunk.share_embeddings_and_output_weights else "output", weight


class ParallelModel:
    """`chunks` are this rank's pipeline stages, each a Megatron-Core `HybridModel`. Weights start out unset."""

    def __init__(self, config: Config, runtime: Runtime, device: torch.device | None = None) -> None:
        self.config, self.runtime = config, runtime
        self.shape = ModelShape.from_model(config.model)
        self.specs = self.shape.tensors()
        self.megatron = transformer_config(config, transformer_engine=runtime.transformer_engine is not None)
        groups, count = runtime.groups, virtual_stages(config)
        context = LayerContext(
            config.model,
            self.megatron,
            groups,
            runtime.kernels,
            runtime.transformer_engine,
            passes_state=passes_state(config),
        )
        spec = stack_spec(context, self.shape)
        with device or runtime.device, passing_for_cuda(runtime.device):
            self.chunks = [
                HybridModel(
                    self.megatron,
                    spec,
                    padded_vocab_size(self.shape.vocab_size, groups.tp.size()),
                    self.shape.positions or config.training.seq_length,
                    hybrid_layer_pattern=megatron_pattern(config),
                    pre_process=groups.pp.rank() == 0 and index == 0,
                    post_process=groups.pp.rank() == groups.pp.size() - 1 and index == count - 1,
                    share_embeddings_and_output_weights=self.shape.tied,
                    position_embedding_type="learned_absolute" if self.shape.positions else "none",
                    pg_collection=groups,
                    vp_stage=index if count > 1 else None,
                )
                for index in range(count)
            ]
        for chunk in self.chunks:
            drop_unused_head(chunk)
            if chunk.pre_process and self.shape.positions:  # Megatron makes this table in fp32.
                chunk.embedding.position_embeddings.to(self.megatron.params_dtype)
            if chunk.pre_process and self.megatron.recompute_granularity:
                recompute_after_frozen_embedding(chunk)
        recomputed = recomputed_layers(config)
        for module in self.modules():
            if isinstance(module, VocabParallelEmbedding):
                Embedding.take_over(module, runtime.kernels, config.model.embedding_multiplier)
            if isinstance(module, HybridStack) and not self.megatron.recompute_granularity:
                self._link(module.layers, recomputed)

    @staticmethod
    def _link(sublayers: Sequence[Sublayer], recomputed: list[bool]) -> None:
        """For a stack that Megatron does not recompute whole. A sublayer that is recomputed stands alone."""
        for sublayer in sublayers:
            sublayer.recomputed = recomputed[sublayer.place]
        for sublayer, following in pairwise(sublayers):
            if not (sublayer.recomputed or following.recomputed):
                sublayer.precede(following)

    @cached_property
    def param_slices(self) -> list[ParamSlice]:
        return [part for chunk in self.chunks for part in find_slices(chunk, self.specs, self.runtime.groups.dp_cp)]

    @cached_property
    def routers(self) -> list[Router]:
        return [module for module in self.modules() if isinstance(module, Router)]

    def modules(self) -> list[nn.Module]:
        return [module for chunk in self.chunks for module in chunk.modules()]

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for chunk in self.chunks for parameter in chunk.parameters()]

    @property
    def uncacheable_layers(self) -> list[str]:
        """The names of their classes, on whichever pipeline stage they are."""
        classes = {kind_of(shape).layer_class for shape in self.shape.layers}
        return sorted(it.__name__ for it in classes if not it.cacheable)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Within it, every micro-batch goes on from a cache."""
        with contextlib.ExitStack() as stack:
            for module in self.modules():
                if isinstance(module, Sublayer):
                    stack.enter_context(module.layer.decoding())
            yield

    def freeze(self, names: frozenset[str]) -> None:
        """A parameter that also holds other tensors keeps its gradient, and the optimizer passes over these."""
        moving = {part.param for part in self.param_slices if part.name not in names}
        # A rank's share of the vocabulary may be all padding, which is in no slice.
        tables = {weight: name for chunk in self.chunks for name, weight in _tables(chunk)}
        still = {part.param for part in self.param_slices} - moving | {it for it in tables if tables[it] in names}
        for param in still:
            param.requires_grad_(False)
        for router in self.routers:
            # A callback may have frozen the router, which would choose other experts if its bias moved.
            router.frozen_expert_bias |= router.expert_bias in still or not router.weight.requires_grad

    def initial_values(self, part: ParamSlice) -> Tensor:
        return initial_tensor(part.name, self.specs[part.name], self.config)[part.region.slices]

    @staticmethod
    def values_in(checkpoint: Checkpoint) -> Values:
        return lambda part: checkpoint.read(part.name, region=part.region)

    def fill(self, values: Values, also: Callable[[ParamSlice, Tensor], None] | None = None) -> None:
        """Sets every weight. `also` sees each slice's fp32 values, before they are rounded to the weight's type."""
        for parameter in self.parameters():
            parameter.detach().zero_()  # The vocabulary's padding is in no slice.

        def fill_one(part: ParamSlice) -> None:
            tensor = values(part)
            part.view(part.param).copy_(tensor)
            if also:
                also(part, tensor)

        self.for_each_slice(fill_one)

    def for_each_slice(self, work: Callable[[ParamSlice], None]) -> None:
        def choose_device() -> None:
            """A new thread would otherwise open a context on the first GPU."""
            if self.runtime.device.type == "cuda":
                torch.cuda.set_device(self.runtime.device)

        with ThreadPoolExecutor(4, initializer=choose_device) as pool:
            list(pool.map(work, self.param_slices))

    def whole_tensors(self, of: Callable[[Tensor], Tensor | None] = lambda param: param) -> dict[str, Tensor]:
        """The weights, or `of` each such as its gradient, gathered whole on every rank. For small models."""
        own = [
            (part.name, part.region, part.view(tensor).float().cpu().clone())
            for part in self.param_slices
            if part.first_in_replica and part.first_replica and (tensor := of(part.param)) is not None
        ]
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, own)
        whole: dict[str, Tensor] = {}
        for name, region, values in (entry for entries in gathered for entry in entries):
            whole.setdefault(name, torch.full(self.specs[name].shape, torch.nan))[region.slices] = values
        return whole

    def positions(self, batch: MicroBatch) -> Tensor:
        """[1, T] for the embedding. Where none are learned, the tokens stand in for what Megatron asks for."""
        if not self.shape.positions:
            return batch.tokens
        documents = batch.packed.documents
        assert documents
        shares = documents.positions.view(-1, 1, batch.tokens.numel())
        # In decoding, each context-parallel rank has whole rows of its own.
        return shares[self.runtime.groups.cp.rank() if len(shares) > 1 else 0]

    def run_stage(self, chunk: nn.Module, batch: MicroBatch, finish: Callable[[Head], Any], mtp: bool = True) -> Any:
        """The last stage gives what `finish` makes of its head, and every other stage the residual stream."""

        def process(hidden_states: Tensor, output_layer: nn.Module, output_weight: Tensor | None, **_: Any) -> Any:
            last, states = self.chunks[-1], (hidden_states,)
            await_weights(last.embedding.word_embeddings if last.mtp_process and self.shape.tied else output_layer)
            weight: Any = output_layer.weight if output_weight is None else output_weight
            if mtp and last.mtp_process:
                tokens, packed = batch.tokens, batch.packed
                joined = last.mtp(
                    tokens, tokens, hidden_states, None, packed_seq_params=packed, embedding=last.embedding
                )
                states += joined.chunk(1 + len(self.shape.mtp_blocks))[1:]
            return finish(Head(states, weight, self.config, self.runtime))

        return chunk(
            batch.tokens,
            self.positions(batch),
            None,
            packed_seq_params=batch.packed,
            compute_mtp_loss=False,
            output_processor=process,
        )

    def losses(self, chunk: nn.Module, batch: MicroBatch, mtp: bool = True) -> Any:
        """Runs one stage. The last gives each head's summed loss [heads] and the main head's losses [T]."""

        def sums(head: Head) -> tuple[Tensor, Tensor]:
            results = [head.cross_entropy(batch.labels[d], batch.weights[d], d) for d in range(head.depths)]
            return torch.stack([total for total, _ in results]), results[0][1]

        return self.run_stage(chunk, batch, sums, mtp)

    def logits(self, tokens: Tensor, starts: Tensor | None = None) -> Tensor:
        """[rows, length, vocabulary] for tokens [rows, length], on one rank. `starts` marks documents' first tokens."""
        if dist.get_world_size() > 1:
            raise RuntimeError("logits() needs the whole model on one rank.")
        marks = np.zeros(tokens.shape, bool) if starts is None else starts.cpu().numpy()
        samples = (np.pad(array, ((0, 0), (0, 1))) for array in (tokens.cpu().numpy(), marks))
        batch = micro_batch(next(samples), next(samples), self.config, self.runtime)
        return self.run_stage(self.chunks[0], batch, Head.logits, mtp=False).unflatten(0, tuple(tokens.shape))
