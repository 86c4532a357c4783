"""Imports run one way, between the folders and within each."""

import ast
import graphlib

from tests.helpers import ROOT

LAYERS = """kernel core factors models kalman montecarlo inference diagnostics learning static
timeseries plot"""


def imports():
    """For each module, the others that it imports, unless only for an annotation."""
    paths = [x for x in (ROOT / "jaxfilter").rglob("*.py") if x.stem != "__init__"]
    modules = {".".join(x.relative_to(ROOT).with_suffix("").parts): x for x in paths}

    def used(path):
        tree = ast.parse(path.read_text("utf-8"))
        tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                yield from (node.module, *(f"{node.module}.{x.name}" for x in node.names))

    return {name: modules.keys() & set(used(path)) for name, path in modules.items()}


def test_each_folder_uses_only_those_beneath_it():
    def height(module):
        return LAYERS.split().index(module.split(".")[1])

    for module, used in imports().items():
        assert all(height(x) <= height(module) for x in used), module


def test_there_is_no_cycle():
    graph = imports()
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(graph)
