"""The batch script under a real Slurm of one node, which runs from a private folder on 127.0.0.1."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from support import SHORT, cli, free_port, records

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "squeue", "scancel")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.extended,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)),
        reason="needs root, and the packages slurmctld, slurmd, slurm-client and munge",
    ),
]
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""
RUN = ["--config", "quickstart", *SHORT, "hybrid_layer_pattern=K-", "hardware=cpu", "train_iters=100000"]


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


def until(condition, *logs, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "\n".join(log.read_text() for log in logs if log.exists())
        time.sleep(0.3)


@pytest.fixture(scope="module")
def daemons_log():
    # Not pytest's folder, whose name may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm") as name, pytest.MonkeyPatch.context() as patch:
        folder, host, daemons = Path(name), socket.gethostname().partition(".")[0], []
        (folder / "spool").mkdir()
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "slurm.conf").write_text(SETTINGS.format(host=host, folder=folder, ports=[free_port(), free_port()]))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        munged = ["munged", "--foreground", "--force", *(f"--{key}={folder / file}" for key, file in files.items())]
        with (folder / "log").open("w") as log:
            try:
                for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
                    daemons.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
                    until((folder / "munge.socket").exists, folder / "log", seconds=20)
                until(lambda: "State=IDLE " in slurm("scontrol", "show", "node"), folder / "log", seconds=30)
                yield folder / "log"
                slurm("scancel", "--partition=all")
                until(lambda: not slurm("squeue", "--noheader"), folder / "log")
            finally:
                for daemon in reversed(daemons):
                    daemon.terminate()
                    daemon.wait()


def test_the_job_saves_on_the_warning_and_goes_on_in_its_next_turn(daemons_log, tmp_path):
    run = tmp_path / 'it\'s 100%j "a" #run $(touch mark)'
    options = ["--gpus-per-node=2", "--time=30", "--warn-seconds=600", "--submit"]
    options += ["--setup", 'echo "turn ${SLURM_RESTART_COUNT:-0} on $NNODES node"']
    job = cli("slurm", *RUN, f"run_dir={run.name}", *options, cwd=tmp_path).ok.out.split()[-1]
    log, metrics = run / f"slurm-{job}.log", run / "metrics.jsonl"

    def steps():
        return metrics.read_text().count("\n") if metrics.exists() else 0

    until(steps, daemons_log, log)
    # The end is now less than --warn-seconds away.
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    until(lambda: slurm("squeue", "--noheader", "--format=%T", f"--jobs={job}") == "PENDING", daemons_log, log)
    first = steps()
    assert (run / "checkpoints" / f"step_{first:08d}").is_dir()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    until(lambda: steps() > first, daemons_log, log)
    slurm("scancel", job)
    until(lambda: not slurm("squeue", "--noheader"), daemons_log, log)
    assert [record["step"] for record in records(run)] == list(range(1, steps() + 1))
    events = ["turn 0 on 1 node", "SIGUSR1", "turn 1 on 1 node", f"resuming after step {first}"]
    assert sorted(events, key=log.read_text().index) == events
    assert sorted(path.name for path in tmp_path.iterdir()) == [run.name]
