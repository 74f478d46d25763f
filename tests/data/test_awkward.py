"""Files in layouts that are easily misread: each is read correctly, or refused with a remediation that works."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from embscale.runtime.errors import UserError
from tests.data.support import FRAME, PAIRS, get_all_pairs

DIRECTORY = Path(__file__).with_name("awkward")
CASES = json.loads((DIRECTORY / "expected.json").read_text())


def run_command(path, message):
    """Run the shell command with which the message ends."""
    command = re.search(r"(?:awk|sed) .*> (\S+)$", message)
    subprocess.run(command[0].replace("FILE", str(path)), shell=True, check=True)
    return command[1], {}


def stack_matrix(**reading):
    def apply_fix(path, message):
        exec(re.search(r"matrix\.stack.*'pairs.csv'\)", message)[0], {"matrix": pd.read_csv(path, **reading)})
        return "pairs.csv", {}

    return apply_fix


def explode_lists(load):
    def apply_fix(path, message):
        frame = load(path).set_axis(["user", "item"], axis=1)
        if isinstance(frame["item"][0], str):
            frame["item"] = frame["item"].str.findall(re.search(r"findall\(r'(.*?)'\)", message)[1])
        frame.explode("item").to_csv("pairs.csv")
        return "pairs.csv", {}

    return apply_fix


def as_records(load):
    def apply_fix(path, message):
        load(path).iloc[:, :2].to_json("pairs.json", orient="records", lines=True)
        return "pairs.json", {}

    return apply_fix


def apply_settings(**settings):
    def apply_fix(path, message):
        assert all(f"dataset.{key}" in message for key in settings)
        return path, settings

    return apply_fix


def drop_last_line(path, message):
    Path("pairs.csv").write_text(path.read_text().rstrip().rpartition("\n")[0])
    return "pairs.csv", {}


def read_sequences(path):
    frame = pd.read_csv(path, sep="\t", dtype=str)
    return pd.concat([frame.iloc[:, 0], frame.iloc[:, 1] + " " + frame.iloc[:, 2]], axis=1)


def read_user_lists(path):
    return pd.read_json(path, typ="series").explode().rename_axis("user").reset_index(name="item")


REFUSED = {
    "pivot-table.csv": ("user-by-item matrix", stack_matrix(index_col=0)),
    "dense-no-header.txt": ("user-by-item matrix", stack_matrix(sep=" ", header=None)),
    "movie-blocks.txt": ("blocks of rows under `ITEM:` lines", run_command),
    "count-then-items.dat": ("the line's length", run_command),
    "label-0-1.tsv": ("labelled 0 or 1", apply_settings(min_rating=1)),
    "user-basket-item.tsv": ("no item .* is shared by two users", apply_settings(user=0, item=2)),
    "impressions.tsv": ("contains lists", explode_lists(lambda path: pd.read_csv(path, sep="\t", header=None)[[1, 3]])),
    "list-column.csv": ("contains lists", explode_lists(pd.read_csv)),
    "list-column.parquet": ("contains lists", explode_lists(pd.read_parquet)),
    "seq-bench.inter": ("contains lists", explode_lists(read_sequences)),
    "pandas-index-no-header.csv": ("column 0 probably just counts the rows", apply_settings(user=1, item=2)),
    "recbole-parts": (r"which part of a split is which.*member=c.part\*.inter", apply_settings(member="c.part*.inter")),
    "event-second.csv": ("look like event types.*user=0 dataset.item=2", apply_settings(user=0, item=2)),
    "date-order.csv": ("time_format=%y/%m/%d", apply_settings(time_format="%y/%m/%d")),
    "sheet-left-out.xlsx": (r"Sheet1, Sheet2.*member=\*", apply_settings(member="*")),
    "label-cut-off.csv": ("'Fal', which is neither positive nor negative", drop_last_line),
    "vae-uid-sid.csv": ("no item column", apply_settings(item="sid")),
    "pandas-default.json": ("orient='records'", as_records(pd.read_json)),
    "user-to-items.json": ("one object of lists", as_records(read_user_lists)),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join([case["file"], *case["overrides"]]))
def test_awkward_files(read_dataset, require, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    path, words = DIRECTORY / case["file"], (word.removeprefix("dataset.").split("=") for word in case["overrides"])
    settings = {key: int(value) if value.isdigit() else value for key, value in words}
    if "refuse" in case:
        with pytest.raises(UserError, match=r"no column nosuch|no members"):
            read_dataset(path, **settings)
        return
    if case["file"] in REFUSED:
        assert "or_refuse" in case
        cause, apply_fix = REFUSED[case["file"]]
        require(apply_fix is not run_command or shutil.which("awk"), "awk")
        with pytest.raises(UserError, match=cause) as refusal:
            read_dataset(path, **settings)
        path, overrides = apply_fix(path, str(refusal.value))
        settings = overrides | {key: settings[key] for key in settings.keys() & {"split"}}
    assert read_dataset(path, **settings).stats.model_dump(include={*case["read"]}) == case["read"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (lambda user, items: f"{user} {len(items)} {' '.join(items)}", "the line's length"),
        (lambda user, items: f"{user} [{', '.join(items)}]", "in brackets"),
        (lambda user, items: f"{user} {','.join(items)}", "two separators"),
        (lambda user, items: f"{user} {':4.5 '.join(items)}:1", "ITEM:RATING"),
    ],
)
def test_lists_with_more_than_ids(read_dataset, require, write_file, tmp_path, monkeypatch, line, cause):
    require(shutil.which("awk") and shutil.which("sed"), "awk and sed")
    monkeypatch.chdir(tmp_path)
    path = write_file("".join(f"{line(user, list(items))}\n" for user, items in FRAME.groupby("user")["item"]))
    with pytest.raises(UserError, match=cause) as refusal:
        read_dataset(path)
    assert get_all_pairs(read_dataset(run_command(path, str(refusal.value))[0])) == PAIRS
