"""The `train` and `eval` commands, as a user runs them."""

import json
import math
import os
import pty
import subprocess
import sys

import pytest
import yaml
from support import Command, cli, free_port, losses, plant, records, train, training

TP, PP = "tensor_model_parallel_size=2", "pipeline_model_parallel_size=2"
CP, EP = "context_parallel_size=2", "expert_model_parallel_size=2"
LING = ["model=ling_tiny", "train_iters=6", "lr=1e-3"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "my text.jsonl"
    lines = [json.dumps({"text": f"{n} and {n + 1} make {2 * n + 1}. " * (1 + n % 7)}) for n in range(200)]
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    train(run, *LING).ok
    return run


def test_a_run_says_what_it_does_and_leaves_a_whole_folder(tmp_path, corpus):
    run = tmp_path / "a run"
    data = [f"train_data_path={corpus}", f"valid_data_path={corpus}", "train_on_held_out=true"]
    result = train(run, *data, "train_iters=7", "eval_interval=3", "eval_iters=2", "tensorboard=true").ok
    assert result.err == ""
    for words in (
        "1,126,252 parameters",
        "hardware: 1 x CPU",
        "chunked kernels",
        "896 tokens",
        "tokens/s/device",
        "left",
    ):
        assert words in result.out
    logged = records(run)
    assert [r["step"] for r in logged] == list(range(1, 8))
    assert [r["step"] for r in logged if "val_loss" in r] == [3, 6, 7]
    assert logged[0]["loss"] == pytest.approx(math.log(257), abs=0.2)
    assert logged[-1]["loss"] < logged[0]["loss"] - 1
    assert all(r["grad_norm"] > 0 and r["lr"] > 0 and r["tokens_per_s"] > 0 for r in logged)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses(run))
    cli("train", "--config", run / "config.yaml", f"run_dir={tmp_path / 'again'}").ok
    assert losses(tmp_path / "again") == losses(run)
    assert "already done 7 steps" in cli("train", "--config", run / "config.yaml").ok.out


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_stopped_run_resumes_exactly(tmp_path, precision):
    train(tmp_path / "whole", *LING, f"precision={precision}").ok
    for _ in range(2):
        train(tmp_path / "parts", *LING, f"precision={precision}", "exit_interval=4").ok
    for name in ("step", "loss", "grad_norm", "lr", "mtp_loss", "expert_load"):
        assert [r[name] for r in records(tmp_path / "parts")] == [r[name] for r in records(tmp_path / "whole")]


def test_a_longer_run_keeps_its_data_order_and_decay(tmp_path):
    train(tmp_path / "extended", "train_iters=4").ok
    assert "decay still ends at step 4" in train(tmp_path / "extended", "train_iters=6").ok.out
    train(tmp_path / "planned", "train_iters=6", "lr_decay_iters=4").ok
    assert losses(tmp_path / "extended") == losses(tmp_path / "planned")
    train(tmp_path / "extended", "train_iters=7", "lr_decay_iters=100").ok
    assert [r["lr"] for r in records(tmp_path / "extended")][-2:] == pytest.approx([3e-4, 3e-3], rel=0.01)


@pytest.mark.parametrize("layout", [[], [TP], [PP], [CP], [EP]], ids=["DP", "TP", "PP", "CP", "EP"])
def test_two_ranks_log_the_losses_of_one_and_hand_the_run_on(tmp_path, whole, layout):
    """Saved by two ranks, resumed by one, then by two again: optimizer and data position carry over both ways."""
    result = train(tmp_path, *LING, *layout, "--nproc", 2, "exit_interval=2").ok
    assert result.out.count("hardware:") == 1
    assert result.err == ""
    train(tmp_path, *LING, "exit_interval=2").ok
    train(tmp_path, *LING, *layout, "--nproc", 2).ok
    assert losses(tmp_path) == pytest.approx(losses(whole), abs=1e-5)


def test_a_checkpoint_passes_between_parallel_layouts(tmp_path, whole):
    """The first stage of the EP x PP turn has no experts, and the last turn has no distributed optimizer."""
    turns = [
        [TP, "--nproc=2"],
        [PP, "--nproc=2"],
        [PP, EP, "--nproc=4", "hybrid_layer_pattern=K-|KE+E/+E"],
        ["expert_model_parallel_size=4", "micro_batch_size=1", "--nproc=4"],
        ["use_distributed_optimizer=false", "--nproc=2"],
        [],
    ]
    for turn in turns:
        train(tmp_path, *LING, "exit_interval=1", *turn).ok
    assert losses(tmp_path) == pytest.approx(losses(whole), abs=1e-5)


def test_two_nodes_train_one_job(tmp_path, whole):
    cluster = {"NNODES": 2, "GPUS_PER_NODE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [
        Command(*training(tmp_path, *LING), env=cluster | {"NODE_RANK": node, "GLOO_SOCKET_IFNAME": "lo"})
        for node in (0, 1)
    ]
    first, second = (node.result().ok for node in nodes)
    assert "DP=2" in first.out
    assert second.out == ""
    assert losses(tmp_path) == pytest.approx(losses(whole), abs=1e-5)


@pytest.mark.slow
def test_under_the_users_own_torchrun(tmp_path, whole):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    subprocess.run([*launcher, "-m", "primus_hybrid", *training(tmp_path, *LING, TP)], check=True)
    assert losses(tmp_path) == pytest.approx(losses(whole), abs=1e-5)


