"""The package has the layers that docs/architecture.md describes."""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent


@cache
def build_import_graph():
    imports = {}
    for file in (ROOT / "dacli").rglob("*.py"):
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        nodes = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.ImportFrom)]
        imports[name] = [
            (node.module, f"{node.module}.{alias.name}") for node in nodes for alias in node.names
        ]
    graph = {
        name: {inner if inner in imports else outer for outer, inner in pairs} & set(imports) - {"dacli"}
        for name, pairs in imports.items()
    }
    # These three import on demand what they list, or only its types.
    indexes = ("dacli", "dacli.__main__", "dacli.registry")
    return {name: set() if name in indexes else imported for name, imported in graph.items()}


def test_no_modules_import_each_other_in_a_cycle():
    imports = build_import_graph()
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_packages_import_only_from_their_own_layer_and_below():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \w+ \| (`.*`) \| .* \|$", page, re.MULTILINE)
    depth = {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    upward = [
        (name, other)
        for name, imported in build_import_graph().items()
        for other in imported
        if depth[other.split(".")[1]] < depth[name.split(".")[1]]
    ]
    assert upward == []
