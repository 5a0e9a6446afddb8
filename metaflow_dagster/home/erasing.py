"""Follows a member's sensitive values upstream, and has them blanked in each table on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from metaflow_dagster.conform.mapping import Mapping, bind
from metaflow_dagster.errors import UsageError
from metaflow_dagster.frames.names import RECORD, source_field, value_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.home.results import Erased
from metaflow_dagster.loading.deliveries.lineage import reach
from metaflow_dagster.loading.deliveries.readings import Spooled
from metaflow_dagster.loading.ledger.records import schema_texts
from metaflow_dagster.loading.ledger.schemas import noted_schemas
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.rebinding import rebind
from metaflow_dagster.loading.repairs.erase import Key, erase_in, erase_rejects
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec
from metaflow_dagster.metadata.type_names import parse_type


def erase(loader: Loader, spec: TableSpec, typed: Sequence[str]) -> Erased:
    if spec.target or not loader.ledger.history(spec.name).layout:
        raise UsageError(f"{spec.name} is not in the warehouse, so there is nothing in it to erase.")
    eraser = _Eraser(loader, typed)
    with loader.locked(reach([spec.name], loader.catalog.sources)), loader.ledger.transaction():
        columns = eraser.sensitive_columns(spec)
        eraser.erase(spec, eraser.member(spec), columns, [column.name for column in spec.business_key])
        if not any(eraser.rows.values()):
            eraser.notes.append("No stored row has this key. Any that comes later will be blanked.")
    loader.ledger.warehouse.purge()
    copies = reach([spec.name], loader.catalog.dependents)[1:]
    notes = [*eraser.notes, *(f"{name} is built from {spec.name}, and may hold copies." for name in copies)]
    return Erased(spec.name, tuple(columns), eraser.rows, tuple(dict.fromkeys(eraser.files)), tuple(notes))


@dataclass
class _Eraser:
    loader: Loader
    typed: Sequence[str]
    rows: dict[str, int] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def _work(self, spec: TableSpec) -> Work:
        return Work(self.loader.catalog, self.loader.ledger, spec.name)

    def _mappings(self, spec: TableSpec) -> list[Mapping]:
        """Today's mapping onto each set of columns that the table's source has had."""
        schemas = (schema_texts(noted.columns) for noted in noted_schemas(self.loader.ledger, spec))
        return [mapping for schema in schemas if (mapping := rebind(self.loader.catalog, spec, schema))]

    def sensitive_columns(self, spec: TableSpec) -> list[str]:
        columns = (*spec.columns, *(column for mapping in self._mappings(spec) for column in mapping.columns))
        names = list(dict.fromkeys(column.name for column in columns if column.sensitive and not column.key))
        if not names:
            raise UsageError(f"{spec.name} has no sensitive column outside its key. Mark them in columns.csv first.")
        return names

    def member(self, spec: TableSpec) -> Key:
        """The business key that was typed, converted as a delivery's would be."""
        work = self._work(spec)
        parts = work.key_parts(spec.name)
        if len(parts) != len(self.typed):
            wanted = ", ".join(part.name for part in parts) or "none is declared in columns.csv"
            raise UsageError(f"Give one value for each part of the business key of {spec.name}: {wanted}.")
        keys, lacking = work.members(spec.name).business_keys(self._converted(spec, parts))
        if lacking.any():
            raise UsageError(f"{spec.name} has no member {' '.join(self.typed)}: its key names a missing parent.")
        work.finish()
        return keys.cast(pl.String).row(0, named=True)

    def _converted(self, spec: TableSpec, parts: Sequence[ColumnSpec]) -> pl.DataFrame:
        columns = tuple(
            ColumnSpec(f"{part.name} {n}", part.type, source=((Selector("position", str(n)),),))
            for n, part in enumerate(parts, 1)
        )
        row = {
            source_field(n): pl.Series([value.strip() or None], dtype=pl.String) for n, value in enumerate(self.typed)
        }
        chunk, spool = pl.DataFrame({RECORD: [0], **row}), Spool()
        spool.append(chunk)
        reading = Spooled("the key", tuple(SourceColumn(column.name) for column in columns), spool)
        conformed = bind(TableSpec(spec.name, load="append", columns=columns), reading, {}, {}, ()).conform(chunk)
        if conformed.bad.height:
            raise UsageError(f"That is no key of {spec.name}: {conformed.bad['reason'][0]}")
        return conformed.rows.select(value_field(column.name) for column in columns)

    def erase(self, spec: TableSpec, key: Key, columns: Sequence[str], key_columns: Sequence[str]) -> None:
        mappings, work = self._mappings(spec), self._work(spec)
        sources = list(dict.fromkeys(name for m in mappings for column in columns for name in m.sources_of(column)))
        self._note_files(spec)
        if spec.target:
            erase_rejects(work, spec.name, self.typed, sources)
        else:
            table = work.table(spec.name)
            fields = [name for name in map(value_field, columns) if name in table.design.names and name not in key]
            self.rows[spec.name] = erase_in(work, table, key, fields, self.typed, sources)
        key_sources = [name for column in key_columns for name in mappings[-1].sources_of(column)] if mappings else []
        computed = any(column.expression for column in spec.columns if column.name in key_columns)
        for name in self.loader.catalog.sources(spec.name):
            self._upstream(self.loader.catalog.table(name), [] if computed else key_sources, sources)

    def _upstream(self, spec: TableSpec, key_columns: Sequence[str], columns: Sequence[str]) -> None:
        """A query's columns are followed by name."""
        layout = self.loader.ledger.history(spec.name).layout
        if not layout:
            return
        has_key = len(key_columns) == len(self.typed) and all(value_field(n) in layout["types"] for n in key_columns)
        if not (has_key and any(value_field(name) in layout["types"] for name in columns)):
            self.notes.append(f"The member could not be followed into {spec.name} by its columns' names. Check there.")
            for name in reach([spec.name], self.loader.catalog.sources):
                self._note_files(self.loader.catalog.table(name))
            return
        parts = [ColumnSpec(name, parse_type(layout["types"][value_field(name)])) for name in key_columns]
        values = self._converted(spec, parts).cast(pl.String).row(0)
        self.erase(spec, dict(zip(map(value_field, key_columns), values, strict=True)), columns, key_columns)

    def _note_files(self, spec: TableSpec) -> None:
        records, store = self.loader.ledger.history(spec.name).records, self.loader.sources.store
        hold = self.loader.ledger.hold(spec.name)
        read = [path for record in (*records, *filter(None, [hold])) for path in record.files]
        for dataset, paths in ((spec.dataset, read), (spec.target, [load.output for load in records if load.output])):
            if dataset and dataset.holds_files:
                self.files += [
                    store(dataset).place(path) for path in dict.fromkeys(paths) if store(dataset).exists(path)
                ]
        if spec.dataset and spec.dataset.connection.kind == "database":
            self.notes.append(f"The connection '{spec.dataset.connection.name}' may still hold the values.")
