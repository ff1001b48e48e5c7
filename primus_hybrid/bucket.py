"""Objects in S3, Google Cloud Storage and Azure, through obstore, which takes its settings from the environment.

No message repeats a server's answer, because that may quote the credentials.
"""

import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from primus_hybrid.errors import RunError, TransientError, UserError

SCHEMES = ("s3", "gs", "az")
CHUNK_BYTES = 16 << 20
MOST_CHUNKS = 9000
"""S3 takes an object in at most 10,000 parts."""
CHUNKS_AT_ONCE = 8
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.S)
_first_user: int | None = None
"""The process that started obstore's threads. A fork of it lacks them, and would wait for ever."""


class Outage(TransientError):
    """The bucket does not answer."""


class Conflict(Exception):
    """Someone else has written the object meanwhile."""


class ObjectStat(NamedTuple):
    size: int
    e_tag: str


class FolderContent(NamedTuple):
    objects: dict[str, ObjectStat]
    folders: frozenset[str]


def is_url(text: str | Path) -> bool:
    return bool(_URL.fullmatch(str(text)))


def refuse_url(path: str | Path, name: str) -> None:
    """For a path that must be on a disk. `Path` has made one slash of a URL's two."""
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", str(path))
    if scheme and (is_url(path) or not os.path.exists(f"{scheme[1]}:")):
        raise UserError(f"{name} must be on a disk, and not at {scheme[1]}://. Give a local path.")


def refuse_credentials(text: str, name: str) -> None:
    """For text that may hold URLs, before any message can quote it."""
    if re.search(r"://([^/\s,]*[:@]|[^\s,]*\?[^\s,]*=)", text):
        raise UserError(f"{name}: a URL must not hold credentials or options. Put them in the environment.")


def was_used() -> bool:
    """If so, a child of this process that needs a bucket must not be a fork."""
    return _first_user is not None


@functools.cache
def _new_store(bucket: str) -> Any:
    from obstore.store import from_url

    # Plain HTTP is used only where the user's endpoint asks for it. Callers that can wait out an outage try again.
    retries: Any = {"max_retries": 4, "retry_timeout": datetime.timedelta(seconds=30)}
    return from_url(bucket, client_options={"allow_http": True}, retry_config=retries)


def _store(bucket: str) -> Any:
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise RunError(f"{bucket} cannot be reached from a fork of a process that has used a bucket. Spawn it instead.")
    return _new_store(bucket)


def _explained(error: Exception, place: "Location") -> Exception:
    answer = re.search(r"status code: (\d{3})", str(error))
    status = int(answer[1]) if answer else None
    code = re.search(r"<Code>(\w+)</Code>", str(error))
    said = f"HTTP {status}, {code[1]}" if code else f"HTTP {status}"
    if code and code[1] in ("NoSuchBucket", "ContainerNotFound"):
        return UserError(f"There is no bucket {place.bucket}. Make it, or check its name and the endpoint.")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(2, "No such object", str(place))
    if status in (409, 412):
        return Conflict(str(place))
    # S3 answers an upload that has stalled with status 400.
    may_pass = status in (408, 429) or (code and code[1] == "RequestTimeout")
    if status and 400 <= status < 500 and not may_pass:
        return UserError(f"{place} was refused ({said}). Check the credentials, their rights and the region.")
    if "redirect without LOCATION" in str(error):
        return UserError(f"{place.bucket} is in another region. Set AWS_REGION.")
    cause = said if status else "no answer from it, or from the source of its credentials"
    return Outage(f"Cannot reach {place.bucket}: {cause}. Check the endpoint, the credentials and the network.")


