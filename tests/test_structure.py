"""Rules on the package's shape, beside the import contracts in pyproject.toml."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import grimp

import lorakit as lk

PACKAGE = Path(lk.__file__).parent
TREES = {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
# Underscores that are public in their own library, or that belong to neither torch nor transformers.
NOT_PRIVATE = {"_replace", "_make", "_asdict", "_fields", "_exit", "_getframe", "_current_frames", "_config"}


def test_no_import_leads_in_a_circle():
    graph = grimp.build_graph("lorakit", cache_dir=None, exclude_type_checking_imports=True)
    # The package itself imports nothing until a public name is used.
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules - {"lorakit"}}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [
        name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 1
    ] == []


def test_private_names_of_other_libraries_are_only_in_compat():
    nodes = [(file, node) for file, tree in TREES.items() if "compat/" not in file for node in ast.walk(tree)]
    own = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for _, node in nodes if isinstance(node, ast.Name)}
    own |= {
        node.attr
        for _, node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }

    def names(node):
        if isinstance(node, ast.Attribute):
            return [node.attr]
        if isinstance(node, ast.ImportFrom):
            return [*node.module.split("."), *(alias.name for alias in node.names)]
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            return [argument.value for argument in node.args[1:2] if isinstance(argument, ast.Constant)]
        return []

    private = {(file, name) for file, node in nodes for name in names(node) if name[:1] == "_" != name[-1]}
    assert {(file, name) for file, name in private if name not in own | NOT_PRIVATE} == set()


def test_no_folder_has_the_name_of_a_public_function():
    assert {folder.name for folder in PACKAGE.iterdir()} & set(lk.__all__) == set()
