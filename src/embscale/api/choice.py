"""The result of `embscale.choose`."""

import html
from base64 import b64encode
from typing import Any

import pandas as pd

from embscale.analysis.advice import Advice
from embscale.production.assembly import build_cell_artifact
from embscale.production.refit import check_dtype, refit_cell
from embscale.production.selection import SelectedCell
from embscale.report.charts import build_frontier_figure
from embscale.report.drawing import FORMATS, build_altair_chart, render_svg
from embscale.serving.conversion import convert_artifact
from embscale.serving.model import SavedModel
from embscale.study.record import TEST, VALID
from embscale.study.store import Study


class Choice:
    """The `advice` of `study` on the log `data`. A notebook displays it with its width curve."""

    def __init__(self, study: Study, advice: Advice, data: Any = None) -> None:
        self._study, self._advice, self._record = study, advice, advice.selection.record
        self._warnings = SelectedCell(study, advice).warnings
        self._sampled_log = data if self._record.config.dataset.sample_users else None  # the study has only the sample
        self.study, self.cell = study.path, self._record.id
        self.model, self.dim, self.settings = self._record.model, self._record.dim, self._record.config.model.arguments
        self.dtype, self.vector_bytes = self._record.dtype, self._record.vector_bytes
        self.metrics = self._record.metrics

    @property
    def curve(self) -> pd.DataFrame:
        """The best model at each width and data type, with its metrics at cut-off 20."""
        keys = VALID, TEST, "test_recall@20", "test_coverage@20", "test_popularity@20"
        return pd.DataFrame(
            {"dim": record.dim, "model": record.model}
            | {key: record.metrics.get(key) for key in keys}
            | {"dtype": record.dtype, "vector_bytes": record.vector_bytes}
            for cell in self._advice.frontier
            if (record := cell.record)
        )

    @property
    def baselines(self) -> pd.DataFrame:
        """The tuned models that have no width, with the advised model's `difference` from each, and 95% margins."""
        rows = [
            (name, contrast.score.value, contrast.score.margin, contrast.difference.value, contrast.difference.margin)
            for name, contrast in self._advice.contrasts_with_baselines.items()
        ]
        return pd.DataFrame(rows, columns=["model", TEST, "margin", "difference", "difference_margin"])

    def plot(self) -> Any:
        """Return an Altair chart of the width curve and the baselines."""
        return build_altair_chart(build_frontier_figure([self._advice]).panels[0])

    def tested(self, *, dtype: str | None = None) -> SavedModel:
        """Return the advised model as it was tested, without the test part, in `dtype` or else the advised type."""
        return SavedModel(convert_artifact(build_cell_artifact(self._study, self._record, self._warnings), dtype))

    def refit(
        self, data: Any = None, *overrides: str, dtype: str | None = None, allow_smaller: bool = False
    ) -> SavedModel:
        """Return the advised settings trained on all the data.

        Args:
            data: A newer log to train on instead: a DataFrame, a sparse matrix or a path.
            overrides: Dataset settings that differ from the study's, such as `"dataset.user=customer"`.
            dtype: The data type of the vectors, `float32`, `float16` or `int8`, by default the advised one.
            allow_smaller: Whether to accept a log that has under a tenth of the study's interactions.
        """
        check_dtype(self._record, dtype)
        if data is None and not any(override.startswith("dataset.path=") for override in overrides):
            data = self._sampled_log
        artifact = refit_cell(
            self._study, self._record, overrides, log=data, allow_smaller=allow_smaller, warnings=self._warnings
        )
        return SavedModel(convert_artifact(artifact, dtype))

    def __repr__(self) -> str:
        return "\n  ".join([self._advice.headline, *self._advice.details])

    def _repr_html_(self) -> str:
        png = FORMATS["png"](render_svg(build_frontier_figure([self._advice]).rows))
        text = "<br>".join(map(html.escape, repr(self).splitlines()))
        source = f"data:image/png;base64,{b64encode(png).decode()}"
        return f'<p>{text}</p><img alt="The width curve" width="480" src="{source}">'
