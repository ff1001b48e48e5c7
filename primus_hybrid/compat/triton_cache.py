"""One cache of compiled kernels and tuning results for all ranks, which may share it over a network file system."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from primus_hybrid.errors import UserError


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Triton cannot write to its cache {knobs.cache.dir}: {error.strerror}. "
            "Make room there, or set TRITON_CACHE_DIR to another folder."
        ) from error


class SharedCache(FileCacheManager):
    """The first rank to write a file wins. Triton would replace it, and so break another node's read of it on NFS."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with _writing():
            super().__init__(*args, **kwargs)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path = self._make_path(filename)
        # A group lists paths, which are wrong once the cache has moved.
        replaces = filename.startswith("__grp__") or knobs.compilation.always_compile
        with _writing(), tempfile.TemporaryDirectory(dir=self.cache_dir) as folder:
            draft = os.path.join(folder, filename)
            with open(draft, "wb") as file:
                file.write(data if isinstance(data, bytes) else str(data).encode())
            try:
                (os.replace if replaces else os.link)(draft, path)
            except FileExistsError:
                pass
            except OSError:  # The file system has no hard links.
                os.replace(draft, path)
        return path

    def get_group(self, filename: str) -> dict[str, str] | None:
        """One that another rank is replacing counts as missing."""
        try:
            return super().get_group(filename)
        except (OSError, ValueError):
            return None


def share_between_ranks() -> None:
    """Leaves a manager that the user named in `TRITON_CACHE_MANAGER`."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = SharedCache
