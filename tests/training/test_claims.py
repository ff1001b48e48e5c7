"""One job to a run folder, also where the file system has no locks that reach across nodes."""

import errno
import os
import subprocess
import sys
import threading
import time

import pytest

from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder, claim
from primus_hybrid.run.claim import Claim

HOLD = """
import fcntl, pathlib, sys
from primus_hybrid.run import RunFolder
from primus_hybrid.run.claim import Claim
fcntl.flock = lambda *_: None
held = Claim(RunFolder(pathlib.Path(sys.argv[1])))
print(flush=True)
input()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(claim, "STALE_SECONDS", 2)
    return RunFolder(tmp_path)


def test_a_job_on_this_machine_holds_the_folder_for_as_long_as_it_lives(run):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, run.path], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(UserError, match="Another job is using"):
            Claim(run)
        first.kill()
    with Claim(run) as second:
        assert [path.name for path in run.path.glob(".job-*")] == [second.name]
    assert not list(run.path.glob(".job-*"))


def test_a_job_on_another_machine_holds_it_for_as_long_as_it_refreshes_its_claim(run):
    other, has_died = run.path / f".job-{'0' * 32}", threading.Event()
    other.write_text("another-machine 12 3.45")

    def refresh():
        while not has_died.wait(0.1):
            os.utime(other)

    thread = threading.Thread(target=refresh)
    thread.start()
    try:
        with pytest.raises(UserError, match="Another job is using"):
            Claim(run)
    finally:
        has_died.set()
        thread.join()
    os.utime(other, (time.time() - 1.5,) * 2)
    with Claim(run):
        assert not other.exists()


def test_a_job_that_was_taken_for_dead_finds_that_out(run):
    with Claim(run) as held:
        assert held.refresh()
        (run.path / held.name).unlink()
        assert not held.refresh()
