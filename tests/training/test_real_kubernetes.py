"""The manifest under a real API server and Job controller on 127.0.0.1. With no kubelet, the test ends the pods."""

import json
import subprocess
import time

import pytest
from support import ROOT, cli, free_port

BIN = ROOT / ".servers/bin"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.extended,
    pytest.mark.skipif(not (BIN / "kube-apiserver").exists(), reason="run .ci/servers"),
]
SETTINGS = """
apiVersion: v1
kind: Config
clusters: [{{name: test, cluster: {{server: "https://127.0.0.1:{port}", certificate-authority: apiserver.crt}}}}]
users: [{{name: test, user: {{token: dummy}}}}]
contexts: [{{name: test, context: {{cluster: test, user: test}}}}]
current-context: test
"""
JOB = ["kubernetes", "--config=quickstart", "--nodes=2", "--image=primus:1", "--volume=shared:/not-mounted-here"]
JOB += ["global_batch_size=64"]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return value


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, port, servers = tmp_path_factory.mktemp("kubernetes"), free_port(), []
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "config").write_text(SETTINGS.format(port=port))
    (folder / "tokens").write_text("dummy,test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
    api_server = f"""kube-apiserver --etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens
        --service-account-issuer=test --service-account-key-file=key --service-account-signing-key-file=key
        --service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount"""
    controller = "kube-controller-manager --kubeconfig=config --secure-port=0 --leader-elect=false --controllers=job"

    def run(*words, check=True, **options):
        command = [BIN / "kubectl", "--kubeconfig=config", "--cache-dir=cache", *words]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
        assert not check or (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def start(command):
        name, *words = command.split()
        with (folder / f"{name}.log").open("w") as log:
            servers.append(subprocess.Popen([BIN / name, *words], cwd=folder, stdout=log, stderr=log))

    try:
        start(etcd)
        start(api_server)
        until(lambda: run("get", "--raw=/readyz", check=False) == "ok")
        start(controller)
        yield run
    finally:
        for server in reversed(servers):
            server.kill()
            server.wait()


class Job:
    def __init__(self, kubectl, name, *words):
        self.kubectl, self.name = kubectl, name
        kubectl("apply", "--validate=strict", "--filename=-", input=cli(*JOB, f"--job-name={name}", *words).ok.out)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def pods(self):
        """The two that the Service selects and that have not ended, in the order of their indices."""
        ((label, value),) = self.get("service", self.name)["spec"]["selector"].items()
        words = ["pods", f"--selector={label}={value}", "--field-selector=status.phase=Pending"]
        until(lambda: len(self.get(*words)["items"]) == 2)
        return sorted(self.get(*words)["items"], key=lambda pod: pod["spec"]["hostname"])

    def end_a_pod(self, status, conditions=()):
        container = {"name": "train", "state": {"terminated": {"exitCode": status}}}
        patch = {"status": {"phase": "Failed", "conditions": conditions, "containerStatuses": [container]}}
        name = self.pods()[1]["metadata"]["name"]
        self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", f"--patch={json.dumps(patch)}")

    @property
    def status(self):
        return self.get("job", self.name)["status"]


def test_the_pods_are_made_and_can_find_the_first(kubectl):
    words = ["--rdma=rdma/hca=2", "--resource=memory=8Gi", "--secret=keys", "--volume=shared:/again:ro"]
    words += ["--env=A=y", "--env=B=1e3", "--env=C=off", "--env=D= two\nlines \u00e9"]
    first, second = (pod["spec"] for pod in Job(kubectl, "n" * 52, *words).pods())
    variables = {entry["name"]: entry.get("value") for entry in second["containers"][0]["env"]}
    assert variables["MASTER_ADDR"] == f"{first['hostname']}.{first['subdomain']}"
    assert [variables[name] for name in "ABCD"] == ["y", "1e3", "off", " two\nlines \u00e9"]
    assert "JOB_COMPLETION_INDEX" in variables
    field = next(entry for entry in second["containers"][0]["env"] if entry["name"] == "PRIMUS_JOB_ID")
    label = field["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]
    assert kubectl("get", "pods", f"--selector={label}", "--output=name").count(f"pod/{'n' * 52}") == 2


@pytest.mark.parametrize(
    ("status", "conditions", "counted"),
    [(143, [], 0), (137, [{"type": "DisruptionTarget", "status": "True"}], 0), (1, [], 1)],
)
def test_a_pod_that_is_stopped_or_fails_is_replaced(kubectl, status, conditions, counted):
    job = Job(kubectl, f"replaced-{status}")
    job.end_a_pod(status, conditions)
    assert job.pods()[1]["spec"]["hostname"] == f"{job.name}-1"
    assert (job.status.get("failed", 0), job.status.get("conditions")) == (counted, None)


@pytest.mark.parametrize("status", [2, 3])
def test_a_mistake_or_a_final_failure_fails_the_job(kubectl, status):
    job = Job(kubectl, f"failed-{status}")
    job.end_a_pod(status)
    assert until(lambda: job.status.get("conditions"))[0]["reason"] == "PodFailurePolicy"
