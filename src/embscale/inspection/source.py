"""A function's source code as a normalised syntax tree, which is the same under every version of Python."""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_IGNORED_FIELDS = ("annotation", "returns", "ctx", "kind", "type_comment", "type_params")


class FunctionSource(NamedTuple):
    """A function's body and parameter names, without comments, docstrings, annotations or layout."""

    tree: str
    names: frozenset[str]
    """The globals and attributes that the body names."""


def parse_function(code: CodeType) -> FunctionSource | None:
    """Return the source of `code`, or None if there is none or its file has been edited since it was imported."""
    try:
        text = "".join(inspect.findsource(code)[0])
        module = _parse_module(text)
        if Path(code.co_filename).is_file() and code not in _compile_functions(text):
            return None
    except (OSError, SyntaxError):
        return None
    # Lambdas on one line cannot be told apart, so each counts as all of them.
    functions = [node for node in ast.walk(module) if _is_definition(node, code)]
    if not functions:
        return None
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for f in functions for node in ast.walk(f)}
    tree = repr([_normalize_function(function) for function in functions])
    return FunctionSource(tree, frozenset(name for name in get_code_names(code) if name in names))


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code objects that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def get_code_names(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that `code` and its nested functions name."""
    return frozenset(name for nested in iter_code_objects(code) for name in nested.co_names)


@cache
def _parse_module(text: str) -> ast.Module:
    return ast.parse(text)


@cache
def _compile_functions(text: str) -> list[CodeType]:
    return list(iter_code_objects(compile(text, "<source>", "exec", dont_inherit=True)))


def _is_definition(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (code.co_name, code.co_firstlineno) == (node.name, first_line)
    return False


def _normalize_function(function: Any) -> Any:
    """Leave out the decorators and defaults, which the digest covers as values."""
    parameters = [(field, _normalize_node(value)) for field, value in ast.iter_fields(function.args)]
    return [entry for entry in parameters if entry[1] and "defaults" not in entry[0]], _normalize_node(function.body)


def _normalize_node(node: Any) -> Any:
    """Leave out empty fields, since each version of Python adds some."""
    if isinstance(node, list):
        return [_normalize_node(child) for child in node if not _is_docstring(child)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Constant):
        return "Constant", node.value
    fields = ((name, value) for name, value in ast.iter_fields(node) if value and name not in _IGNORED_FIELDS)
    return type(node).__name__, [(name, _normalize_node(value)) for name, value in fields]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
