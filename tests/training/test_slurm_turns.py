"""How a job's turns end, with stand-ins for Slurm and for training. test_real_slurm.py has the real ones."""

import os
import shutil
import subprocess

import pytest

from primus_hybrid.launch.slurm import QueuedRun, batch_script
from primus_hybrid.run import RunFolder

RUNNING = "JobState=RUNNING Reason=None Restarts=0 PreemptTime=None ExcNodeList=(null)"
PREEMPTED = RUNNING.replace("PreemptTime=None", "PreemptTime=2026-01-01T00:00:00")
ENDING = RUNNING.replace("RUNNING", "COMPLETING")
STAND_INS = {
    "srun": 'eval "$TRAINING"',
    "scontrol": """
        case "$1 $2" in
        "show job") [ ! -e busy ] && echo "JobId=7 $JOB" ;;
        "show hostnames") echo "$3" | tr , '\\n' ;;
        *) echo "$*" >> asked; [ -z "$REFUSES" ] ;;
        esac""",
    "sleep": "rm -f busy",
    "sbatch": 'case "$*" in *--exclude=*needed*) echo "no such nodes"; exit 1 ;; esac',
}


@pytest.fixture
def turn(tmp_path, monkeypatch):
    """Runs one, and gives its status, what it asked of Slurm, and what it said."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(training, job=RUNNING, spare_config="", then=(), **variables):
        queued = QueuedRun(RunFolder(tmp_path / "run"), 1, tmp_path / "run/job.yaml", spare_config, last_step=5)
        script = batch_script(["train"], [], [queued, *then])
        (tmp_path / "asked").write_text("")
        variables = {"SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{os.defpath}", "TRAINING": training} | variables
        done = subprocess.run(["bash", "-c", script], env=variables | {"JOB": job}, capture_output=True, text=True)
        return done.returncode, (tmp_path / "asked").read_text().splitlines(), done.stderr

    return run


@pytest.mark.parametrize(
    ("training", "job", "status", "comes_back"),
    [
        ("exit 0", RUNNING, 0, False),
        ("touch run/.requeue", RUNNING, 0, True),
        ("exit 1", RUNNING, 1, True),
        ("exit 2", RUNNING, 2, False),
        ("exit 3", RUNNING, 3, False),
        ("kill -KILL $$", RUNNING, 137, True),
        ("exit 143", RUNNING, 143, True),
        ("exit 143", PREEMPTED, 143, True),
        ("exit 143", ENDING, 143, False),
        ("exit 143", ENDING.replace("Reason=None", "Reason=TimeLimit"), 143, True),
    ],
)
def test_only_an_unfinished_run_that_may_go_on_comes_back(turn, training, job, status, comes_back):
    assert turn(training, job)[:2] == (status, ["requeue 7"] if comes_back else [])


@pytest.mark.parametrize(
    ("first", "status", "asked", "goes_on"),
    [
        ("mkdir -p run/checkpoints/step_00000005", 0, [], True),
        ("mkdir -p run/checkpoints/step_00000003", 0, [], False),
        ("touch run/.requeue", 0, ["requeue 7"], False),
        ("exit 3", 3, [], False),
    ],
)
def test_a_job_goes_on_to_its_next_run_only_after_the_last_step(turn, tmp_path, first, status, asked, goes_on):
    second = QueuedRun(RunFolder(tmp_path / "next"), 1, tmp_path / "next/job.yaml", arguments=["second"])
    training = f'case "$*" in *second) touch went_on ;; *) {first} ;; esac'
    assert turn(training, then=[second])[:2] == (status, asked)
    assert (tmp_path / "went_on").exists() == goes_on


def test_a_cancelled_job_does_not_come_back_because_slurm_was_busy(turn):
    assert turn("touch busy; exit 143", ENDING)[:2] == (143, [])


def test_the_job_gives_up_after_three_failed_turns_without_a_save(turn):
    fails, saves = ("exit 1", RUNNING), ("echo 5 > run/.last-save; exit 1", RUNNING)
    for training, job in (fails, fails, saves, fails, ("exit 143", PREEMPTED), fails):
        assert turn(training, job)[1] == ["requeue 7"]
    assert turn(*fails, SLURM_JOB_ID="8")[1] == ["requeue 8"]
    status, asked, said = turn(*fails)
    assert (status, asked) == (1, [])
    assert "three turns in a row saved no new step" in said


def test_a_job_that_cannot_come_back_is_not_completed(turn):
    status, _, said = turn("touch run/.requeue", REFUSES="1")
    assert status == 1
    assert "the run is unfinished" in said


def test_a_job_that_cannot_count_its_failures_ends(turn):
    assert turn("rm -r run; exit 1")[:2] == (1, [])


def test_a_run_with_a_bucket_outlives_its_folder_but_not_for_ever(turn, tmp_path):
    def without_folder(training, turns):
        shutil.rmtree(tmp_path / "run")
        return turn(training, spare_config=config, SLURM_RESTART_COUNT=str(turns))[:2]

    config = "name: it's 100%s $(touch mark) \\n\n"
    assert without_folder("cp run/job.yaml seen", 1) == (0, [])
    assert (tmp_path / "seen").read_text() == config
    assert without_folder("rm -r run; exit 1", 0) == (1, ["requeue 7"])
    assert without_folder("echo 5 > run/.last-save; exit 1", 9) == (1, ["requeue 7"])
    assert without_folder("exit 1", 9) == (1, [])


def test_bad_nodes_join_the_users_own_unless_the_job_needs_them(turn, tmp_path):
    (tmp_path / "run/bad_nodes.txt").write_text("a\tslow\nneeded\tslow\nb\tdied\na\tfroze\n")
    _, asked, said = turn("exit 1", RUNNING.replace("(null)", "own"))
    assert asked == ["requeue 7", "update JobId=7 ExcNodeList=own,a,b"]
    assert "avoids a: froze" in said and "needed stays" in said
    (tmp_path / "run/bad_nodes.txt").unlink()
    assert turn("exit 1", RUNNING.replace("(null)", "a,b,own"))[1][1] == "update JobId=7 ExcNodeList=own"
