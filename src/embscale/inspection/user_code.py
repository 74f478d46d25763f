"""Loading the classes that a config names, including those that were defined in a notebook."""

import json
import pickle
import sys
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
from hydra.utils import get_object

from embscale.inspection.code_digest import UserCode, describe_user_code
from embscale.runtime.errors import UserError
from embscale.runtime.files import get_cache_directory, open_atomically

_loaded_code: dict[type, UserCode] = {}


def get_loaded_code(user_class: type) -> UserCode:
    """Return the code of `user_class` as this process loaded it, whatever training has done to its globals since."""
    if user_class not in _loaded_code:
        _loaded_code[user_class] = describe_user_code(user_class)
    return _loaded_code[user_class]


def store_class(user_class: type) -> str:
    """Pickle `user_class` into the cache, since workers cannot import it from a notebook, and return its digest."""
    code = describe_user_code(user_class)
    try:
        content = cloudpickle.dumps((user_class, code.main_sources))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"{user_class.__name__} cannot be sent to the workers ({error}): define it in a module"
        ) from None
    for digest in (code.digest, code.bytecode_digest):
        (path := _get_pickle_path(digest)).parent.mkdir(parents=True, exist_ok=True)
        with open_atomically(path) as file:
            file.write(content)
    return code.digest


@cache
def load_class(target: str, digest: str | None, group: str = "model") -> Any:
    """Return the class that `store_class` stored under `digest`, or else the one that `target` names.

    Raise `UserError`, naming the config `group`, if it cannot be imported or its code does not match `digest`.
    """
    try:
        loaded = (_load_pickled_class(digest) if digest else None) or get_object(target)
    except (ImportError, ValueError, AttributeError) as error:
        hint = "pass the class to embscale.sweep again" if target.startswith("__main__") else "is it on PYTHONPATH?"
        raise UserError(f"{group}._target_={target} cannot be imported ({error.__cause__ or error}); {hint}") from None
    if digest and digest not in ((code := get_loaded_code(loaded)).digest, code.bytecode_digest):
        raise UserError(
            f"the code of {target} is no longer what this cell was made for: "
            "train it anew, or put the old code back. In a notebook, reload the edited module first"
        )
    return loaded


def is_json_value(value: Any) -> bool:
    """Return whether a record can hold the default `value`. The code's digest covers any other."""
    try:
        return bool(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return False


def _load_pickled_class(digest: str) -> type | None:
    if (path := _get_pickle_path(digest)).exists():
        user_class, main_sources = pickle.loads(path.read_bytes())
        _loaded_code[user_class] = describe_user_code(user_class, main_sources)
    elif (path := path.with_name(f"{digest}.pickle")).exists():  # as earlier releases stored it
        user_class = pickle.loads(path.read_bytes())
    else:
        return None
    assert isinstance(user_class, type)
    return user_class


def _get_pickle_path(digest: str) -> Path:
    """Name the version of Python, since pickled functions hold bytecode."""
    return get_cache_directory() / "models" / f"{digest}.{sys.implementation.cache_tag}.pickle"
