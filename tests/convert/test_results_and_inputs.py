"""Averages, the replacing of results, and the numbers of a config.json."""

import json
import os
import sys
from pathlib import Path

import pytest
from teacher_cases import random_run, weights
from their_models import edit_config, their_model

from primus_hybrid.bench.results import new_report, refuse_to_replace, save
from primus_hybrid.checkpoint import open_checkpoint, write_imported_run
from primus_hybrid.config import ModelConfig
from primus_hybrid.convert import destination
from primus_hybrid.convert.average import average
from primus_hybrid.convert.hf.card import model_card
from primus_hybrid.convert.hf.forms import choose_form
from primus_hybrid.convert.hf.reader import read_hf
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import RunError, UserError

SMALL = ["model=llama_tiny", "hybrid_layer_pattern=*-"]


def tuned(base, name, template, stop):
    """A copy with slightly other weights and no record of where they came from."""
    folder = base.with_name(name)
    write_imported_run(
        folder, open_checkpoint(base).config, ((n, w + 0.1 * w.roll(1)) for n, w in weights(base).items())
    )
    chat = load_tokenizer("bytes").with_settings({"chat_template": template}, {"eos_token_id": [256, stop]})
    chat.save(folder / "tokenizer")
    return str(folder)


def test_an_average_has_the_chat_template_and_every_stop_token(tmp_path):
    base = random_run(tmp_path / "base", *SMALL)
    one, same, other = tuned(base, "one", "A", 10), tuned(base, "same", "A", 11), tuned(base, "other", "B", 12)

    def settings(*runs, **options):
        average(runs, tmp_path / "mean", overwrite=True, **options)
        tokenizer = load_tokenizer(str(tmp_path / "mean/tokenizer"))
        return tokenizer.settings["chat_template"], set(tokenizer.stops)

    assert settings(str(base), one) == settings(one, str(base)) == ("A", {256, 10})
    assert settings(one, same) == ("A", {256, 10, 11})
    with pytest.raises(UserError, match=r"different chat templates.*--tokenizer"):
        settings(one, other)
    assert settings(one, other, tokenizer_name=f"{other}/tokenizer") == ("B", {256, 12})


def test_runs_that_never_shared_their_weights_are_not_averaged_unasked(tmp_path):
    runs = [str(random_run(tmp_path / f"{seed}", *SMALL, f"seed={seed}")) for seed in (1, 2)]
    with pytest.raises(UserError, match="--allow-unrelated"):
        average(runs, tmp_path / "mean")
    average(runs, tmp_path / "mean", allow_unrelated=True)


def write_result(out, text):
    with destination.drafting(out, "hf", overwrite=True) as result:
        result.mkdir()
        (result / "README.md").write_text(text)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_edited_result_is_not_replaced(tmp_path, has_checksums):
    write_result(out := tmp_path / "out", "ours")
    if not has_checksums:
        (out / destination.MARKER).write_text(json.dumps({"kind": "hf", "files": ["README.md"]}))
        destination.check_destination(out, "hf", overwrite=True)
        os.utime(out / destination.MARKER, (0, 0))
    (out / "README.md").write_text("mine")
    with pytest.raises(UserError, match=r"changed since we wrote them: README\.md"):
        write_result(out, "new")
    assert (out / "README.md").read_text() == "mine"


def test_the_old_result_stays_until_the_new_one_is_flushed_and_in_place(tmp_path, monkeypatch):
    write_result(out := tmp_path / "out", "old")
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append((out / "README.md").read_text()))
    write_result(out, "new")
    assert seen == ["old", "old", "old", "new"]  # Its two files and its folder, and then the folder above.

    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(RunError, match="No space"):
        write_result(out, "newer")
    assert (out / "README.md").read_text() == "new"


def test_bench_replaces_only_its_own_results(tmp_path):
    save(new_report({}), out := tmp_path / "out.json")
    refuse_to_replace(out)
    out.write_text("{}")
    with pytest.raises(UserError, match="not a result of bench"):
        refuse_to_replace(out)


def test_a_presets_name_is_no_markup_in_the_card():
    model = ModelConfig(preset="a\n<b>[c](d)", hybrid_layer_pattern="*-")
    assert "\n# a__b__c__d_\n" in model_card(choose_form(model), None, [])


@pytest.mark.parametrize(
    ("case", "spelling"),
    [
        ("granite", {"embedding_multiplier": 3, "hidden_size": 64.0, "time_step_limit": [0, sys.float_info.max]}),
        ("mamba2", {"time_step_limit": [0.0, 3.4028234663852886e38], "num_hidden_layers": 2.0}),
    ],
)
def test_the_spelling_of_a_number_does_not_matter(tmp_path, case, spelling):
    their_model(tmp_path, case)
    expected = read_hf(tmp_path).model
    edit_config(tmp_path, **spelling)
    assert read_hf(tmp_path).model == expected


@pytest.mark.parametrize(
    "fields",
    [
        '"num_hidden_layers": 1e12',
        '"num_experts": 1000000000',
        '"num_labels": 1e12',
        *(f'"x": {"[" * n}{"]" * n}' for n in (500, 100_000)),
    ],
    ids=["layers", "experts", "labels", "deep", "deeper"],
)
def test_an_absurd_config_is_refused_at_once(tmp_path, fields):
    (tmp_path / "config.json").write_text(f'{{"model_type": "qwen3_next", {fields}}}')
    with pytest.raises(UserError, match=r"config\.json"):
        read_hf(tmp_path)
