"""Import, training, `eval`, `generate` and both exports agree on what the tokenizer's files say."""

import json
import shutil

import gguf
import pytest
import torch
from support import cli, train
from tokenizer_cases import GPT2, LINES, TEMPLATE, chat_tokenizer, write_jsonl
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

from primus_hybrid.convert.average import average
from primus_hybrid.convert.conversion import convert
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError

TINY = ["model=llama_tiny", "hybrid_layer_pattern=*-", "hidden_size=16", "train_iters=1"]


def save_llama(folder, vocab_size):
    """Whatever it reads, it predicts 258."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, max_position_embeddings=777, **sizes))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = model.lm_head.weight[258, 0] = 1
    model.generation_config = GenerationConfig(eos_token_id=[258, 257], do_sample=True, temperature=0.6)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_llama(chat_tokenizer(folder / "Chat-1"), 260)
    write_jsonl(folder / "c.jsonl", LINES[:30])
    cli("convert", "Chat-1", "--to", "checkpoint", "--out", "imported", cwd=folder).ok
    train("run", "load=imported", "train_data_path=c.jsonl", "train_iters=2", "lr=1e-9", cwd=folder).ok
    shutil.rmtree(folder / "imported")
    return folder


def test_training_eval_and_generate_begin_with_the_start_token_and_stop_at_a_turn(folder):
    samples = json.loads(cli("batch", "run@1", "--json", cwd=folder).ok.out)["samples"]
    later = [document["text"] for sample in samples for document in sample["documents"][1:]]
    assert later and all(text.startswith("<|start|>") for text in later)
    for text in ("ab", "<|start|>ab"):
        assert json.loads(cli("eval", "run", "--text", text, "--json", cwd=folder).ok.out)["token_ids"] == [256, 97, 98]
    said = json.loads(cli("generate", "run", "--prompt", "ab", "--temperature", "0", "--json", cwd=folder).ok.out)
    assert (said["token_ids"], said["text"]) == ([258], "")


def test_the_transformers_export_keeps_the_tokenizer_and_says_where_the_weights_came_from(folder):
    cli("convert", "run", "--to", "hf", "--out", "hf", cwd=folder).ok
    tokenizer, config = AutoTokenizer.from_pretrained(folder / "hf"), AutoConfig.from_pretrained(folder / "hf")
    generation = GenerationConfig.from_pretrained(folder / "hf")
    assert (tokenizer("ab").input_ids, tokenizer.bos_token, tokenizer.chat_template) == (
        [256, 97, 98],
        "<|start|>",
        TEMPLATE,
    )
    assert tokenizer.model_max_length == config.max_position_embeddings == 777
    assert config.eos_token_id == generation.eos_token_id == [258, 257]
    assert (config.bos_token_id, generation.bos_token_id, generation.temperature) == (256, 256, 0.6)
    card = (folder / "hf/README.md").read_text()
    assert "imported from `Chat-1`. It was then trained on 256 tokens" in card
    assert "pretrained from" not in card and str(folder) not in card


def test_the_gguf_keeps_it_too(folder):
    cli("convert", "run", "--to", "gguf", "--out", "model.gguf", cwd=folder).ok
    fields = {name: field.contents() for name, field in gguf.GGUFReader(folder / "model.gguf").fields.items()}
    keys = ("bos_token_id", "add_bos_token", "eos_token_id", "eot_token_id")
    assert [fields[f"tokenizer.ggml.{key}"] for key in keys] == [256, True, 257, 258]
    assert (fields["tokenizer.chat_template"], fields["llama.context_length"]) == (TEMPLATE, 777)


def test_shards_without_the_start_token_are_noticed(folder, tmp_path):
    load_tokenizer(str(folder / "Chat-1")).without_start().save(tmp_path / "bare")
    cli("prepare", folder / "c.jsonl", "--out", "c", "--tokenizer", "bare", cwd=tmp_path).ok
    (tmp_path / "c.meta.json").unlink()
    words = ["loaded", f"load={folder / 'run'}", "train_data_path=c", "train_iters=1"]
    train(*words, cwd=tmp_path).refused("The documents of c do not begin with <|start|>", "trust_shards=true")
    train(*words, "trust_shards=true", cwd=tmp_path).ok
    new = train(
        "new", *TINY, "train_data_path=c", f"tokenizer_model={folder / 'Chat-1'}", "seq_length=800", cwd=tmp_path
    )
    assert "the run and its exports add none" in new.ok.out
    cli("convert", "new", "--to", "hf", "--out", "hf", cwd=tmp_path).ok
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer("ab").input_ids == [97, 98] and tokenizer.model_max_length >= 800


def test_a_model_without_a_tokenizer_never_reads_bytes_unasked(tmp_path):
    save_llama(tmp_path / "hf", 50288)
    cli("convert", "hf", "--to", "checkpoint", "--out", "imported", "--no-verify", cwd=tmp_path).ok
    train("run", "load=imported", "train_iters=1", cwd=tmp_path).refused("has no tokenizer", "tokenizer_model=NAME")
    write_jsonl(tmp_path / "c.jsonl", LINES[:30])
    (tmp_path / "mine.yaml").write_text(f"defaults: [quickstart, _self_]\ntokenizer_model: {GPT2}\nload: imported\n")
    words = ["train_data_path=c.jsonl", "seq_length=8", "train_iters=1", "run_dir=run"]
    cli("train", "--config", "mine.yaml", *words, cwd=tmp_path).ok
    assert load_tokenizer(str(tmp_path / "run/tokenizer")).vocab_size == 50257


@pytest.mark.parametrize("source", ["Chat-1", "imported", "mean"])
def test_another_tokenizer_must_have_the_ids_of_an_imports_or_an_averages_own(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    save_llama(chat_tokenizer(tmp_path / "Chat-1"), 260)
    convert("Chat-1", "checkpoint", "imported", verify=False)
    average(["imported", "imported"], tmp_path / "mean")
    with pytest.raises(UserError, match="other ids than bytes gives"):
        convert(source, "hf", "hf", tokenizer="bytes", verify=False)
    assert not (tmp_path / "hf").exists()
    convert(source, "hf", "hf", tokenizer=str(chat_tokenizer(tmp_path / "same")), verify=False)


def test_a_tokenizer_may_stand_in_for_one_that_cannot_be_loaded(tmp_path):
    save_llama(folder := chat_tokenizer(tmp_path / "Chat-1"), 260)
    (folder / "tokenizer.json").write_text("{")
    result = convert(folder, "checkpoint", tmp_path / "run", tokenizer="bytes", verify=False)
    assert any("not compared with the model's own" in note for note in result.notes)
