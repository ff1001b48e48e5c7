"""What goes wrong in weeks on a cluster, each on the real command."""

import errno
import json
import os
import pickle
import random
import resource
import shutil
import signal
import time
from functools import cache, partial
from pathlib import Path

import psutil
import pytest
from support import Command, cli, losses, plant, records, train, training

STEPS = 8
SMALL = ["hybrid_layer_pattern=K-", f"train_iters={STEPS}", "save_interval=2"]
ENDLESS = ["train_iters=100000", "save_interval=100000", f"lr_decay_iters={STEPS}"]


two_ranks = pytest.mark.parametrize("ranks", [2])
"""For a fault that one rank meets and all must agree on."""
one_rank_and_two = pytest.mark.parametrize("ranks", [1, 2])
"""For signals, deaths and hangs."""


@pytest.fixture
def ranks():
    return 1


@pytest.fixture
def job(ranks):
    return [*SMALL, f"--nproc={ranks}"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    @cache
    def run_of(*words):
        run = tmp_path_factory.mktemp("whole")
        train(run, *words).ok
        return run

    return run_of


@pytest.fixture
def whole(finished_run, job):
    return finished_run(*job)


def saved(run):
    return sorted(path.name.removeprefix("step_").lstrip("0") for path in (run / "checkpoints").iterdir())


def logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def running(run, *words):
    command = Command(*training(run, *words, *ENDLESS))
    command.wait_until(lambda: logged(run) >= 2)
    return command


def last_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def die(*args):
    os.kill(os.getpid(), signal.SIGKILL)


def at_step(steps, fault):
    plant("primus_hybrid.training.step.Stepper.train", lambda self, step, *_: step in steps and last_rank(), fault)


def kill_before_commit():
    plant("primus_hybrid.training.saving.commit", lambda run, manifest, *_: manifest.step == 6, die)


def kill_while_pruning():
    def half_remove(folder):
        next(Path(folder).glob("*.safetensors")).unlink()
        die()

    plant("shutil.rmtree", lambda folder: "step_00000004" in str(folder), half_remove)


@pytest.mark.parametrize(("fault", "ranks"), [(kill_before_commit, 2), (kill_while_pruning, 1)])
def test_a_kill_inside_a_save_or_a_prune_loses_nothing(tmp_path, job, whole, fault):
    words = [*job, "keep_last=1", "keep_steps=3"]
    assert train(tmp_path, *words, "max_restarts=0", prepare=fault).code != 0
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert f"resuming after step {4 if fault is kill_before_commit else 6}" in train(tmp_path, *words).ok.out
    assert losses(tmp_path) == losses(whole)
    assert saved(tmp_path) == ["3", "8"]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "ranks"), list(enumerate([1, 1, 2, 2, 2])))
def test_kills_at_random_moments(tmp_path, job, seed):
    """Three kills a run."""
    moments = random.Random(seed)
    words = [
        *job,
        "model=ling_tiny",
        "hybrid_layer_pattern=KE+-",
        "lr_decay_iters=20",
        "save_interval=1",
        "keep_last=2",
        "max_restarts=0",
    ]
    run = tmp_path / "killed"
    for _ in range(3):
        target = logged(run) + moments.randint(0, 6)
        command = Command(*training(run, *words, "train_iters=100000"))
        command.wait_until(lambda: logged(run) >= target and "run:" in (command.output / "out").read_text())  # noqa: B023
        time.sleep(moments.uniform(0, 0.3))
        moments.choice([psutil.Process(command.pid), *psutil.Process(command.pid).children()]).kill()
        assert command.result().code != 0
    last = logged(run) + 5
    for folder in (run, tmp_path / "whole"):
        train(folder, *words, f"train_iters={last}").ok
    assert [record["step"] for record in records(run)] == list(range(1, last + 1))
    assert losses(run) == losses(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda number: number.name)
@one_rank_and_two
def test_a_signal_saves_and_exits(tmp_path, job, number):
    command = running(tmp_path, *job)
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)
    result = command.result()
    assert result.code == (143 if number == signal.SIGTERM else 0)
    assert f"by {number.name}" in result.out
    assert result.err == ""
    assert saved(tmp_path) == [str(logged(tmp_path))]


def signal_at_step_three():
    at_step([3], lambda *args: os.kill(os.getpid(), signal.SIGTERM))


@two_ranks
def test_a_signal_to_one_rank_stops_all_within_the_step(tmp_path, job, whole):
    result = train(tmp_path, *job, prepare=signal_at_step_three)
    assert result.code == 143 and "Stopped at step 3 by SIGTERM" in result.out
    train(tmp_path, *job).ok
    assert losses(tmp_path) == losses(whole)


@two_ranks
def test_a_wall_time_limit_saves_and_exits(tmp_path, job):
    assert "by exit_duration_in_mins" in train(tmp_path, *job, *ENDLESS, "exit_duration_in_mins=0.001").ok.out
    assert saved(tmp_path) == ["1"]


def hang_at_step_three():
    at_step([3], lambda *args: time.sleep(1000))


