"""Holds the package's imports to the table in docs/architecture.md."""

import ast
import graphlib
import importlib
import re

from support import ROOT

PACKAGE = ROOT / "python/mxcomm"
# Lowest first. A folder imports from itself and from earlier lines. What is not listed is at the top.
LAYERS = [["_native", "_compat"], ["_links", "_policy", "_observe"], ["_core"], ["_ops"]]


def name_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts


MODULES = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports(name):
    """Yields the package's modules that one imports, inside functions too."""
    for node in ast.walk(MODULES[name]):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            assert not re.match(r"(from|import) mxcomm", ast.unparse(node)), f"{name} has an absolute import"
        elif isinstance(node, ast.ImportFrom):
            base = (*name[: -node.level], *(node.module.split(".") if node.module else ()))
            for alias in node.names:
                candidates = (*base, alias.name), (*base, alias.name, "__init__"), base, (*base, "__init__")
                yield next(candidate for candidate in candidates if candidate in MODULES)


def height(name):
    return next((i for i, folders in enumerate(LAYERS) if name[0] in folders), len(LAYERS))


def test_imports_point_down():
    pairs = [(name, other) for name in MODULES for other in imports(name) if other[0] != name[0]]
    assert len(pairs) > 50
    assert not [(a, b) for a, b in pairs if height(a) <= height(b) and height(a) < len(LAYERS)]


def test_there_is_no_cycle():
    order = graphlib.TopologicalSorter({name: set(imports(name)) for name in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def test_only_compat_uses_private_names_of_pytorch():
    def private(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                yield from re.findall(
                    r"\b(?:torch|dist|torchrec)(?:\.\w+)*(?:\.| import )_[a-zA-Z]\w*", ast.unparse(node)
                )

    users = {name[0] for name, tree in MODULES.items() if list(private(tree))}
    assert users == {"_compat"}


def test_what_only_a_gpu_runs_still_names_things_that_exist():
    """CI skips those tests and benchmarks, so it would not notice that a name of the package has moved."""
    named = set()
    for path in *(ROOT / "python/tests").rglob("*.py"), *(ROOT / "benchmarks").glob("*.py"):
        nodes, modules = list(ast.walk(ast.parse(path.read_text()))), {}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("mxcomm._"):
                for alias in node.names:
                    if (*node.module.split(".")[1:], alias.name) in MODULES:
                        modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                    else:
                        named.add((path.name, node.module, alias.name))
        for node in nodes:
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
                named.add((path.name, modules[node.value.id], node.attr))
    assert len(named) > 50
    assert not [each for each in named if not hasattr(importlib.import_module(each[1]), each[2])]
