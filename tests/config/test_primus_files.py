"""Experiment files in Primus's format."""

import json

import pytest
import yaml
from support import cli, losses

from primus_hybrid import UserError, load_config, log
from primus_hybrid.config import primus_keys
from primus_hybrid.config.primus import ratio_pattern
from primus_hybrid.config.schema import BARE_NAMES

EXPERIMENT = """\
work_group: ${PRIMUS_TEAM:amd}
user_name: ${PRIMUS_USER:root}
exp_name: ${PRIMUS_EXP_NAME:trial}
workspace: ${PRIMUS_WORKSPACE:./output}
modules:
  pre_trainer:
    framework: megatron
    config: pre_trainer.yaml
    model: MODEL.yaml
    overrides:
      spec: ['primus.backends.megatron.core.models.hybrid.specs', 'SPEC']
      wandb_project: "Primus_Hybrid"
      stderr_sink_level: DEBUG
      log_avg_skip_iterations: 2
      eval_iters: 0
      train_iters: 50
      micro_batch_size: 8
      global_batch_size: 64
      seq_length: ${SEQ:8192}
      max_position_embeddings: 8192
      lr: 2e-4
      min_lr: 2.0e-5
      lr_warmup_iters: 200
      lr_decay_iters: 38147
      lr_decay_style: cosine
      weight_decay: 0.1
      adam_beta2: 0.95
      eod_mask_loss: true
      tokenizer_type: HuggingFaceTokenizer
      tokenizer_model: meta-llama/Llama-3.2-1B
      mock_data: true
      train_data_path: null
      use_fla_triton_kda: true
      gradient_accumulation_fusion: false
      finetune: false
      auto_continue_train: true
      load: null
      save: ./output/checkpoints
      save_interval: 1000
      ckpt_format: torch
"""
MIXERS = {
    "hylo_kda_1B_hybrid": ("kda_hybrid_stack_spec", "K", "--linear_num_key_heads 2 --linear_num_value_heads 2"),
    "gdn_300M": ("gdn_hybrid_stack_spec_no_te", "G", "--hybrid_attention_ratio 0.25"),
    "hylo_mamba_3B_hybrid": ("hybrid_stack_spec", "M", "--mamba_head_dim 8 --mamba_state_dim 8"),
}
EVERY_KEY = """
num_layers hidden_size ffn_hidden_size swiglu add_bias_linear normalization layernorm_epsilon
untie_embeddings_and_output_weights hybrid_attention_ratio hybrid_override_pattern is_hybrid_model spec init_method_std
hidden_dropout attention_dropout linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim
linear_conv_kernel_dim use_short_conv mamba_state_dim mamba_head_dim mamba_num_groups multi_latent_attention
num_attention_heads q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rotary_base
rotary_scaling_factor mscale mscale_all_dim original_max_position_embeddings max_position_embeddings
position_embedding_type group_query_attention num_query_groups train_iters global_batch_size seq_length lr min_lr
lr_warmup_iters lr_decay_iters lr_decay_style weight_decay adam_beta1 adam_beta2 clip_grad seed eod_mask_loss
tokenizer_type tokenizer_model vocab_size mock_data train_data_path valid_data_path test_data_path use_fla_data load
finetune no_load_optim no_load_rng micro_batch_size tensor_model_parallel_size pipeline_model_parallel_size
expert_model_parallel_size context_parallel_size use_distributed_optimizer use_megatron_fsdp use_torch_fsdp2
data_parallel_sharding_strategy overlap_grad_reduce overlap_param_gather ddp_average_in_collective
gradient_accumulation_fusion bias_swiglu_fusion no_persist_layer_norm num_workers create_attention_mask_in_dataloader
empty_unused_memory_level barrier_with_L1_time check_for_nan_in_loss_and_grad log_interval log_avg_skip_iterations
log_avg_reset_interval stderr_sink_level wandb_project tensorboard_dir tensorboard_log_interval profile
use_pytorch_profiler eval_iters save save_interval ckpt_format no_save_optim no_save_rng disable_last_saving
use_fla_triton_kda use_fla_kda_in_kernel_gate use_fla_fused_swiglu use_fla_fused_rmsnorm use_fla_fused_gated_norm
use_fla_short_conv fla_mla_attn fused_ce_chunks use_fla_fused_norm_gated fused_ce_mode enable_primus_turbo
use_turbo_attention use_turbo_grouped_gemm empty_cache_interval model_type extends norm_epsilon mamba_expand bases
auto_continue_train add_position_embedding use_rotary_position_embeddings
"""


def experiment(folder, model="hylo_kda_1B_hybrid"):
    path = folder / "exp.yaml"
    path.write_text(EXPERIMENT.replace("MODEL", model).replace("SPEC", MIXERS[model][0]))
    return path


def test_every_key_of_primus_is_known():
    assert [name for name in EVERY_KEY.split() if not primus_keys.is_special(name) and name not in BARE_NAMES] == []


