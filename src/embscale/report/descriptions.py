"""Sentences on a curve's shape and flags, for the page and the terminal."""

from collections.abc import Iterator

from embscale.analysis.findings import CurveAnalysis

FLAG_REMEDIATIONS = {
    "plateau": "Its patience ran out before it had learnt more than which items are popular. Try protocol=scaled, a "
    "higher protocol.patience, or on small data a lower protocol.batch_size.",
    "early": "Its steps may be too large for its width. Unless it is also on the plateau, try protocol=scaled or a "
    "lower protocol.lr.",
    "capped": "It may still have been improving. Raise trainer.max_epochs.",
}
_SHAPES = {
    "logarithmic": "rises with width, and neither levels off nor falls",
    "rises, then levels off": "rises and levels off: its widest third gains nothing beyond noise",
    "rises, then may fall": "rises, and then shows a fall that more seeds would have to confirm",
    "single-peak": "rises to one peak, at width {0:,} on test, and then falls",
    "double-peak": "peaks twice, at widths {0:,} and {1:,} on test",
}


def describe_shape(analysis: CurveAnalysis) -> str:
    """Return the shape of `analysis` as a predicate that follows the curve's name."""
    shape, dims, best_dim = analysis.shape, analysis.curve.dims, analysis.widths.best
    if shape.name == "undetermined" and shape.resolution:
        return f"is too noisy to have a shape: differences up to {shape.resolution:.4f} could go unseen"
    if shape.name == "undetermined":
        missing = "three widths or more" if len(dims) < 3 else "more seeds that differ"
        return f"has no shape that can be told without {missing}"
    if shape.name == "flat":
        text = f"is flat: no two widths differ beyond noise, which hides up to {shape.resolution:.4f}"
    elif shape.label == "other":
        text = ", then ".join({"+": "rises", "-": "falls"}[move] for move in shape.moves)
    else:
        text = _SHAPES[shape.label].format(*(peaks := [dims[index] for index in shape.peaks]))
        if peaks and best_dim not in peaks:
            text += f"; on {analysis.widths.chosen_on} the best width is {best_dim:,}"
    return text + " (tested over users, not seeds)" * (analysis.uncertainty[0] == "users")


def iter_curve_notes(analysis: CurveAnalysis) -> Iterator[str]:
    """Yield sentences on the stages, fit and stalled cells of `analysis`."""
    row = analysis.to_row()
    if row["stages"]:
        yield f"Stages: {row['stages']}."
    if row["noisy_fit_change"]:
        yield f"The share of noisy triples fitted changes by {row['noisy_fit_change']}."
    if analysis.shape.name == "logarithmic":
        yield f"Fit: {row['log_a']:.4f} + {row['log_b']:.4f} ln(width), R² = {row['log_r2']:.2f}."
    if row["stalled_cells"]:
        yield f"Cells that the shape test left out, as they ended far below their other seeds: {row['stalled_cells']}."
