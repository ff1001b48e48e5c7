#!/usr/bin/env python3
"""Runs a command with this bundle's packages in front of the machine's own, which stay as they are.

Start it with the Python that has torch. The command may be primus-cli, python, pytest, one of the project's tools
such as gpu_check, or any other program. The first call unpacks the wheels into the cache.
"""

# tools/bundle copies this file into each bundle as `run`. It must start on any Python 3, to refuse a wrong one.
from __future__ import annotations

import argparse
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

MANIFEST = "bundle.json"
FORMAT_VERSION = 1
OWN_BUILDS = ("torch", "triton")
"""These must match the machine's GPU and driver."""
NEEDED = (
    *("numpy", "packaging", "yaml", "psutil", "safetensors", "tokenizers"),
    *("filelock", "tqdm", "einops", "transformers", "pyarrow"),
)
OPTIONAL = {
    "tensorboard": "tensorboard=true",
    "wandb": "wandb_project",
    "matplotlib": "report",
    "jinja2": "report",
    "scipy": "a ladder's report",
}
"""Training goes on without these. Each is given with the setting or command that uses it."""
CACHES = {
    "PYTHONPYCACHEPREFIX": "bytecode",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",
    "MPLCONFIGDIR": "matplotlib",
    "XDG_CACHE_HOME": "other",
}


class Refusal(Exception):
    """The message names the cause and the remedy. Exit status 2."""


