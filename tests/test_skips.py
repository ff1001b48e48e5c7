"""A test that skips for an unlisted reason fails the run."""

import shutil
import subprocess
import sys

from support import ROOT

CASES = """
import pytest
def test_without_a_gpu(): pytest.skip("needs a GPU")
def test_without_a_package(): pytest.skip("needs lm-eval: uv sync --group lm-eval")
@pytest.mark.skip(reason="flaky")
def test_switched_off(): pass
"""


def test_only_listed_reasons_may_skip(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "buckets.py").touch()
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "--continue-on-collection-errors"]
    for options, outcome in (([], "2 skipped, 2 errors"), (["--fully-installed"], "1 failed, 1 skipped, 2 errors")):
        done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1 and outcome in done.stdout, done.stdout
