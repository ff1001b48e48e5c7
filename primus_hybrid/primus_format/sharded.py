"""The tensors and objects of `torch.distributed.checkpoint`, which the formats `torch_dist` and `fsdp_dtensor` use."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_hybrid.errors import UserError
from primus_hybrid.primus_format.archive import Block, load_archive, load_pickle, reading
from primus_hybrid.primus_format.tensors import Chunk, StoredTensor
from primus_hybrid.run.checkpoints import DamagedCheckpoint

PARTS = (
    ".query",
    ".key",
    ".value",
    ".f_a",
    ".g_a",
    ".z",
    ".x",
    ".B",
    ".C",
    ".dt",
    ".beta",
    ".alpha",
    ".pad",
    "_w",
    "_v",
)
"""A fused tensor is saved in parts with these endings. Those of any one layer have this order in its rows."""
_PART = re.compile(rf"(.*\.(?:weight|bias))({'|'.join(map(re.escape, PARTS))})")


@dataclass(frozen=True)
class Sharded:
    tensors: dict[str, StoredTensor]
    objects: dict[str, Callable[[], Any]]


def _loader(folder: Path, place: dict[str, Any], sizes: dict[str, int]) -> Callable[[], Any]:
    name, start, length = place["relative_path"], place["offset"], place["length"]
    if name not in sizes:
        if Path(name).name != name or name == "..":
            raise UserError(f"{folder / '.metadata'} names the file {name!r}, which is outside its folder.")
        sizes[name] = (folder / name).stat().st_size
    if start + length > sizes[name]:
        raise DamagedCheckpoint(f"{folder / name} is cut short. Copy it again, or name an earlier iteration.")
    return functools.cache(lambda: load_archive(folder / name, start, length))


def _chunk(name: str, chunk: dict[str, Any], load: Callable[[], Any]) -> Chunk:
    def open_block() -> Block:
        if not isinstance(load(), Block):
            raise DamagedCheckpoint(f"The checkpoint holds no tensor where .metadata has {name}.")
        return load()

    return Chunk(tuple(map(int, chunk["offsets"])), tuple(map(int, chunk["sizes"])), open_block)


def read_sharded(folder: Path) -> Sharded:
    """Reads the index, and checks that each file is there at its length."""
    path, tensors, objects = folder / ".metadata", {}, {}
    with reading(path):
        metadata, sizes = load_pickle(path).state, dict[str, int]()
        loaders = {
            (index.state["fqn"], index.state.get("offset")): _loader(folder, place.state, sizes)
            for index, place in metadata["storage_data"].items()
        }
        for name, entry in metadata["state_dict_metadata"].items():
            if not entry.state:
                objects[name] = loaders[name, None]
                continue
            chunks = tuple(_chunk(name, it.state, loaders[name, it.state["offsets"]]) for it in entry.state["chunks"])
            dtype = entry.state["properties"].state[0]
            tensors[name] = StoredTensor(name, tuple(map(int, entry.state["size"])), dtype, chunks)
    return Sharded(tensors, objects)


def fused(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """With the parts of each fused tensor joined."""
    whole, parts = {}, defaultdict(list)
    for name, tensor in tensors.items():
        match = _PART.fullmatch(name)
        if match and match[1] not in tensors:
            parts[match[1]].append((PARTS.index(match[2]), tensor))
        else:
            whole[name] = tensor
    for name, own in parts.items():
        whole[name] = StoredTensor.joined(name, [tensor for _, tensor in sorted(own, key=lambda part: part[0])])
    return whole
