"""The ids are those of the tokenizer's own files, as the library that it was made with gives them."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers
from support import cli, messages_of
from tokenizer_cases import (
    GPT2,
    LINES,
    SMOLLM2,
    T5,
    XLMR,
    chat_tokenizer,
    gpt2_ranks,
    hard_texts,
    llama_2_like_model,
    sentencepiece_folder,
    tiktoken_folder,
    write_jsonl,
)

from primus_hybrid.data import corpus
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.data.tokenizer.loading import locate
from primus_hybrid.data.tokenizer.ranks import PATTERNS
from primus_hybrid.data.tokenizer.sizes import TextSizes
from primus_hybrid.errors import UserError

TEXTS = hard_texts(400)
CL100K = r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"""  # noqa: E501
OWN_CODE = """
import pathlib, tiktoken, tiktoken.load, transformers, unicodedata

class TikTokenTokenizer(transformers.PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **options):
        pathlib.Path(vocab_file).with_name("has_run").touch()
        ranks, special = tiktoken.load.load_tiktoken_bpe(vocab_file), {"[BOS]": 50256, "[EOS]": 50258}
        self.model = tiktoken.Encoding("own", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
        super().__init__(**options)

    vocab_size = 50259
    get_vocab = lambda self: {str(n): n for n in range(50256)} | self.model._special_tokens
    _tokenize = lambda self, text: list(map(str, self.model.encode_ordinary(unicodedata.normalize("NFC", text))))
    _convert_token_to_id = lambda self, token: int(token)
"""


