"""The datasets of a study, and which version of a changed file each name refers to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from embscale.config.defaults import format_overrides
from embscale.study.labels import find_differing_keys
from embscale.study.record import Record

DIGEST_LENGTH = 6
"""The number of characters of a source digest that are shown."""

_FILTER_KEYS = tuple(
    f"dataset.{key}"
    for key in ("where", "min_rating", "sample_users", "k_core", "target", "repeats", "split", "resplit", "tastes")
)
_NEVER = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class DatasetVersion:
    """One version of a dataset: its content under one kind of split, regardless of its file name."""

    source: str
    name: str
    """The most recently used of its names."""
    names: Mapping[str, datetime]
    """When it was last trained under each name."""
    interactions: int
    variant: Mapping[str, Any]
    """The filters and the kind of split that distinguish it from other datasets of the same name."""
    is_current: bool
    """False once other content has been trained under the same name, filters and kind of split."""

    @property
    def digest(self) -> str:
        return self.source[:DIGEST_LENGTH]

    @property
    def trained_at(self) -> datetime:
        return max(self.names.values())

    @property
    def qualifier(self) -> str:
        """Text that distinguishes it from other datasets of the same name. Empty if the name is unique."""
        return format_overrides(self.variant) if self.is_current else self.description

    @property
    def description(self) -> str:
        time = "not trained yet" if self.trained_at == _NEVER else f"trained {self.trained_at:%Y-%m-%d %H:%M} UTC"
        return f"{self.digest} with {self.interactions:,} interactions, {time}"


def build_dataset_versions(
    records: Sequence[Record], launched: Mapping[str, Mapping[str, datetime]]
) -> dict[str, DatasetVersion]:
    """Return the dataset versions of `records` by source digest, the most recently trained first.

    `launched` is the result of `Study.read_launch_times`.
    """
    names: dict[str, dict[str, datetime]] = {}
    latest: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: record.trained_at or _NEVER):
        latest[record.data.source] = record
        names.setdefault(record.data.source, {})[record.data.name] = record.trained_at or _NEVER
    for source, times in names.items():
        for name, time in launched.get(source, {}).items() if latest[source].trained_at else ():
            times[name] = max(time, times.get(name, _NEVER))
    filters = {source: _get_filter_settings(record) for source, record in latest.items()}

    versions = {}
    for source in sorted(names, key=lambda source: max(names[source].values()), reverse=True):
        same_filters = [names[other] for other in names if filters[other] == filters[source]]
        times = names[source]
        current_names = [
            name for name in times if times[name] == max(other.get(name, _NEVER) for other in same_filters)
        ]
        name = max(current_names or times, key=times.__getitem__)
        keys = find_differing_keys(filters[other] for other in names if name in names[other])
        variant = {key: value for key in keys if (value := filters[source].get(key)) is not None}
        versions[source] = DatasetVersion(
            source, name, times, latest[source].data.interactions, variant, bool(current_names)
        )
    return versions


def _get_filter_settings(record: Record) -> dict[str, Any]:
    settings = record.settings
    return {key: settings[key] for key in settings if key.startswith(_FILTER_KEYS) and key != "dataset.split_seed"}
