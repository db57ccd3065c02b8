"""Imports point one way."""

import ast
from pathlib import Path

import sofa_kernels

PACKAGE = Path(sofa_kernels.__file__).parent
HEIGHTS = {"cli": 5, "bench": 4, "evaluation": 3, "vllm": 3, "hf": 2, "attention": 1, "decoding": 1}


def parts_imported_by(path):
    """The top-level parts of the package that a module names in its relative imports."""
    depth = len(path.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]


def test_no_part_imports_one_above_or_beside_it():
    edges = {
        (path.relative_to(PACKAGE).parts[0], part) for path in PACKAGE.rglob("*.py") for part in parts_imported_by(path)
    }
    assert ("hf", "attention") in edges
    upward = {(user, part) for user, part in edges if part in HEIGHTS and HEIGHTS[part] >= HEIGHTS.get(user, 0)}
    assert upward == {("__init__.py", "attention"), ("__init__.py", "decoding"), ("__main__.py", "cli")}
