import json
import os

import pytest

# Several test processes share the cores, and a result must not depend on a launcher that is at hand.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for _name in ("NNODES", "NODE_RANK", "GPUS_PER_NODE", "RANK", "WORLD_SIZE"):
    os.environ.pop(_name, None)
pytest.register_assert_rewrite("support", "simulated_runs")
pytest_plugins = ["buckets"]

ALLOWED_SKIPS = (
    "needs a GPU",
    "ran on a simulated GPU",
    "needs root",
    "needs iproute2",
    "needs a Python with ensurepip",
)
"""A skip fails unless its reason holds one of these, which name what a machine may lack."""
INSTALLABLE_SKIPS = ("uv sync --group", "needs uv", "run .ci/engines", "run .ci/servers")
"""These are allowed too, but not under `--fully-installed`."""


def pytest_addoption(parser):
    parser.addoption("--fully-installed", action="store_true", help="fail tests that skip for an optional package")


def fail_unexpected_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail"):
        allowed = ALLOWED_SKIPS if config.getoption("--fully-installed") else ALLOWED_SKIPS + INSTALLABLE_SKIPS
        *_, reason = report.longrepr
        if not any(words in reason for words in allowed):
            report.outcome = "failed"
            report.longrepr = f"{reason}. tests/conftest.py lists the reasons for which a test may skip."
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


def pytest_configure(config):
    if config.option.markexpr == "gpu":
        os.environ.setdefault("PRIMUS_AUTOTUNE", "0")
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")


def pytest_ignore_collect(collection_path, config):
    """Other test files prepare the process for a CPU when they are imported."""
    if config.option.markexpr == "gpu" and collection_path.suffix == ".py" and collection_path.parent.name != "gpu":
        return True


def pytest_collection_modifyitems(items):
    """These take minutes each. Begun last, they would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name not in ("test_bundle.py", "test_docs.py", "test_kernel_triton.py"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Prepared corpora stay out of the user's cache, and downloaded tokenizers stay in it."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def forget_chosen_interfaces():
    """A test that builds a model in this process sets them, and the commands of later tests would inherit that."""
    yield
    for name in json.loads(os.environ.pop("PRIMUS_CHOSEN_NETWORK", "{}")):
        os.environ.pop(name, None)
