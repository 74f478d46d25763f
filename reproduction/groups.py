"""`results/groups.csv`: which users and items gain from BPR's width."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from embscale.api.comparison import compare
from embscale.comparison.scores import GROUPINGS
from embscale.data.download import get_data_directory
from embscale.runtime.files import write_text
from reproduction.published import RESULTS

BASELINE_DIM, OTHER_DIMS = 32, (8, 128, 512)


def list_sweeps() -> list[list[str]]:
    """Return the arguments of `embscale train` for each dataset's cells."""
    baby = "dataset=file", f"dataset.path={get_data_directory() / 'amazon-baby-5core'}", "dataset.resplit=true"
    sweeps = ["dataset=ml-100k", "model.dim=8,32,128,512"], [*baby, "model.dim=32,128,512"]
    return [["model=bpr", "seed=1,2,3", *sweep] for sweep in sweeps]


def publish_groups(study: str | Path, directory: Path = RESULTS) -> None:
    """Write `groups.csv` in `directory`: each width of BPR in `study` against `BASELINE_DIM`, under each grouping."""
    frames = {
        grouping: compare(study, model="bpr", dim=[BASELINE_DIM, *OTHER_DIMS], metric="ndcg@20", by=grouping)
        for grouping in GROUPINGS
    }
    table = pd.concat(frames, names=["grouping", None]).reset_index(0).sort_values("dataset", kind="stable")
    table = table.drop(columns=["method", "loss", "settings", "is_baseline", "is_best"])
    write_text(directory / "groups.csv", table.to_csv(index=False, float_format="%.5g"))


def build_groups_table(grouping: str) -> Iterator[Sequence[str]]:
    """Yield a header, and for each dataset and group of `grouping` its NDCG@20 and the change at other widths."""
    yield "Data", "Group", "Training interactions", f"Width {BASELINE_DIM}", *(f"{dim:,}" for dim in OTHER_DIMS)
    table = pd.read_csv(RESULTS / "groups.csv").query("grouping == @grouping")
    for _, rows in table.groupby(["dataset", "group"], sort=False):
        baseline, changes = rows[rows.dim == BASELINE_DIM].iloc[0], {}
        for row in rows.itertuples():
            text = f"{row.difference:+.4f} ± {row.margin:.4f}"
            changes[row.dim] = f"**{text}**" if row.p_value <= 0.05 else text
        counts = baseline.group_description.partition(" with ")[2].removesuffix(" training interactions")
        scores = f"{baseline['mean']:.4f}", *(changes.get(dim, "") for dim in OTHER_DIMS)
        yield baseline.dataset, baseline.group, counts, *scores
