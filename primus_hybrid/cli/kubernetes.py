"""Write a Kubernetes manifest for a run: an indexed Job and its Service, which need no operator.

A pod that is pre-empted or fails is replaced, until the run is done. The config is frozen into the manifest. Paths
are those of the pods, which start in the current folder if it is on a volume, and otherwise in the first volume.

    primus-cli kubernetes --config mine.yaml --nodes 4 --image my/primus:1 --volume shared:/shared --out job.yaml
"""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from primus_hybrid import log
from primus_hybrid.cli.options import add_config, add_job_output, add_job_size, positive, refuse_to_replace
from primus_hybrid.errors import UserError

if TYPE_CHECKING:
    from primus_hybrid.config import Config
    from primus_hybrid.launch.kubernetes import Volume

GPU_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}
MAX_NAME = 52
"""A pod's host name, of at most 63 characters, adds its index to the Job's name."""
CREDENTIAL = re.compile(r"(^|_)(SECRET|TOKEN|PASSWORD|KEY|SAS)(_|$)", re.IGNORECASE)
URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def repeated(flag: str, metavar: str, help: str) -> None:
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=help)

    add_config(parser)
    add_job_size(parser)
    parser.add_argument("--image", required=True, help="an image in which this package is installed")
    parser.add_argument("--python", default="python3", metavar="PATH", help="the image's Python (default: python3)")
    repeated("--volume", "CLAIM:PATH[:ro]", "mount this PersistentVolumeClaim in every pod")
    repeated("--secret", "NAME", "a Secret whose keys become variables, such as a bucket's credentials")
    repeated("--env", "NAME=VALUE", "a variable that is no secret")
    parser.add_argument("--gpu-resource", metavar="NAME", help="default: amd.com/gpu or nvidia.com/gpu, by hardware=")
    repeated("--rdma", "NAME[=N]", "the cluster's resource for RDMA adapters, such as rdma/hca")
    repeated("--resource", "NAME=AMOUNT", "any other resource of a pod, such as memory=1500Gi")
    parser.add_argument(
        "--grace-seconds", type=positive, default=600, metavar="S", help="time to finish a step and save (default: 600)"
    )
    parser.add_argument("--job-name", help="default: the run folder's name")
    add_job_output(parser, "manifest")


def _name(args: argparse.Namespace, config: "Config") -> str:
    if args.job_name is None:
        name = re.sub(r"[^a-z0-9]+", "-", config.run.path.name.lower()).strip("-")
        return (name if name[:1].isalpha() else f"run-{name}")[:MAX_NAME].rstrip("-")
    if len(args.job_name) > MAX_NAME or not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", args.job_name):
        raise UserError(
            f"--job-name {args.job_name!r} is no name for a Job. Give up to {MAX_NAME} lower-case letters, digits and "
            "hyphens, beginning with a letter."
        )
    return args.job_name


def _variables(args: argparse.Namespace) -> dict[str, str]:
    variables = {}
    for entry in args.env:
        name, equals, value = entry.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UserError(f"--env {name!r} is not NAME=VALUE. The pods inherit nothing from this shell.")
        if CREDENTIAL.search(name) or URL_WITH_PASSWORD.search(value):
            raise UserError(f"--env {name} would put a credential into the manifest. Name a Secret with --secret.")
        variables[name] = value
    return variables


def _gpu_resource(args: argparse.Namespace, config: "Config") -> str | None:
    from primus_hybrid.launch.container import gpu_maker

    maker = gpu_maker(config)
    if args.gpu_resource or maker == "none":
        return args.gpu_resource
    if maker != "unknown":
        return GPU_RESOURCES[maker]
    guess = GPU_RESOURCES["amd" if "rocm" in args.image.lower() else "nvidia"]
    log.note(f"The pods ask for {guess}, going by the image's name. hardware=NAME or --gpu-resource decides that.")
    return guess


def _resources(args: argparse.Namespace, config: "Config") -> dict[str, str]:
    gpu = _gpu_resource(args, config)
    if gpu and args.nodes > 1 and not args.rdma:
        log.note("No --rdma is given, so the nodes may talk over TCP. `kubectl describe node` lists the resources.")
    entries = [f"{gpu}={args.gpus_per_node}"] if gpu else []
    entries += [entry if "=" in entry else f"{entry}=1" for entry in args.rdma]
    resources = {}
    for entry in (*entries, *args.resource):
        match = re.fullmatch(r"([\w./-]+)=(\d+(?:\.\d+)?(?:[mk]|[KMGTPE]i|[MGTPE])?)", entry, re.ASCII)
        if not match:
            raise UserError(f"{entry!r} is no resource and amount. Write it as in rdma/hca=8 or memory=1500Gi.")
        resources[match[1]] = match[2]
    return resources


def _volumes(args: argparse.Namespace) -> list["Volume"]:
    from primus_hybrid.launch.kubernetes import Volume

    volumes = [Volume.parse(text) for text in args.volume]
    if len({volume.path for volume in volumes}) < len(volumes):
        raise UserError("Two of --volume have the same path. Give each its own.")
    return volumes


def _manifest(args: argparse.Namespace) -> str:
    from primus_hybrid.config import config_yaml
    from primus_hybrid.config.compose import read_layers
    from primus_hybrid.launch.kubernetes import Pod, manifest, volume_of
    from primus_hybrid.launch.pod_checks import PodFiles, prepare_for_pods
    from primus_hybrid.launch.submission import train_command

    if not re.fullmatch(r"\S+", args.image):
        raise UserError(f"--image {args.image!r} names no image. Give one such as registry.example/primus:1.")
    volumes, variables = _volumes(args), _variables(args)
    folder = Path.cwd() if volume_of(Path.cwd(), volumes) else next((volume.path for volume in volumes), None)
    files = PodFiles(folder, volumes)
    layers = read_layers(args.config, args.overrides, args.config_dir)
    known = None if args.secret else variables
    config = prepare_for_pods(layers, args.nodes, args.gpus_per_node, files, known, args.force)
    ours = {"GPUS_PER_NODE": str(args.gpus_per_node)}
    runs_volume = files.volume_of(config.checkpoint.run_dir)
    if runs_volume:
        # The nodes share prepared text, and a new pod finds the kernels that were tuned.
        ours["XDG_CACHE_HOME"] = str(runs_volume.path / ".cache")
    pod = Pod(
        image=args.image,
        command=train_command(config, args.python, variables, args.force),
        config=config_yaml(config),
        folder=folder,
        volumes=volumes,
        resources=_resources(args, config),
        pins_memory=bool(args.rdma),
        variables=ours | variables,
        secrets=args.secret,
        grace_seconds=args.grace_seconds,
    )
    return manifest(_name(args, config), args.nodes, pod)


def run(args: argparse.Namespace) -> None:
    with log.captured() as notes:
        text = _manifest(args)
        refuse_to_replace(args.out, text, args.overwrite)
    notes.show()
    if args.out:
        args.out.write_text(text, encoding="utf-8")
        print(f"Wrote {args.out}. `kubectl apply -f` starts it.")
    else:
        print(text, end="")
