"""Builds the metadata of a materialization, and tells whether the one that Dagster has is out of date.

The metadata has counts to plot, the columns, and a sample of the changed rows as a Markdown table.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import dagster as dg

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.home import markdown
from metaflow_dagster.home.overview import Overview
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Counts, Load, drift_of
from metaflow_dagster.loading.results import LoadResult
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration.asset_specs import column_schema
from metaflow_dagster.tables.layout import StoredLayout

Metadata = dict[str, Any]
Shown = Mapping[str, dg.MetadataValue[Any]]  # the metadata of a materialization that Dagster already has

_ROWS, _COLUMNS, _LOAD_ID, _LOADED_AT = "dagster/row_count", "dagster/column_schema", "load id", "loaded at"
_SAMPLE, _MASKED, _LAST_CHANGE = "changed rows", "sensitive columns", "last change id"

_MOST_COLUMNS = 30

Row = Mapping[str, object]


def load_metadata(table: Overview, load: Load, result: LoadResult | None) -> Metadata:
    """Describes one delivery's load. Only the run that made the load has its `result`."""
    sample = result and result.examples and load.layout and _changed_rows_table(result, StoredLayout(**load.layout))
    notes = [*map(str, drift_of(load.drift)), *(result.notes if result else ())]
    metadata = {
        _ROWS: load.rows,
        "delivery": load.delivery,
        _SAMPLE: dg.MetadataValue.md(sample) if sample else None,
        _MASKED: _sensitive_columns(table),
        **labelled_counts(table.spec, load.counts),
        "notes": "; ".join(notes) or None,
        **_identity(load),
    }
    return _without_none(metadata)


def no_load_metadata(table: Overview) -> Metadata:
    """Describes a table that has only inferred members, or whose every load was undone."""
    return {"delivery": "None is loaded.", **_identity(table.history.records[-1])}


def table_metadata(table: Overview) -> Metadata:
    """Describes the table as it is now."""
    metadata = {
        _ROWS: table.history.rows,
        _COLUMNS: _columns(table),
        "current members": table.current_members(),
        "rows in all versions": table.history.rows if table.spec.versioned else None,
        _MASKED: _sensitive_columns(table),
        _LAST_CHANGE: str(table.last_change),
    }
    return _without_none(metadata)


def without_unmasked_sample(shown: Shown, table: Overview) -> Metadata:
    """Copies an earlier materialization's metadata, less its sample if a column has become sensitive since."""
    hidden = (_SAMPLE, _MASKED) if has_newly_sensitive_column(shown, table) else ()
    return {label: value for label, value in shown.items() if label not in hidden}


def labelled_counts(table: TableSpec, counts: Counts) -> dict[str, int]:
    """Gives the counts that can apply to this table, each under words that say what was counted."""
    unit, ignored = ("members", "rows unchanged") if table.load == "merge" else ("rows", "rows ignored")
    labels = {
        "rows read": counts.read,
        f"{unit} inserted": counts.inserted,
        f"{unit} updated": counts.updated if table.load == "merge" else None,
        f"{unit} deleted": counts.deleted,
        f"{ignored} or filtered out" if table.where else ignored: counts.ignored,
        "rows rejected": counts.rejected,
        "members inferred in parents": counts.inferred if table.references else None,
        "references moved to another version": counts.corrected if table.versioned else None,
    }
    return _without_none(labels)


def files_metadata(files: Sequence[SourceFile]) -> Metadata:
    """Describes a source's files."""
    latest = max(reversed(files), key=lambda file: (file.date or datetime.min, file.modified), default=None)
    metadata = {
        "files": dg.MetadataValue.int(len(files)),
        "bytes": dg.MetadataValue.int(sum(file.size for file in files)),
        "latest file": latest and dg.MetadataValue.text(latest.path),
        "last changed at": latest and dg.MetadataValue.timestamp(float(max(file.modified for file in files))),
    }
    return _without_none(metadata)


def database_metadata(history: History, shown: Shown) -> Metadata:
    """Says when a database source was last read, if that is later than Dagster shows. Other tables may read it too."""
    if not (last := history.last):
        return {}
    read_at = _timestamp(last.loaded_at)
    return {"last read at": read_at} if read_at.value > (_value(shown, "last read at") or 0) else {}


def load_id(shown: Shown) -> int:
    """Gives the id of the load that a materialization reports, or 0 if it was not made here."""
    text = str(_value(shown, _LOAD_ID))
    return int(text) if text.isdecimal() else 0


