"""Paths, and names on the Hugging Face Hub, as users type them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, leaves an unknown user's name as it is, so that the path is simply not found."""
    return Path(os.path.expanduser(path))


def is_repo_id(name: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def is_hub_name(name: str | Path) -> bool:
    """`OWNER/MODEL`, unless a folder here has the name OWNER: a slip in a run's name is not sent anywhere."""
    return not Path(name).parent.exists() and is_repo_id(str(name))
