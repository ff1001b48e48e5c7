"""The manual says what the product does.

`sh` and `python` blocks are run. `bash` blocks need a download, a GPU, a cluster or the reader's files, so their
commands are only parsed.
"""

import argparse
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, Command, cli, losses, on_ranks

import primus_hybrid
from primus_hybrid.cli import COMMANDS, main
from primus_hybrid.cli.reference import REGENERATE, key_reference, reference_page
from primus_hybrid.config import catalog
from primus_hybrid.config.overrides import split_overrides
from primus_hybrid.config.schema import SETTINGS

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
KEYS = {"model", "hardware", *SETTINGS, *(setting.name for setting in SETTINGS.values())}
STATEMENT = re.compile(r"^.*<<'END'.*\n(?:.*\n)*?END$|^.+$", re.M)
"""A command with its here-document, or else a line."""


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.S | re.M)


def statements(page, language):
    return STATEMENT.findall("".join(blocks(page, language)).replace("\\\n", ""))


def calls(program):
    """The words from each mention of a program on, in all shell blocks. `uv run` or `srun` may stand before it."""
    lines = [line for page in PAGES for line in statements(page, "sh|bash") if "\n" not in line]
    for words in (shlex.split(line, comments=True) for line in lines):
        yield from (words[index:] for index, word in enumerate(words) if re.fullmatch(program, word))


def assert_names_exist(words):
    """The keys, models and shipped experiments among the words."""
    experiments = {*catalog.experiment_names()}
    for word in " ".join(words).split():
        key, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[a-z_.]+", key):
            assert key in KEYS, word
        if key in ("model", "hardware"):
            assert set(value.split(",")) <= set(catalog.preset_names(key)), word
        if re.search(r"-pretrain|^upcycle_|^ablation_", word):
            assert word.removesuffix(".yaml") in experiments


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs/reference.md").read_text() == reference_page(), f"run `{REGENERATE}`"


def test_presets_prints_the_keys(capsys):
    assert main(["presets", "--keys"]) == 0
    assert capsys.readouterr().out == key_reference()


def test_the_public_names_are_documented():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in primus_hybrid.__all__ if f"`{name}" not in text] == []


def test_no_page_holds_the_marks_of_a_merge():
    assert [page.name for page in PAGES if re.search(r"^(<{7}|>{7}) ", page.read_text(), re.M)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}) |" not in readme] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert len(capsys.readouterr().out.splitlines()) > 6


def test_a_mistyped_command_is_refused():
    cli("trian").refused("Did you mean train")
    cli("train").refused("--config")


def test_no_command_hides_in_a_block_that_is_not_checked():
    lines = [line for page in PAGES for line in statements(page, "text")]
    assert [line for line in lines if re.search("primus-cli|tools/|recipes/", line)] == []


def test_every_command_line_parses_and_names_real_keys(monkeypatch):
    parsed = []
    for command in COMMANDS:
        monkeypatch.setattr(importlib.import_module(f"primus_hybrid.cli.{command}"), "run", parsed.append)
    for _, *words in calls("primus-cli"):
        assert main(words) == 0, words
        assert {key for key, _ in split_overrides(getattr(parsed[-1], "overrides", []))} <= KEYS, words
        assert_names_exist(words)
    assert len(parsed) > 60


class Parsed(BaseException):
    """Ends a script once its own parser has read the arguments."""


def unparsed_words(script, words):
    def stop(parser, *_):
        raise Parsed(parse(parser, words)[1])

    parse = argparse.ArgumentParser.parse_known_args
    for name in ("parse_args", "parse_known_args", "parse_intermixed_args"):
        setattr(argparse.ArgumentParser, name, stop)
    sys.argv, sys.path[0] = [script, *words], str((ROOT / script).parent)
    with pytest.raises(Parsed) as parsed:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return parsed.value.args[0]


@pytest.mark.slow
def test_every_call_of_a_tool_or_recipe_parses():
    scripts = list(calls(r"(tools|recipes)/[\w.]+"))
    for script, *words in scripts:
        (rest,) = on_ranks(1, unparsed_words, script, words)
        assert {key for key, _ in split_overrides(rest)} <= KEYS, (script, words)
        assert_names_exist(words)
    assert len(scripts) > 5


def run_statement(statement, folder):
    """What it prints. `primus-cli` starts from the fork server, which saves its imports."""
    if statement.startswith("primus-cli"):
        return cli(*shlex.split(statement, comments=True)[1:], cwd=folder).ok.out
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", statement], cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_tutorial_ends_in_a_model_that_answers(tmp_path):
    printed = [run_statement(statement, tmp_path) for statement in statements(TUTORIAL, "sh")]
    base = losses(tmp_path / "runs/base")
    assert len(base) == 60 and base[0] == pytest.approx(5.5, abs=0.2) and base[-1] < 3
    # `generate --chat` and transformers' pipeline. `batch` prints the reply within brackets.
    assert len([text for text in printed if "Yes, it is a keyword." in text and "[[" not in text]) == 2
    assert float(re.search(r"DPO loss: (\S+)", "".join(printed))[1]) < 0.68
    [served] = [line for line in statements(TUTORIAL, "bash") if line.startswith("vllm serve")]
    assert served in "".join(printed)
    assert "The best is lr=0.01," in "".join(printed)
    assert "There is no prediction. The rungs scatter" in "".join(printed) and "Held out, width=32" in "".join(printed)
    assert len(losses(tmp_path / "runs/ladder/experiment")) == 5


def run_python(code, folder):
    os.chdir(folder)
    exec(code, {})


def with_a_small_batch(line):
    """For the pages' short runs of the quickstart. The quickstart itself, and what goes on from it, stay as written."""
    trains = line.startswith("primus-cli train --config quickstart ")
    short = trains and "batch_size" not in line and "runs/quickstart" not in line
    return f"{line} global_batch_size=2 micro_batch_size=1" if short else line


@pytest.mark.slow
def test_the_commands_of_every_other_page_run(tmp_path):
    start = tmp_path / "start"
    start.mkdir()
    documents = [json.dumps({"text": f"Document {n} counts: {list(range(n))}"}) for n in range(60)]
    (start / "corpus.jsonl").write_text("\n".join(documents))
    Command("train", "--config", "quickstart", cwd=start).result(seconds=900).ok
    assert losses(start / "runs/quickstart")[-1] < 1.8
    ran = 0
    for page in (page for page in PAGES if page != TUTORIAL):
        folder = shutil.copytree(start, tmp_path / page.stem)
        for line in (line.removeprefix("uv run ") for line in statements(page, "sh")):
            if line != "pytest":
                run_statement(with_a_small_batch(line), folder)
                ran += 1
        for code in blocks(page, "python"):
            on_ranks(1, run_python, code, folder)
    assert ran > 40
