"""The set-up hook, the container and the log, with the script run by bash against stand-ins that echo their words."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, cli

from primus_hybrid import load_config
from primus_hybrid.launch.container import paths_to_read

ECHO = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"words": sys.argv[1:], "environment": dict(os.environ), "folder": os.getcwd()}}))
"""
RUN = ["slurm", "--config", "quickstart", "--gpus-per-node", 2]


@pytest.fixture
def home(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, text in {"srun": ECHO, "scontrol": "#!/bin/sh\necho n1\n"}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "work").mkdir()
    return tmp_path


def job(home, *words, prepare=None, **variables):
    script = cli(*RUN, *words, cwd=home / "work", env={"XDG_CACHE_HOME": home / "cache"}, prepare=prepare).ok.out
    slurm = {"PATH": f"{home}/bin:{os.defpath}", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "42"}
    return subprocess.run(["bash", "-c", script], env=slurm | variables, capture_output=True, text=True, cwd=home)


def srun(home, *words, **variables):
    return json.loads(job(home, *words, **variables).stdout)


def after(words, flag):
    return words[words.index(flag) + 1]


def test_the_prologue_runs_in_order_and_srun_inherits_it(home):
    (home / "work/my env.sh").write_text('set -euo pipefail\nexport B="$A on $NNODES node" MASTER_PORT=7\ncd /\n')
    seen = srun(home, "--setup", "export A=$(echo one)  # {a comment}", "--setup", "my env.sh")
    assert (seen["environment"]["B"], seen["environment"]["MASTER_PORT"]) == ("one on 1 node", "7")
    assert (seen["folder"], seen["words"][2]) == (str(home / "work"), sys.executable)


def test_a_prologue_that_fails_ends_the_job_before_training(home):
    result = job(home, "--setup", "module-that-is-missing load rocm; true")
    assert (result.returncode, result.stdout) == (1, "")
    assert "--setup failed with status 127 at: module-that-is-missing load rocm" in result.stderr


@pytest.mark.parametrize("text", ["echo 'open", "cat <<END", "echo \\"])
def test_a_prologue_that_would_swallow_the_script_is_refused(home, text):
    cli(*RUN, "--setup", text, cwd=home).refused("--setup", "not whole shell code")


def test_a_prologue_file_is_found_in_the_home_or_refused(home):
    (home / "env.sh").touch()
    script = cli(*RUN, "--setup", "~/env.sh", cwd=home / "work", env={"HOME": home}).ok.out
    assert f"\nsource {home}/env.sh\n" in script
    cli(*RUN, "--setup", "env.sh", cwd=home / "work").refused("env.sh names no file")
    (home / "env.sh").write_bytes(b"export NCCL_IB_HCA=mlx5\r\n")
    cli(*RUN, "--setup", "env.sh", cwd=home).refused("Windows line ends")


def test_the_log_has_its_folder_before_sbatch_opens_it(home):
    script = cli(*RUN, "run_dir=runs/10%j", cwd=home).ok.out
    assert f"#SBATCH --output={home}/runs/10%%j/slurm-%j.log\n" in script
    assert (home / "runs/10%j").is_dir()
    cli(*RUN, "run_dir=bin/srun/run", cwd=home).refused("Cannot make", "bin/srun/run")
    cli(*RUN, "run_dir=a\\b", cwd=home).refused("cannot open a log", "--sbatch output=")
    assert cli(*RUN, "run_dir=a\\b", "--sbatch", "output=mine.log", cwd=home).ok.out.count("--output") == 1


def test_the_container_sees_every_file_of_the_run(home):
    for file in (
        "configs/mine.yaml",
        "scratch/tokens/web.idx",
        "held/out.jsonl",
        "words/tokenizer.json",
        "v/pyvenv.cfg",
    ):
        (home / file).parent.mkdir(parents=True)
        (home / file).write_text("defaults: [quickstart]\n")
    (home / "disk").symlink_to("scratch")
    (home / "work/data").symlink_to(home / "disk/tokens")
    words = ["--config", home / "configs/mine.yaml", "train_data_path=data/web", f"run_dir={home}/runs/a"]
    words += [f"valid_data_path={home}/held/out.jsonl", f"tokenizer_model={home}/words", f"data_cache_path={home}/text"]
    words += ["--container", "a.sif", "--python", home / "v/bin/python", "--mount", "../bin:/tools:ro"]
    seen = srun(home, *words)["words"]
    *same, own = after(seen, "--bind").split(",")
    names = ["work", "disk/tokens", "scratch/tokens", "held", "words", "v", "runs/a", "text", "cache"]
    assert {f"{path}:{path}" for path in (ROOT.resolve(), *(home / name for name in names))} <= set(same)
    assert all(
        Path(mount.partition(":")[0]).exists() and not home.is_relative_to(mount.split(":")[0]) for mount in same
    )
    assert (own, after(seen, "--pwd")) == (f"{home}/bin:/tools:ro", str(home / "work"))
    assert seen[seen.index("-m") - 1] == str(home / "v/bin/python")