@one_rank_and_two
def test_a_second_ctrl_c_quits_a_run_that_cannot_finish_its_step(tmp_path, job):
    command = Command(*training(tmp_path, *job), prepare=hang_at_step_three)
    command.wait_until(lambda: logged(tmp_path) == 2)
    for _ in range(2):
        time.sleep(1.5)
        os.killpg(command.pid, signal.SIGINT)
    result = command.result(60)
    assert result.code in (1, 130)
    assert "Traceback" not in result.err


def fill_the_disk_at_step_four():
    def limit(*args):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    at_step([4], limit)


@two_ranks
def test_a_full_disk_keeps_earlier_checkpoints(tmp_path, job, whole):
    result = train(tmp_path, *job, "keep_last=1", "async_save=false", prepare=fill_the_disk_at_step_four)
    result.refused("Cannot write", "step_00000004", "Earlier checkpoints are untouched", code=1)
    assert saved(tmp_path) == ["2"]
    train(tmp_path, *job).ok
    assert losses(tmp_path) == losses(whole)


def no_space(place):
    def fail(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    plant(place, lambda *args: True, fail)


@pytest.mark.parametrize(
    "place", ["primus_hybrid.checkpoint.writer.flush", "primus_hybrid.training.metrics.Metrics.log"]
)
@two_ranks
def test_no_space_in_the_background_or_for_metrics_is_a_clear_error(tmp_path, job, place):
    train(tmp_path, *job, prepare=partial(no_space, place)).refused("No space left", code=1)


@one_rank_and_two
def test_an_unwritable_folder_is_found_before_the_first_step(tmp_path, job):
    (tmp_path / "file").touch()
    assert "step" not in train(tmp_path / "file" / "run", *job).refused("Cannot write to run_dir").out


def test_a_folder_with_the_users_own_files_is_not_taken_over(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    train(tmp_path).refused("would replace")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def truncate(folder):
    os.truncate(max(folder.glob("*.safetensors")), 1000)
    return "is truncated"


def flip_a_bit(folder):
    path = max(folder.glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)
    return "was altered"


def edit_the_manifest(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"optimizer_steps": 1}))
    return "manifest.json was altered"


@pytest.mark.parametrize(("damage", "ranks"), [(truncate, 1), (flip_a_bit, 2), (edit_the_manifest, 1)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, job, whole, damage):
    run = shutil.copytree(whole, tmp_path / "run")
    cause = damage(run / "checkpoints" / "step_00000008")
    result = train(run, *job).ok
    assert all(words in result.out for words in ("step_00000008 is damaged", cause, "resuming after step 6"))
    assert losses(run) == losses(whole)
    assert "8.damaged" in saved(run)


@two_ranks
def test_a_run_whose_checkpoints_are_all_damaged_is_not_overwritten(tmp_path, job, whole):
    run = shutil.copytree(whole, tmp_path / "run")
    for folder in (run / "checkpoints").iterdir():
        truncate(folder)
    train(run, *job).refused("No earlier one is whole")
    assert (saved(run), losses(run)) == (saved(whole), losses(whole))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_strangers_checkpoint_runs_no_code(tmp_path, job, whole):
    run, mark = shutil.copytree(whole, tmp_path / "run"), tmp_path / "mark"
    for name in (".metadata", "common.pt", "model.pt"):
        (run / "checkpoints" / "step_00000008" / name).write_bytes(pickle.dumps(Payload(mark)))
    train(tmp_path / "new", *job, "train_iters=1", f"load={run}").ok
    (run / "config.yaml").write_text(f"model: !!python/object/apply:os.mkdir [{mark}]")
    train(tmp_path / "newer", *job, f"load={run}").refused("config.yaml")
    assert not mark.exists()


def poison_gradients(steps):
    def poison(optimizer, *args):
        for parameter in optimizer.model.parameters():
            parameter.main_grad.fill_(float("nan"))

    at_step(range(100), lambda stepper, step, *_: os.environ.update(STEP=str(step)))
    plant(
        "primus_hybrid.model.optimizer.Optimizer.grad_norm",
        lambda *args: int(os.environ.get("STEP", 0)) in steps,
        poison,
    )


@two_ranks
def test_a_few_non_finite_steps_are_skipped_and_logged(tmp_path, job):
    result = train(tmp_path, *job, "save_retain_interval=1", prepare=partial(poison_gradients, (3, 4))).ok
    assert "step 3 was skipped" in result.out
    assert [(r["step"], r["grad_norm"]) for r in records(tmp_path) if r.get("skipped")] == [(3, None), (4, None)]
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]
    before, after = (sorted((tmp_path / "checkpoints" / f"step_0000000{step}").glob("part_*")) for step in (2, 4))
    from safetensors.numpy import load_file

    for old, new in zip(map(load_file, before), map(load_file, after), strict=True):
        assert all((old[name] == new[name]).all() for name in old)


@pytest.mark.parametrize("steps", [(1, 3, 5, 7), (7, 8)], ids=["scattered", "at the end"])
def test_more_non_finite_steps_end_the_run(tmp_path, steps):
    train(tmp_path, *SMALL, prepare=partial(poison_gradients, steps)).refused(str(steps)[1:-1], "not finite", code=1)


