import json
import subprocess
import sys

import pytest
from tokenizer_cases import chat_tokenizer

from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError

TEXT = "It's 2048 tokens,  naïve 漢字 🙂\n\tend <|endoftext|>"


@pytest.mark.parametrize("name", ["bytes", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_saved_tokenizer_is_the_same_here_and_in_transformers(tmp_path, name):
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer(name)
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    tokenizer.save(tmp_path)
    again = load_tokenizer(str(tmp_path))
    assert (again.fingerprint, again.eod, again.encode(TEXT)) == (tokenizer.fingerprint, tokenizer.eod, ids)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (theirs(TEXT).input_ids, theirs.eos_token_id, len(theirs)) == (ids, tokenizer.eod, tokenizer.vocab_size)


def test_bytes_needs_neither_transformers_nor_torch():
    script = (
        "import sys; from primus_hybrid.data.tokenizer import load_tokenizer; t = load_tokenizer('bytes');"
        "print(t.encode('é'), t.eod, t.vocab_size, {'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[195, 169] 256 257 set()\n"


def test_missing_and_damaged_tokenizers_are_user_errors(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        load_tokenizer(str(tmp_path / "absent"))
    with pytest.raises(UserError, match="no usable tokenizer"):
        load_tokenizer(str(tmp_path))
    load_tokenizer("bytes").save(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="damaged"):
        load_tokenizer(str(tmp_path))


def test_a_gated_name_says_how_to_get_access(monkeypatch):
    def refuse(name, **options):
        raise OSError("You are trying to access a gated repo.\nMore lines.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(UserError, match=r"(?s)owner/gated: You are trying.*hf auth login"):
        load_tokenizer("owner/gated")


@pytest.mark.parametrize("eos", [257, ["<|end|>"], ""])
def test_an_end_token_that_is_no_text_is_refused(tmp_path, eos):
    with pytest.raises(UserError, match="a token's text"):
        load_tokenizer(str(chat_tokenizer(tmp_path, eos_token=eos, added_tokens_decoder=None)))


def test_a_model_classs_default_id_is_no_stop_token(tmp_path):
    for stated, stops in ((2, [257]), (258, [258, 257]), ([10, 257], [10, 257])):
        (chat_tokenizer(tmp_path) / "config.json").write_text(json.dumps({"eos_token_id": stated}))
        assert load_tokenizer(str(tmp_path)).stops == stops
