"""The manual says what the product does. Commands in `sh` blocks and code in `python` blocks are run."""

import json
import os
import re
import shlex
import shutil

import pytest
from support import ROOT, cli, losses, on_ranks

import primus_hybrid
from primus_hybrid.cli import COMMANDS
from primus_hybrid.config.reference import key_reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def test_the_key_reference_is_the_schemas():
    assert (ROOT / "docs/configuration.md").read_text().endswith(key_reference()), "paste `primus-cli presets --keys`"


def test_the_public_names_are_documented():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in primus_hybrid.__all__ if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
        primus_hybrid.cli.main([command, "--help"])
    assert len(capsys.readouterr().out.splitlines()) > 6


def test_a_mistyped_command_is_refused():
    cli("trian").refused("Did you mean train")
    cli("train").refused("--config")


@pytest.fixture(scope="module")
def after_the_quickstart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    lines = [json.dumps({"text": f"Document {n} counts: {list(range(n))}"}) for n in range(60)]
    (folder / "corpus.jsonl").write_text("\n".join(lines))
    cli("train", "--config", "quickstart", cwd=folder).ok
    assert losses(folder / "runs/quickstart")[-1] < 1.8
    return folder


def run_python(code, folder):
    os.chdir(folder)
    exec(code, {})


def with_a_small_batch(words):
    """For the pages' short runs of the quickstart. The quickstart itself, and what goes on from it, stay as written."""
    text = " ".join(words)
    short = text.startswith("train --config quickstart ") and "batch_size" not in text and "runs/quickstart" not in text
    return [*words, "global_batch_size=2", "micro_batch_size=1"] if short else words


@pytest.mark.slow
def test_the_commands_of_every_page_run(after_the_quickstart, tmp_path):
    ran = 0
    for page in PAGES:
        folder = shutil.copytree(after_the_quickstart, tmp_path / page.stem)
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            words = shlex.split(line.removeprefix("uv run "), comments=True)
            if words[:1] == ["primus-cli"]:
                cli(*with_a_small_batch(words[1:]), cwd=folder).ok
                ran += 1
        for code in blocks(page, "python"):
            on_ranks(1, run_python, code, folder)
    assert ran > 20
