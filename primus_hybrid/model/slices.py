"""Which part of which named tensor each parameter of this rank holds, read from Megatron's sharded state dicts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from primus_hybrid.checkpoint.region import Region
from primus_hybrid.shapes import TensorSpec

_RENAMES = (
    (r"^decoder\.|\.weight$|\.word_embeddings|\.mtp_model_layer", ""),
    (r"^embedding\.position_embeddings", "position_embedding"),
    (r"norm\.bias$", "norm_bias"),
    (r"^output_layer", "output"),
    (r"^mtp\.layers", "mtp"),
    (r"final_layernorm", "final_norm"),
)


@dataclass(frozen=True)
class ParamSlice:
    """`region` of the tensor `name` lies in `param`, from `start` in its flattened values."""

    name: str
    region: Region
    param: Tensor
    start: int
    first_in_replica: bool
    """No earlier stage or tensor-parallel rank holds the same values."""
    first_replica: bool
    """No earlier data-parallel rank does."""

    @property
    def stop(self) -> int:
        return self.start + self.region.size

    def view(self, like_param: Tensor) -> Tensor:
        """This slice of the param, or of a tensor laid out as the param is, such as its gradient."""
        return like_param.detach().view(-1)[self.start : self.stop].view(self.region.shape)


def find_slices(chunk: nn.Module, specs: dict[str, TensorSpec], replicas: ProcessGroup) -> Iterator[ParamSlice]:
    for entry in chunk.sharded_state_dict(metadata={"dp_cp_group": replicas}).values():  # type: ignore[operator]
        if not isinstance(entry, ShardedTensor | ShardedTensorFactory):
            continue
        start = 0
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            name = shard.key
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            # Rows that only pad the vocabulary belong to no tensor.
            rows = max(min(shard.local_shape[0], specs[name].shape[0] - shard.global_offset[0]), 0)
            region = Region(tuple(shard.global_offset), (rows, *shard.local_shape[1:]))
            if rows:
                yield ParamSlice(
                    name, region, entry.data, start, not any(shard.replica_id[:2]), not shard.replica_id[2]
                )
            start += shard.data.numel()
