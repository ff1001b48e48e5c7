"""A run of version 0.1.0 goes on although its chat template or some of its records are now refused."""

import shutil
from pathlib import Path

import pytest
from chat_cases import write_records
from support import ROOT, cli, records
from transformers import AutoTokenizer

TEMPLATE = "tuned/tokenizer/chat_template.jinja"


@pytest.fixture(autouse=True)
def released_runs(tmp_path, monkeypatch):
    """The template of `tuned` ends a reply with a newline alone."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format_2", tmp_path / "runs"))


def resume(*words):
    return cli("train", "--config", "tuned", *words)


def mend_the_template():
    template = Path("chat_tokenizer/chat_template.jinja").read_text()
    Path(TEMPLATE).write_text(template.replace("\n{% endfor %}", "{{ eos_token }}{% endfor %}"))


def test_a_run_on_records_goes_on_by_the_steps_that_its_refusals_name():
    # The records give the samples and the source's name that the run had from their shard.
    words = ["train_data_path=chat.jsonl", "exit_interval=4"]
    with open("chat.jsonl", "a") as file:
        file.write('{"prompt": "1+1", "completion": "3", "label": false}\n')
    before = records("tuned")
    resume(*words).refused("never learn to stop", TEMPLATE)
    mend_the_template()
    resume(*words).refused("not to be learnt", "skip_bad_records=true")
    said = resume(*words, "skip_bad_records=true").ok.out
    assert "resuming after step 3" in said and "misread chat" in said
    assert "misread" not in resume("exit_interval=5").ok.out
    assert records("tuned")[:3] == before[:3] and records("tuned")[-1]["step"] == 5
    # transformers must read the end token in a prompt as the run now does.
    saved = AutoTokenizer.from_pretrained("tuned/tokenizer")
    assert saved.encode(saved.eos_token, add_special_tokens=False) == [saved.eos_token_id]


def test_a_run_on_prepared_conversations_goes_on_once_they_are_prepared_with_the_mended_template():
    write_records(Path("unseen.jsonl"), [{"prompt": "Who?", "completion": "Nobody."}])
    words = ["valid_data_path=unseen.jsonl", "eval_samples=1", "exit_interval=4"]
    resume(*words).refused("never learn to stop", TEMPLATE)
    mend_the_template()
    resume(*words).refused("Prepare them again")
    cli("prepare", "chat.jsonl", "--out", "chat", "--tokenizer", "tuned/tokenizer", "--overwrite").ok
    said = resume(*words).ok.out
    assert "resuming after step 3" in said and "misread chat" in said
