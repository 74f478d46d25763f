"""Registries of the solvers and of the models with no width, by name."""

from embscale.solvers.base import Solver
from embscale.solvers.baselines import EASE, Baseline, BuyAgain, Neighbours, Popularity, Trending
from embscale.solvers.blend import Blend
from embscale.solvers.distilled import Distilled
from embscale.solvers.ials import IALS
from embscale.solvers.learned import Learned
from embscale.solvers.svd import FilteredSVD

SOLVERS: dict[str, type[Solver]] = {"svd": FilteredSVD, "ials": IALS, "distilled": Distilled}
BASELINES: dict[str, type[Baseline]] = {
    "popularity": Popularity,
    "trending": Trending,
    "buy_again": BuyAgain,
    "neighbours": Neighbours,
    "ease": EASE,
}
WIDTHLESS_MODELS: dict[str, type[Baseline]] = BASELINES | {"blend": Blend, "learned": Learned}
