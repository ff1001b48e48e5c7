"""From a base model to an assistant: spare rows, new tokens, and the shipped chat template."""

import json

import pytest
import tokenizers
import torch
from support import cli, records, train
from transformers import AutoTokenizer

from primus_hybrid import load_config
from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.checkpoint.growth import GrownCheckpoint
from primus_hybrid.checkpoint.region import Region
from primus_hybrid.data.chat.shipped import with_shipped_template
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.data.tokenizer.core import only_adds_tokens

UNTIED = ("model=llama_tiny", "untie_embeddings_and_output_weights=true")
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": "é"}}} for a in (1, 2)]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "Yes.", "tool_calls": CALLS},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "It is 3."},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("growth")
    train(folder / "base", *UNTIED, "train_iters=20", "lr=1e-2").ok
    assert "261 ids for the 257" in cli("tokenizer", folder / "base", "--chat", "--out", folder / "chat").ok.out
    return folder


def test_a_stated_vocabulary_is_the_least_that_a_run_has():
    sizes = [load_config("quickstart", [f"vocab_size={size}"]).model.vocab_size for size in (384, 100)]
    assert sizes == [384, 257]
    assert load_config("quickstart", ["model=kda_1B"]).model.vocab_size == 257


@pytest.mark.slow
def test_spare_rows_stay_through_a_resume_and_take_new_tokens(tmp_path, base):
    train(tmp_path / "run", *UNTIED, "vocab_size=384", "train_iters=2", "exit_interval=1").ok
    said = train(tmp_path / "run", "train_iters=2", "vocab_size=500").ok
    assert "vocab_size=500 is left out" in said.out + said.err
    words = [f"load={tmp_path / 'run'}", f"tokenizer_model={base / 'chat'}", "lr=1e-12", "min_lr=0", "train_iters=1"]
    train(tmp_path / "chat", *words).ok
    before, after = (open_checkpoint(tmp_path / name).read("output") for name in ("run", "chat"))
    changed = ((before - after).abs().amax(1) > 1e-6).nonzero().flatten().tolist()
    assert after.shape == (384, 128) and changed == [257, 258, 259, 260]


@pytest.mark.slow
def test_growth_keeps_the_loss_and_is_the_same_in_every_layout(tmp_path, base):
    load = (f"load={base / 'base'}", "train_iters=3")
    grown = (*load, f"tokenizer_model={base / 'chat'}", "vocab_size=300")
    train(tmp_path / "same", *load).ok
    train(tmp_path / "one", *grown).ok
    train(tmp_path / "split", *grown, "--nproc", 2, "tensor_model_parallel_size=2", "exit_interval=2").ok
    train(tmp_path / "split", *grown, "--nproc", 2).ok
    same, one, split = ([it["loss"] for it in records(tmp_path / name)] for name in ("same", "one", "split"))
    assert split == pytest.approx(one, abs=2e-5)
    assert same[0] < one[0] < same[0] + 0.03
    assert open_checkpoint(tmp_path / "split").read("embedding").shape == (300, 128)
    assert load_tokenizer(str(tmp_path / "one/tokenizer")).vocab_size == 261


@pytest.mark.slow
def test_trained_rows_keep_their_weights_and_state_and_fresh_ones_get_theirs(base):
    source = open_checkpoint(base / "base")
    model = load_config("quickstart", [*UNTIED, "vocab_size=261"]).model
    grown = GrownCheckpoint(source, model, 257, range(257, 261), seed=1)
    for name in ("embedding", "output"):
        for kind in ("weight", "exp_avg", "exp_avg_sq"):
            whole = grown.read(name, kind)
            assert torch.equal(whole[:257], source.read(name, kind))
            assert torch.equal(grown.read(name, kind, Region((255, 3), (4, 9))), whole[255:259, 3:12])
        old, new = source.read(name), grown.read(name)[257:]
        assert len(new.unique(dim=0)) == 4
        assert (new - old.mean(0)).norm(dim=1).max() < 0.2 * (old - old.mean(0)).norm(dim=1).mean()
        assert not grown.read(name, "exp_avg")[257:].any() and grown.read(name, "exp_avg_sq")[257:].min() > 0