def test_a_fresh_process_shows_a_progress_bar_and_no_import_warnings(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "primus_hybrid", *training(tmp_path, "train_iters=3")]
    import termios

    termios.tcsetwinsize(terminal, (24, 160))
    finished = subprocess.run(command, stdout=terminal, stderr=subprocess.PIPE, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "3/3 |" in os.read(screen, 1 << 16).decode()


def test_load_starts_a_new_run_from_a_step(tmp_path, corpus):
    source = tmp_path / "source"
    train(source, "model=gdn_tiny", "train_iters=6", "save_interval=3").ok
    stage = ["train_iters=3", "seq_length=64", f"train_data_path={corpus}"]
    result = train(tmp_path / "with", *stage, f"load={source}@3").ok
    assert "gdn_tiny" in result.out
    assert f"weights and optimizer of {source}@3" in result.out
    train(tmp_path / "without", *stage, f"load={source}@3", "no_load_optim=true").ok
    train(tmp_path / "newest", *stage, f"load={source}").ok
    train(tmp_path / "fresh", *stage, "model=gdn_tiny").ok
    with_it, without, newest, fresh = (losses(tmp_path / name) for name in ("with", "without", "newest", "fresh"))
    assert with_it[0] == without[0] != newest[0]
    assert with_it[1] != without[1]
    assert with_it[0] < fresh[0] - 0.2
    train(tmp_path / "other", f"load={source}", "model=kda_tiny").refused("does not fit this model")
    train(tmp_path / "other", f"load={source}@4").refused("no checkpoint of step 4", "3, 6")
    source.rename(tmp_path / "gone")
    assert "resuming after step 3" in train(tmp_path / "with", *stage, f"load={source}@3", "train_iters=4").ok.out


def test_an_experiment_without_data_runs_on_synthetic_tokens_and_says_so(tmp_path):
    small = ["model=kda_tiny", "seq_length=16", "global_batch_size=2", "precision=fp32", "tensorboard=false"]
    result = cli("train", "--config", "kda_1B_BF16-pretrain.yaml", *small, cwd=tmp_path, env={"HF_HUB_OFFLINE": 1}).ok
    assert "synthetic tokens" in result.out
    (run,) = (tmp_path / "runs").iterdir()
    assert len(records(run)) == 50
    assert yaml.safe_load((run / "config.yaml").read_text())["training"]["micro_batch_size"] == 2


@pytest.mark.slow
def test_the_1b_experiment_trains_at_full_width(tmp_path):
    small = ["hybrid_layer_pattern=+-K-", "precision=fp32", "seq_length=64", "global_batch_size=2", "train_iters=2"]
    cli("train", "--config", "hylo_llama_kda_1B_BF16-pretrain.yaml", *small, "save_checkpoints=false", cwd=tmp_path).ok
    assert losses(next((tmp_path / "runs").iterdir())) == pytest.approx([math.log(128256)] * 2, abs=0.6)


def test_eval_agrees_with_itself_and_with_validation(tmp_path, corpus):
    run = tmp_path / "run"
    train(run, f"train_data_path={corpus}", "train_iters=10").ok
    text = "12 and 13 make 25. ünï"
    scored = json.loads(cli("eval", run, "--text", text, "--json").ok.out)
    assert scored["token_ids"] == list(text.encode())
    assert len(scored["logprobs"]) == len(text.encode()) - 1
    assert scored["loss"] == pytest.approx(-sum(scored["logprobs"]) / len(scored["logprobs"]))
    # One document past the training length: its loss by position is that of the same text, token by token.
    long = "12 and 13 make 25. " * 5
    (tmp_path / "long.txt").write_text(long.strip())
    by_token = json.loads(cli("eval", run, "--text", long.strip(), "--json").ok.out)["logprobs"]
    options = ["--data", tmp_path / "long.txt", "--seq-length", 200, "--by-position"]
    by_position = json.loads(cli("eval", run, *options, "--json").ok.out)
    assert by_position["loss_by_position"][: len(by_token)] == pytest.approx([-p for p in by_token], abs=1e-4)
    assert by_position["tokens"] == len(by_token) + 1
    assert "64-127" in cli("eval", run, *options).ok.out
    cli("eval", run, "--text", "a").refused("at least two tokens")
    cli("eval", tmp_path, "--text", "ab").refused("not a run folder")


def test_weights_and_biases_gets_every_step(tmp_path):
    train(tmp_path, "train_iters=3", "wandb_project=trial", env={"WANDB_MODE": "offline"}).ok
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss)[:12].encode() in log.read_bytes() for loss in losses(tmp_path))


def log_a_step_again():
    """As a resume does, whose server knows the later steps of the attempt that died."""
    plant(
        "primus_hybrid.training.metrics.WeightsAndBiases.close",
        lambda *_: True,
        lambda dashboard: dashboard.log(1, {"val_loss": 1.23456789}),
    )


def test_weights_and_biases_keeps_a_step_that_is_logged_again(tmp_path):
    train(tmp_path, "train_iters=3", "wandb_project=trial", env={"WANDB_MODE": "offline"}, prepare=log_a_step_again).ok
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"1.23456789" in log.read_bytes()


def test_a_trace_and_the_kernel_shapes_can_be_recorded(tmp_path):
    shapes = tmp_path / "shapes.yaml"
    train(tmp_path, "train_iters=3", "profile_step_start=2", f"record_kernel_shapes={shapes}").ok
    assert any(
        e.get("name") == "aten::mm" for e in json.loads((tmp_path / "trace_rank0.json").read_text())["traceEvents"]
    )
    assert [(s["kernel"], s["calls"]) for s in yaml.safe_load(shapes.read_text())["shapes"]] == [("kda", 3 * 2 * 3)]
