"""Second attempts, nodes that disagree, signals at awkward moments, and what a resume reads."""

import json
import os
import shutil
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Command, cli, free_port, losses, plant, records, train, training

from primus_hybrid.run import MetricsFile

SMALL = ["hybrid_layer_pattern=K-", "hidden_size=32", "train_iters=6", "save_interval=2"]
VALIDATED = [*SMALL, "valid_data_path=builtin:pydoc", "train_on_held_out=true", "eval_interval=2", "eval_iters=3"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("whole"), *VALIDATED).ok
    return run


def two_nodes(first, second, folders=(None, None)):
    cluster = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        Command(*words, env=cluster | {"NODE_RANK": node}, cwd=folders[node], prepare=look_only_briefly)
        for node, words in enumerate((first, second))
    ]
    return [node.result(60) for node in nodes]


def look_only_briefly():
    from primus_hybrid.training import agreement

    agreement.SIGHT_SECONDS = 0.1


def test_nodes_with_other_settings_or_data_name_them(tmp_path):
    (tmp_path / "other.txt").write_text("other words " * 50)
    words = training(tmp_path / "run", *SMALL)
    other = ["seed=5", "lr=1", "tensor_model_parallel_size=2", f"train_data_path={tmp_path / 'other.txt'}"]
    for node in two_nodes(words, words + other):
        node.refused("seed is 1234 on node 0 and 5 on node 1", "lr is", "tensor_model", "content of train_data_path")


def test_a_mistake_on_one_node_ends_them_all(tmp_path):
    words = training(tmp_path, *SMALL)
    for node in two_nodes(words, [*words, "train_data_path=nowhere"]):
        node.refused("On node 1: No data at nowhere")


def test_nodes_must_share_the_run_folder_and_load_the_same_checkpoint(tmp_path, whole):
    folders = [tmp_path / "a", tmp_path / "b"]
    shutil.copytree(whole, folders[0] / "source")
    train(folders[1] / "source", *SMALL, "lr=1e-4").ok
    words = training("run", *SMALL)
    for node in two_nodes(words, words, folders):
        node.refused("On node 1", "all nodes share")
    words = training(tmp_path / "shared", *SMALL, "load=source")
    for node in two_nodes(words, words, folders):
        node.refused("the checkpoint of step 6 is")


def rename_at_step_three(run):
    def rename(*args):
        run.rename(run.with_name("renamed"))

    leads = lambda stepper, step, *_: step == 3 and os.environ["RANK"] == "0"  # noqa: E731
    plant("primus_hybrid.training.step.Stepper.train", leads, rename)


def test_a_run_that_is_renamed_stays_in_one_piece(tmp_path):
    words = [*SMALL, "--nproc=2", "tensorboard=true", "async_save=false"]
    result = train(tmp_path / "run", *words, prepare=partial(rename_at_step_three, tmp_path / "run")).ok
    assert "was renamed" in result.out and result.err == ""
    assert [path.name for path in tmp_path.iterdir()] == ["renamed"]
    assert "already done 6" in cli("train", "--config", tmp_path / "renamed").ok.out


@pytest.mark.parametrize("released", [False, True])
def test_a_run_whose_checkpoints_were_moved_away_is_left_alone(tmp_path, whole, released):
    run = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    if released:
        (run / ".last-save").unlink()
        (run / "config.yaml").write_text((run / "config.yaml").read_text().partition("origin:")[0])
    train(run, *SMALL).refused("checkpoints are gone")
    assert losses(run) == losses(whole)


def test_an_attempt_that_saved_nothing_is_set_aside(tmp_path):
    train(tmp_path, *SMALL, "save_checkpoints=false", "train_iters=2").ok
    before = losses(tmp_path)
    assert "earlier_attempts/1" in train(tmp_path, *SMALL, "train_iters=1").ok.out
    assert losses(tmp_path / "earlier_attempts/1") == before


def test_the_users_files_are_not_replaced_or_pruned(tmp_path, whole):
    (tmp_path / "metrics.jsonl").write_text("mine")
    train(tmp_path).refused("would replace")
    train(tmp_path / "new", f"record_kernel_shapes={tmp_path / 'metrics.jsonl'}").refused("would replace")
    (tmp_path / "dump").mkdir()
    (tmp_path / "dump/config.yaml").write_text(train(tmp_path / "dump", "--dry-run").ok.out)
    train(tmp_path / "dump").refused("would replace")
    (tmp_path / "page.html").write_text("mine")
    cli("report", whole, "--out", tmp_path / "page.html").refused("not one of our reports")
    run = shutil.copytree(whole, tmp_path / "run")
    (run / "checkpoints/step_00000002/scores.txt").write_text("mine")
    assert "step 2 is kept" in train(run, *VALIDATED, "train_iters=7", "keep_last=1").ok.out
    assert sorted(path.name[-1] for path in (run / "checkpoints").iterdir()) == ["2", "7"]


def in_the_second_validation(number):
    batches = []
    place = "primus_hybrid.training.step.Stepper._run"
    plant(place, lambda *args: not torch.is_grad_enabled(), lambda *args: count_and_signal(batches, number))


def count_and_signal(batches, number):
    batches.append(1)
    assert len(batches) <= 4, "the validation went on"
    if len(batches) == 4:
        os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_step_is_saved_before_its_validation_which_a_signal_cuts_short(tmp_path, whole, number):
    words = [*VALIDATED, "async_save=false", "max_restarts=0"]
    result = train(tmp_path, *words, prepare=partial(in_the_second_validation, number))
    assert result.code == (143 if number == signal.SIGTERM else -9)
    assert "resuming after step 4" in train(tmp_path, *VALIDATED).ok.out
    for name in ("step", "loss", "val_loss"):
        assert [record.get(name) for record in records(tmp_path)] == [record.get(name) for record in records(whole)]


