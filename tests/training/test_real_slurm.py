"""The batch script under a real Slurm of four nodes, which runs from a private folder on 127.0.0.1."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from support import SHORT, cli, free_port, losses, records, train

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "squeue", "scancel", "sinfo")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.extended,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)),
        reason="needs root, and the packages slurmctld, slurmd, slurm-client and munge",
    ),
]
NODES = ("n1", "n2", "n3", "n4")
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=10
{nodes}
PartitionName=all Nodes=ALL Default=YES
PartitionName=grace Nodes=ALL GraceTime=600
PartitionName=cancel Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
MODEL = ["hybrid_layer_pattern=K-", "hardware=cpu"]
RUN = ["--config", "quickstart", *SHORT, *MODEL]
# The nodes' names mean nothing outside Slurm.
SETUP = ["--setup", 'export MASTER_ADDR=127.0.0.1; echo "turn ${SLURM_RESTART_COUNT:-0} on $SLURM_JOB_NODELIST"']
LAUNCHER = """#!/bin/bash
turn=${SLURM_RESTART_COUNT:-0} node=$SLURM_NODEID
train() { touch "started-$turn-$node"; while :; do sleep 0.1; done; }
trap 'exit 143' TERM
trap 'exit 0' USR1
"""


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


def until(condition, *logs, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "\n".join(log.read_text()[-4000:] for log in logs if log.exists())
        time.sleep(0.3)


@pytest.fixture(scope="module")
def daemons_log():
    # Not pytest's folder, whose name may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm") as name, pytest.MonkeyPatch.context() as patch:
        folder, host, daemons = Path(name), socket.gethostname().partition(".")[0], []
        (folder / "key").write_bytes(os.urandom(128))
        nodes = [f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}" for node in NODES]
        settings = SETTINGS.format(host=host, folder=folder, port=free_port(), nodes="\n".join(nodes))
        (folder / "slurm.conf").write_text(settings)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        munged = ["munged", "--foreground", "--force", *(f"--{key}={folder / file}" for key, file in files.items())]
        for node in NODES:
            (folder / f"spool-{node}").mkdir()
        with (folder / "log").open("w") as log:
            try:
                for command in (munged, ["slurmctld", "-D"], *(["slurmd", "-D", "-N", node] for node in NODES)):
                    daemons.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
                    until((folder / "munge.socket").exists, folder / "log", seconds=20)
                until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle", folder / "log", seconds=30)
                yield folder / "log"
            finally:
                for daemon in reversed(daemons):
                    daemon.terminate()
                    daemon.wait()


class Job:
    def __init__(self, folder, daemons_log, words, run):
        self.folder, self.run = folder, folder / run
        words = ["--nodes=2", "--gpus-per-node=1", "--time=30", f"run_dir={run}", *SETUP, *words]
        self.id = cli("slurm", *RUN, *words, "--submit", cwd=folder).ok.out.split()[-1]
        self.logs = (daemons_log, self.run / f"slurm-{self.id}.log")

    @property
    def log(self):
        return self.logs[1].read_text()

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", slurm("scontrol", "show", "job", self.id))[1]

    def until(self, condition):
        until(condition, *self.logs)

    def until_started(self):
        self.until(lambda: len(list(self.folder.glob("started-0-*"))) == 2)

    def steps(self):
        metrics = self.run / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def ending(self):
        """The job's last state, and the number of its turns."""
        self.until(lambda: self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"))
        return self.field("JobState"), self.log.count("\nturn ") + 1


@pytest.fixture
def submit(daemons_log, tmp_path):
    """`launcher` is shell code that stands in for `train` on each node."""

    def job(*words, launcher=None, run="run"):
        if launcher:
            (tmp_path / "launcher").write_text(LAUNCHER + launcher)
            (tmp_path / "launcher").chmod(0o755)
        return Job(tmp_path, daemons_log, [*words, f"--python={tmp_path}/launcher"] if launcher else words, run)

    yield job
    slurm("scancel", "--user=root")
    until(lambda: not slurm("squeue", "--noheader"), daemons_log)


def preempt():
    slurm("sbatch", "--partition=urgent", f"--nodes={len(NODES)}", "--output=/dev/null", "--wrap=true")


def test_the_job_saves_on_the_warning_and_goes_on_in_its_next_turn(submit, tmp_path):
    job = submit("--nodes=1", "--gpus-per-node=2", "train_iters=100000", run='it\'s 100%j "a" #run $(touch mark)')
    job.until(job.steps)
    # The end is now less than --warn-seconds away.
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    job.until(lambda: job.field("JobState") == "PENDING")
    first = job.steps()
    assert (job.run / "checkpoints" / f"step_{first:08d}").is_dir()
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=30")
    job.until(lambda: job.steps() > first)
    slurm("scancel", job.id)
    assert job.ending() == ("CANCELLED", 2)
    assert [record["step"] for record in records(job.run)] == list(range(1, job.steps() + 1))
    events = ["turn 0", "SIGUSR1", "turn 1", f"resuming after step {first}"]
    assert sorted(events, key=job.log.index) == events
    assert sorted(path.name for path in tmp_path.iterdir()) == [job.run.name]


def test_a_run_that_is_preempted_and_then_loses_its_srun_ends_with_the_losses_of_an_unbroken_one(submit, tmp_path):
    steps = ["train_iters=150", "save_interval=10"]
    job = submit("--partition=grace", *steps)
    job.until(job.steps)
    preempt()
    job.until(lambda: job.field("JobState") == "PENDING")
    first = job.steps()
    job.until(lambda: job.steps() > first)
    slurm("scancel", "--signal=KILL", slurm("squeue", "--noheader", "--steps", "--format=%i").split()[0])
    assert job.ending() == ("COMPLETED", 3), job.log
    events = ["Slurm pre-empted the job", f"resuming after step {first}", "srun ended with status", "turn 2"]
    assert sorted(events, key=job.log.index) == events
    train(tmp_path / "unbroken", *MODEL, *steps, "--nproc=2").ok
    assert losses(job.run) == pytest.approx(losses(tmp_path / "unbroken"), abs=1e-5)


def test_a_job_with_a_bad_config_does_not_come_back(submit):
    job = submit("train_data_path=nowhere", "--force")
    assert (job.ending(), job.field("ExitCode")) == (("FAILED", 1), "2:0")
    assert "nowhere" in job.log


@pytest.mark.parametrize("partition", ["all", "grace", "cancel"])
def test_a_preempted_job_comes_back_and_later_failures_still_count(submit, partition):
    job = submit(f"--partition={partition}", launcher='[ "$turn" = 0 ] && train; exit 1')
    job.until_started()
    preempt()
    assert job.ending() == ("FAILED", 1 + 3), job.log
    assert "three turns in a row saved no new step" in job.log


@pytest.mark.parametrize("target", ["--batch", "--full"])
def test_a_job_whose_node_gets_sigterm_comes_back(submit, target):
    job = submit(launcher='[ "$turn" = 1 ] || train')
    job.until_started()
    slurm("scancel", "--signal=TERM", target, job.id)
    assert job.ending() == ("COMPLETED", 2), job.log


def test_a_job_whose_save_outlasts_the_time_limit_comes_back(submit):
    job = submit(launcher="trap '' USR1 TERM; [ $turn = 1 ] || train")
    job.until_started()
    slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")
    assert job.ending() == ("COMPLETED", 2), job.log
    assert "the time ran out" in job.log


@pytest.mark.parametrize("before", ["nothing", "a warning", "a pre-emption"])
def test_scancel_ends_the_job_even_while_it_saves(submit, tmp_path, before):
    job = submit("--partition=grace", launcher="trap 'touch saving' USR1 TERM; train")
    job.until_started()
    if before != "nothing":
        slurm("scancel", "--signal=USR1", "--batch", job.id) if before == "a warning" else preempt()
        job.until((tmp_path / "saving").exists)
    slurm("scancel", job.id)
    assert job.ending() == ("CANCELLED", 1), job.log


def test_a_final_status_is_not_hidden_by_a_launcher_that_is_killed(submit):
    job = submit(launcher='[ "$node" = 0 ] && exit 3; sleep 1; kill -KILL $$')
    assert (job.ending(), job.field("ExitCode")) == (("FAILED", 1), "3:0"), job.log


def test_the_newest_bad_nodes_are_avoided_while_enough_are_left(submit):
    """Of four nodes the user excludes one, so the job can spare one more."""
    launcher = """
    [ "$turn" = 2 ] && exit 0
    [ "$node" = 0 ] && printf '%s\\tit is $(touch mark) slow\\n' "$SLURMD_NODENAME" >> run/bad_nodes.txt
    exit 1
    """
    job = submit("--sbatch=exclude=n2", launcher=launcher)
    assert job.ending() == ("COMPLETED", 3), job.log
    turns = [slurm("scontrol", "show", "hostnames", nodes).split() for nodes in re.findall(r"turn \d on (.*)", job.log)]
    first_bad, second_bad = turns[0][0], turns[1][0]
    assert [set(NODES) - set(nodes) for nodes in turns[1:]] == [{"n2", first_bad}, {"n2", second_bad}]
    assert f"avoids {second_bad}: it is $(touch mark) slow" in job.log
    assert f"{first_bad} stays, because the job could not start without it" in job.log
