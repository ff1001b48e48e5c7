"""Imports point one way."""

import ast
import graphlib
from collections import defaultdict

import pytest
from support import ROOT

import primus_hybrid

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "primus_hybrid").rglob("*.py")
}


def imported_by(path):
    """Also inside functions, and also for types."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_there_is_no_cycle(depth):
    graph = defaultdict(set)
    for module, path in MODULES.items():
        here, *others = (tuple(name.split(".")[:depth]) for name in (module, *imported_by(path)) if name in MODULES)
        graph[here] |= set(others) - {here}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 15


@pytest.mark.parametrize("package", ["config", "shapes", "planning", "run", "hardware"])
def test_the_lower_packages_never_import_torch(package):
    paths = [path for module, path in MODULES.items() if module.startswith(f"primus_hybrid.{package}")]
    assert paths
    assert [path.name for path in paths if any(name.split(".")[0] == "torch" for name in imported_by(path))] == []


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.py")), ids=lambda path: path.name)
def test_a_recipe_imports_public_names_only(path):
    assert {name for name in imported_by(path) if name.startswith("primus_hybrid")} == {"primus_hybrid"}
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    names = {alias.name for node in imports if node.module == "primus_hybrid" for alias in node.names}
    assert names <= set(primus_hybrid.__all__)
