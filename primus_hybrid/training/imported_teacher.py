"""A teacher that is a transformers folder or a Hub name. Importing this loads transformers, and not Megatron-Core."""

from primus_hybrid.convert.hf.configs import quiet_transformers
from primus_hybrid.convert.source import Source, open_source


def open_imported(name: str) -> Source:
    quiet_transformers()
    return open_source(name)
