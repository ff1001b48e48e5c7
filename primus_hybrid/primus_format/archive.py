"""What `torch.save` wrote, as plain values and the places of its tensors. No name in a pickle is ever imported."""

import contextlib
import io
import math
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from primus_hybrid.errors import UserError
from primus_hybrid.run.checkpoints import DamagedCheckpoint

NUMPY_TYPES = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2", "int64": "<i8"}
"""The types that can be read. numpy has no bf16, so its bits stand for it."""
_STORAGES = {"FloatStorage": "float32", "HalfStorage": "float16", "BFloat16Storage": "bfloat16", "LongStorage": "int64"}
_BLOCK_BYTES = 1 << 20


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """A pickle can hold anything in any place, so whatever goes wrong in here is the file's fault."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"The checkpoint lacks {error.filename}. Copy Primus's whole folder.") from None
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        raise DamagedCheckpoint(
            f"{path} is cut short, damaged or not in Megatron's format ({cause}). Copy it again, or name an earlier "
            "iteration."
        ) from None


class Inert:
    """Stands in for every class and function that is not on our list. It keeps what it is given, and does nothing."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return Inert()

    def extend(self, items: Any) -> None:
        pass


# These two are tuples, because a pickle can rewrite the attributes of any other object, such as a path.
class Storage(NamedTuple):
    path: Path
    start: int
    length: int
    dtype: str
    crc: int

    def verify(self) -> None:
        """Against the archive's checksum. torch can be told to write none."""
        crc = 0
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            file.seek(self.start)
            for done in range(0, self.length if self.crc else 0, _BLOCK_BYTES):
                crc = zlib.crc32(file.read(min(_BLOCK_BYTES, self.length - done)), crc)
            if crc != self.crc:
                raise ValueError(f"wrong checksum of the tensor at byte {self.start}")


class Block(NamedTuple):
    """One saved tensor. `offset` and `strides` count values."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def mapped(self) -> np.ndarray:
        """Its pages leave this process's memory when the array does."""
        storage = self.storage
        with reading(storage.path):
            dtype = np.dtype(NUMPY_TYPES[storage.dtype])
            reach = self.offset + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
            values = storage.length // dtype.itemsize
            if min(self.offset, 0, *self.strides) < 0 or reach >= values or math.prod(self.shape) > values:
                raise ValueError("a tensor reaches beyond its storage")
            buffer = np.memmap(storage.path, np.uint8, "r", storage.start, storage.length)
            strides = [step * dtype.itemsize for step in self.strides]
            return np.ndarray(self.shape, dtype, buffer, self.offset * dtype.itemsize, strides)


def _block(storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> Block:
    if not isinstance(storage, Storage):
        raise ValueError("a tensor has no storage")
    return Block(storage, int(offset), tuple(map(int, shape)), tuple(map(int, strides)))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], find_storage: Callable[[str, str], Storage] | None = None) -> None:
        super().__init__(file)
        self.find_storage = find_storage

    def find_class(self, module: str, name: str) -> Any:
        # The functions are made anew, so that a pickle which alters one alters nothing else.
        known = {
            "collections.OrderedDict": OrderedDict,
            "torch.Size": tuple,
            "torch._utils._rebuild_tensor_v2": lambda *args: _block(*args),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
        }
        if module == "torch" and (name in NUMPY_TYPES or name.endswith("Storage")):
            return _STORAGES.get(name, name)
        return known.get(f"{module}.{name}", Inert)

    def persistent_load(self, pid: Any) -> Storage:
        _, dtype, key, *_ = pid
        if not self.find_storage:
            raise ValueError("a tensor outside an archive")
        return self.find_storage(key, dtype)


class _Window(io.RawIOBase):
    """A range of a file's bytes, as a file."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self.file, self.start, self.length, self.position = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(offset + (0, self.position, self.length)[whence], 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        self.file.seek(self.start + self.position)
        data = self.file.read(max(min(len(buffer), self.length - self.position), 0))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def load_pickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return _Unpickler(file).load()


def load_archive(path: Path, start: int = 0, length: int | None = None) -> Any:
    """The object that was saved in this file, or in this range of it. Each tensor in it is a `Block`."""
    with reading(path), path.open("rb") as file:
        window = _Window(file, start, path.stat().st_size if length is None else length)
        with zipfile.ZipFile(window) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
                raise ValueError("it is compressed")

            def find_storage(key: str, dtype: str) -> Storage:
                entry = entries[f"data/{key}"]
                # The values follow the entry's header, which ends with the lengths of its name and its padding.
                window.seek(entry.header_offset)
                name_length, padding = struct.unpack("<26xHH", window.read(30))
                first = start + window.tell() + name_length + padding
                return Storage(path, first, entry.file_size, dtype, entry.CRC)

            return _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), find_storage).load()
