"""What `recommend` and `similar` list, from the command line and from Python."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import embscale as package
from tests.serving.support import FORMAT_1, make_model


def test_a_list_is_the_top_dot_products_less_the_history(model):
    scores, history = model.user_vectors @ model.item_vectors.T, model.artifact.history
    scores[history.users, history.items] = -np.inf
    expected = np.array(model.item_ids)[np.argsort(-scores)[:, :5]]
    assert model.recommend(k=5)["item"].tolist() == expected.ravel().tolist()
    assert not model.item_vectors.flags.writeable


def test_an_unknown_user_in_a_batch_gets_the_popular_items_less_their_own_and_is_marked():
    model = make_model(popularity=np.arange(200), fallback_histories={"critic": [197, 199]})
    with pytest.warns(UserWarning, match="unknown users who got the most popular items: 2"):
        table = model.recommend(["nobody", "007", "critic"], k=3)
    assert table["fallback"].tolist() == table["score"].isna().tolist() == [True] * 3 + [False] * 3 + [True] * 3
    known = model.recommend("007", k=3)["item"].tolist()
    assert table["item"].tolist() == ["=i199", "=i198", "=i197", *known, "=i198", "=i196", "=i195"]


@given(st.integers(0, 99), st.integers(1, 40), st.booleans())
def test_a_fallback_list_is_the_trending_items_in_the_order_of_ties(seed, k, is_restricted):
    rng = np.random.default_rng(seed)
    histories = {f"guest{n}": sorted(rng.choice(30, rng.integers(30), replace=False).tolist()) for n in range(4)}
    trend, allowed = rng.integers(4, size=30).astype(np.float32), range(0, 30, 1 + is_restricted)
    model = make_model(item_count=30, trend=trend, fallback_histories=histories)
    lists = model.rank_for_users([*histories, "nobody"], k, [f"=i{item}" for item in allowed])
    order = sorted(allowed, key=lambda item: (trend[item], model.artifact.tie_priorities[item]), reverse=True)
    for items, history in zip(lists.items, [*histories.values(), []], strict=True):
        assert items[items >= 0].tolist() == [item for item in order if item not in history][:k]
    assert {row[-1] for row in lists.format_rows()} == {"trending"}


def test_each_distinct_id_gets_one_list_in_any_container_and_numeric_form():
    model = make_model(user_ids=list(map(str, range(40))))
    expected = model.recommend(["7", "8"], k=3)
    assert len(expected) == 6
    frame = pd.DataFrame({"user": [7.0, 8.0, 7.0], "item": 1})
    for users in (["7", "8", "7"], [7, "7.0", 8.0], np.array([7, 8]), frame["user"], frame, frame.set_index("user")):
        pd.testing.assert_frame_equal(model.recommend(users, k=3), expected)
    assert (
        make_model(user_ids=[f"{user}.0" for user in range(40)]).recommend(7, k=3)["item"].equals(expected["item"][:3])
    )
    assert len(model.similar_items(["=i3", "'=i3"], k=3)) == 3
    assert model.recommend([]).empty


def test_allowed_items_restrict_every_type_of_list(model):
    allowed = model.item_ids[::3]
    for rank in (
        partial(model.recommend, "007"),
        partial(model.recommend_for, "=i3"),
        partial(model.similar_items, "=i3"),
    ):
        assert rank(k=5, allowed=allowed)["item"].tolist() == [i for i in rank(k=999)["item"] if i in allowed][:5]


def test_similar_items_are_the_nearest_by_cosine(model):
    units = model.item_vectors / np.linalg.norm(model.item_vectors, axis=1, keepdims=True)
    table, cosines = model.similar_items("=i3", k=4), units @ units[3]
    assert table["item"].tolist() == [model.item_ids[index] for index in np.argsort(-cosines)[1:5]]
    assert table["score"].tolist() == pytest.approx(np.sort(cosines)[-2:-6:-1], abs=1e-6)


def test_many_new_users_at_once(model):
    histories = pd.DataFrame({"user_id": ["a", "b", "a", "c", "a"], "item": ["=i3", "=i4", "=i5", "gone", "=i3"]})
    for source in (histories, histories.set_index("user_id"), histories.set_index("user_id")["item"]):
        with pytest.warns(UserWarning, match="unknown") as caught:
            table = model.recommend_for(source, k=4).set_index("user")
        assert [str(warning.message)[-14:] for warning in caught] == ["the history: 1", "pular items: 1"]
        np.testing.assert_allclose(
            table.loc["a", "score"], model.recommend_for(["=i3", "=i5"], k=4)["score"], rtol=1e-5
        )
        assert table["fallback"].tolist() == [False] * 8 + [True] * 4
    with pytest.warns(UserWarning, match="unknown"):
        vectors = model.embed_new_users(histories)
    assert vectors.index.tolist() == ["a", "b"]
    item = model.item_ids.index(table["item"].iloc[0])
    assert vectors.loc["a"] @ model.item_vectors[item] == pytest.approx(table["score"].iloc[0], rel=1e-5)


def test_concurrent_calls_restore_the_blas_thread_count():
    model = make_model(user_count=1500, item_count=1500)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        lists = list(pool.map(lambda _: model.rank_for_users(None, 3).items, range(12)))
        assert {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"} == {2}
    assert all(np.array_equal(items, lists[0]) for items in lists)


@pytest.mark.parametrize(
    "text",
    [
        "007\n008\n",
        "\ufeffuser_id\r\n007\r\n\r\n008\r\n007",
        'name;User ID\nA;"007"\nB; 008\n;\n',
        "007,\n008,\n",
        "customer\n007\n008",
        "sep=,\nMy export\n# of Monday\nname,user\nA,007\nB,008",
        '```\n"007\n008\n```',
        'user,note\n007,"call\n009"\n008,',
    ],
)
def test_files_of_ids_as_people_save_them(model, tmp_path, text):
    (path := tmp_path / "users.csv").write_bytes(text.encode())
    assert model.rank_for_users(path, 1).query_ids == ["007", "008"]


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "no user"), (b"7\n8", "look like 000"), (b"007,a\n008,b", "columns")]
)
def test_ambiguous_files_of_ids_name_the_cause(model, tmp_path, content, message):
    (path := tmp_path / "users.csv").write_bytes(content)
    with pytest.raises(package.UserError, match=message):
        model.rank_for_users(path, 1)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda model: model.recommend(7), "not trained on user '7'"),
        (lambda model: model.recommend(b"7"), "user '7'"),
        (lambda model: model.recommend("007", k=0), "k must be a positive"),
        (lambda model: model.recommend(pd.DataFrame({"who": [1], "what": [2]})), "user"),
        (lambda model: model.recommend("007", allowed=[]), "allowed items is empty"),
        (lambda model: model.recommend_for(["unknown"]), "not trained on item 'unknown'"),
        (lambda model: model.recommend_for([]), "at least one item"),
        (lambda model: model.recommend_for(pd.DataFrame({"who": [1, 2], "item": ["=i1", "=i2"]})), "user"),
        (lambda model: model.recommend_for(["=i1", "=i2"], times=[1]), "one value for each of the 2 items"),
        (lambda model: model.recommend_for(pd.DataFrame({"item": ["=i1"]}), times=[1]), "applies to a list"),
        (lambda model: model.save("nowhere", dtype="int4"), "one of float32, float16, int8, not 'int4'"),
        (lambda _: package.load(FORMAT_1 / "models/neumf").save("nowhere", dtype="int8"), "cannot be stored in int8"),
        (lambda model: model.similar_items("unknown"), "not trained on item 'unknown'"),
        (lambda _: package.load("nowhere"), "no study or model directory"),
        (lambda _: package.load(FORMAT_1 / "models/svd", dim=4), "is one model"),
        (lambda _: package.load(FORMAT_1 / "models/neumf").item_vectors, "not a dot product"),
        (lambda _: package.load(FORMAT_1 / "models/neumf").recommend_for("sku3"), "not a dot product"),
    ],
)
def test_invalid_input_raises_a_user_error(model, operation, message):
    with pytest.raises(package.UserError, match=message):
        operation(model)


read_csv = partial(pd.read_csv, dtype={"user": str})
read_json = partial(pd.read_json, dtype={"user": str})


@pytest.mark.parametrize(
    ("name", "read_table"),
    [
        *((name, read_csv) for name in ("top.csv", "top.csv.gz", "top.CSV.bz2", "top")),
        ("top.tsv", partial(read_csv, sep="\t")),
        ("top.json", read_json),
        ("top.jsonl.xz", partial(read_json, lines=True)),
        ("top.PARQUET", pd.read_parquet),
        ("top.feather", pd.read_feather),
    ],
)
def test_the_output_has_the_format_of_its_name(embscale, tmp_path, monkeypatch, name, read_table):
    monkeypatch.setattr("embscale.serving.output._LISTS_PER_BATCH", 16)
    (model := make_model(user_ids=["007", 'a,"b"', "c\td", *(f"é{n}" for n in range(37))])).save(tmp_path)
    embscale("recommend", tmp_path, "--all", "--out", tmp_path / name)
    expected = model.recommend()
    if getattr(read_table, "func", None) is pd.read_csv:
        expected["item"] = "'" + expected["item"]
    pd.testing.assert_frame_equal(read_table(tmp_path / name), expected, check_dtype=False)


def test_the_command_prints_lists_and_rejects_invalid_arguments(directory, embscale, tmp_path):
    output = embscale("recommend", directory, "--user", "007", "--user", "008", "--user", "007", "-k", 3)
    assert [line[:3] for line in output.splitlines()[1:]] == ["007"] * 3 + ["008"] * 3
    assert "not trained on user '7'" in embscale("recommend", directory, "--user", "7", expect=2)
    assert "cannot write .xlsx" in embscale("recommend", directory, "--all", "--out", tmp_path / "top.xlsx", expect=2)
