"""The metadata of a materialization: counts to plot, columns, and a sample of the rows that changed."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.home.overview import Overview
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Counts, Load, drift_of
from metaflow_dagster.loading.results import LoadResult
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration.asset_specs import column_schema
from metaflow_dagster.orchestration.reporting.changed_rows import changed_rows
from metaflow_dagster.tables.layout import StoredLayout

Metadata = dict[str, Any]
Shown = Mapping[str, dg.MetadataValue[Any]]

_ROWS, _COLUMNS, _LOAD_ID, _LOADED_AT = "dagster/row_count", "dagster/column_schema", "load id", "loaded at"
_SAMPLE, _MASKED, _LAST_CHANGE = "changed rows", "sensitive columns", "last change id"


def of_load(table: Overview, load: Load, result: LoadResult | None) -> Metadata:
    """One delivery's load. Only the run that made it has its `result`."""
    sample = result and result.examples and load.layout and changed_rows(result, StoredLayout(**load.layout))
    notes = [*map(str, drift_of(load.drift)), *(result.notes if result else ())]
    metadata = {
        _ROWS: load.rows,
        "delivery": load.delivery,
        _SAMPLE: dg.MetadataValue.md(sample) if sample else None,
        _MASKED: _sensitive_columns(table),
        **labelled(table.spec, load.counts),
        "notes": "; ".join(notes) or None,
        **_identity(load),
    }
    return _without_none(metadata)


def of_no_load(table: Overview) -> Metadata:
    """For a table that has only inferred members, or whose every load was undone."""
    return {"delivery": "None is loaded.", **_identity(table.history.records[-1])}


def of_table(table: Overview) -> Metadata:
    """The table as it is now."""
    metadata = {
        _ROWS: table.history.rows,
        _COLUMNS: _columns(table),
        "current members": table.current_members(),
        "rows in all versions": table.history.rows if table.spec.versioned else None,
        _MASKED: _sensitive_columns(table),
        _LAST_CHANGE: str(table.last_change),
    }
    return _without_none(metadata)


def still_fit_to_show(shown: Shown, table: Overview) -> Metadata:
    """An earlier materialization's metadata, without its sample if a column has become sensitive since."""
    hidden = (_SAMPLE, _MASKED) if predates_a_mark(shown, table) else ()
    return {label: value for label, value in shown.items() if label not in hidden}


def labelled(table: TableSpec, counts: Counts) -> dict[str, int]:
    """The counts that can apply to this table, each under words that say what was counted."""
    unit, ignored = ("members", "rows unchanged") if table.load == "merge" else ("rows", "rows passed over")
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


def of_files(files: Sequence[SourceFile]) -> Metadata:
    latest = max(reversed(files), key=lambda file: (file.date or datetime.min, file.modified), default=None)
    metadata = {
        "files": dg.MetadataValue.int(len(files)),
        "bytes": dg.MetadataValue.int(sum(file.size for file in files)),
        "latest file": latest and dg.MetadataValue.text(latest.path),
        "last changed at": latest and dg.MetadataValue.timestamp(float(max(file.modified for file in files))),
    }
    return _without_none(metadata)


def of_database(history: History, shown: Shown) -> Metadata:
    """Empty unless this table has read it since Dagster last heard. Other tables may read it too."""
    if not (last := history.last):
        return {}
    read_at = _timestamp(last.loaded_at)
    return {"last read at": read_at} if read_at.value > (_value(shown, "last read at") or 0) else {}


def load_id(shown: Shown) -> int:
    """The load that a materialization reports; 0 if it was not made here."""
    text = str(_value(shown, _LOAD_ID))
    return int(text) if text.isdecimal() else 0


def is_of_another_ledger(shown: Shown, table: Overview) -> bool:
    """A new ledger counts its loads from 1 again, so the time is compared too."""
    load = table.history.by_id.get(load_id(shown))
    return bool(load_id(shown)) and (load is None or shown.get(_LOADED_AT) != _timestamp(load.loaded_at))


def is_current(shown: Shown, table: Overview) -> bool:
    """Whether a materialization shows the table as it is now."""
    then = _value(shown, _ROWS), _value(shown, _COLUMNS), _value(shown, _LAST_CHANGE)
    now = table.history.rows, _columns(table), str(table.last_change)
    return then == now and not predates_a_mark(shown, table)


def predates_a_mark(shown: Shown, table: Overview) -> bool:
    """Whether a column has become sensitive since the materialization."""
    masked = f" | {_value(shown, _MASKED) or ''} | "
    return any(f" | {column} | " not in masked for column in table.sensitive_columns)


def _sensitive_columns(table: Overview) -> str | None:
    return " | ".join(sorted(table.sensitive_columns)) or None


def _columns(table: Overview) -> dg.TableSchema | None:
    return column_schema(table.spec, table.columns.items(), table.loader.catalog) if table.columns else None


def _identity(load: Load) -> Metadata:
    """The id is text, or the UI would plot it."""
    return {_LOADED_AT: _timestamp(load.loaded_at), _LOAD_ID: str(load.id)}


def _timestamp(time: datetime) -> dg.TimestampMetadataValue:
    return dg.MetadataValue.timestamp(time.replace(tzinfo=UTC))


def _value(shown: Shown, label: str) -> Any:
    return shown[label].value if label in shown else None


def _without_none(metadata: Mapping[str, Any]) -> Metadata:
    return {label: value for label, value in metadata.items() if value is not None}