def prepared(folder, name, texts):
    """Each document's ids, as Megatron-Core reads them."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    prepare([write_jsonl(folder / "texts.jsonl", texts)], folder / "out", load_tokenizer(str(name)), overwrite=True)
    data = IndexedDataset(str(folder / "out"))
    return [data[at].tolist() for at in range(len(data))]


def encoding(pattern):
    special = {"[BOS]": 50256, "[EOS]": 50258}
    return tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=gpt2_ranks(), special_tokens=special)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [(GPT2, [], 50256), (SMOLLM2, [], 2), (T5, [], 1), (XLMR, [0], 2)],
)
@pytest.mark.slow
def test_prepare_and_an_export_give_the_librarys_ids(tmp_path, name, start, end):
    from transformers import AutoTokenizer

    library = tokenizers.Tokenizer.from_file(str(locate(name) / "tokenizer.json"))
    expected = [[*start, *library.encode(text, add_special_tokens=False).ids, end] for text in TEXTS]
    assert prepared(tmp_path, name, TEXTS) == expected
    tiny = ["model=llama_tiny", "hybrid_layer_pattern=*-", "hidden_size=16", "seq_length=8", "global_batch_size=4"]
    words = [*tiny, "train_iters=1", "train_data_path=out", "run_dir=run", "tensorboard=false"]
    cli("train", "--config", "quickstart", *words, cwd=tmp_path).ok
    cli("convert", "run", "--to", "hf", "--out", "hf", cwd=tmp_path).ok
    assert AutoTokenizer.from_pretrained(tmp_path / "hf")(TEXTS).input_ids == [library.encode(t).ids for t in TEXTS]
    assert prepared(tmp_path, tmp_path / "hf", TEXTS) == expected


@pytest.mark.parametrize(("name", "end"), [(GPT2, 50256), (SMOLLM2, 2), (T5, 1)])
def test_prepare_gives_the_librarys_ids(tmp_path, name, end):
    library = tokenizers.Tokenizer.from_file(str(locate(name) / "tokenizer.json"))
    assert prepared(tmp_path, name, TEXTS) == [[*library.encode(t, add_special_tokens=False).ids, end] for t in TEXTS]


def test_a_sentencepiece_model_gives_sentencepieces_ids(tmp_path):
    theirs = sentencepiece.SentencePieceProcessor(model_proto=llama_2_like_model())
    folder, texts = sentencepiece_folder(tmp_path / "tokenizer"), [*TEXTS, *LINES[:200]]
    expected = [[*theirs.encode(text), 2] for text in texts]
    assert prepared(tmp_path, folder / "tokenizer.model", texts) == expected
    load_tokenizer(str(folder)).save(tmp_path / "saved")
    assert prepared(tmp_path, tmp_path / "saved", texts) == expected
    sentencepiece_folder(folder, tokenizer_class="LlamaTokenizer")
    assert prepared(tmp_path, folder, LINES[:20]) == [[1, *theirs.encode(text), 2] for text in LINES[:20]]


def test_a_unigram_model_gives_sentencepieces_ids(tmp_path):
    model = shutil.copy(locate(T5) / "spiece.model", tmp_path)
    theirs, texts = sentencepiece.SentencePieceProcessor(model), [*LINES[:300], "a </s> b <pad> <unk> ▁ c"]
    ours = prepared(tmp_path, model, texts)
    # Where two ways to cut a text score the same, the two libraries may take different ones.
    scores = [
        [sum(map(theirs.get_score, ids[:-1])) for ids in ours],
        [sum(map(theirs.get_score, ids)) for ids in theirs.encode(texts)],
    ]
    assert scores[0] == pytest.approx(scores[1])
    assert ours[-1] == [*theirs.encode(texts[-1]), 1]


@pytest.mark.parametrize("pattern", [PATTERNS["kimi-k2"], CL100K], ids=["kimi", "possessive"])
def test_kimis_kind_gives_tiktokens_ids_and_none_of_its_code_runs(tmp_path, pattern):
    code = f"raise SystemExit\nclass TikTokenTokenizer:\n    pat_str = '|'.join({[pattern]!r})\n"
    folder = tiktoken_folder(tmp_path / "kimi", "tokenization_kimi", code)
    theirs = encoding(pattern)
    assert prepared(tmp_path, folder, TEXTS) == [[*theirs.encode(t, allowed_special="all"), 50258] for t in TEXTS]
    assert json.loads((tmp_path / "out.meta.json").read_text())["vocab_size"] == 50256 + 256


def test_a_bare_tiktoken_vocabulary_says_which_pattern_it_gets(tmp_path):
    assert "Llama 3" in messages_of(load_tokenizer, str(tiktoken_folder(tmp_path)))[0]
    stated = load_tokenizer(str(tiktoken_folder(tmp_path, pat_str=r"\S+|\s+")))
    assert (messages_of(load_tokenizer, stated.name), stated.encode("in 1969")) == (
        [],
        encoding(r"\S+|\s+").encode("in 1969"),
    )


def test_a_tokenizers_own_code_runs_only_with_the_flag_and_only_once(tmp_path):
    folder = tiktoken_folder(tmp_path / "own", "tokenization_own", f"PATTERN = {CL100K!r}\n{OWN_CODE}")
    write_jsonl(tmp_path / "c.jsonl", ["cafe\u0301 12345"])
    words, options = ["c.jsonl", "--out", "c", "--tokenizer", "own"], {"cwd": tmp_path}
    options["env"] = {"HF_MODULES_CACHE": tmp_path / "modules", "TIKTOKEN_CACHE_DIR": ""}
    cli("prepare", *words, **options).refused("needs its own code", "--trust-remote-code")
    assert not (folder / "has_run").exists()
    cli("prepare", *words, "--trust-remote-code", **options).ok
    expected = encoding(CL100K).encode("café 12345")
    assert np.fromfile(tmp_path / "c.bin", np.uint16).tolist() == [*expected, 50258]
    shutil.rmtree(folder)
    assert load_tokenizer(str(next(tmp_path.glob("tokenizer-*")))).encode("cafe\u0301 12345") == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [256, 97, 258, 257]),
        ({"split_special_tokens": True}, [256, 97, *b"<|turn|>", 257]),
        ({"add_bos_token": False}, [97, 258, 257]),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, [256, 32, 97, 258, 257]),
        ({"added_tokens_decoder": {"259": {"content": "a<|turn|>", "normalized": False}}}, [256, 259, 257]),
        ({"eos_token": {"content": "<|turn|>", "__type": "AddedToken"}}, [256, 97, 258, 258]),
    ],
)
def test_a_setting_that_changes_ids_reaches_the_copy_and_the_fingerprint(tmp_path, settings, expected):
    from transformers import AutoTokenizer

    plain = load_tokenizer(str(chat_tokenizer(tmp_path / "plain")))
    tokenizer = load_tokenizer(str(chat_tokenizer(tmp_path / "set", **settings)))
    tokenizer.save(tmp_path / "copy")
    assert prepared(tmp_path, tmp_path / "copy", ["a<|turn|>"]) == [expected]
    assert AutoTokenizer.from_pretrained(tmp_path / "copy")("a<|turn|>").input_ids == expected[:-1]
    assert load_tokenizer(str(tmp_path / "copy")).fingerprint == tokenizer.fingerprint
    assert (tokenizer.fingerprint == plain.fingerprint) == (not settings)


def test_files_that_disagree_about_an_id_are_refused(tmp_path):
    chat_tokenizer(tmp_path, added_tokens_decoder={"300": {"content": "<|end|>"}})
    with pytest.raises(UserError, match=r"is id 300 in tokenizer_config\.json and 257"):
        load_tokenizer(str(tmp_path))


def phrases(folder):
    """Its tokens span several words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.train_from_iterator(LINES[:300], tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False))
    backend.save(str(chat_tokenizer(folder) / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("make", [sentencepiece_folder, chat_tokenizer, phrases])
def test_a_long_text_gets_the_ids_of_the_whole(tmp_path, monkeypatch, make):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 100)
    tokenizer = load_tokenizer(str(make(tmp_path / "tokenizer")))
    (tmp_path / "book.txt").write_text(text := "\n".join([*LINES[:300], *["漢字漢字。"] * 600]))
    prepare([tmp_path / "book.txt"], tmp_path / "out", tokenizer)
    assert np.fromfile(tmp_path / "out.bin", np.uint16).tolist() == [*tokenizer.backend.encode(text).ids, tokenizer.eod]


@pytest.mark.parametrize("make", [sentencepiece_folder, chat_tokenizer, lambda _: GPT2, lambda _: "bytes"])
def test_tokens_stand_for_the_bytes_of_their_text(tmp_path, make):
    tokenizer = load_tokenizer(str(make(tmp_path)))
    texts = [*LINES[:50], "naïve 漢字 🙂", " 1969"]
    documents = [[tokenizer.eod], *([*tokenizer.encode_prompt(text), tokenizer.eod] for text in texts)]
    starts = np.concatenate([np.arange(len(ids)) == 0 for ids in documents])
    sizes = TextSizes(tokenizer).of_targets(np.concatenate(documents)[None], starts[None])
    assert sizes.sum() == len("".join(texts).encode())