@dataclass(frozen=True, order=True)
class Location:
    """An object, or a folder of them. A missing object raises `FileNotFoundError`."""

    bucket: str
    """Such as `s3://lab`."""
    key: str

    @classmethod
    def parse(cls, url: str) -> "Location":
        match = _URL.fullmatch(url)
        if not match or match[1] not in SCHEMES:
            given = f"{match[1]}://" if match else "a local path"
            raise UserError(f"A bucket's URL begins with {', '.join(f'{it}://' for it in SCHEMES)}, and not {given}.")
        name, _, key = match[2].partition("/")
        # The URL is not shown, and a secret key may hold a slash.
        if re.search("[:@]", name) or re.search(r"\?.*=", match[2]):
            raise UserError(f"An {match[1]}:// URL must not hold credentials or options. Put them in the environment.")
        parts = [part for part in key.split("/") if part]
        if not re.fullmatch(r"[\w.-]+", name) or {".", ".."} & set(parts) or re.search(r"[\x00-\x1f]", key):
            raise UserError(f"{url!r} is not {match[1]}://BUCKET/PATH. Correct it.")
        return cls(f"{match[1]}://{name}", "/".join(parts))

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "Location":
        return Location(self.bucket, f"{self.key}/{name}".removeprefix("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Location":
        return Location(self.bucket, self.key.rpartition("/")[0])

    @contextlib.contextmanager
    def _request(self) -> Iterator[Any]:
        from obstore.exceptions import BaseError

        try:
            store = _store(self.bucket)
        except BaseError:
            raise UserError(f"The variables that say how to reach {self.bucket} are incomplete or wrong.") from None
        try:
            yield store
        except (BaseError, FileNotFoundError) as error:
            raise _explained(error, self) from None

    def list(self) -> dict[str, ObjectStat]:
        """All objects below this folder, by their paths from it."""
        with self._request() as store:
            found = store.list(self.key or None).collect()
        start = len(self.key) + 1 if self.key else 0
        return {entry["path"][start:]: ObjectStat(entry["size"], entry["e_tag"]) for entry in found}

    def children(self) -> FolderContent:
        """What lies directly in this folder, by name."""
        with self._request() as store:
            found = store.list_with_delimiter(self.key or None)
        start = len(self.key) + 1 if self.key else 0
        objects = {entry["path"][start:]: ObjectStat(entry["size"], entry["e_tag"]) for entry in found["objects"]}
        objects.pop("", None)  # Consoles mark a folder with an empty object.
        return FolderContent(objects, frozenset(path[start:] for path in found["common_prefixes"]))

    def stat(self) -> ObjectStat:
        with self._request() as store:
            entry = store.head(self.key)
        return ObjectStat(entry["size"], entry["e_tag"])

    def read(self) -> tuple[bytes, str]:
        """A small object and its ETag."""
        with self._request() as store:
            answer = store.get(self.key)
            e_tag = answer.meta["e_tag"]
            return bytes(answer.bytes()), e_tag

    def read_range(self, start: int, stop: int, e_tag: str) -> bytes:
        """Raises `Conflict` if the object no longer has that ETag."""
        with self._request() as store:
            return bytes(store.get(self.key, options={"range": (start, stop), "if_match": e_tag}).bytes())

    def write_if(self, content: bytes, e_tag: str | None) -> str:
        """Replaces the object that has this ETag, or with None makes a new one. Otherwise it raises `Conflict`."""
        with self._request() as store:
            return store.put(self.key, content, mode={"e_tag": e_tag} if e_tag else "create")["e_tag"]

    def write(self, content: bytes) -> None:
        with self._request() as store:
            store.put(self.key, content, chunk_size=CHUNK_BYTES)

    def upload(self, path: Path) -> None:
        with path.open("rb") as file, self._request() as store:
            size = max(CHUNK_BYTES, os.fstat(file.fileno()).st_size // MOST_CHUNKS)
            store.put(self.key, file, chunk_size=size, max_concurrency=CHUNKS_AT_ONCE)

    def download(self, path: Path, stat: ObjectStat) -> None:
        """The file appears only when it is whole."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
        try:
            with draft.open("wb") as file, ThreadPoolExecutor(CHUNKS_AT_ONCE) as pool:

                def copy(start: int) -> None:
                    chunk = memoryview(self.read_range(start, min(start + CHUNK_BYTES, stat.size), stat.e_tag))
                    while chunk:
                        written = os.pwrite(file.fileno(), chunk, start)
                        chunk, start = chunk[written:], start + written

                for _ in pool.map(copy, range(0, stat.size, CHUNK_BYTES)):
                    pass
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._request() as store:
            store.delete(self.key)
