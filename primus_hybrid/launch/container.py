"""A Slurm job's launchers inside a container, under Pyxis or Apptainer: what they must see, and how they get in."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.bucket import is_url
from primus_hybrid.config import Config
from primus_hybrid.data.blend import name_and_path, root_of
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.scratch import default_cache_dir

IMAGES_OWN = {Path("/", name) for name in ("", "bin", "etc", "lib", "lib64", "opt", "sbin", "usr", "usr/local", "var")}
"""Mounting one of these would hide the image's software."""
GPU_ACCESS = {
    "apptainer": {"nvidia": "--nv", "amd": "--rocm"},
    # Enroot passes NVIDIA's GPUs by itself.
    "pyxis": {"nvidia": "", "amd": ",/dev/kfd:/dev/kfd,/dev/dri:/dev/dri"},
}
RDMA_DEVICES = "/dev/infiniband"
_PREPARATION = """
# An image's own variables beat those from outside, so these are set again inside.
inside=()
for name in NNODES GPUS_PER_NODE MASTER_ADDR MASTER_PORT PRIMUS_JOB_ID XDG_CACHE_HOME \\
    ${!HF_HOME@} ${!IP_INTERFACE@} ${!NCCL_@} ${!RCCL_@} ${!GLOO_@}; do
    inside+=("$name=${!name}")
done
"""


def _with_links(path: Path) -> Iterator[Path]:
    """A path, and each place that its symbolic links lead through."""
    yield Path(os.path.abspath(path))
    if link := next((part for part in (*reversed(path.parents), path) if part.is_symlink()), None):
        yield from _with_links(link.parent / link.readlink() / path.relative_to(link))


def _outermost(paths: Iterable[Path]) -> list[Path]:
    places = {place for path in paths if path.exists() for place in _with_links(path.absolute())} - IMAGES_OWN
    return sorted(place for place in places if places.isdisjoint(place.parents))


def folders_to_write(config: Config) -> list[Path]:
    """An engine mounts only what exists, so these must be made before the job starts."""
    named = [config.checkpoint.run_dir, config.data.data_cache_path, os.environ.get("HF_HOME")]
    shapes = config.logging.record_kernel_shapes
    return [default_cache_dir().parent, *map(Path, filter(None, named)), *([Path(shapes).parent] if shapes else [])]


def paths_to_read(config: Config, python: str) -> Iterator[Path]:
    yield Path.cwd()
    checkout = Path(__file__).parents[2]
    if (checkout / "pyproject.toml").is_file():
        yield checkout
    if (Path(python).parent.parent / "pyvenv.cfg").is_file():
        yield Path(python).parent.parent
    for word in config.data.train_data_path + config.data.valid_data_path:
        source = name_and_path(word)[1]
        if is_url(source):
            continue
        path = root_of(source)
        # The folder too, for the other files of a Megatron prefix.
        yield from (path, *([] if path.is_dir() else [path.parent]))
    tokenizer = Path(config.data.tokenizer_model).expanduser()
    yield tokenizer.parent if tokenizer.is_file() else tokenizer
    for run in (config.checkpoint.load, config.checkpoint.branch, config.training.teacher):
        if run and not is_url(run):
            yield RunFolder.named(run)[0].path


def gpu_maker(config: Config) -> str:
    """`nvidia`, `amd`, `none` or `unknown`. What is detected here says nothing about a job's nodes."""
    profile = "generic" if config.hardware.detected else config.hardware.profile
    makers = {"cpu": "none", "generic": "unknown"}
    return makers.get(profile, "amd" if profile.startswith(("mi", "strix")) else "nvidia")


def _own_mount(text: str) -> str:
    match = re.fullmatch(r"([^:,]+)(?::(/[^:,]*))?(:ro)?", text)
    if not match:
        raise UserError(f"--mount {text!r} is not PATH, PATH:/INSIDE or either with :ro. Give one mount each time.")
    path = os.path.abspath(os.path.expanduser(match[1]))
    return f"{path}:{match[2] or path}{match[3] or ''}"


@dataclass(frozen=True)
class Container:
    image: str
    engine: str
    mounts: Sequence[str]
    """Each as `OUTSIDE:INSIDE`."""
    gpus: str
    """`nvidia`, `amd`, `none`, or `unknown` until the job starts."""

    @classmethod
    def around(
        cls, config: Config, image: str, engine: str | None, paths: Iterable[Path], own_mounts: Sequence[str]
    ) -> "Container":
        """Mounts each of the paths that exists under its own name, so that the run's settings mean the same inside."""
        if not image or image.startswith("-"):
            raise UserError(f"--container {image!r} names no image. Give a file, or a name such as rocm/primus:v26.5.")
        local = Path(os.path.expanduser(image))
        is_apptainers = image.endswith(".sif") or "://" in image or local.is_dir()
        if local.exists() or image.endswith((".sif", ".sqsh")):
            # Pyxis would look a bare file name up in a registry.
            image = image if "://" in image else str(local.absolute())
        own = [_own_mount(text) for text in own_mounts]
        places = [str(place) for place in _outermost(paths) if not any(m.split(":")[1] == str(place) for m in own)]
        for place in places:
            if re.search(r"[,:\\\n]", place):
                raise UserError(f"{place!r} cannot be mounted, for its comma, colon, backslash or line break. Move it.")
        mounts = [*(f"{place}:{place}" for place in places), *own]
        return cls(image, engine or ("apptainer" if is_apptainers else "pyxis"), mounts, gpu_maker(config))

    def exports(self) -> str:
        """Prepared text and downloads stay in the mounted cache, whatever home the container gives the user."""
        return f"export XDG_CACHE_HOME={shlex.quote(str(default_cache_dir().parent.absolute()))}\n"

    def preparation(self) -> str:
        """Shell code that `entry` depends on."""
        access = {maker: shlex.quote(words) for maker, words in GPU_ACCESS[self.engine].items()}
        lines = [f"devices={access.get(self.gpus, '')}"]
        if self.gpus == "unknown":
            lines.append(f"if [ -e /dev/nvidiactl ]; then devices={access['nvidia']}")
            lines.append(f"elif [ -e /dev/kfd ]; then devices={access['amd']}; fi")
        # Without these NCCL falls back on sockets. Apptainer shows the host's /dev anyway.
        if self.engine == "pyxis" and not any(mount.split(":")[1] == RDMA_DEVICES for mount in self.mounts):
            lines.append(f"if [ -d {RDMA_DEVICES} ]; then devices+=,{RDMA_DEVICES}:{RDMA_DEVICES}; fi")
        return _PREPARATION + "\n".join(lines) + "\n"

    def entry(self) -> str:
        """The shell words between srun and a command. No shell stays in between, so signals reach the command."""
        image, mounts, folder = map(shlex.quote, (self.image, ",".join(self.mounts), str(Path.cwd())))
        if self.engine == "pyxis":
            options = f"--container-image={image} --container-workdir={folder} --container-writable"
            return f'{options} \\\n    --container-mounts={mounts}"$devices" \\\n    env "${{inside[@]}}"'
        return f'apptainer exec $devices --pwd {folder} \\\n    --bind {mounts} \\\n    {image} env "${{inside[@]}}"'