def read_manifest(bundle: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((bundle / MANIFEST).read_text())
        inside = all(not Path(name).is_absolute() and ".." not in Path(name).parts for name in manifest["files"])
        if inside and manifest["primus_hybrid_bundle"] == FORMAT_VERSION:
            return manifest
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise Refusal(f"{bundle / MANIFEST} is missing or is not a bundle's. Build one in a new folder with tools/bundle.")


def checked_wheels(bundle: Path, manifest: dict[str, Any]) -> dict[Path, str]:
    """The wheels of the last build, each with its digest."""
    python = f"{sys.version_info[0]}.{sys.version_info[1]}"
    if python != manifest["python"]:
        raise Refusal(f"{sys.executable} is Python {python}. Start this with a Python {manifest['python']} with torch.")
    if (arch := platform.machine()) != manifest["arch"]:
        raise Refusal(f"This bundle is for {manifest['arch']} processors. Build it with `tools/bundle --arch {arch}`.")
    wheels = {bundle / name: digest for name, digest in manifest["files"].items() if name.startswith("wheels/")}
    for wheel, digest in wheels.items():
        if not wheel.is_file() or hashlib.sha256(wheel.read_bytes()).hexdigest() != digest:
            raise Refusal(f"{wheel} is missing or damaged. Copy the whole bundle again.")
    for other in sorted(set(bundle.glob("wheels/*.whl")) - set(wheels)):
        print(f"note: {other} is not part of this build and is left out; tools/bundle --with adds it.", file=sys.stderr)
    return wheels


def unpack(wheel: Path, site: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            member.filename = re.sub(r"^[^/]+\.data/(purelib|platlib)/(?=.)", "", member.filename)
            path = archive.extract(member, site)
            if member.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)


def launchers(bundle: Path, manifest: dict[str, Any]) -> dict[str, str]:
    """Shell scripts by name. A link to a virtual environment's Python would not find that environment's packages."""
    commands = {"python": [], "python3": [], "pytest": ["-m", "pytest"], "primus-cli": ["-P", "-m", "primus_hybrid"]}
    for name in manifest["files"]:
        if re.fullmatch(r"tools/\w+", name):
            commands[Path(name).name] = [str(bundle / name)]
    return {name: f'#!/bin/sh\nexec {shlex.join([sys.executable, *words])} "$@"\n' for name, words in commands.items()}


def install(wheels: list[Path], scripts: dict[str, str], target: Path) -> None:
    """All or nothing, also when several nodes start at once."""
    with tempfile.TemporaryDirectory(prefix="partial-", dir=target.parent) as scratch:
        staged = Path(scratch, "install")
        (staged / "bin").mkdir(parents=True)
        for wheel in wheels:
            unpack(wheel, staged / "site")
        for name, script in scripts.items():
            (staged / "bin" / name).write_text(script)
            (staged / "bin" / name).chmod(0o755)
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():
                raise


def require_packages() -> None:
    if missing := [name for name in OWN_BUILDS if not importlib.util.find_spec(name)]:
        raise Refusal(f"{sys.executable} has no {' or '.join(missing)}. Start this with the Python that trains here.")
    if missing := [name.replace("yaml", "pyyaml") for name in NEEDED if not importlib.util.find_spec(name)]:
        raise Refusal(
            f"{sys.executable} lacks {', '.join(missing)}. "
            f"Build the bundle again with: tools/bundle {' '.join(f'--with {name}' for name in missing)}"
        )


def shortcomings(site: Path) -> list[str]:
    """Where this machine has less than the bundled packages ask for. Training may work all the same."""
    from packaging.requirements import Requirement

    notes = [
        f"{name} is absent, and {use} needs it" for name, use in OPTIONAL.items() if not importlib.util.find_spec(name)
    ]
    for package in importlib.metadata.distributions(path=[str(site)]):
        for wanted in map(Requirement, package.requires or []):
            if wanted.name in OPTIONAL or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
                continue
            found = next(iter(importlib.metadata.distributions(name=wanted.name)), None)
            if not (found and wanted.specifier.contains(found.version, prereleases=True)):
                notes.append(f"{package.name} asks for {wanted}, and {found.version if found else 'none'} is here")
    return notes


def environment(bundle: Path, cache: Path) -> dict[str, str]:
    """Installs the bundle if need be, and gives the variables under which a command and its children find it."""
    manifest = read_manifest(bundle)
    wheels, scripts = checked_wheels(bundle, manifest), launchers(bundle, manifest)
    if os.pathsep in str(cache):
        raise Refusal(f"Python cannot import from {cache}, which has a {os.pathsep!r} in it. Give another --cache.")
    # An install is named after all that went into it, so one of an earlier build is never taken for this one.
    target = cache / f"install-{hashlib.sha256(json.dumps([[*wheels.values()], scripts]).encode()).hexdigest()[:16]}"
    if new := not target.is_dir():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            install([*wheels], scripts, target)
        except OSError as error:
            raise Refusal(f"Cannot write to {cache}: {error.strerror}. Give another folder with --cache.") from None
    sys.path[0] = str(target / "site")
    require_packages()
    if new and (notes := shortcomings(target / "site")):
        print(f"note: {'; '.join(notes)}. `tools/bundle --with PACKAGE` adds a package.", file=sys.stderr)
    # Tokenizers that this machine already holds stay in sight, and none is waited for.
    hub = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()
    defaults = {
        "HF_HOME": str(hub),
        "HF_HUB_OFFLINE": "1",
        **{name: str(cache / part) for name, part in CACHES.items()},
    }
    paths = {
        name: os.pathsep.join(filter(None, [str(target / part), os.environ.get(name)]))
        for name, part in (("PYTHONPATH", "site"), ("PATH", "bin"))
    }
    return {**defaults, **os.environ, **paths}


def main() -> int:
    sys.dont_write_bytecode = True
    bundle = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cache", type=Path, default=bundle / "cache", help="for all that is unpacked or compiled")
    parser.add_argument("command", metavar="COMMAND")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="...")
    args = parser.parse_args()
    try:
        variables = environment(bundle, args.cache.resolve())
        try:
            os.execvpe(args.command, sys.argv[len(sys.argv) - len(args.words) - 1 :], variables)
        except OSError as error:
            raise Refusal(f"Cannot run {args.command}: {error.strerror}. --help names the commands.") from None
    except Refusal as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
