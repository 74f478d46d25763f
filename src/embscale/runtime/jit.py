"""Numba compilation, with an on-disk cache that is keyed on all compiled code and shared between processes."""

import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
from filelock import FileLock
from numba.core.compiler_lock import global_compiler_lock

from embscale.runtime.files import get_cache_directory

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

FAST_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
"""Release the GIL and allow sums to be reordered into vector lanes. NaN and infinity keep their IEEE semantics."""
# No kernel is called from C, and the wrapper takes time to compile.
_COMMON_OPTIONS: dict[str, Any] = {"no_cfunc_wrapper": True}


def jit(**options: Any) -> Decorator:
    """Return `numba.njit(**options)` with a cache that cannot serve stale code.

    Numba's own key covers only the file that defines a kernel, although helpers and constants from other files are
    compiled into it. Numba names cache files after `__qualname__`, so a digest of all of those is appended there.
    A file lock lets one process compile a kernel while the others wait for the cached result.
    """
    options |= _COMMON_OPTIONS
    serialized_options = json.dumps(options, sort_keys=True, default=sorted)

    def compile_lazily(function: Callable[..., Any]) -> Callable[..., Any]:
        # A copy gets the digest in its name, so that one function can be compiled with several sets of options.
        function = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        dispatcher = numba.njit(**options)(function)
        compile_signature = dispatcher.compile

        @cache
        def open_cache() -> AbstractContextManager[Any]:  # at the first call, when all helpers are defined
            function.__qualname__ += f"_{_hash_dependencies(function, serialized_options)}"
            if not _enable_caching(dispatcher):
                return nullcontext()
            return FileLock(Path(dispatcher.stats.cache_path, f"{function.__qualname__}.lock"))

        def compile_with_lock(signature: Any) -> Any:
            with global_compiler_lock, open_cache():  # in this order, or two threads could deadlock
                return compile_signature(signature)

        dispatcher.compile = compile_with_lock
        return dispatcher

    return compile_lazily


def _enable_caching(dispatcher: Any) -> bool:
    """Cache `dispatcher` in Numba's default directory, or else in ours. Return False if neither is writable."""
    with suppress(RuntimeError):
        dispatcher.enable_caching()
        return True
    with suppress(RuntimeError, OSError):
        numba.config.CACHE_DIR = str(get_cache_directory() / "numba")  # type: ignore[attr-defined]
        dispatcher.enable_caching()
        return True
    return False


def _hash_dependencies(kernel: Callable[..., Any], options: str) -> str:
    """Return a digest of `options`, and of the source and constants of each module whose code `kernel` reaches.

    Only modules of the kernel's top-level package count. Numba keys its cache on its own version.
    """
    package = kernel.__module__.partition(".")[0]
    modules, visited, pending = set[ModuleType](), set[int](), list[Any]([kernel])
    while pending:
        value = inspect.unwrap(pending.pop())
        module = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", ""))
        if module and module.__name__.partition(".")[0] == package and id(value) not in visited:
            visited.add(id(value))
            modules.add(module)
            if inspect.isfunction(value):
                pending += _iter_referenced_globals(value.__code__, value.__globals__)
    digest = hashlib.sha256(options.encode())
    for module in sorted(modules, key=lambda module: module.__name__):
        constants = {name: value for name, value in vars(module).items() if isinstance(value, Number)}
        digest.update(f"{inspect.getsource(module)}{constants}".encode())
    return digest.hexdigest()[:12]


def _iter_referenced_globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the values in `namespace` that `code` or its nested functions name, also as attributes of a module."""
    values = [namespace[name] for name in code.co_names if name in namespace]
    yield from values
    for module in filter(inspect.ismodule, values):
        yield from (vars(module)[name] for name in code.co_names if name in vars(module))
    for nested_code in filter(inspect.iscode, code.co_consts):
        yield from _iter_referenced_globals(nested_code, namespace)
