import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from embscale.runtime.csr import Pairs

pair_lists = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6)), max_size=20)


def build_pairs(pairs):
    return Pairs.from_ids(*np.array(pairs, np.int32).reshape(-1, 2).T, 5)


@given(pair_lists, pair_lists, st.lists(st.integers(0, 4)))
def test_union_selection_and_lookup_match_python_sets(first, second, users):
    union, expected = build_pairs(first) | build_pairs(second), sorted({*first, *second})
    assert list(zip(union.users, union.items, strict=True)) == expected
    queries = range(-1, 7)
    actual = union.select_rows(np.array(users, int)).contains_items(np.tile(queries, (len(users), 1)))
    assert actual.tolist() == [[(user, item) in expected for item in queries] for user in users]
