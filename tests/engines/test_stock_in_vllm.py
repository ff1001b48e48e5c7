"""Every export to a stock class is the same function in vLLM, or vLLM does not load it."""

import pytest
from convert_cases import FAMILIES, PUBLIC
from in_vllm import NEEDS_VLLM, Case, compare_in_vllm
from stock_cases import STOCK, export_all, options_of_the_card
from support import cli, train

pytestmark = NEEDS_VLLM
PARTS = 3


@pytest.mark.parametrize("part", range(PARTS))
def test_vllm_computes_what_transformers_does_or_refuses(tmp_path, part):
    cases = dict(list(STOCK.items())[part::PARTS])
    folders = export_all(tmp_path, cases)
    outcomes = compare_in_vllm([Case(folder, options=options_of_the_card(folder)) for folder in folders.values()])
    print(*zip(cases, outcomes, strict=True), sep="\n")
    wrong = {}
    for (name, case), outcome in zip(cases.items(), outcomes, strict=True):
        is_right = outcome.error is not None and outcome.error < 1e-4
        if not (is_right if "vLLM" in case.servers else outcome.refusal):
            wrong[name] = outcome
    assert wrong == {}


def test_ling_without_the_cards_option_is_refused(tmp_path):
    [folder] = export_all(tmp_path, {"small": STOCK["kda_hybrid"]}).values()
    assert options_of_the_card(folder) == {"hf_overrides": {"head_dim": 128}}
    assert compare_in_vllm([Case(folder)])[0].refusal


def test_the_export_of_each_trained_tiny_preset_is_served(tmp_path):
    for preset in FAMILIES | PUBLIC:
        train(tmp_path / "runs" / preset, f"model={preset}", "train_iters=3", "lr=1e-2").ok
        cli("convert", tmp_path / "runs" / preset, "--to", "hf", "--out", tmp_path / preset, "--no-verify").ok
    folders = [tmp_path / preset for preset in FAMILIES | PUBLIC]
    outcomes = compare_in_vllm([Case(folder, options=options_of_the_card(folder)) for folder in folders])
    found = dict(zip(FAMILIES | PUBLIC, outcomes, strict=True))
    print(*found.items(), sep="\n")
    assert {preset: it for preset, it in found.items() if it.error is None or it.error > 1e-4} == {}
