"""Runs that have a config and an empty checkpoint, which is enough to ask how a launch would go on from them."""

from primus_hybrid.config import config_yaml
from primus_hybrid.config.compose import read_layers
from primus_hybrid.launch.prepare import prepare_config


def prepared(source, *words):
    return prepare_config(read_layers(source, words))


def saved(name, *words, source="quickstart", step=100):
    config = prepared(source, f"run_dir={name}", *words)
    config.run.step_folder(step).mkdir(parents=True)
    config.run.config_file.write_text(config_yaml(config))
    return config
