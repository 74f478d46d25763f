"""Which published cells each of the manual's figures shows. Its tables and `make retrain` take the same names."""

from typing import Literal, NamedTuple

import pandas as pd

from embscale.analysis.curves import Curve
from reproduction import families, published

PAPER, SCALED = "settings == ''", "settings == 'protocol=scaled'"
SCALING_ONLY = "settings == 'protocol=scaled protocol.wide_only=false protocol.l2=0'"
ML_100K_BPR = "dataset == 'ml-100k' and model == 'bpr'"

CAUSES = {
    "protocol.lr=0.00025": "A quarter of the learning rate",
    "protocol.lr=0.004 protocol.base_dim=256": "The scaled initial weights",
    "protocol.base_dim=256": "Both",
    "protocol.patience=20": "Twice the patience",
    "protocol.l2=0.003": "An L2 of 0.003",
}
"""By their settings, the scaled protocol's changes at width 4,096, where `base_dim=256` divides the rate by four."""

_PAPERS_MODELS = "model in ('bpr', 'neumf', 'lightgcn', 'sgl')"
_HELD_OUT = f"dataset in ('lastfm-hetrec', 'modcloth-marketbias') and {_PAPERS_MODELS}"
_SEPARATED = "dataset in ('ml-100k', 'lastfm-hetrec') and model == 'bpr'"
_FURTHER = "dataset not in ('ml-100k', 'modcloth-marketbias', 'douban', 'synthetic')"
_GRIDS = (
    "dim in (32, 64, 256, 1024) and seed == 1 and dataset != 'synthetic' and (model in ('svd', 'ials', 'distilled')"
    " or settings.str.contains('protocol=scaled') and not settings.str.contains('wide_only'))"
)
_NOISY = "settings.str.fullmatch('noise.ratio=[0-9.]+')"
_DROPPING = "settings.str.fullmatch('loss=drop( loss.*)?')"


class CellQuery(NamedTuple):
    """A set of published cells, and how its figure is drawn."""

    query: str
    """A condition for `DataFrame.query`."""
    panels: Literal["dataset", "model"] | None = "dataset"
    """The attribute of a curve that its figure has a panel per value of, or None for no figure."""
    default_label: str = "protocol=paper"
    """The legend label of the curve with the default settings."""
    tuned: bool = False
    """Whether a model's settings make one curve, with the best on validation at each width."""

    def select_curves(self, table: pd.DataFrame) -> list[Curve]:
        """Return the curves of the rows of `table` that match `query`."""
        curves = published.select_curves(table.query(self.query))
        return list(families.iter_tuned_curves(curves)) if self.tuned else curves


SELECTIONS = {
    "ml-100k": CellQuery(f"dataset == 'ml-100k' and {_PAPERS_MODELS} and {PAPER}", "model"),
    "peaks": CellQuery(f"dataset == 'ml-100k' and model in ('bpr', 'neumf') and {PAPER} and dim >= 16", None),
    "modcloth": CellQuery(f"dataset == 'modcloth-marketbias' and {_PAPERS_MODELS} and {PAPER}"),
    "douban": CellQuery(f"dataset == 'douban' and ({PAPER} or {_DROPPING})"),
    "other-data": CellQuery(f"{_FURTHER} and model == 'bpr' and {PAPER}"),
    "drop": CellQuery(f"{ML_100K_BPR} and ({PAPER} or {_DROPPING})", default_label="plain loss"),
    "noise": CellQuery(f"{ML_100K_BPR} and ({PAPER} or {_NOISY}) and dim <= 4096", default_label="no noise"),
    "robustness": CellQuery(
        f"dataset == 'ml-100k' and {_PAPERS_MODELS} and ({PAPER} or {_NOISY}) and dim in (64, 256, 1024)",
        "model",
        "no noise",
    ),
    "step-size": CellQuery(f"{ML_100K_BPR} and ({PAPER} or {SCALING_ONLY})"),
    "causes": CellQuery(f"{_SEPARATED} and dim == 4096 and settings in {['', *CAUSES]}", None),
    "scaled": CellQuery(f"{_HELD_OUT} and dim in (8, 32, 128, 512, 2048) and ({PAPER} or {SCALED})"),
    "scaling-alone": CellQuery(SCALING_ONLY),
    "families": CellQuery(f"{_GRIDS} and dataset != 'amazon-beauty-5core'", tuned=True),
    "distilling": CellQuery(_GRIDS, None, tuned=True),
}
