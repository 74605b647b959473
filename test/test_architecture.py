"""The rules of docs/contributing.rst that import-linter cannot express."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# These start with an underscore, but Python documents them.
NAMED_TUPLE_API = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
DOCUMENTED = {"_exit", "_getframe", "_thread", *NAMED_TUPLE_API}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def modules():
    """Map the name of each module of the package to all the nodes of its syntax tree."""
    paths = sorted((ROOT / "devtest").rglob("*.py"))
    return {module_name(path): list(ast.walk(ast.parse(path.read_bytes()))) for path in paths}


def imported_names(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def defined_names(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner = getattr(node.value, "id", None)
            if owner in ("self", "cls"):
                yield node.attr


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in DOCUMENTED


def test_private_apis_of_other_packages_are_used_only_in_compat_and_sim(modules):
    ours = {name for nodes in modules.values() for name in defined_names(nodes)}
    found = set()
    for module, nodes in modules.items():
        # The database describes private operators too.
        if module.startswith(("devtest._compat", "devtest.sim", "devtest.opdb")):
            continue
        for name in imported_names(nodes):
            if not name.startswith("devtest") and any(map(is_private, name.split("."))):
                found.add(f"{module}: {name}")
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        found |= {f"{module}: {name}" for name in attributes - ours if is_private(name)}
    assert not found, "\n".join(sorted(found))


def test_no_two_modules_import_each_other(modules):
    imports = {
        (module, name if name in modules else name.rpartition(".")[0])
        for module, nodes in modules.items()
        for name in imported_names(nodes)
    }
    assert sorted((a, b) for a, b in imports if a < b and (b, a) in imports) == []


def test_a_class_name_means_one_thing(modules):
    homes = defaultdict(list)
    for module, nodes in modules.items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: places for name, places in homes.items() if len(places) > 1} == {}


def test_modules_that_are_named_in_strings_exist(modules):
    named = {
        match[0]
        for nodes in modules.values()
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if (match := re.fullmatch(r"devtest(\.\w+){2,}", node.value))
    }
    assert named
    assert sorted(named - modules.keys()) == []


def test_the_files_that_the_docs_name_exist():
    text = (ROOT / "docs" / "contributing.rst").read_text(encoding="utf-8")
    named = set(re.findall(r"``([\w/]+/(?:[\w-]+\.\w+)?)``", text))
    assert named
    missing = [
        name for name in named if not any((ROOT / top / name).exists() for top in ("", "devtest"))
    ]
    assert sorted(missing) == []
