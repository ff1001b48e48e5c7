"""Jobs across two network namespaces, each set up as a Debian host with Docker: its own name means 127.0.1.1."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice

import pytest
import yaml
from pods import pod_of
from support import SHORT, Result, cli, losses, train, training

pytestmark = pytest.mark.slow
CLI = [sys.executable, "-m", "primus_hybrid"]
STEPS = ["hybrid_layer_pattern=K-", "train_iters=3", "distributed_timeout_minutes=2"]
NAMES = ("first", "second")
OWN_GROUP = """
import sys, torch.distributed as dist, os, primus_hybrid
# Stands for a caller's NCCL group, which needs no gloo interface.
os.environ["GLOO_SOCKET_IFNAME"] = "fabric"
dist.init_process_group("gloo")
del os.environ["GLOO_SOCKET_IFNAME"]
primus_hybrid.train(primus_hybrid.load_config("quickstart", sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    """Runs `command(node)` on both machines. Only `fabric` joins them; the default route leads nowhere."""
    folder, spaces = tmp_path_factory.mktemp("machines"), [f"primus-{os.getpid()}-{name}" for name in NAMES]
    steps = [f"netns add {space}" for space in spaces]
    steps.append(f"-n {spaces[0]} link add name fabric type veth peer name fabric netns {spaces[1]}")
    for number, space in enumerate(spaces):
        addresses = {"docker0": "172.17.0.1", "office": f"192.168.7.{number + 1}", "fabric": f"10.7.0.{number + 1}"}
        steps += [f"-n {space} link add name {name} type bridge" for name in ("docker0", "office")]
        steps += [f"-n {space} address add {address}/24 dev {name}" for name, address in addresses.items()]
        steps += [f"-n {space} link set dev {name} up" for name in ("lo", *addresses)]
        steps += [f"-n {space} route add default dev office", f"netns exec {space} unshare --uts true"]
        hosts = f"127.0.0.1 localhost\n127.0.1.1 {NAMES[number]}\n10.7.0.{2 - number} {NAMES[1 - number]}\n"
        hosts += "10.7.0.1 run-0.run\n"  # As the Service of a Job named `run` would answer.
        (folder / f"hosts{number}").write_text(hosts)
    (folder / "nsswitch").write_text("hosts: files\n")

    def run(command, wait_for=2, **variables):
        started = []
        for number, space in enumerate(spaces):
            files = {f"hosts{number}": "/etc/hosts", "nsswitch": "/etc/nsswitch.conf"}
            mounts = [shlex.join(["mount", "--bind", str(folder / ours), path]) for ours, path in files.items()]
            # The job itself finds no `ip` or `hostname`, as in a container.
            script = " && ".join([*mounts, f"hostname {NAMES[number]}", 'PATH=/nowhere exec "$@"'])
            words = ["ip", "netns", "exec", space, "unshare", "--uts", "sh", "-c", script, "sh", *command(number)]
            job = os.environ | {"NNODES": "2", "NODE_RANK": str(number), "MASTER_ADDR": "first"} | variables
            started.append(subprocess.Popen(words, env=job, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        with ThreadPoolExecutor() as pool:
            outputs = {pool.submit(process.communicate): process for process in started}
            try:
                ended = list(islice(as_completed(outputs, timeout=240), wait_for))
            finally:
                for process in started:
                    process.kill()
        return [Result(process.returncode, *output.result()) for output, process in outputs.items() if output in ended]

    made = subprocess.run(" && ".join(f"ip {step}" for step in steps), shell=True, capture_output=True, text=True)
    try:
        if made.returncode:
            pytest.skip(f"needs iproute2 and the right to make network namespaces: {made.stderr.strip()}")
        yield run
    finally:
        subprocess.run("; ".join(f"ip netns delete {space}" for space in spaces), shell=True, capture_output=True)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    train(run, *STEPS).ok
    return losses(run)


def torchrun(node, ranks=1):
    options = ["--nnodes=2", f"--node-rank={node}", "--master-addr=first", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


@pytest.mark.parametrize("launcher", ["ours", "torchrun with the caller's group"])
def test_two_machines_train_to_the_losses_of_one(on_both, alone, tmp_path, launcher):
    words = training(tmp_path, *STEPS)

    def command(node):
        if launcher == "ours":
            return [*CLI, *words]
        return [*torchrun(node), "--no-python", sys.executable, "-c", OWN_GROUP, *words[3:]]

    first, _ = (result.ok for result in on_both(command))
    assert "DP=2" in first.out
    assert losses(tmp_path) == pytest.approx(alone, abs=1e-5)


@pytest.mark.extended
def test_the_pods_of_a_manifest_train_to_the_losses_of_one_machine(on_both, alone, tmp_path):
    name = "it's $(NNODES) $$ `touch mark` \u00e9"
    words = ["--config", "quickstart", *SHORT, *STEPS, "hardware=cpu", "run_dir=run", f"wandb_exp_name={name}"]
    words += ["--nodes=2", "--gpus-per-node=1", "--image=primus", f"--volume=shared:{tmp_path}"]
    _, job = yaml.safe_load_all(cli("kubernetes", *words, "--python", sys.executable).ok.out)
    image = {"PATH": os.defpath, "OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path)}
    image["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")

    def command(node):
        words, variables, folder = pod_of(job, node)
        return ["/usr/bin/env", "-i", f"--chdir={folder}", *map("=".join, (image | variables).items()), *words]

    first, _ = (result.ok for result in on_both(command))
    assert "DP=2" in first.out
    assert losses(tmp_path / "run") == pytest.approx(alone, abs=1e-5)
    assert f"wandb_exp_name: {name}\n" in (tmp_path / "run/config.yaml").read_text("utf-8")


@pytest.mark.extended
def test_the_pods_of_a_pytorchjob_start_their_own_ranks(on_both, alone, tmp_path):
    def command(node):
        pod = [f"RANK={node}", "WORLD_SIZE=4", f"PET_NODE_RANK={node}", "PET_NNODES=2", "PET_NPROC_PER_NODE=2"]
        words = training(tmp_path, *STEPS, "micro_batch_size=1")
        return ["/usr/bin/env", "--unset=NNODES", "--unset=NODE_RANK", *pod, *CLI, *words]

    first, _ = (result.ok for result in on_both(command))
    assert "DP=4" in first.out
    assert losses(tmp_path) == pytest.approx(alone, abs=1e-5)


def test_doctor_finds_the_network_that_joins_them(on_both):
    results = on_both(lambda node: [*torchrun(node, 2), *CLI[1:], "doctor", "--json"])
    for name, result in zip(NAMES, results, strict=True):
        report = json.loads(result.ok.out)["network"]
        assert (report["host"], report["ranks"], report["all_reduce"]) == (name, 4, {"gloo": True})
        assert [choice["value"] for choice in report["interfaces"].values()][:2] == ["fabric", "fabric"]


@pytest.mark.parametrize("on_demand", "01", ids=["as on a CPU", "as on a GPU"])
def test_the_users_interface_is_used_and_named_when_it_leads_nowhere(on_both, tmp_path, on_demand):
    """gloo fails at once on the node that connects, and goes on waiting on the one that listens."""
    variables = {"GLOO_SOCKET_IFNAME": "docker0", "TORCH_GLOO_LAZY_INIT": on_demand}
    (result,) = on_both(lambda node: [*CLI, *training(tmp_path, *STEPS)], wait_for=1, **variables)
    result.refused("could not connect over GLOO_SOCKET_IFNAME=docker0", code=1)
