"""The package's modules do not import each other in a circle, not even for types or lazily."""

import ast
import graphlib

from harness import ROOT

SOURCES = ROOT / "python"
MODULES = {
    ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("*.py", "*.pyi")
    for path in (SOURCES / "shardkeep").rglob(pattern)
}


def imported_by(path):
    """Yields each module that the file names in an import, or in a call of import_module."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level):
                assert level == 0, f"{path} has a relative import"
                for each in names:
                    yield inner if (inner := f"{module}.{each.name}") in MODULES else module
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(name)]):
                yield name


def test_no_module_imports_itself_through_others():
    graph = {name: MODULES.keys() & imported_by(path) for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises for a circle.
    assert order.index("shardkeep._core") < order.index("shardkeep._save")
