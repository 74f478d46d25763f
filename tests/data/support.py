"""One small table of interactions, and functions that serialise it and decode what was read."""

import csv
import io
import random
import zipfile
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd

from embscale.data.stored import load_original_ids

_random = random.Random(0)
ROWS = [
    (
        str(user),
        str(item),
        _random.choice([1, 2.5, 4, 4.5]),
        datetime(2021, 1, 1) + timedelta(hours=_random.randrange(9000)),
    )
    for user in range(1, 25)
    for item in _random.sample(range(100, 160), _random.randint(3, 14))
]
HEADER = ("user", "item", "rating", "timestamp")
UNIX = [(u, i, r, int((t - datetime(1970, 1, 1)).total_seconds())) for u, i, r, t in ROWS]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
PAIRS = {row[:2] for row in ROWS}


def format_table(rows=ROWS, header=HEADER, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows([header, *rows] if header else rows)
    return text.getvalue()


def build_zip(**members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def build_workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def get_split_pairs(data):
    users, items = (load_original_ids(data, role).to_pylist() for role in ("user", "item"))
    parts = data.train, data.valid, data.test
    return [{(users[u], items[i]) for u, i in zip(part.users, part.items, strict=True)} for part in parts]


def get_all_pairs(data):
    return set.union(*get_split_pairs(data))


def make_event_log(seed, row_count=900):
    """Return a shop's log with repeats, duplicates, equal times, returns and users who appear late."""
    rng = np.random.default_rng(seed)
    log = pd.DataFrame(
        {
            "user": rng.integers(30, size=row_count).astype(str),
            "item": rng.integers(25, size=row_count).astype(str),
            "timestamp": 1_700_000_000 + 3600 * rng.integers(40, size=row_count),
            "event": rng.choice(["buy", "view", "cart", "share", "save"], row_count, p=[0.4, 0.35, 0.15, 0.05, 0.05]),
            "Quantity": rng.choice([-2, 2, 3, 12], row_count),
        }
    )
    log.loc[(log.timestamp >= log.timestamp.quantile(0.85)) & (log.index % 5 == 0), "user"] = "late"
    return pd.concat([log, log[:60], log[60:300].assign(event="view")], ignore_index=True)


def get_row_frame(data):
    """Return every row of `data` with its original ids, its part from 0, and any time and type."""
    users, items = (np.array(load_original_ids(data, role).to_pylist()) for role in ("user", "item"))
    frames = []
    for index, rows in enumerate(map(data.get_rows, ("train", "valid", "test"))):
        columns = {"user": users[rows.users], "item": items[rows.items], "timestamp": rows.times, "type": rows.types}
        frames.append(
            pd.DataFrame({key: value for key, value in columns.items() if value is not None}).assign(part=index)
        )
    return pd.concat(frames, ignore_index=True)
