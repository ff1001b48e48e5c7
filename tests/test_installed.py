"""The package outside its checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, losses

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_from_an_install(tmp_path, source):
    requirement = f"primus-hybrid @ git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    site = tmp_path / "site"
    install = [
        "uv",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--python",
        sys.executable,
        "--target",
        site,
        requirement,
    ]
    subprocess.run(install, check=True, cwd=tmp_path)
    script = (
        "import sys; from primus_hybrid.config import catalog; from primus_hybrid.cli import main;"
        "assert catalog.EXPERIMENTS.is_relative_to(sys.argv[1]) and catalog.overlay_paths();"
        "sys.exit(main('train --config quickstart train_iters=2'.split()) or main('report runs/quickstart'.split()))"
    )
    subprocess.run(
        [sys.executable, "-c", script, site], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert len(losses(tmp_path / "runs/quickstart")) == 2
