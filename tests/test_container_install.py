"""An install into a vendor's container keeps its torch, Triton and Transformer Engine."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT

IMAGES = {
    "rocm/primus:v26.9": {"torch": "2.16.0a0"},
    "rocm/primus:v26.8": {"torch": "2.14.0"},
    "rocm/primus:v26.5": {
        "torch": "2.12.0+rocm7.15.0a20260720",
        "triton": "3.7.1",
        "transformer_engine": "2.15.0.dev0+rocm7.15.0a20260716.a07e607",
        "transformers": "4.55.0",
    },
    # Its Triton goes by another name, so that anything which asked for `triton` would install a second one.
    "NGC": {"torch": "2.9.0a0+145a3a7bda.nv25.10", "pytorch_triton": "3.4.0", "transformer_engine": "2.8.0"},
}
FETCHED = {"primus-hybrid", "megatron-core", "flash-linear-attention", "fla-core", "transformers"}
VENDORS = re.compile("torch|triton|transformer.engine|^nvidia|^cuda")


def requirements_of_vendor_builds():
    """Those that an install meets, at any depth."""
    waiting = [
        Requirement(line) for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ]
    seen = set()
    while waiting:
        requirement = waiting.pop()
        if VENDORS.search(canonicalize_name(requirement.name)):
            yield requirement
        elif requirement not in seen:
            seen.add(requirement)
            for needed in map(Requirement, metadata.requires(requirement.name) or []):
                if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *requirement.extras)):
                    waiting.append(needed)


def test_no_dependency_asks_for_a_build_that_an_image_lacks():
    requirements = list(requirements_of_vendor_builds())
    assert {requirement.name for requirement in requirements} == {"torch"}
    for image, builds in IMAGES.items():
        assert [r for r in requirements if not r.specifier.contains(builds["torch"], prereleases=True)] == [], image


@pytest.mark.slow
@pytest.mark.extended
def test_the_documented_commands_keep_the_images_builds(tmp_path):
    """The stand-in's Python is itself an environment, as in AMD's image. Its packages are metadata alone."""
    if subprocess.run([sys.executable, "-m", "venv", tmp_path / "image"], capture_output=True).returncode:
        pytest.skip("needs a Python with ensurepip")
    # It has the common packages too, so that pip fetches little.
    packages = {canonicalize_name(found.name): found.version for found in metadata.distributions()}
    common = {name: version for name, version in packages.items() if not VENDORS.search(name) and name not in FETCHED}
    for name, version in (common | IMAGES["rocm/primus:v26.5"]).items():
        folder = tmp_path / f"image/lib/python3.12/site-packages/{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (tmp_path / "clone").mkdir()
    for name in ("pyproject.toml", "README.md", "primus_hybrid", "examples"):
        (tmp_path / "clone" / name).symlink_to(ROOT / name)
    commands = re.search(r"```text\n(python -m venv.*?)\n```", (ROOT / "docs/install.md").read_text(), re.S)[1]
    environment = os.environ | {"PATH": f"{tmp_path}/image/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    script = f"{commands} --quiet --dry-run --report report.json"
    subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path / "clone", env=environment, check=True)
    report = json.loads((tmp_path / "clone/report.json").read_text())
    added = {canonicalize_name(item["metadata"]["name"]) for item in report["install"]}
    assert (FETCHED - added, list(filter(VENDORS.search, added))) == (set(), [])
