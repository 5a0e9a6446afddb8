"""What a table has yet to take from the tables that are its sources."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.redo import Redo
from metaflow_dagster.loading.ledger.history import History
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec


def takes_each_load(spec: TableSpec, catalog: Catalog) -> bool:
    """Whether it takes its source's new rows, and not all of them."""
    appended = spec.source_table is not None and catalog.table(spec.source_table).load == "append"
    return appended and not spec.needs_complete_deliveries


def replays(spec: TableSpec, catalog: Catalog) -> bool:
    """Whether each of the table's past deliveries can be had again."""
    if not (sources := [catalog.table(name) for name in catalog.sources(spec.name)]):
        return bool(spec.dataset and spec.dataset.holds_files) and spec.load != "consolidate"
    staged = all(source.load == "replace" and source.active and replays(source, catalog) for source in sources)
    return (staged and not spec.watermark) or takes_each_load(spec, catalog)


def pending_loads(source: str, upstream: History, own: History, redo: Redo) -> list[Delivery]:
    """From an `append` table: one delivery per load, which corrects what was taken from the loads that it corrects."""
    passed_over = (load for load in own.settled if load.outcome != "loaded")
    taken = {load.upstream.get(source) for load in (*redo.so_far(own), *passed_over)}
    new = [load for load in redo.so_far(upstream) if load.changed and load.id not in taken]
    mine = {load.upstream.get(source): load for load in own.standing} if new else {}
    return [
        Delivery(
            f"{source} ({_first_name(load)})",
            load.date,
            parameters=load.parameters,
            upstream={source: load.id},
            one_load=True,
            corrects=tuple(mine[earlier] for earlier in _with_corrected(load, upstream) if earlier in mine),
        )
        for load in sorted(new, key=lambda load: load.at)
    ]


def _first_name(load: Load) -> str:
    """The name that the delivery had where it came in, however many tables have passed it on."""
    passed_on = any(load.delivery.startswith(f"{name} (") for name in load.upstream)
    return load.delivery.partition(" (")[2][:-1] if passed_on else load.delivery


def _with_corrected(load: Load, history: History) -> list[int]:
    ids = [load.id]
    for earlier in ids:
        ids += history.by_id[earlier].corrects
    return ids


def content(sources: Mapping[str, History], own: History, redo: Redo) -> Delivery | None:
    """The sources' whole content as a delivery, be it new to the table or not. None until each has had a load."""
    loads = {name: redo.so_far(history) for name, history in sources.items()}
    versions = {name: version(each) for name, each in loads.items()}
    if not all(versions.values()):
        return None
    if date := max(filter(None, map(latest_date, loads.values())), default=None):
        name = f"{', '.join(sources)} of {date:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
        return Delivery(name, date, upstream=versions, corrects=tuple(x for x in own.standing if x.date == date))
    origins = _origins(versions, sources)
    redone = tuple(load for load in redo.left(own) if _origins(load.upstream, sources) == origins)
    return Delivery(", ".join(sources), upstream=versions, corrects=redone)


def _origins(versions: Mapping[str, int], sources: Mapping[str, History]) -> dict[str, int]:
    """An undated delivery is known in a reload by the loads that first brought its content."""
    return {name: sources[name].origin(load_id) for name, load_id in versions.items() if name in sources}


def has_had(own: History, versions: Mapping[str, int], redo: Redo) -> bool:
    """The last load counts as well as the last skip, since undoing a source brings its earlier version back."""
    latest = [load for load in (*own.settled[-1:], own.last) if load and load.id not in redo.loads]
    return any(all(load.upstream.get(name, 0) == wanted for name, wanted in versions.items()) for load in latest)


def version(loads: Sequence[Load]) -> int:
    """The last of these loads that changed their table; 0 if there is none."""
    return next((load.id for load in reversed(loads) if load.changed), 0)


def last_correction(loads: Sequence[Load]) -> int:
    """The last of a parent's loads that moved references in other tables; 0 if there is none."""
    return next((load.id for load in reversed(loads) if load.counts.corrected), 0)


def latest_date(loads: Sequence[Load]) -> datetime | None:
    return max((load.at for load in loads if load.dated), default=None)