def is_of_another_ledger(shown: Shown, table: Overview) -> bool:
    """Whether a materialization reports a load that this ledger does not have.

    A new ledger counts its loads from 1 again, so the time is compared too.
    """
    load = table.history.by_id.get(load_id(shown))
    return bool(load_id(shown)) and (load is None or shown.get(_LOADED_AT) != _timestamp(load.loaded_at))


def is_current(shown: Shown, table: Overview) -> bool:
    """Whether a materialization shows the table as it is now."""
    then = _value(shown, _ROWS), _value(shown, _COLUMNS), _value(shown, _LAST_CHANGE)
    now = table.history.rows, _columns(table), str(table.last_change)
    return then == now and not has_newly_sensitive_column(shown, table)


def has_newly_sensitive_column(shown: Shown, table: Overview) -> bool:
    """Whether a column has become sensitive since the materialization."""
    masked = f" | {_value(shown, _MASKED) or ''} | "
    return any(f" | {column} | " not in masked for column in table.sensitive_columns)


def _sensitive_columns(table: Overview) -> str | None:
    return " | ".join(sorted(table.sensitive_columns)) or None


def _columns(table: Overview) -> dg.TableSchema | None:
    return column_schema(table.spec, table.columns.items(), table.loader.catalog) if table.columns else None


def _identity(load: Load) -> Metadata:
    """Gives the load's time and id. The id is text, or the UI would plot it."""
    return {_LOADED_AT: _timestamp(load.loaded_at), _LOAD_ID: str(load.id)}


def _timestamp(time: datetime) -> dg.TimestampMetadataValue:
    return dg.MetadataValue.timestamp(time.replace(tzinfo=UTC))


def _value(shown: Shown, label: str) -> Any:
    return shown[label].value if label in shown else None


def _without_none(metadata: Mapping[str, Any]) -> Metadata:
    return {label: value for label, value in metadata.items() if value is not None}


class _Change(NamedTuple):
    name: str
    before: Row
    after: Row


def _changed_rows_table(load: LoadResult, layout: StoredLayout) -> str:
    """Writes the load's sample of changed rows as a Markdown table, with each changed value marked."""
    changes = _changes(load, layout)
    columns = list(dict.fromkeys(name for change in changes for name in change.after or change.before))[:_MOST_COLUMNS]
    rows = [[change.name, *(_cell(change, column) for column in columns)] for change in changes]
    heading = "A sample, with up to three rows for each kind of change. The counts cover the whole load."
    return f"{heading}\n\n{markdown.table(['Change', *map(markdown.cell, columns)], rows)}"


def _changes(load: LoadResult, layout: StoredLayout) -> list[_Change]:
    """Names the change of each sampled row.

    In a table with history, a new row may be a new version whose previous one is not in the sample.
    """
    changes = [_classify(example.before or {}, example.after or {}, layout.audit) for example in load.examples]
    if not layout.versioned:
        return changes
    changes = list(_with_versions_paired(changes, layout.key))
    if load.counts.updated <= sum(change.name in ("new version", "updated", "restored") for change in changes):
        return changes
    unsure = "inserted or new version" if load.counts.inserted else "new version"
    return [change._replace(name=unsure) if change.name == "inserted" else change for change in changes]


def _with_versions_paired(changes: Sequence[_Change], key: Sequence[str]) -> Iterator[_Change]:
    """Shows a version that was closed and the one that follows it as one change."""
    closed = {_member(key, change.after): change for change in changes if change.name == "version closed"}
    inserted = {_member(key, change.after) for change in changes if not change.before}
    for change in changes:
        member = _member(key, change.after)
        if not change.before and member in closed:
            yield _Change("new version", closed[member].before, change.after)
        elif not (change.name == "version closed" and member in inserted):
            yield change


def _classify(before: Row, after: Row, audit: Mapping[str, str]) -> _Change:
    deleted, end = audit.get("is_deleted", ""), audit.get("valid_to", "")
    if not after or (after.get(deleted) and not before.get(deleted)):
        return _Change("deleted", before, after)
    if not before:
        return _Change("inserted", before, after)
    if before.get(deleted) and not after.get(deleted):
        return _Change("restored", before, after)
    return _Change("version closed" if after.get(end) and not before.get(end) else "updated", before, after)


def _member(key: Sequence[str], row: Row) -> object:
    """Gives the row's business key. Masked keys all look alike, so such a row is matched with no other."""
    values = tuple(value for name, value in row.items() if value_field(name) in key)
    return id(row) if MASK in values else values


def _cell(change: _Change, column: str) -> str:
    values = list(dict.fromkeys(markdown.cell(row[column]) for row in (change.before, change.after) if column in row))
    return f"~~{values[0]}~~ → **{values[1]}**" if len(values) == 2 else "".join(values)
