"""What a table has yet to take from the tables that are its sources."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.ledger.history import History
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.metadata.specs import TableSpec


def takes_each_load(spec: TableSpec, source: TableSpec) -> bool:
    return spec.source_table is not None and source.load == "append" and not spec.needs_complete_deliveries


def pending_loads(source: str, upstream: History, own: History, redo: Collection[int]) -> list[Delivery]:
    """From an `append` table: one delivery per load, which corrects what was taken from the loads that it corrects."""
    taken = {load.upstream.get(source) for load in own.settled if load.id not in redo}
    new = [load for load in upstream.standing if load.changed and load.id not in taken]
    mine: dict[int, Load] = {load.upstream.get(source, 0): load for load in own.standing} if new else {}
    return [
        Delivery(
            f"{source} ({load.delivery})",
            load.date,
            parameters=load.parameters,
            upstream={source: load.id},
            one_load=True,
            corrects=tuple(mine[earlier] for earlier in _lineage(load, upstream) if earlier in mine),
        )
        for load in sorted(new, key=lambda load: load.at)
    ]


def _lineage(load: Load, history: History) -> list[int]:
    ids = [load.id]
    for earlier in ids:
        ids += history.by_id[earlier].corrects
    return ids


def pending_content(
    upstream: Mapping[str, Sequence[Load]], histories: Mapping[str, History], own: History, redo: Collection[int]
) -> list[Delivery]:
    """One delivery of the sources' whole content, if any has changed. `upstream` are each one's loads so far."""
    versions = {name: _version(loads) for name, loads in upstream.items()}
    if not all(versions.values()) or has_had(own, versions, redo):
        return []
    date = max(filter(None, map(_date, upstream.values())), default=None)
    origins = {name: histories[name].origin(version) for name, version in versions.items()}

    def is_corrected(load: Load) -> bool:
        if date:
            return load.date == date
        return load.id in redo and origins == {
            n: histories[n].origin(i) for n, i in load.upstream.items() if n in origins
        }

    name = ", ".join(upstream) + (f" of {date:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00") if date else "")
    return [Delivery(name, date, upstream=versions, corrects=tuple(filter(is_corrected, own.standing)))]


def has_had(own: History, versions: Mapping[str, int], redo: Collection[int]) -> bool:
    """The last load counts as well as the last skip, since undoing a source brings its earlier version back."""
    latest = [load for load in (*own.settled[-1:], own.last) if load and load.id not in redo]
    return any(all(load.upstream.get(name) == version for name, version in versions.items()) for load in latest)


def _version(loads: Sequence[Load]) -> int:
    return next((load.id for load in reversed(loads) if load.changed), 0)


def _date(loads: Sequence[Load]) -> datetime | None:
    return max((load.at for load in loads if load.dated), default=None)
