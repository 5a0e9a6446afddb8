"""`mfd erase`: follows a member's sensitive values through the tables, and blanks them in each.

From the table that the user names, the values are followed upstream, and sideways into tables that read the same
dataset. From every table where they were found, they are then followed downstream. `repairs/erase.py` does the blanking
within one table.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from metaflow_dagster.conform.column_names import bare_name
from metaflow_dagster.conform.sensitivity import table_of
from metaflow_dagster.conform.sql_engine import SqlError
from metaflow_dagster.conform.sql_rewrite import column_names
from metaflow_dagster.errors import MetaflowError, Unavailable, UsageError, command
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.home.erased_members import (
    DownstreamKey,
    UpstreamKey,
    downstream_keys,
    files_with_values,
    has_member,
    parse_member,
)
from metaflow_dagster.home.results import Erased
from metaflow_dagster.ledger.copies import Copies
from metaflow_dagster.ledger.format import BLOBS, HOLDS, REJECTS, UNDO_DATA
from metaflow_dagster.ledger.ledger import noted_schemas
from metaflow_dagster.ledger.records import Erasure, schema_texts
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.publishing import former_copies, is_there, publish
from metaflow_dagster.loading.rebinding import rebind, sources_behind
from metaflow_dagster.metadata.column_types import parse_type
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.origins import ANY, Origin
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec
from metaflow_dagster.repairs.erase import clear_hold, erase_in
from metaflow_dagster.tables.erasures import Member, erasures_in_force
from metaflow_dagster.tables.journal import journal_name
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.tables.sensitivity import sensitivity
from metaflow_dagster.tables.transaction import LoadTransaction


def erase(loader: Loader, spec: TableSpec, typed: Sequence[str]) -> Erased:
    """Erases the member whose business key is `typed`, and reports whatever may still hold its values."""
    catalog, eraser = loader.catalog, _Eraser(loader)
    with loader.locked(related := sensitivity(catalog, loader.ledger).related(spec.name)):
        with loader.ledger.transaction():
            loader.rename_tables(related)
            columns = eraser.start(spec, typed)
            for name in eraser.rows:
                Copies(loader.ledger.warehouse).note_erased(name)
        if left_to_administrator := _purge(loader, list(eraser.rows)):
            eraser.notes.append(left_to_administrator)
            eraser.is_complete = False
        eraser.look_in_targets()
    eraser.purge_copies()
    reached = dict.fromkeys([*reach([spec.name], catalog.sources), *eraser.reached])
    files = [place for name in reached for place in eraser.files(catalog.table(name))]
    notes = tuple(dict.fromkeys(eraser.notes))
    return Erased(spec.name, tuple(columns), eraser.rows, tuple(dict.fromkeys(files)), notes, eraser.is_complete)


def _purge(loader: Loader, tables: list[str]) -> str | None:
    """Has the warehouse remove the erased bytes from its files. Returns its note, if any.

    Rows that were deleted long ago may still lie in the files of tables that this erasure did not change.
    """
    try:
        return loader.ledger.warehouse.purge([*tables, *map(journal_name, tables), BLOBS, UNDO_DATA, HOLDS, REJECTS])
    except Unavailable as error:
        error.add_note("The values are blank, but their old bytes may be in the warehouse's files. Erase again.")
        raise


class _Eraser:
    """One erasure in progress. It collects the row counts, the notes, and whether it was complete.

    A "field" here is a table's own column as frames name it, such as `.email`. A "name" is a column of its source.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self._catalog, self._ledger = loader, loader.catalog, loader.ledger
        self._sensitivity = sensitivity(self._catalog, self._ledger)
        self._done: list[tuple[TableSpec, Erasure]] = []
        self._keyless_targets: list[tuple[TableSpec, Erasure | None, int]] = []  # with the id of the erasure
        self.rows: dict[str, int] = {}
        self.notes: list[str] = []
        self.reached: list[str] = []  # the tables that had the values, blanked or not
        self.is_complete = True

    def start(self, spec: TableSpec, typed: Sequence[str]) -> list[str]:
        """Erases the member everywhere, and gives the columns that were blanked in its own table."""
        if spec.target or not self._ledger.history(spec.name).layout:
            raise UsageError(f"{spec.name} is not in the warehouse, so there is nothing in it to erase.")
        self._sensitivity, txn = (
            sensitivity(self._catalog, self._ledger),
            self._migrated_txn(spec),
        )  # now that the tables are locked
        names = txn.table(spec.name).schema.names
        key, member = parse_member(txn, spec, typed)
        txn.finish()
        sensitive = [field for field in self._fields(spec) if self._sensitivity.of_column(spec.name, field[1:])]
        self.notes += [f"'{names[field]}' is part of the key, so it stays." for field in sensitive if field in key]
        if not (blank := [field for field in sensitive if field not in key and field in names]):
            raise UsageError(f"{spec.name} has no sensitive column outside its key. Mark them in columns.csv first.")
        self._erase_with_sources(spec, Erasure(key, [member], blank, [tuple(typed)], []), [typed])
        for source, erasure in self._done:  # the list grows as the loop erases in more tables
            for name in self._sensitivity.takers(source.name):
                for own in self._catalog.table(name).by_source:
                    self._follow_down(own, source, erasure)
        if not any(self.rows.values()):
            self.notes.append("No stored row has this key. Any that comes later will be blanked.")
        return [names[field] for field in blank]

    def look_in_targets(self) -> None:
        """Marks the erasure incomplete if a file that a target wrote earlier still has the member."""
        keyed = ((spec, erasure, self._blank_since(spec, erasure)) for spec, erasure in self._done if spec.target)
        for spec, erasure, since in (*keyed, *self._keyless_targets):
            try:
                places = files_with_values(self._loader, spec, erasure, since)
            except MetaflowError as error:
                self.is_complete = False
                self.notes.append(f"The files of {spec.name} could not be searched, so erase again. {error}")
                continue
            if places:
                self.is_complete = False
                self.notes.append(
                    f"{spec.name} may have written the values to {', '.join(places)}. Run "
                    f"`{command('reload', spec.name)}` to write its files without them, and erase again. "
                    "Delete any file that is still named then."
                )

    def purge_copies(self) -> None:
        """Publishes the blanked tables again without their old files. A copy that is left makes it incomplete."""
        for name, failure in publish(self._loader, self.rows).items():
            self.is_complete &= name not in self.rows
            self.notes.append(
                f"The copy of {name} may still hold the values. {failure}" if name in self.rows else failure
            )
        for name in self.rows:
            for copy in former_copies(self._loader, self._catalog.table(name)):
                was = f"{name} was published to {copy.place}, which is not kept up to date and may hold the values."
                if is_there(self._loader, copy):
                    self.is_complete = False
                    self.notes.append(f"{was} Delete it or publish to it, and erase again.")
                else:
                    self.notes.append(f"{was} settings.toml no longer leads there, so see to it yourself.")

    def files(self, spec: TableSpec) -> Iterator[str]:
        """Lists all files of the table's sources and target, member or not. Other kinds of source get a note."""
        read = ((dataset, spec.parameters) for dataset in spec.datasets)
        for dataset, parameters in (*read, (spec.target, spec.target_parameters)):
            if dataset and dataset.connection.kind == "database":
                self.notes.append(f"The connection '{dataset.connection.name}' may still hold the values.")
            elif dataset and dataset.kind == "delta":
                self.notes.append(f"The Delta table of '{dataset.name}' may still hold the values.")
            elif dataset and dataset.kind == "python":
                self.notes.append(f"What {dataset.path} reads may still hold the values.")
            elif dataset and dataset.holds_files:
                try:
                    store = self._loader.connections.store(dataset)
                    yield from (store.place(file.path) for file in store.files(dataset, parameters))
                except MetaflowError as error:
                    self.notes.append(f"The files of '{dataset.name}' could not be listed. {error}")

    # One table

    def _migrated_txn(self, spec: TableSpec) -> LoadTransaction:
        """Starts a transaction for the table, after applying any pending change of the seeds to it."""
        spec = self._catalog.table(spec.name)  # with all its sources
        txn = self._loader.transaction_for(spec)
        if not spec.target:
            migrate_relatives(txn, spec)
            migrate(txn, spec)
        return txn

    def _fields(self, spec: TableSpec) -> list[str]:
        """Lists the table's stored fields, including those that have left the seeds, but not its surrogate key."""
        layout = self._ledger.history(spec.name).layout
        return [field for field in layout["types"] if field != layout["surrogate"]] if layout else []

    def _inputs(self, spec: TableSpec, fields: Iterable[str]) -> list[str]:
        """Lists the source columns from which these fields are made."""
        inputs = (self._sensitivity.inputs(own.source_label, field[1:]) for field in fields for own in spec.by_source)
        return list(dict.fromkeys(name for names in inputs for name in names))

    def _sensitive_fields_from(self, spec: TableSpec, inputs: Iterable[str]) -> list[str]:
        """Lists the table's sensitive fields that are made from a sensitive one of these source columns."""
        labels = [own.source_label for own in spec.by_source]
        wanted = {
            bare_name(name) for name in inputs if any(self._sensitivity.of_source_column(each, name) for each in labels)
        }
        fields = (
            field for field in self._fields(spec) if wanted.intersection(map(bare_name, self._inputs(spec, [field])))
        )
        return [field for field in fields if self._sensitivity.of_column(spec.name, field[1:])]

    def _without_keys(
        self, spec: TableSpec, fields: Iterable[str], key: list[str], members: Sequence[Member]
    ) -> list[str]:
        """Leaves out the fields that cannot be blanked: the member's `key`, and the table's own business key."""
        layout = self._ledger.history(spec.name).layout
        fields, keys = list(dict.fromkeys(fields)), {*key, *(layout["key"] if layout else ())}
        self.notes += [f"'{name[1:]}' identifies rows in {spec.name}, so it stays." for name in fields if name in key]
        in_business_key = [repr(field[1:]) for field in fields if field in keys and field not in key]
        if in_business_key and has_member(self._migrated_txn(spec), spec, key, members):
            self._report_unerased(
                spec,
                f"{spec.name} still holds {', '.join(in_business_key)}, as its business key. Key it by another "
                f"column, run `{command('rebuild', spec.name)}`, and erase again.",
            )
        return [field for field in fields if field not in keys]

    def _erase(self, spec: TableSpec, erasure: Erasure) -> Erasure | None:
        """Blanks the fields in one table. Returns the erasure as it is recorded, or None if that was done already."""
        if any(done.name == spec.name and _covers(earlier, erasure) for done, earlier in self._done):
            return None
        spec = self._catalog.table(spec.name)  # with all its sources
        names, source_columns = [field[1:] for field in erasure.blank], set(self._inputs(spec, erasure.blank))
        for noted in noted_schemas(self._ledger, spec):  # the source's columns may have had other names
            if not noted.held:
                schema, own = schema_texts(noted.columns), spec.for_source(noted.source)
                source_columns.update(sources_behind(rebind(self._catalog, own, schema), schema, names))
        erasure = replace(erasure, sources=sorted(source_columns))
        count = erase_in(self._migrated_txn(spec), spec, erasure)
        if not spec.target:
            self.rows[spec.name] = max(self.rows.get(spec.name, 0), count)
        self._done.append((spec, erasure))
        self.reached.append(spec.name)
        return erasure

    # Upstream and sideways

    def _erase_with_sources(self, spec: TableSpec, wanted: Erasure, values: Sequence[Member]) -> None:
        """Erases in a table, and then in its sources.

        `values` are the key as a source would give it: a reference has its parent's business key, not its surrogate
        key.
        """
        if erasure := self._erase(spec, wanted):
            for own in self._catalog.table(spec.name).by_source:
                self._erase_in_source(own, erasure, values)

    def _erase_in_source(self, spec: TableSpec, erasure: Erasure, values: Sequence[Member]) -> None:
        """Follows the erasure into one of the table's sources, and into the other tables that read it."""
        key = [self._sensitivity.column(spec.source_label, field[1:]) for field in erasure.key]
        lookup = UpstreamKey(
            [self._with_stored_type(spec, c) for c in key], erasure.members, values, self._inputs(spec, erasure.key)
        )
        self._follow_sources(spec, lookup, lookup.names, erasure.sources, erasure.spellings)

    def _follow_sources(
        self,
        spec: TableSpec,
        lookup: UpstreamKey,
        key: Sequence[str],
        sources: Iterable[str],
        spellings: Sequence[Member],
    ) -> None:
        """Erases in the tables that feed this one or read its dataset. `key` and `sources` are its source's columns."""
        inputs = [name for name in sources if self._sensitivity.of_source_column(spec.source_label, name)]
        result = self._sensitivity.source_of(spec.source_label)
        for (source, alias_path), origins in self._by_alias_path(o for name in inputs for o in result.origins(name)):
            others = [
                own for name in self._catalog.dependents(source.name) for own in self._catalog.table(name).by_source
            ]
            others = [other for other in others if spec.source_table and other.source_table == source.name]
            if [other for other in others if self._may_be_someone_else(spec, other, lookup, key)]:  # each is named
                self._report_unerased(source, f"{source.name} feeds both, so it keeps the values until then.")
                continue
            blank = [f for f in self._fields(source) if any(o.column in (ANY, f[1:]) for o in origins)]
            copies = (sorted(self._fields_of(result.equals(name), source, alias_path)) for name in key)
            self._follow_up(source, lookup, [found[0] for found in copies if found], blank, spellings)
        for other in map(self._catalog.source, self._catalog.shared_data.readers_of_source(spec.source_label)):
            if other.name in self.reached or not (fields := self._sensitive_fields_from(other, inputs)):
                continue
            copies_of_key = self._first_copies(other, key)
            if (
                _take_different_rows(spec, other)
                and lookup.members_in(self._migrated_txn(other), other, copies_of_key) is not None
            ):
                self._may_be_someone_else(spec, other, lookup, key)
            else:
                self._follow_up(other, lookup, copies_of_key, fields, spellings)

    def _follow_up(
        self, spec: TableSpec, lookup: UpstreamKey, key: list[str], fields: list[str], spellings: Sequence[Member]
    ) -> None:
        """Erases in a table whose `key` fields hold the source columns of the member's key."""
        if not fields:
            return
        fields = list(dict.fromkeys([*fields, *self._sensitive_fields_from(spec, self._inputs(spec, fields))]))
        members = lookup.members_in(self._migrated_txn(spec), spec, key)
        if members is None:
            self._report_unerased(
                spec,
                f"{spec.name} may still hold the values, but the member's key cannot be followed into it. Give it a "
                f"plain copy of {', '.join(map(repr, lookup.names))} that reaches the erased table unchanged, run "
                f"`{command('rebuild', spec.name)}`, and erase again.",
            )
        elif members and (blank := self._without_keys(spec, fields, key, members)):
            referring = any(value_field(column.name) in key for column in spec.references)
            erasure = Erasure(key, members, blank, list(dict.fromkeys([*spellings, *members])), [])
            self._erase_with_sources(spec, erasure, [] if referring else members)
        elif spec.name not in self.reached:  # nothing to blank here, but its own sources may have more rows
            self.reached.append(spec.name)
            clear_hold(self._ledger, spec.name)
            for own in spec.by_source:
                names = self._inputs(own, key)
                is_plain = self._first_copies(own, names) == key
                self._follow_sources(own, lookup, names if is_plain else [], self._inputs(own, fields), spellings)

    def _may_be_someone_else(
        self, spec: TableSpec, other: TableSpec, lookup: UpstreamKey, names: Sequence[str]
    ) -> bool:
        """Whether a table that takes other rows of the same source has this key, and has not had it erased.

        Buyer 7 need not be seller 7, and an erasure cannot be undone. So the operator is asked to decide.
        """
        if not (
            _take_different_rows(spec, other)
            and self._sensitive_fields_from(other, self._inputs(other, self._fields(other)))
        ):
            return False
        key = self._first_copies(other, names)
        if not (members := lookup.members_in(self._migrated_txn(other), other, key)):
            return False
        erasures = erasures_in_force(self._ledger.history(other.name), {}, {})
        erased = {tuple(member) for _, erasure in erasures for member in erasure.members}
        if erased.intersection(map(tuple, members)) or not has_member(self._migrated_txn(other), other, key, members):
            return False
        parts = [part or "" for part in members[0]]
        first = "" if other.business_key else "give it a business key and "
        self._report_unerased(
            other,
            f"{other.name} has this key too, in rows that its `where` picks, and they are not blanked. If they are the "
            f"same person's, {first}run `{command('erase', other.name, *parts)}`. If not, make the columns that "
            "`where` reads part of both tables' business keys, rebuild them, and erase again.",
        )
        return True

    def _report_unerased(self, spec: TableSpec, why: str) -> None:
        """Notes a table that may still hold the values, which makes the erasure incomplete."""
        self.is_complete = False
        self.notes.append(why)
        self.reached.append(spec.name)
        clear_hold(self._ledger, spec.name)

    # Downstream

    def _follow_down(self, spec: TableSpec, source: TableSpec, erasure: Erasure) -> None:
        """Erases what a table has made from the fields that were blanked in one of its sources."""
        result, inputs = self._sensitivity.source_of(spec.source_label), self._inputs(spec, self._fields(spec))
        blanked = {ANY, *(field[1:] for field in erasure.blank)}
        erased = (o for name in inputs for o in result.origins(name) if o.column in blanked)
        for (table, alias_path), origins in self._by_alias_path(erased):
            fields = self._sensitive_fields_from(spec, (name for name in inputs if result.origins(name) & origins))
            if table.name != source.name or not fields or self._came_from(spec, source, fields):
                continue
            copied = {name: self._fields_of(result.equals(name), source, alias_path) for name in inputs}
            if found := self._member_downstream(
                spec, downstream_keys(self._migrated_txn(source), source, erasure), copied
            ):
                spellings = list(dict.fromkeys([*erasure.spellings, *found.members]))
                if blank := self._without_keys(spec, fields, list(found.fields), found.members):
                    self._erase(spec, Erasure(found.fields, found.members, blank, spellings, []))
            else:
                self._report_keyless_tables(spec, source, fields, erasure)

    def _came_from(self, spec: TableSpec, source: TableSpec, fields: Collection[str]) -> bool:
        """Whether the member was followed from this table up to that source, and the fields are blank already."""
        order = [done.name for done, _ in self._done]
        earlier = self._done[: order.index(source.name)]
        return any(done.name == spec.name and set(fields) <= {*each.blank, *each.key} for done, each in earlier)

    def _member_downstream(
        self, spec: TableSpec, known: Iterable[DownstreamKey], copied: dict[str, set[str]]
    ) -> DownstreamKey | None:
        """Finds the member in a table. `copied` gives the source table's fields that each source column equals."""
        layout = self._ledger.history(spec.name).layout or {}
        for known_key in known:
            carriers = {name: field for name, fields in copied.items() for field in known_key.fields if field in fields}
            inputs = {field: self._inputs(spec, [field]) for field in self._fields(spec)}
            parts = {f: {carriers[n] for n in own} for f, own in inputs.items() if own and set(own) <= set(carriers)}
            plain = [field for field in parts if not self._sensitivity.column(spec.source_label, field[1:]).expression]
            for candidates in (layout["key"] if set(layout["key"]) <= set(parts) else [], plain):
                if key := _covering(candidates, parts, known_key.fields):
                    columns = [
                        self._with_stored_type(spec, self._sensitivity.column(spec.source_label, field[1:]))
                        for field in key
                    ]
                    return known_key.converted(self._migrated_txn(spec), columns, carriers)
        return None

    def _report_keyless_tables(
        self, spec: TableSpec, source: TableSpec, fields: Sequence[str], erasure: Erasure
    ) -> None:
        """Notes the tables that have the values but not the member's key. Only a rebuild takes the values out."""
        blank_since = self._blank_since(source, erasure)
        copies = [self._catalog.table(name) for name in reach([spec.name], self._sensitivity.takers)]
        copies = [each for each in copies if self._sensitive_fields_from(each, self._inputs(each, self._fields(each)))]
        self.rows |= {each.name: self.rows.get(each.name, 0) for each in copies if not each.target}  # to be purged
        self.reached += [each.name for each in copies]
        for each in copies:
            clear_hold(self._ledger, each.name)
        rebuilt = (each for each in copies if each.target and self._built_at(each) >= blank_since)
        self._keyless_targets += [(each, None, blank_since) for each in rebuilt]
        if stale := [each.name for each in copies if self._built_at(each) < blank_since]:
            self.is_complete = False
            self.notes.append(
                f"{spec.name} makes {', '.join(repr(field[1:]) for field in fields)} from {source.name}, but has no "
                f"column with the member's key. So it may still hold the values: run `{command('rebuild', *stale)}`, "
                "and erase again."
            )

    def _blank_since(self, spec: TableSpec, erasure: Erasure) -> int:
        """Gives the id of the first erasure that blanked all this in the table."""
        erasures = erasures_in_force(self._ledger.history(spec.name), {}, {})
        return min(load.id for load, earlier in erasures if _covers(earlier, erasure))

    def _built_at(self, spec: TableSpec) -> int:
        """Gives the id of the ledger record with which the table was last rebuilt, or else first loaded."""
        history = self._ledger.history(spec.name)
        return history.rebuilt_at or history.records[0].id

    # Lineage

    def _by_alias_path(self, origins: Iterable[Origin]) -> list[tuple[tuple[TableSpec, tuple[str, ...]], set[Origin]]]:
        """Groups origins by their table, and by the aliases through which the query reads it."""
        groups: dict[tuple[str, tuple[str, ...]], set[Origin]] = defaultdict(set)
        for origin in origins:
            if table := table_of(self._catalog, origin):
                groups[table, origin.alias_path].add(origin)
        return [
            ((self._catalog.table(table), alias_path), groups[table, alias_path])
            for table, alias_path in sorted(groups)
        ]

    def _fields_of(self, origins: Iterable[Origin], source: TableSpec, alias_path: tuple[str, ...]) -> set[str]:
        """Returns the fields of one source table that these origins stand for."""
        stored = {
            bare_name(field): field for field in (self._ledger.history(source.name).layout or {}).get("types", ())
        }
        own = (o.column for o in origins if o.alias_path == alias_path and table_of(self._catalog, o) == source.name)
        return {stored[bare_name(name)] for name in own if bare_name(name) in stored}

    def _copies(self, spec: TableSpec, name: str) -> list[str]:
        """Lists the table's fields that hold this source column unchanged."""
        columns = ((field, self._sensitivity.column(spec.source_label, field[1:])) for field in self._fields(spec))
        plain = (field for field, column in columns if not (column.expression or column.references))
        return [field for field in plain if list(map(bare_name, self._inputs(spec, [field]))) == [bare_name(name)]]

    def _first_copies(self, spec: TableSpec, names: Sequence[str]) -> list[str]:
        """Gives one field for each of these source columns that the table holds unchanged."""
        return [field for name in names for field in self._copies(spec, name)[:1]]

    def _with_stored_type(self, spec: TableSpec, column: ColumnSpec) -> ColumnSpec:
        """Returns the column with its stored type, and with its source columns given by name."""
        layout, field = self._ledger.history(spec.name).layout or {}, value_field(column.name)
        sources = tuple((Selector("name", name),) for name in self._inputs(spec, [field]))
        return replace(column, type=parse_type(layout["types"][field]), source=() if column.expression else sources)


