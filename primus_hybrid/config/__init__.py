"""Configs: the schema, presets, overrides and Primus's file format. Nothing here imports torch."""

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.config.resolve import load_config
from primus_hybrid.config.saved import config_yaml, read_run_config
from primus_hybrid.config.schema import Config

__all__ = ["Config", "ModelConfig", "config_yaml", "load_config", "read_run_config"]
