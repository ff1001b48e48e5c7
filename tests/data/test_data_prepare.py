"""Corpora as people save them give the clean file's tokens; broken ones are named by file, line and cause."""

import contextlib
import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli

from primus_hybrid.data import corpus
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import RunError, UserError

TEXTS = ["First line\nsecond line", "Ünïcödé 漢字 שלום 🙂", "separators \u2028 and \x85 stay", "<|endoftext|>"]
RECORDS = [{"id": 2**64 - 1, "score": 0.5, "text": text} for text in TEXTS]
BYTES = load_tokenizer("bytes")
BOM = b"\xef\xbb\xbf"


def jsonl(texts=TEXTS, field="text") -> bytes:
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def zstd(data: bytes) -> bytes:
    return pa.compress(data, "zstd", asbytes=True)


def parquet(values, field="text") -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({field: values}), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


def feather(texts) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(
        sink, pa.schema({"text": pa.string()}), options=pa.ipc.IpcWriteOptions(compression="lz4")
    ) as out:
        out.write_table(pa.table({"text": texts}), max_chunksize=3)
    return sink.getvalue().to_pybytes()


def table(delimiter, column="text", texts=TEXTS) -> bytes:
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([("id", column), *enumerate(texts)])
    return out.getvalue().encode()


def expected_tokens(texts) -> list[int]:
    return [token for text in texts for token in [*text.encode(), 256]]


def prepared_tokens(folder: Path, name: str, content: bytes, tokenizer=BYTES, **options) -> list[int]:
    (folder / name).write_bytes(content)
    prepare([folder / name], folder / "out", tokenizer, **options)
    return np.fromfile(folder / "out.bin", dtype=np.uint16).tolist()


SAME_CORPUS = {
    "clean.jsonl": jsonl(),
    "with spaces and 漢字.JSONL": jsonl(),
    "bom.jsonl": BOM + jsonl(),
    "joined.jsonl": BOM + jsonl(TEXTS[:2]) + BOM + jsonl(TEXTS[2:]),
    "crlf.jsonl": jsonl().replace(b"\n", b"\r\n"),
    "blank-lines.jsonl": b"\n" + jsonl().replace(b"\n", b"\n \n"),
    "no-final-newline.jsonl": jsonl()[:-1],
    "blank-documents.jsonl": jsonl(["", *TEXTS, " \n"]),
    "two-members.json.gz": gzip.compress(jsonl(TEXTS[:1])) + gzip.compress(jsonl(TEXTS[1:])),
    "two-frames.jsonl.zst": zstd(jsonl(TEXTS[:1])) + zstd(jsonl(TEXTS[1:])),
    "table.parquet": parquet(TEXTS),
    "compressed.arrow": feather(TEXTS),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json": BOM + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(),
    "array.jsonl.gz": gzip.compress(b"\n[\n" + b",\n".join(jsonl().splitlines()) + b"\n]\n"),
    "from-jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "table.csv": table(","),
    "excel.csv": BOM + table(";", "Text ") + b";\r\n",
    "spaced.csv": ("id, text\n" + "".join(f'1, "{text}"\n' for text in TEXTS)).encode(),
    "joined.csv": table(",", texts=TEXTS[:2]) + BOM + table(",", texts=TEXTS[2:]),
    "table.tsv.zst": zstd(table("\t")),
}


@pytest.mark.parametrize("name", SAME_CORPUS)
def test_every_form_of_a_corpus_gives_the_same_tokens(tmp_path, name):
    assert prepared_tokens(tmp_path, name, SAME_CORPUS[name]) == expected_tokens(TEXTS)


@pytest.mark.parametrize("content", [b"a\n\nb\n", b"a\n\nb", BOM + b"a\r\n\r\nb\r\n", b"\n \na\n\nb\n\n\n"])
def test_a_text_file_is_one_document(tmp_path, content):
    assert prepared_tokens(tmp_path, "book.txt", content) == expected_tokens(["a\n\nb"])


@pytest.mark.parametrize("name, content", [("a.jsonl", jsonl(field="body")), ("a.parquet", parquet(TEXTS, "body"))])
def test_the_text_field_can_be_chosen(tmp_path, name, content):
    assert prepared_tokens(tmp_path, name, content, text_field="body") == expected_tokens(TEXTS)


def test_a_long_text_file_read_in_pieces_gets_the_ids_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 40)
    text = "".join(f"Line {number} ends in a word\n\n  and this in a stop.\n" for number in range(50)).strip()
    gpt2 = load_tokenizer("openai-community/gpt2")
    assert prepared_tokens(tmp_path, "book.txt", text.encode(), gpt2) == [*gpt2.encode(text), gpt2.eod]
    assert len(list(corpus.read_texts([tmp_path / "book.txt"]))) > 10
    assert json.loads((tmp_path / "out.meta.json").read_text())["documents"] == 1