def _take_different_rows(one: TableSpec, other: TableSpec) -> bool:
    """Whether two tables pick different rows by the same column, as `kind = 'buyer'` and `kind = 'seller'` do."""
    if not (one.where and other.where) or one.where == other.where:
        return False
    try:
        shared = set(map(bare_name, column_names(one.where))) & set(map(bare_name, column_names(other.where)))
    except SqlError:  # it is written in a source database's SQL
        return True
    keys = [{bare_name(column.name) for column in table.business_key} for table in (one, other)]
    return bool(shared - (keys[0] & keys[1]))


def _covers(earlier: Erasure, later: Erasure) -> bool:
    """Whether the earlier erasure has already blanked all the members and fields of the later one."""
    has_members = set(map(tuple, later.members)) <= set(map(tuple, earlier.members))
    return list(earlier.key) == list(later.key) and has_members and set(later.blank) <= set(earlier.blank)


def _covering(fields: Sequence[str], parts: Mapping[str, set[str]], key: Sequence[str]) -> list[str]:
    """Chooses fields that together have all the parts of a key. Gives none if they do not."""
    chosen, covered = [], set[str]()
    for field in fields:
        if not parts[field] <= covered:
            chosen.append(field)
            covered |= parts[field]
    return chosen if covered == set(key) else []
