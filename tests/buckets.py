"""S3 servers on the loopback interface, and the variables that lead a client to one of them and nowhere else."""

import contextlib
import socket
import subprocess
import sys
import time
import uuid

import boto3
import pytest
from support import free_port

KEY, SECRET = "AKIADUMMYDUMMYDUMMY0", "dummy-secret-that-must-not-leak"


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


@pytest.fixture(scope="session")
def moto_port():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


@pytest.fixture
def bucket(moto_port, monkeypatch):
    """An empty bucket, which this process and its commands reach."""
    made = Bucket(moto_port)
    for name, value in made.env.items():
        monkeypatch.setenv(name, value)
    return made