def test_the_keys_of_primus_s_later_releases_are_named_as_having_no_effect(tmp_path):
    later = ["te_ce_overwrite_input", "kda_in_proj_pad_multiple", "use_fla_fused_swiglu_linear", "mlflow_upload_logs"]
    with log.captured() as notes:
        load_config(experiment(tmp_path), [f"{name}=1" for name in later])
    assert all(name in notes.texts[0] for name in later)


def test_an_older_kda_file_is_named_after_its_mixer_and_not_after_the_model_that_it_borrows(tmp_path):
    (tmp_path / "old.yaml").write_text(
        EXPERIMENT.replace("MODEL", "zebra_llama_1B").replace("SPEC", "kda_hybrid_stack_spec")
    )
    assert load_config(tmp_path / "old.yaml").model == load_config(experiment(tmp_path)).model


def test_a_file_may_ask_for_layer_norms_and_learned_positions(tmp_path):
    words = ["--normalization", "LayerNorm", "--position_embedding_type", "learned_absolute"]
    model = load_config(experiment(tmp_path), words).model
    assert (model.normalization, model.num_learned_positions) == ("LayerNorm", 8192)


def test_a_file_means_what_it_does_in_primus(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQ", "4096")
    monkeypatch.setenv("PRIMUS_USER", "ada")
    with log.captured() as said:
        config = load_config(experiment(tmp_path))
    assert config.model.preset == "hylo_llama_kda_1B"
    assert config.model.hybrid_layer_pattern == "+-K-K-K-" * 4
    assert (config.training.seq_length, config.optimizer.lr, config.optimizer.lr_decay_iters) == (4096, 2e-4, 38147)
    assert config.checkpoint.run_dir == "output/amd/ada/trial"
    assert (config.data.reset_at_documents, config.logging.wandb_project) == (False, None)
    assert config.model.init_method == "primus"
    notes = " ".join(said.texts)
    assert [notes.count(word) for word in ("use_fla_triton_kda", "LayerNorm", "wandb_project")] == [1, 1, 1]


def test_extends_merges_and_the_command_line_wins(tmp_path):
    experiment(tmp_path)
    (tmp_path / "sub").mkdir()
    overrides = {"lr": 1e-3, "seed": 7, "save": None, "hybrid_override_pattern": "M-*-", "rotary_scaling_factor": 2}
    child = {"extends": ["../exp.yaml"], "env": {"A": 1}, "modules": {"pre_trainer": {"overrides": overrides}}}
    (tmp_path / "sub" / "child.yaml").write_text(yaml.safe_dump(child))
    config = load_config(tmp_path / "sub" / "child.yaml", ["--seed", "9", "train_data_path=mine.jsonl"])
    assert (config.optimizer.lr, config.training.seed, config.optimizer.weight_decay) == (1e-3, 9, 0.1)
    assert (config.model.hybrid_layer_pattern, config.model.rope_type) == ("K-+-", "yarn")
    assert (config.checkpoint.save_checkpoints, config.data.mock_data, config.exports) == (False, False, {"A": "1"})


def test_the_ratio_places_attention_as_primus_does():
    assert ratio_pattern(56, 0.25) == "*-M-M-M-" * 7
    assert ratio_pattern(32, 0.4) == "*-M-" * 6 + "M-" * 4
    assert ratio_pattern(32, 0.75) == "*-" * 8 + "*-M-" * 4
    assert ratio_pattern(4, 0.25) == "M-M-"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--hidden_dropout 0.1", "would change the maths"),
        ("--add_bias_linear", "would change the maths"),
        ("--position_embedding_type relative", "would change the maths"),
        ("--use_short_conv False", "would change the maths"),
        ("--multi_latent_attention false", "MLA"),
        ("--spec gpt_layer_spec", "not a hybrid stack"),
        ("--num_layers 6 --hybrid_override_pattern M-M-", "Make them agree"),
        ("--num_layers many", "whole number"),
    ],
)
def test_other_maths_is_refused(tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        load_config(experiment(tmp_path), words.split())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("adam_beta2", "adam_beta_2", "Did you mean adam_beta2"),
        ("overrides", "overides", "Did you mean overrides"),
        ("${SEQ:8192}", "${UNSET_VARIABLE}", "is not set"),
        ("save_interval: 1000", "split: 9,1,0,0", "up to three shares"),
        ("work_group:", "extends: exp.yaml\nwork_group:", "cycle"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, old, new, message):
    path = experiment(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        load_config(path)


def test_primus_names_and_paths_resolve():
    assert load_config("quickstart", ["model=hylo_mamba_3B_hybrid.yaml"]).model.preset == "hylo_llama_mamba_3B"
    assert load_config("examples/megatron/configs/MI300X/mamba_370M-pretrain.yaml").training.global_batch_size == 416
    assert load_config("zebra_llama_1B_gdn_pure_100B-pretrain.yaml").training.train_tokens == 100 * 10**9


@pytest.mark.parametrize(
    ("preset", "names"),
    {
        "hylo_llama_mamba_1B": "zebra_llama_1B zebra_mamba_1B_hybrid",
        "hylo_llama_mamba_3B": "zebra_llama_3B",
        "hylo_llama_mamba_8B": "zebra_llama_8B",
        "hylo_llama_mamba_300M": "zebra_llama_300M_mamba_hybrid",
        "hylo_llama_gdn_300M": "zebra_llama_300M_gdn_hybrid zebra_gdn_300M_hybrid",
        "hylo_llama_gdn_1B": "zebra_llama_1B_gdn",
        "hylo_llama_kda_1B": "zebra_llama_1B_kda zebra_kda_1B_hybrid",
        "kda_300M": "zebra_llama_300M_kda_pure kda_300M_pure",
        "kda_1B": "zebra_llama_1B_kda_pure kda_1B_pure",
        "gdn_300M": "zebra_llama_300M_gdn_pure",
        "gdn_1B": "zebra_llama_1B_gdn_pure gdn_1B_pure",
    }.items(),
)
def test_the_old_names_load(tmp_path, preset, names):
    for name in names.split():
        assert load_config(bare(tmp_path, model=name, mock_data=True)).model.preset == preset
        assert load_config(f"examples/megatron/configs/MI300X/{name}-pretrain.yaml").model.preset == preset


def bare(folder, model="gdn_tiny", **overrides):
    trainer = {"framework": "megatron", "model": f"{model}.yaml", "overrides": {"train_iters": 2} | overrides}
    (folder / "bare.yaml").write_text(yaml.safe_dump({"exp_name": "e", "modules": {"pre_trainer": trainer}}))
    return folder / "bare.yaml"


@pytest.mark.parametrize(
    ("in_file", "typed"), [("muon", []), ("adam", ["--optimizer", "muon"]), ("muon", ["optimizer=adam"])]
)
def test_muon_is_said_to_differ_from_megatrons(tmp_path, in_file, typed):
    with log.captured() as notes:
        load_config(bare(tmp_path, optimizer=in_file), typed)
    assert any("Nesterov" in note for note in notes.texts) == ("optimizer=adam" not in typed)


@pytest.mark.parametrize("typed", [[], ["reset_at_documents=true"], ["data.reset_at_documents=true"]])
def test_documents_are_said_to_be_crossed_only_where_they_are(tmp_path, typed):
    with log.captured() as notes:
        load_config(bare(tmp_path), typed)
    assert any("cross documents" in note for note in notes.texts) == (not typed)


def test_a_silent_file_has_the_defaults_of_primus(tmp_path):
    config = load_config(bare(tmp_path))
    optimizer, training = config.optimizer, config.training
    assert (optimizer.lr, optimizer.min_lr, optimizer.lr_warmup_iters, optimizer.weight_decay) == (2e-5, 0, 40, 0)
    assert (training.seq_length, training.global_batch_size, training.eval_iters) == (1024, 16, 0)
    assert config.checkpoint.no_load_optim
    assert not load_config(bare(tmp_path, finetune=False)).checkpoint.no_load_optim
    assert load_config(bare(tmp_path, lr_warmup_tokens=16384 * 3)).optimizer.lr_warmup_iters == 3
    assert load_config(bare(tmp_path, load="out/ckpt", save="out/ckpt")).checkpoint.load is None


def test_data_path_is_the_corpus_in_a_file_and_a_cache_on_the_command_line(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name * 500)
    small = {"tokenizer_model": "bytes", "seq_length": 16, "global_batch_size": 4, "bf16": False, "num_layers": 2}
    file = bare(tmp_path, data_path="0.75 a.txt 0.25 b.txt", **small)
    assert "folder for caches" in cli("train", "--config", file, "--data_path", "x", "run_dir=r", cwd=tmp_path).ok.out
    samples = json.loads(cli("batch", "r@1", "--json", cwd=tmp_path).ok.out)["samples"]
    assert sorted((sample["source"], sample["text"][8]) for sample in samples) == [
        *[("a.txt", "a")] * 3,
        ("b.txt", "b"),
    ]
    with pytest.raises(UserError, match="names no data"):
        load_config(bare(tmp_path), ["--data_path", "corpus"])
    with pytest.raises(UserError, match="both name"):
        load_config(bare(tmp_path, data_path="a", train_data_path="b"))


@pytest.mark.parametrize("model", MIXERS)
def test_a_scaled_down_experiment_trains(tmp_path, model):
    _, symbol, sizes = MIXERS[model]
    small = "--num_layers 8 --hidden_size 64 --ffn_hidden_size 64 --vocab_size 200 --num_attention_heads 2 "
    small += "--q_lora_rank 16 --seq_length 32 --micro_batch_size 2 --global_batch_size 2 --train_iters 12 "
    small += f"--lr 1e-2 --lr_warmup_iters 1 --bf16 false {sizes}"
    command = ["direct", "--", "train", "pretrain"] if symbol == "K" else ["train", "pretrain"]
    result = cli(*command, "--config", experiment(tmp_path, model), *small.split(), cwd=tmp_path).ok
    assert f"+-{symbol}-{symbol}-{symbol}-," in result.out
    assert result.out.count("have no effect here") == 1
    logged = losses(tmp_path / "output/amd/root/trial")
    assert logged[-1] < logged[0] - 0.2
    assert "exports to hf" in cli("validate", tmp_path / "exp.yaml").ok.out
