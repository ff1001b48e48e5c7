"""S3 servers on the loopback interface, and the variables that lead a client to one of them and nowhere else."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import uuid

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from support import ROOT, free_port
from tcp_proxy import TcpProxy

KEY, SECRET = "AKIADUMMYDUMMYDUMMY0", "dummy-secret-that-must-not-leak"
WEED = ROOT / ".servers/bin/weed"


def variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Bucket:
    """Seen through boto3, which shares no code with the product's client."""

    def __init__(self, port):
        self.port, self.name, self.env = port, f"lab-{uuid.uuid4().hex[:8]}", variables(port)
        self.url = f"s3://{self.name}"
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        self.client = boto3.client("s3", endpoint_url=self.env["AWS_ENDPOINT_URL"], **keys)
        self.client.create_bucket(Bucket=self.name)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", []))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def put_folder(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


def _wait_for(server, port):
    while server.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"{server.args[0]} ended with status {server.returncode}.")


@pytest.fixture(scope="session")
def moto_port():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_for(server, port)
            yield port
        finally:
            server.kill()


def _weed_command(folder, port):
    identity = {"name": "lab", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
    # Each bucket takes several volumes.
    options |= {"volume.max": 2000, "master.volumeSizeLimitMB": 1024, "volume.minFreeSpace": 0}
    options |= {"s3": "true", "s3.config": "s3.json", "s3.iam": "false", "s3.port.iceberg": 0}
    options |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
    for part in ("master", "volume", "filer", "s3"):
        options |= {f"{part}.port": port if part == "s3" else free_port(), f"{part}.port.grpc": free_port()}
    return [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]


@contextlib.contextmanager
def seaweedfs(folder):
    """Gives the port of its S3 server, which takes no keys but ours."""
    port = free_port()
    with (
        (folder / "weed.log").open("w") as log,
        subprocess.Popen(_weed_command(folder, port), cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            _wait_for(server, port)
            # It listens before it can store.
            for _ in range(60):
                with contextlib.suppress(BotoCoreError, ClientError):
                    Bucket(port).put("first", b"object")
                    break
                time.sleep(1)
            else:
                raise RuntimeError(f"SeaweedFS stores nothing. See {log.name}.")
            yield port
        finally:
            server.kill()


@pytest.fixture(scope="session")
def seaweedfs_port(tmp_path_factory):
    if not WEED.exists():
        pytest.skip("needs SeaweedFS: run .ci/servers")
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port:
        yield port


def _reached(made, monkeypatch):
    for name, value in made.env.items():
        monkeypatch.setenv(name, value)
    return made


@pytest.fixture
def bucket(moto_port, monkeypatch):
    """An empty bucket, which this process and its commands reach."""
    return _reached(Bucket(moto_port), monkeypatch)


@pytest.fixture
def real_bucket(seaweedfs_port, monkeypatch):
    """Like `bucket`, on a real server."""
    return _reached(Bucket(seaweedfs_port), monkeypatch)


@contextlib.contextmanager
def behind_a_proxy(bucket, monkeypatch):
    """The product goes through the proxy, if it has not used this bucket yet. The test's own client does not."""
    with TcpProxy(bucket.port) as proxy:
        bucket.env = variables(proxy.port)
        _reached(bucket, monkeypatch)
        yield proxy
