"""A variable that a config passes on reaches the run, and nothing that is saved or shown."""

import os

import pytest
from support import cli

from primus_hybrid.config import config_yaml, load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.config.saved import shareable
from primus_hybrid.errors import UserError
from primus_hybrid.planning.machine import apply_environment, environment_of

SECRET = "not-a-real-token"
OURS = """
defaults: [quickstart, _self_]
hardware:
  environment:
    PASSED_ON: {value: "Bearer ${oc.env:MY_TOKEN}"}
    WRITTEN_OUT: {value: also-not-a-token}
"""
PRIMUS = """
env: {PASSED_ON: "Bearer ${MY_TOKEN}", WITH_DEFAULT: "${NOT_SET:plain}"}
modules:
  pre_trainer: {framework: megatron, model: kda_tiny, overrides: {mock_data: true}}
"""


@pytest.fixture(autouse=True)
def own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ, MY_TOKEN=SECRET))
    (tmp_path / "ours.yaml").write_text(OURS)
    (tmp_path / "primus.yaml").write_text(PRIMUS)


@pytest.mark.parametrize("words", [[], ["hardware=h100"]])
def test_a_saved_config_holds_the_reference_and_gives_the_value_again(tmp_path, words):
    config = finish(load_config("ours.yaml"))
    assert SECRET not in config_yaml(config) and "not-a-token" not in str(shareable(config))
    (tmp_path / "saved.yaml").write_text(config_yaml(config))
    again = load_config("saved.yaml", words)
    assert environment_of(config)["PASSED_ON"] == environment_of(again)["PASSED_ON"] == f"Bearer {SECRET}"
    del os.environ["MY_TOKEN"]
    with pytest.raises(UserError, match="MY_TOKEN is not set"):
        environment_of(again)


def test_a_primus_file_passes_its_variables_on():
    apply_environment(load_config("primus.yaml"))
    assert (os.environ["PASSED_ON"], os.environ["WITH_DEFAULT"]) == (f"Bearer {SECRET}", "plain")


@pytest.mark.parametrize("file", ["ours.yaml", "primus.yaml"])
def test_a_queued_job_holds_no_secret(tmp_path, file):
    words = ["slurm", "--config", file, "--nodes", 1, "--gpus-per-node", 1, "run_dir=run"]
    script = cli(*words).ok.out
    queued = script + next(tmp_path.glob("run/job-*.yaml")).read_text()
    assert SECRET not in queued and "${oc.env:MY_TOKEN}" in queued
    del os.environ["MY_TOKEN"]
    cli(*words).refused("MY_TOKEN is not set")
