"""Configs: the schema, presets, overrides and Primus's file format. Nothing here imports torch."""

from primus_hybrid.config.compose import config_yaml, load_config, read_run_config, split_run_reference
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.config.schema import Config

__all__ = ["Config", "ModelConfig", "config_yaml", "load_config", "read_run_config", "split_run_reference"]