@pytest.mark.slow
def test_only_load_takes_a_larger_tokenizer(tmp_path, base):
    larger = f"tokenizer_model={base / 'chat'}"
    train(tmp_path / "branch", f"branch={base / 'base'}", larger, "train_iters=21").refused("only adds tokens")
    (other := tmp_path / "other").mkdir()
    for file in (base / "chat").glob("*.json"):
        (other / file.name).write_text(file.read_text())
    definition = json.loads((other / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"a": 98, "b": 97}
    (other / "tokenizer.json").write_text(json.dumps(definition))
    train(tmp_path / "load", f"load={base / 'base'}", f"tokenizer_model={other}").refused("is not the tokenizer")
    train(tmp_path / "frozen", f"load={base / 'base'}", larger, "freeze=[output]").refused("frozen output")
    train(tmp_path / "synthetic", f"load={base / 'base'}", larger, "mock_data=true", "train_iters=1").ok
    assert open_checkpoint(tmp_path / "synthetic").config.model.vocab_size == 261


def test_a_tokenizer_with_other_merges_does_more_than_add_tokens():
    def tokenizer(merges, *further):
        vocabulary = {token: number for number, token in enumerate(["<eos>", "a", "b", "ab", "bb", *further])}
        return Tokenizer("test", tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges)), "<eos>")

    merges = [("a", "b"), ("b", "b")]
    assert only_adds_tokens(tokenizer([*merges, ("a", "a")], "aa"), tokenizer(merges))
    assert not only_adds_tokens(tokenizer([*merges[::-1], ("a", "a")], "aa"), tokenizer(merges))
    assert not only_adds_tokens(tokenizer(merges), tokenizer(merges))


def test_the_shipped_template_writes_turns_and_calls(tmp_path):
    with_shipped_template(load_tokenizer("bytes")).save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    text = theirs.apply_chat_template(MESSAGES, tools=TOOLS, tokenize=False)
    assert text.startswith("<|im_start|>system\nBe brief.\n\nTools:\n" + json.dumps(TOOLS[0]))
    assert text.endswith(
        "<|im_start|>user\nAdd.<|im_end|>\n<|im_start|>assistant\nYes.\n"
        '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "é"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": "é"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\nIt is 3.<|im_end|>\n"
    )
    ids = theirs.apply_chat_template(MESSAGES, tools=TOOLS, return_dict=False)
    assert ids[0] == 257 and ids.count(258) == 5
    assert theirs.decode(ids, skip_special_tokens=True).count("</tool_call>") == 3


@pytest.mark.slow
def test_a_tuned_export_stops_at_the_end_of_a_turn_and_names_the_parser(tmp_path, base):
    (data := tmp_path / "chat.jsonl").write_text((json.dumps({"messages": MESSAGES, "tools": TOOLS}) + "\n") * 4)
    words = [f"load={base / 'base'}", f"tokenizer_model={base / 'chat'}", f"train_data_path={data}", "seq_length=512"]
    train(tmp_path / "run", *words, "train_iters=1", "split=[1,0,0]").ok
    assert "</tool_call><|im_end|>]]" in cli("batch", f"{tmp_path / 'run'}@1").ok.out
    said = cli("convert", tmp_path / "run", "--to", "hf", "--out", tmp_path / "hf").ok.out
    assert "--enable-auto-tool-choice --tool-call-parser hermes" in said
    assert 258 in json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"]


def test_the_tokenizer_command_adds_each_token_once_and_replaces_nothing_unasked(tmp_path):
    command = ["tokenizer", "bytes", "--out", tmp_path / "new"]
    cli(*command).refused("--chat", "--add")
    cli(*command, "--add", "a").refused("ordinary token")
    cli(*command, "--add", "<a>", "<|endoftext|>", "<a>", "<b>").ok
    assert load_tokenizer(str(tmp_path / "new")).backend.token_to_id("<b>") == 258
    cli(*command, "--chat").refused("--overwrite")