def poison_a_weight():
    at_step([3], lambda stepper, *args: stepper.model.parameters()[1].detach().fill_(float("nan")))


@pytest.mark.parametrize("last_step", [4, STEPS])
@two_ranks
def test_a_nan_weight_ends_the_run_without_a_new_checkpoint(tmp_path, job, last_step):
    train(tmp_path, *job, f"train_iters={last_step}", prepare=poison_a_weight).refused("not finite", code=1)
    assert saved(tmp_path) == ["2"]


@one_rank_and_two
def test_a_second_job_on_the_same_folder_is_refused(tmp_path, job):
    first = running(tmp_path, *job)
    train(tmp_path, *job).refused("Another job is using")
    os.kill(first.pid, signal.SIGUSR1)
    first.result().ok
    assert [record["step"] for record in records(tmp_path)] == list(range(1, logged(tmp_path) + 1))


def test_a_killed_launcher_takes_its_ranks_along(tmp_path):
    command = running(tmp_path, *SMALL, "--nproc=2")
    ranks = psutil.Process(command.pid).children()
    os.kill(command.pid, signal.SIGKILL)
    psutil.wait_procs(ranks, timeout=10)
    assert not [rank for rank in ranks if rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE]


def test_resuming_as_another_run_is_refused_with_the_differences(tmp_path, job):
    run, text = tmp_path / "run", tmp_path / "text.txt"
    text.write_text("some words " * 50)
    words = [*job, f"train_data_path={text}", "exit_interval=1"]
    train(run, *words).ok
    before = (run / "config.yaml").read_text()
    train(run, *words, "hidden_size=64", "seed=5").refused("hidden_size was 128 and is 64", "seed was 1234", "load=")
    train(run, *words, "train_data_path=builtin:pydoc").refused("train_data_path was", "load=")
    train(run, *words, "global_batch_size=8").refused("global_batch_size was 4 and is 8")
    text.write_text("other words " * 50)
    train(run, *words).refused("content of train_data_path", "load=")
    assert (run / "config.yaml").read_text() == before


def test_resuming_with_another_tokenizer_is_refused(tmp_path, job, whole):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "the": 1, "</s>": 2}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (tmp_path / "words").mkdir()
    tokenizer.save(str(tmp_path / "words" / "tokenizer.json"))
    (tmp_path / "words" / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    other = f"tokenizer_model={tmp_path / 'words'}"
    train(whole, *job, other).refused("tokenizer_model was bytes", "load=")
    train(tmp_path / "new", *job, other, f"load={whole}").refused("is not the tokenizer")


def test_a_resumed_run_keeps_its_global_batch_and_refuses_another_in_a_file(tmp_path):
    def launch(line):
        (tmp_path / "mine.yaml").write_text(f"defaults: [quickstart]\nseq_length: 16\nexit_interval: 1\n{line}")
        return cli("train", "--config", tmp_path / "mine.yaml", *SMALL, f"run_dir={tmp_path / 'run'}")

    launch("global_batch_size: 4").ok
    launch("global_batch_size: 8").refused("global_batch_size was 4 and is 8", "branch=")
    assert "keeps its global_batch_size of 4" in launch("").ok.out
    assert records(tmp_path / "run")[-1]["tokens"] == 2 * 4 * 16


def break_wandb():
    def refuse(*args):
        raise ConnectionError("no route to the server")

    plant("wandb.init", lambda *args: True, refuse)


def test_a_logger_that_cannot_connect_never_stops_training(tmp_path, job, whole):
    result = train(tmp_path, *job, "wandb_project=trial", prepare=break_wandb).ok
    assert "no route to the server" in result.out
    assert losses(tmp_path) == losses(whole)


def block_the_writer_until_step_five():
    def wait(run, *args):
        while logged(run.path) < 5:
            time.sleep(0.01)

    plant("primus_hybrid.training.saving.write_file", lambda run, step, *args: step == 3, wait)


@two_ranks
def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, job, whole):
    train(tmp_path, *job, "save_interval=3", prepare=block_the_writer_until_step_five).ok
    assert "save_stall_s" in records(tmp_path)[3]
    for step in (6, 8):
        shutil.rmtree(tmp_path / "checkpoints" / f"step_0000000{step}")
    train(tmp_path, *job).ok
    assert losses(tmp_path) == losses(whole)


def with_little_host_memory():
    memory = psutil.virtual_memory()
    psutil.virtual_memory = lambda: memory._replace(available=1 << 20)


@two_ranks
def test_a_save_that_has_no_room_on_the_host_goes_in_parts(tmp_path, job, whole):
    train(tmp_path, *job, "exit_interval=4", prepare=with_little_host_memory).ok
    parts = list((tmp_path / "checkpoints/step_00000004").glob("part_*"))
    assert len(parts) > 3 and len(list((whole / "checkpoints/step_00000008").glob("part_*"))) <= 2
    train(tmp_path, *job).ok
    assert losses(tmp_path) == losses(whole)
