"""Display names of models, settings and metrics."""

from collections.abc import Mapping, Sequence

from embscale.analysis.curves import CODE_KEYS, Curve
from embscale.analysis.sentences import omit_tuned_settings
from embscale.runtime.quantization import DTYPES

_MODELS = "BPR NeuMF LightGCN SGL SimGCL SVD iALS Distilled EASE Adam AdamW SGD Adagrad"
_NAMES = {name.lower(): name for name in _MODELS.split()} | {
    "popularity": "most popular",
    "neighbours": "item neighbours",
    "trending": "trending items",
    "buy_again": "buy again",
    "truncated": "T-CE",
    "reweighted": "R-CE",
}
_SETTINGS = {
    "protocol.lr": "learning rate",
    "protocol.l2": "L2 penalty",
    "model.l2": "L2 penalty",
    "protocol.base_dim": "base width",
    "protocol.init_scale": "scale of initial weights",
    "protocol.valid_users": "validation users",
    "protocol.negatives": "negatives per positive",
    "protocol.dtype": "type",
    "protocol.monitor": "stopping on",
    "trainer.gradient_clip_val": "gradient clipping",
    "trainer.accumulate_grad_batches": "accumulated batches",
    "loss.get_low": "samples dropped",
    "loss.temperature": "loss temperature",
    "loss.negatives": "sampled negatives",
    "model.ssl_weight": "contrastive weight",
    "model.hidden": "hidden layers",
    "dataset.k_core": "k-core",
    **{key: f"{group} code" for key, group in CODE_KEYS.items()},
}
_PHRASES: dict[tuple[str, str], str] = {
    ("loss.get_low", "false"): "dropping the easiest samples",
    ("loss.get_low", "true"): "dropping the hardest samples",
    ("protocol.wide_only", "false"): "narrow widths scaled too",
    ("protocol.wide_only", "true"): "only wide widths scaled",
    **{("protocol.dtype", str(dtype)): dtype for dtype in DTYPES},
    ("protocol.refit", "true"): "refitted before the test",
    ("dataset.repeats", "true"): "with repeats",
    ("dataset.resplit", "true"): "split anew",
}


def format_model_name(name: str) -> str:
    """Return the display name of the model, baseline, loss or optimizer `name`."""
    return _NAMES.get(name, name)


def format_metric_name(key: str) -> str:
    """Return the display name of the metric `key`: validation NDCG@20 for `valid_ndcg@20`."""
    part, _, name = key.partition("_")
    return f"{'test' if part == 'test' else 'validation'} {name.upper() if name[:3] in ('ndc', 'mrr', 'map') else name}"


def format_setting_name(key: str) -> str:
    """Return the display name of the setting `key`."""
    group, _, rest = key.partition(".")
    short = rest if rest and group in ("model", "loss", "protocol", "trainer", "dataset") else key
    return _SETTINGS.get(key, short.replace("_", " ").replace(".", " "))


def describe_settings(settings: Mapping[str, object]) -> list[str]:
    """Return a phrase for each of `settings`."""
    return [
        f"{format_model_name(str(value))} {key}"
        if key in ("protocol", "loss", "optimizer", "scheduler")
        else _PHRASES.get((key, str(value)), f"{format_setting_name(key)} {value}")
        for key, value in settings.items()
    ]


def format_family_name(curve: Curve) -> str:
    """Return the model and loss of `curve`, such as `BPR_Drop` or `NeuMF, T-CE loss`."""
    loss = {"default": "", "drop": "_Drop"}.get(curve.loss, f", {format_model_name(curve.loss)} loss")
    return format_model_name(curve.model) + loss


def format_curve_name(curve: Curve, without: Mapping[str, str] | None = None) -> str:
    """Return the family of `curve` with its non-default settings that are not in `without`: BPR (learning rate 0.1)."""
    settings = _format_settings(curve, without or {})
    return format_family_name(curve) + f" ({settings})" * bool(settings)


def build_labels(curves: Sequence[Curve], is_grouped: bool = False) -> list[str]:
    """Return a label for each of `curves` that omits what `describe_shared` returns.

    With `is_grouped`, no label is a bare family name, since that names the family's line.
    """
    shared, default = find_shared_settings(curves), "default settings"
    if _is_one_family(curves):
        return [_format_settings(curve, shared) or default for curve in curves]
    return [
        format_curve_name(c, shared) + f" ({default})" * (is_grouped and not _format_settings(c, shared))
        for c in curves
    ]


def describe_shared(curves: Sequence[Curve], is_searched: bool = False) -> list[str]:
    """Return a phrase for the family, if several `curves` have the same one, and for each setting that all share.

    With `is_searched`, many tuned settings are one phrase.
    """
    shared = find_shared_settings(curves)
    listed = omit_tuned_settings(shared) if is_searched else shared
    family = [format_family_name(curves[0])] * _is_one_family(curves)
    return family + ["tuned settings"] * (listed != shared) + describe_settings(listed)


def find_shared_settings(curves: Sequence[Curve]) -> dict[str, str]:
    """Return the non-default settings that are equal in all `curves`, except the loss and the code digest."""
    shared = {key: value for key, value in curves[0].settings.items() if key not in ("loss", *CODE_KEYS)}
    return {key: value for key, value in shared.items() if all(c.settings.get(key) == value for c in curves)}


def _is_one_family(curves: Sequence[Curve]) -> bool:
    return len({*map(format_family_name, curves)}) == 1 < len(curves)


def _format_settings(curve: Curve, without: Mapping[str, str]) -> str:
    omitted = {"loss", *without, *{*CODE_KEYS} - {*curve.variant}}
    return ", ".join(describe_settings({key: value for key, value in curve.settings.items() if key not in omitted}))
