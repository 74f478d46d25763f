"""A study's datasets, curves and advice, from one read of its records."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from embscale.analysis.advice import Advice, advise_dataset
from embscale.analysis.curves import Curve, build_curves
from embscale.config.defaults import get_non_default_settings
from embscale.runtime.errors import UserError
from embscale.study.cell import format_retrain_command
from embscale.study.record import Record
from embscale.study.searched import SearchState
from embscale.study.store import Study
from embscale.study.versions import DIGEST_LENGTH, DatasetVersion, build_dataset_versions


class StudySnapshot:
    """A study's records at one moment."""

    def __init__(self, study: Study) -> None:
        self.study, self.contents = study, study.read_contents()
        self.records = self.contents.records
        self.versions = build_dataset_versions(self.records, study.read_launch_times())

    @cached_property
    def curves(self) -> list[Curve]:
        return build_curves(self.study, self.records, self.versions)

    def select_curves(self, dataset: str | None) -> list[list[Curve]]:
        """Return the curves of each version that the name or digest `dataset` refers to, or of each current one."""
        sources = {record.data.source for record in self.records if record.status == "done"}
        if not sources:
            raise UserError(f"{self.study.path} has no finished cell{self._describe_unreadable(None)}")
        current = [version for version in self.versions.values() if version.is_current and version.source in sources]
        versions = current if dataset is None else self._resolve_versions(dataset, sources, include_older=False)
        return [*map(self._list_version_curves, versions)]

    def advise_datasets(self, include_older: bool = False) -> list[Advice]:
        """Return the advice on each dataset, latest first. `include_older` adds superseded versions of a file."""
        candidates = (
            self.advise_version(version) for version in self.versions.values() if version.is_current or include_older
        )
        return [advice for advice in candidates if advice]

    def advise_version(
        self, version: DatasetVersion, records: Sequence[Record] | None = None, ignore_budget: bool = False
    ) -> Advice | None:
        """Return the advice on the dataset `version`, from `records` or else all its cells, or None if none is done.

        The budget of `choose` applies unless `ignore_budget` is set.
        """
        if records is None:
            curves = self._list_version_curves(version)
        else:
            curves = build_curves(self.study, records, self.versions)
        advice = advise_dataset(curves, SearchState.read(self.study.get_search_path(version.source)), ignore_budget)
        return advice and replace(advice, notes=list(self._iter_notes(version, advice.selection.record)))

    def as_json(self) -> list[dict[str, Any]]:
        """Return the content of `advice.json`."""
        entries = []
        for advice in self.advise_datasets():
            record = advice.selection.record
            version = self.versions[record.data.source]
            settings = get_non_default_settings(record.config) | {"model.dim": record.dim, "seed": record.seed}
            older = [_describe_version(other) for other in self._list_older_versions(version)]
            entries.append(
                advice.as_json() | {"settings": settings, **_describe_version(version), "older_versions": older}
            )
        return entries

    def select_advice(
        self,
        dataset: str | None = None,
        max_dim: int | None = None,
        predicate: Callable[[Record], bool] | None = None,
        **requested: Any,
    ) -> Advice:
        """Return the advice on one dataset, among the finished cells that match every argument that is not None.

        `dataset` is a name or a digest, `max_dim` bounds the width, and `predicate` tests a cell's record. `requested`
        has exact values of `model`, `dim`, `seed` and `cell`. Raises UserError if no cell, or several datasets, match.
        """
        done = [record for record in self.records if record.status == "done"]
        unreadable = self._describe_unreadable(requested.get("cell"))
        if not done:
            raise UserError(f"{self.study.path} has no finished cell{unreadable}")
        requested = {key: value for key, value in requested.items() if value is not None}
        matching = [
            record
            for record in done
            if all(value == _get_field(record, key) for key, value in requested.items())
            and (max_dim is None or record.dim <= max_dim)
            and (predicate is None or predicate(record))
        ]
        versions = self._resolve_versions(dataset, {r.data.source for r in done}, include_older="cell" in requested)
        sources = {record.data.source for record in matching}
        matched = [version for version in versions if version.source in sources]
        if len(matched) > 1:
            raise UserError(
                "the study holds several datasets, whose scores do not compare. "
                f"Pass --dataset with one of {', '.join(sorted(version.name for version in matched))}"
            )
        flags = [f"--{key} {value}" for key, value in requested.items()]
        flags += [f"--max-dim {max_dim}"] * (max_dim is not None)
        if predicate:
            flags.append("and the requested settings" if flags else "the requested settings")
        if not matched:
            candidates = [record for record in done if record.data.source in {version.source for version in versions}]
            keys = dict.fromkeys([*requested, *["dim"] * (max_dim is not None)]) or ["model"]
            available = (", ".join(map(str, sorted({_get_field(r, key) for r in candidates})[:20])) for key in keys)
            names = {version.name for version in versions}
            others = [v.description for v in self.versions.values() if v.source in sources and names & {*v.names}]
            older = f". Another version has one: pass --dataset with the digest of {'; '.join(others)}" * bool(others)
            raise UserError(
                f"no finished cell has {' '.join(flags)}; there are {' and '.join(available)}{older}{unreadable}"
            )
        records = [record for record in matching if record.data.source == matched[0].source]
        ignore_budget = max_dim is not None or bool({"dim", "cell"} & {*requested})
        if not (advice := self.advise_version(matched[0], records if flags else None, ignore_budget)):
            raise UserError("no such cell is within the budget that choose was given: pass --max-dim")
        return advice

    def _list_version_curves(self, version: DatasetVersion) -> list[Curve]:
        return [c for c in self.curves if (first := c.runs[0].record) and first.data.source == version.source]

    def _resolve_versions(self, dataset: str | None, sources: set[str], include_older: bool) -> list[DatasetVersion]:
        """Return the versions among `sources` that the name or digest `dataset` refers to.

        A name refers to its latest version unless `include_older` is set, and None refers to every name.
        """
        versions = [version for version in self.versions.values() if version.source in sources]
        trained = [(when, name, version) for version in versions for name, when in version.names.items()]
        newest = {name: version for _, name, version in sorted(trained, key=lambda entry: entry[0])}
        for version in reversed(versions):  # a plain launch with another split must not displace what `choose` chose
            if version.is_current and self.study.get_search_path(version.source).exists():
                newest[version.name] = version
        if dataset is None:
            return [version for version in versions if include_older or version in newest.values()]
        if dataset in newest:
            return [version for version in versions if dataset in version.names] if include_older else [newest[dataset]]
        if len(dataset) >= DIGEST_LENGTH and (matches := [v for v in versions if v.source.startswith(dataset)]):
            return matches
        descriptions = "; ".join(f"{version.name} ({version.description})" for version in versions)
        raise UserError(f"no finished cell has --dataset {dataset}; there are {descriptions}")

    def _list_older_versions(self, version: DatasetVersion) -> list[DatasetVersion]:
        return [
            other
            for other in self.versions.values()
            if not other.is_current and other.trained_at < version.trained_at and version.name in other.names
        ]

    def _iter_notes(self, version: DatasetVersion, record: Record) -> Iterator[str]:
        """Yield the caveats on `version` and its advised cell `record` that depend on the study's files."""
        sources = {other.id[-16:]: other.data.source for other in self.records}
        for cell in self.contents.unreadable:
            if sources.get(cell.id[-16:], version.source) == version.source:
                yield f"Not compared: {cell.id} is unreadable, as {cell.reason}."
        search = SearchState.read(path := self.study.get_search_path(version.source))
        if search and (message := search.get_unfinished_message(self.records)):
            yield message
        if not search and path.exists():
            yield f"The budget and baselines of `choose` are lost, as searches/{path.name} is damaged: run it again."
        others = [v for v in self.versions.values() if v.is_current and v.name == version.name and v is not version]
        if others:
            descriptions = "; ".join(f"{other.digest} with {other.qualifier or 'no filter'}" for other in others)
            yield f"Also named {version.name}, for --dataset DIGEST: {descriptions}."
        if older := self._list_older_versions(version):
            more = f"; and {len(older) - 3} more in advice.json" if len(older) > 3 else ""
            descriptions = "; ".join(other.description for other in older[:3])
            yield f"Older versions of {version.name}, for --dataset DIGEST: {descriptions}{more}."
        if not self.study.get_cell_directory(record.id).weights.exists():
            yield f"The study has no weights for it. To train them again: {format_retrain_command(self.study, record)}"

    def _describe_unreadable(self, cell_id: str | None) -> str:
        unreadable = [cell for cell in self.contents.unreadable if cell_id in (None, cell.id)]
        return f". {unreadable[0].id} is unreadable, as {unreadable[0].reason}" if unreadable else ""


def _get_field(record: Record, key: str) -> Any:
    return getattr(record, "id" if key == "cell" else key)


def _describe_version(version: DatasetVersion) -> dict[str, Any]:
    return {
        "digest": version.digest,
        "interactions": version.interactions,
        "trained_at": version.trained_at.isoformat(),
    }
