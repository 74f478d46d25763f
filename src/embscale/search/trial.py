"""The candidates of a search, and their results."""

from dataclasses import dataclass
from typing import Self

from embscale.solvers.base import Settings, Solver, get_default_settings
from embscale.solvers.baselines import Baseline
from embscale.solvers.families import SOLVERS, WIDTHLESS_MODELS


@dataclass(frozen=True)
class Candidate:
    """A model to fit. Its fields are JSON values, and are stored under these names in a study's search state."""

    family: str
    """A name in `SOLVERS` or `WIDTHLESS_MODELS`."""
    settings: Settings
    """Every setting of the family."""
    dim: int | None
    """None for a model with no width."""

    @staticmethod
    def from_settings(family: str, settings: Settings | None = None, dim: int | None = None) -> "Candidate":
        """Return `family` at width `dim`, with those of `settings` that it accepts and its defaults for the rest."""
        defaults = get_default_settings(WIDTHLESS_MODELS[family] if dim is None else SOLVERS[family])
        return Candidate(family, {name: (settings or {}).get(name, value) for name, value in defaults.items()}, dim)

    def replace_settings(self, **settings: object) -> "Candidate":
        """Return a copy with `settings` replaced."""
        return Candidate(self.family, self.settings | settings, self.dim)

    def build_model(self) -> Solver | Baseline:
        """Return the unfitted model."""
        return self.build_baseline() if self.dim is None else SOLVERS[self.family](self.dim, **self.settings)

    def build_baseline(self) -> Baseline:
        """Return the unfitted model, which has no width."""
        return WIDTHLESS_MODELS[self.family](**self.settings)

    @property
    def key(self) -> tuple[object, ...]:
        """A hashable value that identifies the candidate."""
        return self.family, self.dim, *sorted(self.settings.items())


@dataclass(frozen=True)
class Trial(Candidate):
    """A candidate that has been fitted and scored."""

    score: float
    """NDCG@20 on the search's validation users."""
    seconds: float

    @classmethod
    def from_candidate(cls, candidate: Candidate, score: float, seconds: float) -> Self:
        """Return the trial in which `candidate` reached `score` in `seconds`."""
        return cls(candidate.family, candidate.settings, candidate.dim, score, seconds)