def test_the_container_sees_a_teacher_on_a_disk(home):
    (home / "teacher").mkdir()
    words = ["objective=distill", f"teacher={home}/teacher@5"]
    assert home / "teacher" in paths_to_read(load_config("quickstart", words), "python3")


def test_the_images_own_folders_are_not_hidden(home):
    mounts = after(srun(home, "--container", "a.sif", "train_data_path=/etc/passwd")["words"], "--bind").split(",")
    assert "/etc/passwd:/etc/passwd" in mounts
    assert "/etc:/etc" not in mounts


@pytest.mark.parametrize(("hardware", "flags"), [("h100", ["--nv"]), ("mi355x", ["--rocm"]), ("cpu", [])])
def test_apptainer_is_given_the_gpus(home, hardware, flags):
    words = srun(home, "--container", "docker://rocm/primus:v26.5", f"hardware={hardware}")["words"]
    assert words[2 : words.index("--pwd")] == ["apptainer", "exec", *flags]
    assert words[words.index("env") - 1] == "docker://rocm/primus:v26.5"


def test_pyxis_gets_the_image_the_devices_and_the_users_variables(home):
    image, name = "rocm/primus:v26.5", "wandb_exp_name=it's $(touch mark)"
    words = srun(home, "--container", image, "hardware=mi300x", name, NCCL_IB_HCA="^a b", HF_TOKEN="secret")["words"]
    options, inside = words[: words.index("env")], words[words.index("env") :]
    assert {f"--container-image={image}", f"--container-workdir={home}/work"} <= set(options)
    assert ",/dev/kfd:/dev/kfd,/dev/dri:/dev/dri" in options[-1]
    assert {"NCCL_IB_HCA=^a b", "MASTER_ADDR=n1", "PRIMUS_JOB_ID=slurm-42", f"XDG_CACHE_HOME={home}/cache"} <= set(
        inside
    )
    assert inside[inside.index("-m") - 1] == "python3"
    assert f"{name.replace('=', ': ')}\n" in Path(inside[-1]).read_text()
    assert not any("secret" in word for word in words)
    assert not list(home.rglob("mark"))


def with_adapters_in_the_folder():
    from primus_hybrid.launch import container

    container.RDMA_DEVICES = os.path.abspath("infiniband")


def test_pyxis_gets_the_rdma_adapters_where_there_are_any(home):
    adapters = home / "work/infiniband"
    for is_there in (False, True):
        words = srun(home, "--container", "a.sqsh", prepare=with_adapters_in_the_folder)["words"]
        assert words[words.index("env") - 1].endswith(f",{adapters}:{adapters}") == is_there
        adapters.mkdir(exist_ok=True)


def test_a_file_of_an_image_is_named_in_full_and_as_text(home):
    words = srun(home, "--container", "my $(touch mark).sqsh")["words"]
    assert f"--container-image={home}/work/my $(touch mark).sqsh" in words
    assert "apptainer" in srun(home, "--container", "a.sqsh", "--container-engine", "apptainer")["words"]
    assert "a.sqsh does not exist here" in cli(*RUN, "--container", "a.sqsh", cwd=home).ok.err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--mount", "/data"], "Give --container"),
        (["--container", ""], "names no image"),
        (["--container", "a", "--mount", "/a,/b"], "one mount each time"),
        (["--container", "a", "run_dir=../a:b"], "cannot be mounted"),
    ],
)
def test_mistakes_about_the_container_are_refused(home, words, complaint):
    cli(*RUN, *words, cwd=home / "work").refused(complaint)
