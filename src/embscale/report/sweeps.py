"""Settings that were swept with the width."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from embscale.analysis.curves import CODE_KEYS, Curve
from embscale.config.defaults import to_overrides
from embscale.config.options import load_option
from embscale.config.section import flatten_settings
from embscale.config.trainer import DEFAULT_TRAINER
from embscale.study.results import parse_settings

_CONDITIONS = ("dataset", "data", "noise", "protocol.refit", *CODE_KEYS)
"""The prefixes of the settings under which a curve is measured, so that no value of them is best."""
_DEFAULT_OPTIONS = {"protocol": "paper", "optimizer": "adam", "scheduler": "none"}


@dataclass(frozen=True)
class SettingSweep:
    """Curves of one model, loss and protocol that differ in `keys`."""

    keys: list[str]
    curves: list[Curve]

    def get_values(self, curve: Curve) -> dict[str, str]:
        """Return the swept settings of `curve`, including those at their defaults."""
        options = {"model": curve.model, "loss": curve.loss}
        options |= {group: curve.settings.get(group, default) for group, default in _DEFAULT_OPTIONS.items()}
        defaults = {f"{group}.{k}": v for group, name in options.items() for k, v in load_option(group, name).items()}
        defaults |= flatten_settings(DEFAULT_TRAINER.dump_identity_settings(), "trainer.")
        defaults["protocol.dtype"] = "float32"
        known = options | parse_settings(to_overrides(defaults)) | dict(curve.settings)
        return {key: known.get(key, "default") for key in self.keys}

    @property
    def sorted_curves(self) -> list[Curve]:
        return sorted(
            self.curves, key=lambda curve: [_get_sort_key(value) for value in self.get_values(curve).values()]
        )


def find_sweeps(curves: Sequence[Curve]) -> Iterator[SettingSweep]:
    """Yield the sweeps among one dataset's `curves` in which at least two widths have several values."""
    families: dict[object, list[Curve]] = {}
    for curve in curves:
        fixed = {key: value for key, value in curve.settings.items() if key.startswith(_CONDITIONS)}
        name = curve.model, curve.loss, curve.settings.get("protocol"), curve.settings.get("protocol.valid_users")
        families.setdefault((name, frozenset(fixed.items())), []).append(curve)
    for family in families.values():
        if sum(n > 1 for n in Counter(dim for curve in family for dim in curve.dims).values()) > 1:
            keys = dict.fromkeys(key for curve in family for key in curve.settings)
            yield SettingSweep([key for key in keys if len({curve.settings.get(key) for curve in family}) > 1], family)


def _get_sort_key(value: str) -> tuple[float, str]:
    try:
        return float(value), ""
    except ValueError:
        return -1, value
