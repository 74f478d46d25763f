"""The packages import each other in the order of the table in docs/architecture.md, also inside functions."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/embscale"
TABLE_CELLS = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
ORDER = re.findall(r"`(\w+)/`", " ".join(TABLE_CELLS))


def find_imported_packages(package):
    nodes = (node for path in (PACKAGE / package).rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    names = (
        f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    )
    return {name[1] for name in names if name[0] == "embscale" and len(name) > 1} - {package}


def test_the_table_lists_every_package():
    assert sorted(ORDER) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_earlier_ones(package):
    assert find_imported_packages(package) <= set(ORDER[: ORDER.index(package)])
