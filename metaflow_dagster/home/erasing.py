"""Follows a member's sensitive values upstream, and has them blanked in each table on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from metaflow_dagster.conform.mapping import Mapping
from metaflow_dagster.errors import MetaflowError, Unavailable, UsageError
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.home.member_keys import Trail, typed_member
from metaflow_dagster.home.results import Erased
from metaflow_dagster.ledger.format import BLOBS, HOLDS, REJECTS
from metaflow_dagster.ledger.ledger import noted_schemas
from metaflow_dagster.ledger.records import Erasure, Texts, schema_texts
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.rebinding import rebind, sources_behind
from metaflow_dagster.metadata.relatives import reach
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.repairs.erase import clear_hold, erase_in
from metaflow_dagster.tables.erasures import Member
from metaflow_dagster.tables.journal import journal_name
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.tables.transaction import LoadTransaction


def erase(loader: Loader, spec: TableSpec, typed: Sequence[str]) -> Erased:
    upstream, eraser = reach([spec.name], loader.catalog.sources), _Eraser(loader, typed)
    with loader.locked(upstream):
        with loader.ledger.transaction():
            columns = eraser.start(spec)
        _purge(loader, list(eraser.rows))
    files = [place for name in upstream for place in eraser.files(loader.catalog.table(name))]
    copies = reach([spec.name], loader.catalog.dependents)[1:]
    notes = [*eraser.notes, *(f"{name} is built from {spec.name}, and may hold copies." for name in copies)]
    return Erased(spec.name, tuple(columns), eraser.rows, tuple(dict.fromkeys(files)), tuple(dict.fromkeys(notes)))


def _purge(loader: Loader, tables: list[str]) -> None:
    """Rows that were deleted long ago may still lie in the files of tables that this erasure did not change."""
    try:
        loader.ledger.warehouse.purge([*tables, *map(journal_name, tables), BLOBS, HOLDS, REJECTS])
    except Unavailable as error:
        error.add_note("The values are blank, but their old bytes may be in the warehouse's files. Erase again.")
        raise


@dataclass
class _Eraser:
    loader: Loader
    typed: Sequence[str]
    rows: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def start(self, spec: TableSpec) -> list[str]:
        """Gives the columns that were blanked."""
        if spec.target or not self.loader.ledger.history(spec.name).layout:
            raise UsageError(f"{spec.name} is not in the warehouse, so there is nothing in it to erase.")
        columns, txn = self._sensitive_columns(spec), self._txn(spec)
        key, member = typed_member(txn, spec, self.typed)
        txn.finish()
        self._erase(
            spec, Erasure(key, [member], list(map(value_field, columns)), [tuple(self.typed)], []), [self.typed]
        )
        if not any(self.rows.values()):
            self.notes.append("No stored row has this key. Any that comes later will be blanked.")
        return columns

    def _txn(self, spec: TableSpec) -> LoadTransaction:
        txn = self.loader.transaction_for(spec)
        if not spec.target:
            migrate_relatives(txn, spec)
            migrate(txn, spec)
        return txn

    def _mappings(self, spec: TableSpec) -> list[tuple[Mapping | None, Texts]]:
        """Today's mapping onto each set of columns that the table's source has had."""
        schemas = (schema_texts(noted.columns) for noted in noted_schemas(self.loader.ledger, spec) if not noted.held)
        return [(rebind(self.loader.catalog, spec, schema), schema) for schema in schemas]

    def _columns(self, spec: TableSpec) -> dict[str, ColumnSpec]:
        """By field, with those that `*` has brought."""
        brought = (column for mapping, _ in self._mappings(spec) if mapping for column in mapping.columns)
        return {value_field(column.name): column for column in (*brought, *spec.columns)}

    def _sensitive_columns(self, spec: TableSpec) -> list[str]:
        sensitive = [column for column in self._columns(spec).values() if column.sensitive]
        self.notes += [f"'{column.name}' is part of the key, so it stays." for column in sensitive if column.key]
        if not (names := [column.name for column in sensitive if not column.key]):
            raise UsageError(f"{spec.name} has no sensitive column outside its key. Mark them in columns.csv first.")
        return names

    def _erase(self, spec: TableSpec, erasure: Erasure, values: Sequence[Member]) -> None:
        """`values` are the key as a source would give it: with a reference's parts, and not its number."""
        columns, mappings = self._columns(spec), self._mappings(spec)
        names = [columns[name].name for name in erasure.blank if name in columns]
        suspects = sorted({name for mapping, schema in mappings for name in sources_behind(mapping, schema, names)})
        count = erase_in(self._txn(spec), spec, replace(erasure, sources=suspects))
        if not spec.target:
            self.rows[spec.name] = self.rows.get(spec.name, 0) + count
        fits, key = [mapping for mapping, _ in mappings if mapping], [columns[f] for f in erasure.key if f in columns]
        trail = Trail(key, erasure.members, values, _fields_behind(fits[-1:], [column.name for column in key]))
        for name in self.loader.catalog.sources(spec.name):
            self._follow(self.loader.catalog.table(name), trail, _fields_behind(fits, names), erasure.spellings)

    def _follow(self, spec: TableSpec, trail: Trail, fields: Sequence[str], spellings: Sequence[Member]) -> None:
        """Into a source table, whose columns are known by the names that its dependent has seen."""
        blank = self._blankable(spec, fields, trail.fields)
        if blank and (members := trail.members_in(self._txn(spec), spec)):
            referring = any(value_field(column.name) in trail.fields for column in spec.references)
            erasure = Erasure(trail.fields, members, blank, list(dict.fromkeys([*spellings, *members])), [])
            self._erase(spec, erasure, [] if referring else members)
        else:
            self.notes.append(f"The member could not be followed into {spec.name} by its columns' names. Check there.")
            clear_hold(self.loader.ledger, spec.name)

    def _blankable(self, spec: TableSpec, fields: Sequence[str], key: Sequence[str]) -> list[str]:
        layout = self.loader.ledger.history(spec.name).layout or {"types": {}, "key": []}
        staying = [name for name in fields if name in (*key, *layout["key"])]
        self.notes += [f"'{name[1:]}' identifies rows in {spec.name}, so it stays." for name in staying]
        return [name for name in fields if name in layout["types"] and name not in staying]

    def files(self, spec: TableSpec) -> Iterator[str]:
        """All that the table's source and target hold now, whether or not they name the member."""
        for dataset, parameters in ((spec.dataset, spec.parameters), (spec.target, spec.target_parameters)):
            if dataset and dataset.connection.kind == "database":
                self.notes.append(f"The connection '{dataset.connection.name}' may still hold the values.")
            elif dataset and dataset.holds_files:
                try:
                    store = self.loader.connections.store(dataset)
                    yield from (store.place(file.path) for file in store.files(dataset, parameters))
                except MetaflowError as error:
                    self.notes.append(f"The files of '{dataset.name}' could not be listed. {error}")


def _fields_behind(mappings: Sequence[Mapping], columns: Sequence[str]) -> list[str]:
    """The fields of a source table that feed these columns."""
    sources = (source for mapping in mappings for column in columns for source in mapping.sources_of(column))
    return list(dict.fromkeys(map(value_field, sources)))
