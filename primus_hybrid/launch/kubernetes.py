"""A run as an indexed Job, with one pod for each node, and the headless Service by which the pods find the first."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from primus_hybrid.errors import FAILED_FOR_GOOD, JOB_ID, MISTAKE, TERMINATED, UserError
from primus_hybrid.hardware.topology import DEFAULT_PORT

CONFIG = "PRIMUS_JOB_CONFIG"
MAX_CONFIG_BYTES = 120 << 10
"""Linux starts no program that has a variable of 128 KiB."""
_WITH_CONFIG = f'file=`mktemp -d`/job.yaml && printf %s "${CONFIG}" > "$file" && exec "$@" --config "$file"'
CANNOT_START = [126, 127]
"""The shell's statuses for a Python that the image lacks."""
FAILURES_PER_NODE = 20
"""The launchers give up on a run themselves. This bounds the failures that they do not live to count."""


@dataclass(frozen=True)
class Volume:
    claim: str
    path: Path
    read_only: bool

    @classmethod
    def parse(cls, text: str) -> "Volume":
        match = re.fullmatch(r"([a-z0-9](?:[a-z0-9.-]*[a-z0-9])?):(/[^:]+)(:ro)?", text)
        if not match:
            raise UserError(f"--volume {text!r} is not CLAIM:/PATH or CLAIM:/PATH:ro, with a claim's lower-case name.")
        return cls(match[1], Path(os.path.normpath(match[2])), bool(match[3]))


def volume_of(path: Path, volumes: Sequence[Volume]) -> Volume | None:
    """The innermost one that holds an absolute path."""
    holders = [volume for volume in volumes if Path(os.path.normpath(path)).is_relative_to(volume.path)]
    return max(holders, key=lambda volume: len(volume.path.parts), default=None)


@dataclass(frozen=True)
class Pod:
    image: str
    command: Sequence[str]
    """It is given `--config` and a file that holds `config`."""
    config: str
    folder: Path | None
    """Where the command starts, unless the image decides."""
    volumes: Sequence[Volume]
    resources: Mapping[str, str]
    pins_memory: bool
    variables: Mapping[str, str]
    secrets: Sequence[str]
    grace_seconds: int


def _literal(text: str) -> str:
    """In a command or a variable, Kubernetes replaces `$(NAME)`, and makes one dollar of two."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _variables(name: str, nodes: int, pod: Pod) -> list[dict[str, Any]]:
    """The Job controller adds JOB_COMPLETION_INDEX, which is the node's rank."""
    if len(pod.config.encode()) > MAX_CONFIG_BYTES:
        raise UserError(
            f"The config is over {MAX_CONFIG_BYTES >> 10} KiB, which a pod's variable cannot hold. "
            "Name the data by folders or globs."
        )
    values = {"NNODES": str(nodes), "MASTER_ADDR": f"{name}-0.{name}", "MASTER_PORT": str(DEFAULT_PORT)}
    values |= {**pod.variables, CONFIG: pod.config}
    fields = {JOB_ID: "metadata.labels['batch.kubernetes.io/controller-uid']", "PRIMUS_HOST": "spec.nodeName"}
    return [
        *({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}} for variable, path in fields.items()),
        *({"name": variable, "value": _literal(value)} for variable, value in values.items()),
    ]


def _pod_spec(name: str, nodes: int, pod: Pod) -> dict[str, Any]:
    # A container's own /dev/shm has 64 MiB, which is too little for NCCL.
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts: list[dict[str, Any]] = [{"name": "shm", "mountPath": "/dev/shm"}]
    claims = list(dict.fromkeys(volume.claim for volume in pod.volumes))
    for number, claim in enumerate(claims):
        volumes.append({"name": f"volume-{number}", "persistentVolumeClaim": {"claimName": claim}})
    for volume in pod.volumes:
        number = claims.index(volume.claim)
        mounts.append({"name": f"volume-{number}", "mountPath": str(volume.path), "readOnly": volume.read_only})
    container: dict[str, Any] = {
        "name": "train",
        "image": pod.image,
        "command": [_literal(word) for word in ("sh", "-c", _WITH_CONFIG, "sh", *pod.command)],
        "workingDir": pod.folder and str(pod.folder),
        "resources": pod.resources and {"limits": dict(pod.resources)},
        "securityContext": pod.pins_memory and {"capabilities": {"add": ["IPC_LOCK"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
        "envFrom": [{"secretRef": {"name": secret}} for secret in pod.secrets],
        "env": _variables(name, nodes, pod),
    }
    return {
        "restartPolicy": "Never",
        "subdomain": name,
        "terminationGracePeriodSeconds": pod.grace_seconds,
        # Otherwise the launcher is process 1, which ignores the signals that it does not handle and inherits orphans.
        "shareProcessNamespace": True,
        "volumes": volumes,
        "containers": [{key: value for key, value in container.items() if value}],
    }


def _on_statuses(action: str, statuses: list[int]) -> dict[str, Any]:
    return {"action": action, "onExitCodes": {"containerName": "train", "operator": "In", "values": statuses}}


def _job(name: str, nodes: int, pod: Pod) -> dict[str, Any]:
    rules = [
        _on_statuses("FailJob", [MISTAKE, FAILED_FOR_GOOD]),
        _on_statuses("FailJob", CANNOT_START),
        _on_statuses("Ignore", [TERMINATED]),
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimit": FAILURES_PER_NODE * nodes,
        "podFailurePolicy": {"rules": rules},
        # A pod that is still saving must not meet its successor.
        "podReplacementPolicy": "Failed",
        "template": {"metadata": {"labels": {"primus-hybrid/job": name}}, "spec": _pod_spec(name, nodes, pod)},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def _service(name: str) -> dict[str, Any]:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"primus-hybrid/job": name}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


class _Dumper(yaml.SafeDumper):
    """Quotes more than PyYAML would, because kubectl takes words such as `y` and `1e3` for a boolean or a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"[A-Za-z/][\w./-]+", text, re.ASCII)
        style = "|" if "\n" in text else None if is_plain else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def manifest(name: str, nodes: int, pod: Pod) -> str:
    return yaml.dump_all([_service(name), _job(name, nodes, pod)], Dumper=_Dumper, sort_keys=False, width=120)
