"""Data files, on a disk or in a bucket. A bucket's folders are listed once, so asking about a file costs no request."""

import errno
import fnmatch
import glob
import hashlib
import io
import os
import posixpath
import sys
from pathlib import Path

from primus_hybrid.bucket import FolderContent, Location, ObjectStat, is_url
from primus_hybrid.data.paths import expanded
from primus_hybrid.data.ranges import ObjectFile, at_once

type Place = Path | Location

STREAM_BYTES = 2**22
"""So much is asked for at once of an object that is read from end to end."""
_listed: dict[Location, FolderContent] = {}


def place_of(name: str | Place) -> Place:
    if isinstance(name, Location):
        return name
    return Location.parse(str(name)) if is_url(name) else expanded(name)


def content_of(folder: Location) -> FolderContent:
    content = _listed.get(folder)
    if content is None:
        content = _listed[folder] = folder.children()
    return content


def forget_listings() -> None:
    """A listing follows the objects that this process writes, but no others, and no new folder."""
    _listed.clear()


def object_stat(file: Location) -> ObjectStat:
    if stat := content_of(file.parent).objects.get(file.name):
        return stat
    raise FileNotFoundError(errno.ENOENT, "No such object", str(file))


def is_file(place: Place) -> bool:
    return place.is_file() if isinstance(place, Path) else place.name in content_of(place.parent).objects


def is_folder(place: Place) -> bool:
    if isinstance(place, Path):
        return place.is_dir()
    return not place.key or place.name in content_of(place.parent).folders


def is_there(place: Place) -> bool:
    return place.exists() if isinstance(place, Path) else is_file(place) or is_folder(place)


def size_of(file: Place) -> int:
    return file.stat().st_size if isinstance(file, Path) else object_stat(file).size


def names_in(folder: Place) -> list[tuple[str, bool]]:
    """Sorted, and each with whether it is a folder."""
    if isinstance(folder, Path):
        with os.scandir(folder) as found:
            return sorted((item.name, item.is_dir()) for item in found)
    objects, folders = content_of(folder)
    return sorted([*((name, False) for name in objects), *((name, True) for name in folders)])


def folders_below(folders: list[Location]) -> list[Location]:
    """At any depth, without hidden ones. Those of one depth are listed at once."""
    contents = zip(folders, at_once(content_of, folders), strict=True)
    inner = [folder / name for folder, content in contents for name in content.folders if not name.startswith(".")]
    return inner + folders_below(inner) if inner else []


def _matching(folders: list[Location], pattern: str, with_objects: bool) -> list[Location]:
    found = []
    for folder, content in zip(folders, at_once(content_of, folders), strict=True):
        names = fnmatch.filter({*content.folders, *(content.objects if with_objects else ())}, pattern)
        found += [folder / name for name in names if pattern.startswith(".") or not name.startswith(".")]
    return found


def glob_in_bucket(pattern: Location) -> list[Location]:
    """By the rules of `glob.glob`."""
    parts = pattern.key.split("/")
    first = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    found = [Location(pattern.bucket, "/".join(parts[:first]))]
    for at, part in enumerate(parts[first:], start=first):
        is_last = at == len(parts) - 1
        if part == "**":
            found += folders_below(found)
            if is_last:
                found = list({*found, *_matching(found, "*", with_objects=True)})
        else:
            found = _matching(found, part, with_objects=is_last)
    return found


def absolute(place: str | Place) -> str:
    return str(place_of(place)) if is_url(str(place)) else os.path.abspath(str(place))


def canonical(place: str | Place) -> str:
    """The same for all names of a file."""
    return str(place_of(place)) if is_url(str(place)) else os.path.realpath(str(place))


def relative_name(place: Place, folder: Place) -> str:
    """The whole name, where no path leads from the folder to it."""
    if isinstance(place, Path) and isinstance(folder, Path):
        return os.path.relpath(place, folder)
    if isinstance(place, Location) and isinstance(folder, Location) and place.bucket == folder.bucket:
        return posixpath.relpath(f"/{place.key}", f"/{folder.key}")
    return absolute(place)


def from_relative_name(name: str, folder: Place) -> Place:
    if is_url(name) or os.path.isabs(name):
        return place_of(name)
    if isinstance(folder, Path):
        return Path(os.path.normpath(folder / name))
    return Location(folder.bucket, posixpath.normpath(f"/{folder.key}/{name}").lstrip("/"))


def open_binary(file: Place) -> io.BufferedReader:
    if isinstance(file, Path):
        return file.open("rb")
    return io.BufferedReader(ObjectFile(file, object_stat(file)), STREAM_BYTES)


def read_bytes(file: Place) -> bytes:
    if isinstance(file, Path):
        return file.read_bytes()
    object_stat(file)
    return file.read()[0]


def sha256_of(file: Place, size: int = sys.maxsize) -> str:
    """Of the file's first `size` bytes."""
    content = hashlib.sha256()
    with open_binary(file) as opened:
        while block := opened.read(min(2**20, size - opened.tell())):
            content.update(block)
    return content.hexdigest()


def move_into_place(draft: Path, file: Place) -> None:
    if isinstance(file, Path):
        draft.replace(file)
        return
    file.upload(draft)
    if content := _listed.get(file.parent):
        content.objects[file.name] = file.stat()


def remove(file: Place) -> None:
    """It may be gone already."""
    if isinstance(file, Path):
        file.unlink(missing_ok=True)
        return
    file.delete()
    if content := _listed.get(file.parent):
        content.objects.pop(file.name, None)