def test_a_folder_is_read_in_order_without_hidden_files_readme_or_own_output(tmp_path):
    for name, content in {
        "b/c.jsonl": jsonl(["two"]),
        "a.txt": b"one",
        "README.md": b"about",
        ".git/x.txt": b"hidden",
        "image.png": b"\x89PNG",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for _ in range(2):
        prepare([tmp_path], tmp_path / "out", BYTES)
        assert np.fromfile(tmp_path / "out.bin", dtype=np.uint16).tolist() == expected_tokens(["one", "two"])


def test_links_in_a_folder_are_followed_and_a_dead_one_is_named(tmp_path):
    for name in ("corpus", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.txt").write_text("text")
    (tmp_path / "corpus/more").symlink_to(tmp_path / "elsewhere")
    assert corpus.find_files([tmp_path / "corpus"]) == [tmp_path / "corpus/more/a.txt"]
    (tmp_path / "corpus/b.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(UserError, match=r"b\.txt is not a readable file"):
        corpus.find_files([tmp_path / "corpus"])


BROKEN = {
    "cut.jsonl": (jsonl() + b'{"text": "cut', "line 5: not valid JSON"),
    "field.jsonl": (jsonl(["a"]) + jsonl(["b"], "body"), r"line 2: no field 'text' \(found: id, body\)"),
    "null.jsonl": (jsonl(["a", None]), "line 2: field 'text' holds null"),
    "array.json": (b'[{"text": "a"}, "b"]', "record 2: not a JSON object"),
    "cut.json": (b'[{"text": "a"}, {"text": "b', "record 2: not valid JSON"),
    "two-arrays.json": (b'[{"text": "a"}][{"text": "b"}]', "not valid JSON"),
    "wrapped.json": (b'{"data": [\n{"text": "a"},\n{"text": "b"}\n]}', r"no field 'text' \(found: data\)"),
    "latin1.json": ('[{"text": "café"}]'.encode("latin-1"), "not valid UTF-8"),
    "unquoted.csv": (b"text\none\ntwo, three\n", "record 2: the header has 1 columns, and this row 2"),
    "open-quote.csv": (b'text\n"one\ntwo\n', "not valid CSV"),
    "headless.csv": (b"one\ntwo\n", "the first row must name the columns"),
    "twice.csv": (b"text,text\na,b\n", "two columns are named text"),
    "utf16.tsv": ("text\na\n".encode("utf-16"), "Save the file as UTF-8"),
    "nested.jsonl": (b"[" * 100_000, "line 1: not valid JSON"),
    "surrogate.jsonl": (b'{"text": "\\ud800"}', "line 1: character 1 is not valid UTF-8"),
    "latin1.txt": ("ok\ncafé".encode("latin-1"), "line 2: character 4 is not valid UTF-8"),
    "utf16.txt": ("text".encode("utf-16-le"), "line 1: a NUL byte"),
    "empty.jsonl": (b"\n\n", "is empty"),
    "cut.jsonl.gz": (gzip.compress(jsonl())[:-12], "cut short"),
    "cut.jsonl.zst": (zstd(jsonl())[:-5], "cut short"),
    "cut.parquet": (parquet(TEXTS)[:-9], "cut short"),
    "column.parquet": (parquet(TEXTS, "body"), "no field 'text'"),
    "null.parquet": (parquet([*TEXTS, None]), "row 5: field 'text' holds null"),
    "table.xlsx": (b"PK", "Known endings"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_corpus_is_named_and_leaves_nothing(tmp_path, name):
    content, cause = BROKEN[name]
    with pytest.raises(UserError, match=cause) as error:
        prepared_tokens(tmp_path, name, content)
    assert name in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name, content", [("a.jsonl", jsonl(["x" * 200])), ("a.parquet", parquet(["x" * 200]))])
def test_an_oversized_document_is_refused(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(corpus, "MAX_DOCUMENT_CHARS", 100)
    with pytest.raises(UserError, match="1: longer than the limit of 100"):
        prepared_tokens(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_an_oversized_record_of_several_lines_is_refused_before_it_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(corpus, "MAX_DOCUMENT_CHARS", 100)
    begun = b'[{"text": "' if name == "a.json" else b'text\n"'
    with pytest.raises(UserError, match="record 1: longer than the limit of 100"):
        prepared_tokens(tmp_path, name, begun + b"x" * 2**22)


@pytest.mark.parametrize("words", ["A word, and  another. ", "漢字と仮名。", "x\n\n"])
def test_a_long_record_reaches_the_tokenizer_in_parts_and_gets_the_ids_of_the_whole(tmp_path, monkeypatch, words):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 301)
    monkeypatch.setattr(corpus, "MAX_UNDIVIDED_BYTES", 4000)
    gpt2, text, sizes = load_tokenizer("openai-community/gpt2"), words * (20_000 // len(words)), []
    expected, encode = [*gpt2.encode(text), gpt2.eod], gpt2.encode_batch
    monkeypatch.setattr(gpt2, "encode_batch", lambda texts: sizes.extend(map(len, texts)) or encode(texts))
    assert prepared_tokens(tmp_path, "a.jsonl", jsonl([text]), gpt2) == expected
    assert max(sizes) < 4000


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_skipping_loses_only_the_bad_record(tmp_path, name):
    content = b'[\n{"text": "a"},\n{"body": 1},\n{"text": "b"}\n]' if name == "a.json" else b"text\na\n1,2\nb\n"
    assert prepared_tokens(tmp_path, name, content, skip_bad_records=True) == expected_tokens("ab")
    assert "record 2" in (tmp_path / "out.skipped.log").read_text()


def test_an_interrupted_prepare_keeps_the_earlier_result(tmp_path, monkeypatch):
    prepared_tokens(tmp_path, "a.jsonl", jsonl())
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def interrupt(texts):
        raise KeyboardInterrupt

    monkeypatch.setattr(BYTES, "encode_batch", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepare([tmp_path / "a.jsonl"], tmp_path / "out", BYTES)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_only_the_same_command_replaces_output_unasked(tmp_path):
    prepared_tokens(tmp_path, "a.txt", b"old")
    assert prepared_tokens(tmp_path, "a.txt", b"old and new") == expected_tokens(["old and new"])
    with pytest.raises(UserError, match="--overwrite"):
        prepared_tokens(tmp_path, "b.txt", b"other")
    assert prepared_tokens(tmp_path, "b.txt", b"other", overwrite=True) == expected_tokens(["other"])


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "as version 0.1.0 wrote it"])
@pytest.mark.parametrize("change", ["deleted", "rewritten", "renamed"])
def test_tokens_whose_text_is_gone_are_not_replaced(tmp_path, change, recorded):
    (inbox := tmp_path / "inbox").mkdir()
    for name in "ab":
        (inbox / f"{name}.txt").write_text(name)
    sidecar = prepare([inbox], tmp_path / "out", BYTES)
    if not recorded:
        (tmp_path / "out.meta.json").write_text(json.dumps({k: v for k, v in sidecar.items() if k != "contents"}))
    (inbox / "b.txt").unlink()
    (inbox / ("b.txt" if change == "rewritten" else "c.txt")).write_text("b" if change == "renamed" else "c")
    with contextlib.nullcontext() if change == "renamed" else pytest.raises(UserError, match="add --overwrite"):
        prepare([inbox], tmp_path / "out", BYTES)
    assert np.fromfile(tmp_path / "out.bin", dtype=np.uint16).tolist() == expected_tokens("ab")


def test_a_test_split_that_a_shell_has_named_is_not_prepared_unasked(tmp_path):
    for name in ("test", "train"):
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl([name]))
    words = ["prepare", "test.jsonl", "train.jsonl", "--out", "out", "--tokenizer", "bytes"]
    for more in ([], ["--shard", "0/1"]):
        cli(*words, *more, cwd=tmp_path).refused("test.jsonl", "--train-on-held-out")
    cli(*words, "--train-on-held-out", cwd=tmp_path).ok
    assert np.fromfile(tmp_path / "out.bin", dtype=np.uint16).tolist() == expected_tokens(["test", "train"])


def test_an_unwritable_place_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(RunError, match="Cannot write"):
        prepare([tmp_path / "a.txt"], tmp_path / "a.txt" / "out", BYTES)


@pytest.mark.parametrize("content", ["my notes", '{"licence": "CC0"}', '{"format_version": 1}'])
def test_a_users_own_meta_file_is_not_replaced(tmp_path, content):
    (tmp_path / "text.txt").write_text("a few words")
    (tmp_path / "corpus.meta.json").write_text(content)
    cli("prepare", "text.txt", "--out", "corpus", "--tokenizer", "bytes", cwd=tmp_path).refused(
        "corpus.meta.json exists"
    )
    assert (tmp_path / "corpus.meta.json").read_text() == content
