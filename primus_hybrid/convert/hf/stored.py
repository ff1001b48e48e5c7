"""The tensors of a model's folder, found as transformers finds them and read one at a time."""

import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from primus_hybrid.convert.hf.dialects import read_json
from primus_hybrid.convert.hf.names import plain_spelling
from primus_hybrid.errors import UserError

WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
"""The first of these that a folder has is its model."""
_FLOATS = {"F16", "BF16", "F32", "F64", *map(str, (torch.float16, torch.bfloat16, torch.float32, torch.float64))}

Entry = tuple[str, tuple[int, ...], str, Callable[[], Tensor]]
"""A tensor's name, shape and type, and what reads it."""


def shards_of(file: Path) -> list[str]:
    """The files that an index lists, or the file itself."""
    if file.suffix != ".json":
        return [file.name]
    weight_map = read_json(file).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{file} has no weight_map. Copy it again.")
    return sorted(set(map(str, weight_map.values())))


def _read_safetensor(path: Path, name: str) -> Tensor:
    # Opened for each tensor, so that mapped pages do not pile up in this process.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _entries(path: Path) -> Iterator[Entry]:
    if path.suffix == ".bin":
        for name, tensor in torch.load(path, "cpu", weights_only=True, mmap=True).items():
            yield name, tuple(tensor.shape), str(tensor.dtype), tensor.detach
        return
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            part = file.get_slice(name)
            yield name, tuple(part.get_shape()), part.get_dtype(), partial(_read_safetensor, path, name)


class StoredTensors:
    """Each is known by its plain spelling."""

    def __init__(self, folder: Path) -> None:
        if (folder / "adapter_config.json").exists():
            raise UserError(f"{folder} holds a PEFT adapter. Merge it with merge_and_unload, and save the result.")
        first = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), folder / WEIGHT_FILES[0])
        files = shards_of(first)
        self.unread_files = sorted({path.name for path in folder.glob("*.safetensors")} - set(files))
        self._folder, self._entries = folder, dict[str, Entry]()
        for path in (folder / name for name in files):
            if not path.is_file():
                raise UserError(f"{path} is missing. Import needs all weights, as save_pretrained writes them.")
            try:
                entries = list(_entries(path))
            except pickle.UnpicklingError as error:
                raise UserError(f"{path} holds more than tensors, and import runs no code.") from error
            except (SafetensorError, RuntimeError, OSError, AttributeError) as error:
                raise UserError(f"{path} is damaged or cut short ({error}). Copy it again.") from error
            for entry in entries:
                earlier = self._entries.setdefault(plain_spelling(entry[0]), entry)
                if earlier is not entry:
                    raise UserError(f"{folder} holds one tensor twice, as {earlier[0]} and as {entry[0]}.")
        self.shapes = {name: entry[1] for name, entry in self._entries.items()}

    def stored_name(self, name: str) -> str:
        return self._entries[name][0]

    def read(self, name: str) -> Tensor:
        """In the type in which it is stored."""
        stored_name, _, kind, read = self._entries[plain_spelling(name)]
        if kind not in _FLOATS:
            raise UserError(f"{self._folder}: {stored_name} has the type {kind}. Quantised weights cannot be imported.")
        return read()
