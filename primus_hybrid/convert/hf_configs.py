"""The first release's name for this, which its recipe imports."""

from primus_hybrid.convert.hf.configs import model_class

__all__ = ["model_class"]
