"""Nested dataclasses as a flat mapping of arrays, which NumPy stores without pickle.

A value is None, a number, a boolean, a string, an array, a sparse matrix, a dataclass, or a tuple or list of values.
The names of the classes and of their fields are stored, so they must not change. A field that is added to a class
needs a default.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_type_hints

import numpy as np
from scipy import sparse

_SPARSE_FIELDS = "data", "indices", "indptr", "shape"


def serialize_dataclass(value: Any) -> dict[str, np.ndarray]:
    """Return the arrays of the dataclass `value`, by key. Raise TypeError if it could not be rebuilt from them."""
    return dict(_flatten_value(value, "root", _find_classes(type(value))))


def deserialize_dataclass[T](cls: type[T], arrays: Mapping[str, np.ndarray]) -> T:
    """Rebuild the instance of `cls` that `serialize_dataclass` returned `arrays` for."""
    value: T = _rebuild_value(arrays, "root", _find_classes(cls))
    return value


def _find_classes(root: type) -> dict[str, type]:
    """Return the package's classes that can occur in `root`, by name: those of its annotations, and subclasses."""
    classes: dict[str, type] = {}
    pending: list[Any] = [root]
    while pending:
        if not (isinstance(hint := pending.pop(), type) and hint.__module__.startswith("embscale.")):
            pending += get_args(hint)
        elif hint.__name__ not in classes:
            classes[hint.__name__] = hint
            pending += [*hint.__subclasses__(), *get_type_hints(hint).values()]
    return classes


def _flatten_value(value: Any, key: str, classes: Mapping[str, type]) -> Iterator[tuple[str, np.ndarray]]:
    if dataclasses.is_dataclass(value) and classes.get(type(value).__name__) is type(value):
        yield f"{key}:kind", np.array(type(value).__name__)
        for field in dataclasses.fields(value):
            yield from _flatten_value(getattr(value, field.name), f"{key}.{field.name}", classes)
    elif isinstance(value, tuple | list):
        yield f"{key}:length", np.array(len(value))
        for index, element in enumerate(value):
            yield from _flatten_value(element, f"{key}.{index}", classes)
    elif sparse.issparse(value):
        matrix = sparse.csr_array(value)
        yield from ((f"{key}:{name}", np.asarray(getattr(matrix, name))) for name in _SPARSE_FIELDS)
    elif value is None:
        yield f"{key}:none", np.array(True)
    elif (array := np.asarray(value)).dtype != object:
        yield key, array
    else:
        raise TypeError(f"{key} has the type {type(value).__name__}, which cannot be stored without pickle")


def _rebuild_value(arrays: Mapping[str, np.ndarray], key: str, classes: Mapping[str, type]) -> Any:
    """Return the value stored under `key`, or `dataclasses.MISSING`. A list is rebuilt as a tuple."""
    if f"{key}:kind" in arrays:
        cls = classes[str(arrays[f"{key}:kind"])]
        values = {
            field.name: _rebuild_value(arrays, f"{key}.{field.name}", classes) for field in dataclasses.fields(cls)
        }
        return cls(**{name: value for name, value in values.items() if value is not dataclasses.MISSING})
    if f"{key}:length" in arrays:
        return tuple(_rebuild_value(arrays, f"{key}.{index}", classes) for index in range(arrays[f"{key}:length"]))
    if f"{key}:shape" in arrays:
        *entries, shape = (arrays[f"{key}:{name}"] for name in _SPARSE_FIELDS)
        return sparse.csr_array(tuple(entries), tuple(shape))
    if key not in arrays:
        return None if f"{key}:none" in arrays else dataclasses.MISSING
    return array if (array := arrays[key]).ndim else array.item()
