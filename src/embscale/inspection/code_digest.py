"""A digest of a user's class, for the identity of its cells."""

import copyreg
import dis
import hashlib
import importlib
import inspect
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from embscale.inspection.source import FunctionSource, get_code_names, iter_code_objects, parse_function

_SCALARS = (str, bytes, int, float, complex, type(None), Path, range, slice)
_STATEFUL = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

Sources = dict[tuple[str, int, str], FunctionSource | None]
"""The source of functions by file name, first line and qualified name."""


@dataclass(frozen=True)
class UserCode:
    """A class, with the functions, classes and values of the user's that it refers to."""

    digest: str
    """A digest of their source. Comments, docstrings, layout and the version of Python do not count. The functions
    and classes of installed libraries count by name only, except in the library that defines the class."""
    bytecode_digest: str
    """The digest under which earlier releases stored cells. It depends on the version of Python."""
    functions: list[CodeType]
    main_sources: Sources
    """The source of the functions in `__main__`, which another process cannot read."""


def describe_user_code(user_class: type, main_sources: Sources | None = None) -> UserCode:
    """Return the code of `user_class`. `main_sources` is from the process that defined the class, if another did."""
    source_walker, bytecode_walker = _Walker(user_class, dict(main_sources or {})), _Walker(user_class, None)
    digest, bytecode_digest = (
        hashlib.sha256(repr(walker.describe_value(user_class)).encode()).hexdigest()
        for walker in (source_walker, bytecode_walker)
    )
    return UserCode(digest[:16], bytecode_digest[:12], source_walker.functions, source_walker.main_sources or {})


class _Walker:
    """Describes objects in plain values, each object once. Without `main_sources`, functions count by bytecode."""

    def __init__(self, user_class: type, main_sources: Sources | None) -> None:
        self.package, self.main_sources = user_class.__module__.partition(".")[0], main_sources
        self.functions: list[CodeType] = []
        self._visited: dict[int, Any] = {}

    def describe_value(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        """Return a description of `value`. `names` are those that the referring code can take from a module."""
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, list | tuple):
            return [self.describe_value(element, names) for element in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe_value(element)) for element in value)
        if isinstance(value, ModuleType):
            used = sorted(names & {*vars(value)}) if self._is_user_module(value.__name__) else []
            return [value.__name__, [self.describe_value(vars(value)[name], names - {name}) for name in used]]
        if id(value) in self._visited:
            return getattr(value, "__name__", type(value).__name__)
        self._visited[id(value)] = value  # the reference keeps its id from being reused
        if isinstance(value, FunctionType) and self._is_user_module(value.__globals__.get("__name__")):
            return self._describe_function(value)
        names = get_code_names(value.__code__) if isinstance(value, FunctionType) else names
        return self.describe_value(self._get_components(value), names)

    def _describe_function(self, function: FunctionType) -> Any:
        code, source = function.__code__, self._find_source(function)
        self.functions.append(code)
        names = source.names if source else get_code_names(code)
        used_globals = [function.__globals__[name] for name in sorted(names & {*function.__globals__})]
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        body, defaults = source.tree if source else code, (function.__defaults__, function.__kwdefaults__)
        return self.describe_value([body, *defaults, closure, used_globals, [*_iter_imports(function)]], names)

    def _find_source(self, function: FunctionType) -> FunctionSource | None:
        if self.main_sources is None:
            return None
        code = function.__code__
        if function.__globals__.get("__name__") != "__main__":
            return parse_function(code)
        if (key := (code.co_filename, code.co_firstlineno, code.co_qualname)) not in self.main_sources:
            self.main_sources[key] = parse_function(code)
        return self.main_sources[key]

    def _get_components(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, CodeType):
            steps = [(step.opname, step.argval) for step in dis.get_instructions(value) if step.opname != "NOP"]
            return value.co_varnames, steps
        if isinstance(value, type):
            if not self._is_user_module(value.__module__):
                return value.__name__
            members = {name: member for name, member in vars(value).items() if self._is_described(name, member)}
            return value.__bases__, sorted(members.items())
        if isinstance(value, property | cached_property) or hasattr(value, "__wrapped__"):
            return [getattr(value, part, None) for part in ("__wrapped__", "fget", "func")]
        if isinstance(value, np.ndarray | torch.Tensor):
            is_dense = isinstance(value, np.ndarray) or value.layout == torch.strided
            return hashlib.sha256(repr(value.tolist() if is_dense else value).encode()).hexdigest()
        if isinstance(getattr(value, "__name__", None), str) and not hasattr(value, "__func__"):  # a library's function
            return value.__name__
        if not isinstance(value, _STATEFUL):
            with suppress(Exception):  # an object that cannot be pickled, such as a lock or a file, counts by its type
                reduced = copyreg.dispatch_table.get(type(value), lambda instance: instance.__reduce_ex__(4))(value)
                return reduced if isinstance(reduced, str) else [type(value), *reduced[1:3]]
        return type(value)

    def _is_described(self, name: str, member: Any) -> bool:
        """Return whether a class's `member` counts. Those that Python generates differ between its versions."""
        if self.main_sources is None:
            return callable(member) or not name.startswith(("__", "_abc_"))
        if not (name.startswith("_") and name.endswith("_")):
            return not name.startswith("_abc_")
        function = inspect.unwrap(member)
        return (
            isinstance(function, FunctionType)
            and self._is_user_module(function.__globals__.get("__name__"))
            and not name.startswith("__annotate")
            and not function.__code__.co_qualname.startswith(("__create_fn__", "<lambda>"))
        )

    def _is_user_module(self, module: str | None) -> bool:
        root = (module or "__main__").partition(".")[0]
        return root in (self.package, "__main__") or not _is_library(root)


@cache
def _is_library(root: str) -> bool:
    """Return whether the top-level module `root` is Python's, embscale, or among the installed packages."""
    if root in sys.stdlib_module_names or root == "embscale":
        return True
    module = sys.modules.get(root)
    paths = [*getattr(module, "__path__", ()), getattr(module, "__file__", None)]
    return any(any(Path(path).parent.glob("*.dist-info")) for path in paths if path)


def _iter_imports(function: FunctionType) -> Iterator[ModuleType]:
    """Yield the modules that `function` imports in its body, if they exist."""
    package = function.__globals__.get("__package__")
    steps = (step for code in iter_code_objects(function.__code__) for step in dis.get_instructions(code))
    for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
        for candidate in filter(None, (name, package and f".{name}")):
            with suppress(ImportError):
                yield importlib.import_module(candidate, package)
