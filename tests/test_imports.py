"""Imports point one way."""

import ast
import graphlib
import re

import pytest
from support import ROOT

import primus_hybrid

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "primus_hybrid").rglob("*.py")
}
TOP = ("primus_hybrid", "primus_hybrid.__main__")


def imported_by(path):
    """Also inside functions, and also for types."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def test_no_modules_form_a_cycle():
    graph = {module: (set(imported_by(path)) & MODULES.keys()) - {module} for module, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_a_package_imports_only_those_below_it_in_the_architecture_page():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Package |")[2].partition("\n\n")[0]
    cells = [row.split("|")[1] for row in table.splitlines()[2:]]
    order = [name for cell in cells for name in re.findall(r"`(\w+)`", cell)]
    inner = {module: path for module, path in MODULES.items() if module not in TOP}
    assert set(order) - {"presets"} == {module.split(".")[1] for module in inner}
    upward = [
        f"{module} imports {name}"
        for module, path in inner.items()
        for name in imported_by(path)
        if name in inner and order.index(name.split(".")[1]) < order.index(module.split(".")[1])
    ]
    assert upward == []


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
