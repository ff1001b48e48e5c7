"""Runs that began in Primus."""

import hashlib
import json
import re
import shutil
import types

import numpy as np
import pytest
import torch
from primus_cases import (
    EXACT,
    GDN,
    KDA,
    MAIN,
    MAMBA,
    SAMPLES,
    copy_of,
    main_file,
    primus_file,
    random_state,
    weights_of,
    with_biases,
    with_second_latent_norms,
    with_transformer_engine,
    write_torch,
)
from support import cli, losses, notes_of, records

from primus_hybrid import UserError, export, load_config
from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.config.compose import read_layers
from primus_hybrid.model.loading import model_of
from primus_hybrid.training.data_table import _new_epochs
from primus_hybrid.training.schedule import scheduled_rate


def go_on(run_dir, *words):
    return cli("train", "--config", "quickstart", *EXACT, f"run_dir={run_dir}", *words)


def digests(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def megatron_rates(saved, batch, steps, **settings):
    """Those that Megatron's optimizer applies in the next steps, after it has loaded this scheduler's state."""
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    optimizer = types.SimpleNamespace(param_groups=[{}])
    names = ("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style", "start_wd", "end_wd")
    given = {name: saved[name] for name in (*names, "wd_incr_steps", "wd_incr_style")}
    scheduler = OptimizerParamScheduler(optimizer, init_lr=0, **given, **settings)
    scheduler.load_state_dict(saved)
    rates = []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(batch)
    return rates


@pytest.fixture(scope="module")
def branch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("branch") / "run"
    return folder, go_on(folder, f"branch={SAMPLES / KDA[2]}", "keep_steps=[4]").ok


def test_a_branch_begins_at_step_4_at_megatron_s_rates_and_says_what_differs(branch):
    folder, result = branch
    assert [record["step"] for record in records(folder)] == list(range(4, 11))
    expected = megatron_rates(main_file(KDA[0])["opt_param_scheduler"], 4, 7)
    assert [record["lr"] for record in records(folder)] == pytest.approx(expected, rel=1e-12)
    assert expected[0] == main_file(KDA[0])["optimizer"]["optimizer"]["param_groups"][0]["lr"]
    first_lines = result.out[: result.out.index("model:")]
    assert all(words in first_lines for words in ("iteration 3", "another order", "28 samples", "A_log has no weight"))


@pytest.mark.parametrize(
    "changes",
    [
        {"lr_warmup_steps": 24},
        {"lr_warmup_steps": 0, "lr_decay_style": "linear", "lr_decay_steps": 28},
        {"lr_decay_style": "WSD"},
        {"lr_decay_style": "constant", "lr_warmup_steps": 16},
        {"num_steps": 4},  # The scheduler was started again, or the batch had been smaller.
    ],
)
def test_every_schedule_goes_on_as_megatron_s_would(changes, tmp_path):
    folder, main = copy_of(KDA[0], tmp_path / "a"), main_file(KDA[0])
    main["opt_param_scheduler"] |= changes
    main["args"].lr_wsd_decay_iters = 4
    torch.save(main, folder / MAIN)
    config = load_config("quickstart", [f"branch={folder}"])
    expected = megatron_rates(main["opt_param_scheduler"], 4, 7, wsd_decay_steps=16, lr_wsd_decay_style="linear")
    assert [scheduled_rate(config, step) for step in range(4, 11)] == pytest.approx(expected, rel=1e-12)


def test_a_schedule_that_does_not_exist_here_must_be_replaced_by_name(tmp_path):
    folder, main = copy_of(KDA[0], tmp_path / "a"), main_file(KDA[0])
    main["opt_param_scheduler"]["lr_decay_style"] = "inverse-square-root"
    torch.save(main, folder / MAIN)
    with pytest.raises(UserError, match="inverse-square-root"):
        notes_of("quickstart", f"branch={folder}")
    assert notes_of("quickstart", f"branch={folder}", "lr_decay_style=linear")


def test_the_first_update_is_that_of_torch_s_adamw_loaded_with_primus_s_state(branch):
    """Primus's own optimizer is rebuilt by torch. The gradients come from autograd through our model."""
    folder, source, saved = branch[0], open_checkpoint(SAMPLES / KDA[0]), main_file(KDA[0])["optimizer"]
    samples = json.loads(cli("batch", f"{folder}@4", "--json").ok.out)["samples"]
    tokens, model = torch.tensor([sample["token_ids"] for sample in samples]), model_of(source, cpu=True)
    loss = torch.nn.functional.cross_entropy(model.logits(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    assert loss.item() == pytest.approx(losses(folder)[0], abs=1e-5)
    parameters = list(model.parameters())
    by_parameter = dict(zip(parameters, torch.autograd.grad(loss, parameters), strict=True))
    gradients = {part.name: part.view(by_parameter[part.param]) for part in model.param_slices}

    groups = [[master.detach().clone() for master in group] for group in saved["fp32_from_fp16_params"]]
    adamw = torch.optim.AdamW([{"params": group} for group in groups])
    adamw.load_state_dict(saved["optimizer"])
    masters, places = [master for group in groups for master in group], {}
    for master in masters:
        master.grad = torch.zeros_like(master)
    for name in source.specs:  # Each of our tensors is found by its values, and not by our table of names.
        values = source.read(name).flatten()
        for master in masters:
            for start in (master.flatten() == values[0]).nonzero().flatten().tolist():
                if torch.equal(master.flatten()[start : start + len(values)], values):
                    places[name] = master.view(-1)[start : start + len(values)]
                    master.grad.view(-1)[start : start + len(values)] = gradients[name].flatten()
    torch.nn.utils.clip_grad_norm_(masters, 1.0)
    adamw.step()

    after = open_checkpoint(f"{folder}@4")
    assert places.keys() == source.specs.keys()
    for name, expected in places.items():
        if name.endswith("A_log"):  # Primus alone decays it.
            expected = expected + source.read(name) * 0.1 * records(folder)[0]["lr"]
        torch.testing.assert_close(after.read(name).flatten(), expected, rtol=0, atol=2e-6)
        assert (expected - source.read(name).flatten()).abs().max() > 1e-3


def test_a_converted_run_goes_on_as_the_folder_does_and_its_history_names_primus(branch, tmp_path):
    export(SAMPLES / KDA[2], tmp_path / "converted", to="checkpoint")
    go_on(tmp_path / "run", f"branch={tmp_path / 'converted'}", "exit_interval=5").ok
    shutil.rmtree(tmp_path / "converted")
    go_on(tmp_path / "run").ok
    assert losses(tmp_path / "run") == losses(branch[0])
    assert open_checkpoint(tmp_path / "run").history == [
        "It was trained on 192 synthetic tokens with AMD's Primus.",
        "It was then trained on 448 synthetic tokens with primus-hybrid.",
    ]
    cli("batch", f"{tmp_path / 'run'}@3").refused("Primus made step 3")
    assert cli("report", tmp_path / "run", "--out", tmp_path / "report.html").code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "layouts"),
    [
        (KDA[2], ["tensor_model_parallel_size=2", "use_distributed_optimizer=true"]),
        (GDN[0], ["tensor_model_parallel_size=2"]),
        (MAMBA, ["tensor_model_parallel_size=2"]),
        ("as built", ["pipeline_model_parallel_size=2"]),
    ],
)
def test_a_branch_logs_the_same_losses_in_every_layout(sample, layouts, tmp_path):
    source = SAMPLES / sample
    if sample == "as built":
        weights = with_biases(with_second_latent_norms(with_transformer_engine(weights_of(KDA[0]))))
        source = write_torch(tmp_path / "source", KDA[0], weights, random_state(weights))
    go_on(tmp_path / "one", f"branch={source}").ok
    for layout in layouts:
        go_on(tmp_path / layout, f"branch={source}", layout, "micro_batch_size=2", "--nproc", 2).ok
        assert losses(tmp_path / layout) == pytest.approx(losses(tmp_path / "one"), abs=2e-5)


def test_the_same_primus_file_goes_on_beside_primus_s_checkpoints_and_leaves_them_alone(branch, tmp_path):
    file, run = primus_file(tmp_path / "mine.yaml"), tmp_path / "out/lab/me/half"
    theirs = digests(copy_of(KDA[2], run / "checkpoints"))
    words = ["train", "--config", file, *EXACT, "keep_last=1", "save_interval=1"]
    assert "Unlike hylo_llama_kda_1B, it has hybrid_layer_pattern=+-K-" in cli(*words, "exit_interval=6").ok.out
    assert "resuming after step 6" in cli(*words, "exit_interval=8").ok.out
    assert theirs.items() <= digests(run).items()
    assert [path.name for path in (run / "checkpoints").glob("step_*")] == ["step_00000008"]
    for path in theirs:
        path.unlink()
    cli(*words).ok
    assert losses(run) == pytest.approx(losses(branch[0]), abs=2e-5)


@pytest.mark.parametrize(
    ("overrides", "words", "kind"),
    [
        ({"save": "THEIRS"}, [], "branch"),
        ({"save": "THEIRS", "load": "THEIRS", "finetune": None}, [], "branch"),
        ({"save": "THEIRS", "load": "/gone/initial", "finetune": True, "no_load_optim": True}, [], "branch"),
        ({"load": "THEIRS"}, [], "branch"),
        ({}, ["--load", "THEIRS"], "branch"),
        ({"load": "THEIRS", "finetune": True}, [], "load"),
        ({"save": "THEIRS"}, ["branch=null"], None),
        ({"save": "THEIRS", "load": "THEIRS"}, ["branch=null"], None),
        ({"save": "THEIRS", "load": str(SAMPLES / KDA[0]), "finetune": True}, ["branch=null"], "load"),
        ({"save": "THEIRS"}, ["--load", "null"], "branch"),
        ({"load": "THEIRS"}, ["--load", "null"], None),
    ],
)
def test_where_a_primus_file_starts(overrides, words, kind, tmp_path):
    def placed(value):
        return str(SAMPLES / KDA[1]) if value == "THEIRS" else value

    file = primus_file(tmp_path / "mine.yaml", **{name: placed(value) for name, value in overrides.items()})
    config = load_config(file, [placed(word) for word in words])
    assert (config.start and config.start.kind) == kind
    assert config.model.hidden_size == (32 if kind else 2048)
    assert config.checkpoint.no_load_optim == (kind == "load")


def test_a_file_that_is_silent_on_finetune_has_it_on_unless_it_asks_to_continue(tmp_path):
    file = primus_file(tmp_path / "mine.yaml", load=str(SAMPLES / KDA[1]))
    file.write_text(file.read_text().replace('"finetune": false, ', ""))
    assert load_config(file).start.kind == "branch"
    file.write_text(file.read_text().replace('"auto_continue_train": true, ', ""))
    config = load_config(file)
    assert (config.start.kind, config.checkpoint.no_load_optim) == ("load", True)
    assert any("finetune=false" in note for note in notes_of(file))
    assert load_config(file, ["finetune=false"]).start.kind == "branch"


def test_load_on_the_command_line_may_refer_to_another_setting(tmp_path):
    folder = copy_of(KDA[0], tmp_path / "seed_7")
    config = load_config(primus_file(tmp_path / "mine.yaml"), ["seed=7", f"load={tmp_path}/seed_${{seed}}"])
    assert config.checkpoint.load == str(folder)


@pytest.mark.parametrize("has_load", [True, False])
def test_converted_weights_in_the_folder_where_a_file_saves_begin_its_run(has_load, tmp_path):
    folder = copy_of(KDA[0], tmp_path / "checkpoints")
    (folder / "iter_0000003").rename(folder / "release")
    (folder / "latest_checkpointed_iteration.txt").write_text("release")
    file = primus_file(tmp_path / "mine.yaml", save=str(folder), load=str(folder) if has_load else None)
    start = load_config(file).start
    assert (start.kind, start.step) == ("load", 0)


def test_a_file_is_still_read_after_primus_s_iterations_have_been_removed(tmp_path):
    """A run that has saved here must resume, and the file that names the last iteration is easily left behind."""
    folder = copy_of(KDA[0], tmp_path / "theirs")
    shutil.rmtree(folder / "iter_0000003")
    file = primus_file(tmp_path / "mine.yaml", load=str(folder))
    assert read_layers(file).defaults["checkpoint.branch"] == str(folder)
    with pytest.raises(UserError, match="no checkpoint of iteration 3"):
        load_config(file)


def test_a_branch_says_that_its_moments_were_left_out_in_the_conversion(tmp_path):
    export(SAMPLES / KDA[0], tmp_path / "weights", to="checkpoint", weights_only=True)
    assert any("moments start at zero" in note for note in notes_of("quickstart", f"branch={tmp_path / 'weights'}"))


def test_the_config_that_a_job_gets_goes_on_as_the_file_does(tmp_path):
    file = primus_file(tmp_path / "mine.yaml", save=str(SAMPLES / KDA[1]))
    (tmp_path / "job.yaml").write_text(cli("train", "--config", file, "--dry-run").ok.out)
    assert any("goes on from Primus's iteration 3" in note for note in notes_of(tmp_path / "job.yaml"))
    assert load_config(tmp_path / "job.yaml").model == load_config(file).model


def test_no_other_config_starts_afresh_in_primus_s_run_folder_without_being_told(tmp_path):
    copy_of(KDA[0], tmp_path / "run" / "checkpoints")
    with pytest.raises(UserError, match=r"holds checkpoints of Primus's.* branch="):
        notes_of("quickstart", f"run_dir={tmp_path / 'run'}")
    go_on(tmp_path / "run", "branch=null", "train_iters=1", "seq_length=16").ok
    assert "did not go on from" in notes_of("quickstart", f"run_dir={tmp_path / 'run'}", "train_iters=2")[0]


def test_what_a_primus_file_states_must_be_the_checkpoint_s_model(tmp_path):
    with pytest.raises(UserError, match="ffn_hidden_size was 48 and is 64"):
        notes_of(primus_file(tmp_path / "a.yaml", load=str(SAMPLES / KDA[0]), ffn_hidden_size=64))
    with pytest.raises(UserError, match=r"hybrid_layer_pattern was \+-G- and is \+-K-"):
        notes_of(primus_file(tmp_path / "a.yaml", load=str(SAMPLES / GDN[0]), hybrid_override_pattern="*-M-"))


def test_load_starts_at_step_1_with_or_without_the_optimizer(tmp_path):
    words = [f"load={SAMPLES / MAMBA}", "mock_data=true", "train_iters=2", "seq_length=16", "lr=0"]
    assert "weights and optimizer" in go_on(tmp_path / "with", *words).ok.out
    go_on(tmp_path / "without", *words, "no_load_optim=true", "vocab_size=300").ok
    masters = open_checkpoint(SAMPLES / MAMBA).read("embedding")
    with_it, without = open_checkpoint(tmp_path / "with"), open_checkpoint(tmp_path / "without")
    assert (with_it.manifest.optimizer_steps, without.manifest.optimizer_steps) == (5, 2)
    assert torch.equal(with_it.read("embedding"), masters)
    assert torch.equal(without.read("embedding")[:256], masters.bfloat16().float())


def test_real_data_needs_a_tokenizer_that_fits_and_says_how_much_of_it_repeats(tmp_path):
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"text": "Some words. " * 64}) + "\n")  # 48 samples, of which Primus had 12.
    data = [f"train_data_path={text}", f"data_cache_path={tmp_path / 'cache'}"]
    go_on(tmp_path / "run", f"branch={SAMPLES / KDA[0]}", *data).refused("has no tokenizer", "256 tokens")
    go_on(tmp_path / "run", f"branch={SAMPLES / KDA[0]}", *data, "tokenizer_model=bytes").refused("257 tokens")

    weights = weights_of(KDA[0])
    weights["embedding.word_embeddings.weight"] = weights["embedding.word_embeddings.weight"].repeat(2, 1)[:384]
    source = write_torch(tmp_path / "a", KDA[0], weights, random_state(weights), mock_data=False, data_path=[str(text)])
    words = [f"branch={source}", data[1], "tokenizer_model=bytes"]
    result = go_on(tmp_path / "run", *words, "exit_interval=5").ok
    assert re.search(r"another order .* about 25% of the remaining 28 samples will be repeats", result.out)
    assert "another order" not in go_on(tmp_path / "run", *words).ok.out
    go_on(tmp_path / "whole", *words).ok
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
    assert open_checkpoint(tmp_path / "run").config.model.vocab_size == 384


@pytest.mark.parametrize(("first", "last"), [(0.3, 0.9), (0.6, 1.2), (0.4, 2.5), (1.2, 1.5)])
def test_the_share_of_new_samples_is_that_of_a_simulation(first, last):
    rng, size = np.random.default_rng(0), 100_000
    theirs, ours = (np.concatenate([rng.permutation(size) for _ in range(3)]) for _ in range(2))
    new = np.setdiff1d(ours[int(first * size) : int(last * size)], theirs[: int(first * size)])
    assert _new_epochs(first, first, last) == pytest.approx(len(new) / size, abs=0.005)