def stall_in_start_up(mark):
    def stall(*args):
        mark.touch()
        time.sleep(100)

    plant("primus_hybrid.training.startup.open_checkpoint_of", lambda *args: True, stall)


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGUSR1), (2, signal.SIGUSR1), (2, signal.SIGTERM)])
def test_a_signal_during_start_up_ends_the_launch_in_peace(tmp_path, ranks, number):
    mark = tmp_path / "stalled"
    command = Command(*training(tmp_path / "run", *SMALL, f"--nproc={ranks}"), prepare=partial(stall_in_start_up, mark))
    command.wait_until(mark.exists)
    os.kill(command.pid, number)
    result = command.result(30)
    assert result.code == (143 if number == signal.SIGTERM else 0)
    assert (result.out.count(f"Stopped by {number.name} during start-up"), result.err) == (1, "")


@pytest.mark.slow
@pytest.mark.parametrize("variables", [{"NNODES": 2}, {"RANK": 0, "WORLD_SIZE": 2}], ids=["ours", "torchrun's"])
def test_a_signal_ends_the_wait_for_a_node_that_never_comes(tmp_path, variables):
    cluster = variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = Command(*training(tmp_path, *SMALL), env=cluster)
    time.sleep(3)
    os.kill(command.pid, signal.SIGUSR1)
    assert "during start-up" in command.result(30).ok.out


def probe_nothing():
    from primus_hybrid.data import shards

    shards._probe = lambda reader, probe: ("unread", 0)


def test_a_bad_token_saves_the_good_steps_and_can_be_passed(tmp_path):
    (tmp_path / "text.txt").write_text("some words " * 70)
    cli("prepare", "text.txt", "--out", "text", "--tokenizer", "bytes", cwd=tmp_path).ok
    np.memmap(tmp_path / "text.bin", np.uint16, "r+")[200] = 999
    (tmp_path / "text.crc32").unlink()  # As for shards of another tool, which have no checksums.
    words, options = (
        [*SMALL, "train_data_path=text", "save_interval=100", "--nproc=2"],
        {"cwd": tmp_path, "prepare": probe_nothing},
    )
    error = train("run", *words, **options).refused("token id 999", "iterations_to_skip").err
    bad = len(records(tmp_path / "run")) + 1
    assert bad > 1 and f"iterations_to_skip=[{bad}]" in error
    assert "token id 999" in cli("batch", f"run@{bad}", **options).ok.out
    assert f"resuming after step {bad - 1}" in train("run", *words, f"iterations_to_skip=[{bad}]", **options).ok.out


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.integers(0, 12),
    st.integers(0, 14),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["", '{"step": 9', None]),
)
def test_metrics_are_cut_after_any_step(tmp_path_factory, count, step, line_end, tail):
    metrics = MetricsFile(tmp_path_factory.getbasetemp() / "metrics.jsonl")
    text = "".join(json.dumps({"step": n, "pad": "x" * (n * 7 % 5)}) + line_end for n in range(1, count + 1))
    metrics.path.write_bytes((text.rstrip() if tail is None else text + tail).encode())
    assert [record["step"] for record in metrics.read(step - 3, step)] == [
        n for n in range(1, count + 1) if step - 3 < n <= step
    ]
    assert (metrics.last() or {"step": 0})["step"] == count
    metrics.cut_after(step)
    with metrics.path.open("a") as file:
        file.write('{"step": 99}\n')
    assert [record["step"] for record in metrics.read()] == [*range(1, min(count, step) + 1), 99]


def count_what_is_read(folder):
    from primus_hybrid.run import metrics

    def note(kind, size):
        with (folder / f"{kind}{os.environ.get('RANK', 0)}").open("a") as file:
            file.write(f"{size}\n")

    always = lambda *args: True  # noqa: E731
    plant("primus_hybrid.checkpoint.reader.Checkpoint._values", always, lambda *args: note("loaded", 4 * args[-1]))
    plant("primus_hybrid.run.checkpoints._hash", always, lambda path, block: note("hashed", block.stop - block.start))
    plant(f"{metrics.__name__}._parsed", always, lambda line: note("lines", 1))


def total(path):
    return sum(map(int, path.read_text().split()))


def test_a_resume_parses_only_a_few_of_many_lines(tmp_path, whole):
    run = shutil.copytree(whole, tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.writelines(f'{{"step": {step}}}\n' for step in range(7, 200_000))
    train(run, *VALIDATED, "train_iters=7", prepare=partial(count_what_is_read, tmp_path)).ok
    assert total(tmp_path / "lines0") < 200 and len(records(run)) == 7


@pytest.mark.parametrize("saved_by", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_rank_loads_and_verifies_only_its_share_of_a_checkpoint(tmp_path, saved_by):
    words = ["hybrid_layer_pattern=K-+-K-", "micro_batch_size=1", "exit_interval=1"]
    train(tmp_path / "run", *words, f"--nproc={saved_by}").ok
    share = sum(path.stat().st_size for path in tmp_path.glob("run/checkpoints/*/part_*")) / 4
    train(
        tmp_path / "run", *words, "--nproc=4", "save_checkpoints=false", prepare=partial(count_what_is_read, tmp_path)
    ).ok
    for rank in range(4):
        assert (total(tmp_path / f"loaded{rank}"), total(tmp_path / f"hashed{rank}")) == pytest.approx(
            (share, share), rel=0.1
        )
