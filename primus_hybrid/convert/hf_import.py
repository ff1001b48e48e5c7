"""The first release's name for this, which its recipe imports."""

from primus_hybrid.convert.hf.reader import read_hf_config

__all__ = ["read_hf_config"]
