"""Storing nested dataclasses without pickle."""

import io
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse

from embscale.runtime.events import Events
from embscale.serving.serialization import deserialize_dataclass, serialize_dataclass


@dataclass(frozen=True)
class Teacher:
    __module__ = "embscale.serving.serialization"

    parts: tuple[Events, ...]
    graph: sparse.csr_array
    name: str = "blend"
    is_learned: bool = False
    weight: float | None = 0.5


def test_every_type_of_value_is_rebuilt_and_a_missing_field_gets_its_default():
    events = Events(np.array([0, 2]), np.array([3, 3], np.int32), np.array([1.5, 2.5]), None, True)
    graph = sparse.csr_array(np.eye(2, 3, dtype=np.float32))
    np.savez(file := io.BytesIO(), **serialize_dataclass(Teacher((events, events), graph, "é", True, None)))
    arrays = dict(np.load(io.BytesIO(file.getvalue()), allow_pickle=False))
    actual = deserialize_dataclass(Teacher, arrays)
    assert (actual.name, actual.is_learned, actual.weight, repr(actual.parts)) == ("é", True, None, repr((events,) * 2))
    np.testing.assert_array_equal(actual.graph.toarray(), graph.toarray(), strict=True)
    del arrays["root.name"]
    assert deserialize_dataclass(Teacher, arrays).name == "blend"


def test_a_value_that_needs_pickle_is_refused_when_it_is_stored():
    with pytest.raises(TypeError, match=r"root\.graph has the type dict"):
        serialize_dataclass(Teacher((), {}))
