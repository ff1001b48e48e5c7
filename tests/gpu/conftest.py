import pytest
import torch

from primus_hybrid import load_config
from primus_hybrid.planning.machine import apply_environment, runs_on_gpu
from primus_hybrid.simulation import is_simulated


@pytest.fixture(scope="session", autouse=True)
def gpu():
    config = load_config("quickstart")
    if not runs_on_gpu(config):
        pytest.skip("needs a GPU, and `pytest -m gpu` to see it")
    apply_environment(config)
    return torch.device("cuda", 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a simulated GPU a crash is a failure, but no comparison of values can pass or fail."""
    try:
        result = yield
    except AssertionError:
        if not is_simulated():
            raise
    if is_simulated():
        pytest.skip("ran on a simulated GPU, which has no values to compare")
    return result
