"""What a table is. `Definitions` builds that one value from the seeds and the ledger, and the ledger stores it."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from datetime import timedelta
from typing import Any

from metaflow_dagster.frames.names import value_field
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.column_types import parse_type
from metaflow_dagster.metadata.dataset_rows import has_valid_connection
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.placeholders import placeholder_names
from metaflow_dagster.metadata.specs import Alternatives, ColumnSpec, DatasetSpec, Selector, TableSpec
from metaflow_dagster.tables.layout import FILE, StoredLayout, layout_of

Json = Mapping[str, Any]

# These fields of the specs are stored in a part of their own, or not at all. Every other is stored under its name.
STORED_APART: dict[type, frozenset[str]] = {
    TableSpec: frozenset(
        {"name", "place", "renamed_from", "case_collisions", "columns", "rules", "publish"}
        | {"dataset", "source_table", "later_sources", "source_name", "parameters", "target", "target_parameters"}
    ),
    DatasetSpec: frozenset({"place", "connection", "path", "query"}),
    ColumnSpec: frozenset({"place", "renamed_from", "references"}),
}
_READS_A_KEY = ("type", "formats", "normalize")  # what a parent's key column lends to every reference to it
_OF_ITS_VALUE = ("expression", "formats", "normalize", "optional", "sensitive")  # see `stored_column`


@dataclass(frozen=True)
class TableDefinition:
    """A table as the seeds describe it today, or as it was at one of the ledger's records.

    `settings` are plain JSON, without defaults and without secrets:

        table     the row of tables.csv
        source    where the rows come from; for staged files, also the files behind the staging
        reading   how that dataset is read
        target    the file target, if there is one
        columns   by field. A reference has its parent, and the source of each part of the parent's key.
        rules     the `*` rows
        later     only with several sources: by name, each later one's `source`, `reading` and key `columns`

    They are None for a load of format 1 that was made under other seeds than today's.
    """

    name: str
    settings: Json | None
    layout: StoredLayout  # its columns, keys and audit names, with those that deliveries or earlier seeds brought

    @property
    def versioned(self) -> bool:
        """Whether it keeps versions. It goes on doing so when its last type 2 column leaves the seeds."""
        return self.layout.versioned

    def with_fields_renamed(self, rename: Callable[[str], str]) -> "TableDefinition":
        layout = self.layout.renamed({field: rename(field) for field in self.layout.types})
        if self.settings is None:
            return replace(self, layout=layout)
        return TableDefinition(self.name, _with_fields_renamed(self.settings, rename), layout)


def _with_fields_renamed(settings: Json, rename: Callable[[str], str]) -> Json:
    columns = {rename(field): _as_of_renamed(column, rename) for field, column in settings["columns"].items()}
    later = {name: _with_fields_renamed(each, rename) for name, each in settings.get("later", {}).items()}
    return {**settings, "columns": columns} | ({"later": later} if later else {})


def _as_of_renamed(column: Json, rename: Callable[[str], str]) -> Json:
    return {**column, "as_of": rename(column["as_of"])} if "as_of" in column else column


class Definitions:
    """Resolves the tables of a catalog against the ledger. It opens no table, and writes nothing."""

    def __init__(self, catalog: Catalog, history: Callable[[str], History]) -> None:
        self.catalog, self._history = catalog, history

    def former_name(self, table: str) -> str | None:
        """Gives the name under which the ledger still has a table that the seeds have renamed."""
        former = self.catalog.table(table).renamed_from
        return former if former and self._history(former).records else None

    def history(self, table: str) -> History:
        """Gives the table's records, from under its former name if its renaming has yet to be made."""
        own = self._history(table)
        return own if own.records or not (former := self.former_name(table)) else self._history(former)

    def of(self, table: str) -> TableDefinition:
        """Gives the table as it will be once today's seeds have been applied to it."""
        spec = self.catalog.table(table)
        return TableDefinition(spec.name, self._settings(spec), self._layout(spec))

    def stored(self, table: str, record: Load | None = None) -> TableDefinition | None:
        """Gives the table as it was at this record, or at its last, under today's names. None if it was not there."""
        spec, history = self.catalog.table(table), self.history(table)
        record = record or next(reversed(history.records), None)
        if not (record and record.layout):
            return None
        layout = self._stored_layout(record, history)
        settings = record.definition or self._format_1_settings(spec, record, history, layout)
        if renamed := {former: name for name in self._neighbours(spec) if (former := self.former_name(name))}:
            settings = settings and with_tables_renamed(settings, renamed)
            layout = layout.with_parents_renamed(renamed)
        return TableDefinition(spec.name, settings, layout).with_fields_renamed(
            history.renamer(record.id, self.renamed_columns(table))
        )

    def stored_layout(self, table: str) -> StoredLayout | None:
        """Gives the table's layout in the warehouse as it is, or None if it was never loaded into the warehouse."""
        history = self.history(table)
        stored = history.layout and history.layout["load"] != FILE
        return self._stored_layout(history.records[-1], history) if stored else None

    def renamed_columns(self, table: str) -> dict[str, str]:
        """Gives the renamings that the seeds ask for and that have not been made, from field to field."""
        stored = (self.history(table).layout or {}).get("types", {})
        asked = ((c.renamed_from, c.name) for c in self.catalog.table(table).columns if c.renamed_from)
        pairs = ((value_field(former), value_field(name)) for former, name in asked)
        return {former: field for former, field in pairs if former in stored and field not in stored}

    def is_versioned(self, table: str) -> bool:
        audit = (self.history(table).layout or {}).get("audit", ())
        return self.catalog.table(table).versioned or "valid_from" in audit

    def has_version_keys(self, table: str) -> bool:
        """Whether a reference to the table holds the key of one version, and so must choose between them."""
        spec = self.catalog.table(table)
        return spec.surrogate_key is not None and not spec.has_hash_key and self.is_versioned(table)

    def business_key_references(self, spec: TableSpec) -> list[str]:
        """Lists the references that hold their parent's business key, since it has no surrogate key."""
        keyless = (c for c in spec.references if not self.catalog.table(c.references or "").surrogate_key)
        return [value_field(column.name) for column in keyless]

    def audit_columns(self, spec: TableSpec, has: Collection[str]) -> dict[str, str]:
        """Names the audit columns by role, for a table that `has` these roles or is about to get them.

        Unless the settings say otherwise, only a table that had a row hash has one, also when it is built anew.
        """
        settings, records = self.catalog.settings, self.history(spec.name).records
        last = next((load.layout for load in reversed(records) if load.layout), None)
        had_hash = "row_hash" in has or bool(last and "row_hash" in last["audit"])
        wanted = {
            "row_hash": had_hash if settings.row_hash is None else settings.row_hash,
            "fingerprint": "fingerprint" in has and spec.load == "merge" and not spec.target,
        }
        return {role: name for role, name in settings.audit_columns.items() if wanted.get(role, True)}

    def _neighbours(self, spec: TableSpec) -> list[str]:
        return [*self.catalog.parents(spec.name), *self.catalog.sources(spec.name)]

    def _layout(self, spec: TableSpec) -> StoredLayout:
        """Gives the stored layout with today's columns applied to it."""
        stored = self.stored_layout(spec.name)
        old = None if spec.target else stored and stored.renamed(self.renamed_columns(spec.name))
        known = old.types if old else {}
        columns = [
            c if c.type else replace(c, type=parse_type(known.get(value_field(c.name), "text"))) for c in spec.columns
        ]
        audit = self.audit_columns(spec, old.audit if old else ())
        return layout_of(spec, columns, audit, old, self.business_key_references(spec))

    def _stored_layout(self, record: Load, history: History) -> StoredLayout:
        layout = StoredLayout(**(record.layout or {}))
        if layout.business_key_references is not None:
            return layout
        # Format 1 did not record what a reference holds. It was what the parent had at the table's first load.
        first = history.records[0].id
        keyless = [field for field, parent in layout.references.items() if not self._had_surrogate(parent, first)]
        return replace(layout, business_key_references=sorted(keyless))

    def _had_surrogate(self, table: str, load_id: int) -> bool:
        layouts = [(load.id, load.layout) for load in self._history(table).records if load.layout]
        then = [layout for number, layout in layouts if number <= load_id] or [layout for _, layout in layouts[:1]]
        return not then or then[-1]["surrogate"] is not None

    def _settings(self, spec: TableSpec) -> Json:
        """Builds `TableDefinition.settings` from today's seeds."""
        first, *others = spec.by_source
        later = {
            own.source_name: self._input(own)
            | {"columns": {value_field(c.name): self._column(c) for c in own.business_key}}
            for own in others
        }
        return {
            "table": _own_settings(spec),
            **self._input(first),
            **({"later": later} if later else {}),
            "target": _place(spec.target, spec.target_parameters) | _own_settings(spec.target) if spec.target else {},
            "columns": {value_field(c.name): {**self._column(c), **self._hash_of(spec, c)} for c in spec.columns},
            "rules": [_own_settings(rule) for rule in spec.rules],
        }

    def _input(self, spec: TableSpec) -> dict[str, Json]:
        """Gives the `source` and the `reading` of one of a table's sources."""
        staging = self._staging(spec)
        dataset = (staging[-1] if staging else spec).dataset
        return {"source": self._source(spec, staging), "reading": _own_settings(dataset) if dataset else {}}

    def _staging(self, spec: TableSpec) -> list[TableSpec]:
        """Lists the tables that pass files on to this one, nearest first, if each passes them one by one."""
        chain = [spec]
        while chain[-1].source_table:
            upstream = self.catalog.table(chain[-1].source_table)
            if not (
                upstream.load == "replace" or (upstream.load == "append" and not chain[-1].needs_complete_deliveries)
            ):
                return []
            chain.append(upstream)
        return chain[1:] if chain[-1].dataset and chain[-1].dataset.holds_files else []

    def _source(self, spec: TableSpec, staging: list[TableSpec]) -> Json:
        root = staging[-1] if staging else spec
        source: dict[str, Any] = _place(root.dataset, root.parameters) if root.dataset else {"kind": "table"}
        if tables := self.catalog.with_one_source(spec).sources(spec.name):
            source["tables"] = sorted(name.casefold() for name in tables)
        if not all(each.is_plain_copy for each in staging):
            source["mapped_on_the_way"] = True
        return source

    def _column(self, column: ColumnSpec) -> Json:
        settings = _own_settings(column)
        if not column.references:
            return settings
        if (as_of := settings.pop("as_of", None)) and self.has_version_keys(column.references):
            settings["as_of"] = as_of if as_of == "current" else value_field(as_of)
        sources = settings.get("source") or [None]
        parts = self._key_parts(column.references)
        settings["parts"] = {name: {**part, "source": src} for (name, part), src in zip(parts, sources, strict=False)}
        return {**settings, "references": column.references.casefold()}

    def _hash_of(self, spec: TableSpec, column: ColumnSpec) -> Json:
        """For a hash key or a reference to one, says which parts go into the hash, in their order."""
        table = spec.name if column.hashed else column.references
        hashed = table and self.catalog.table(table).has_hash_key
        return {"hash_of": [name for name, _ in self._key_parts(table)]} if table and hashed else {}

    def _key_parts(self, table: str) -> Iterator[tuple[str, Json]]:
        """Gives the parts of a parent's key in today's order, each under the first name that it ever had."""
        history, types = self.history(table), (self.history(table).layout or {}).get("types", {})
        not_yet_renamed = {field: former for former, field in self.renamed_columns(table).items()}
        for column in self.catalog.table(table).business_key:
            field = not_yet_renamed.get(value_field(column.name), value_field(column.name))
            name = history.first_name(field)
            if column.references:
                yield from ((name + inner, part) for inner, part in self._key_parts(column.references))
            else:
                part = {key: value for key, value in _own_settings(column).items() if key in _READS_A_KEY}
                yield name, part | ({"stored_type": types[field]} if "type" not in part and field in types else {})

    def _format_1_settings(self, spec: TableSpec, record: Load, history: History, layout: StoredLayout) -> Json | None:
        """Works out the settings of a record of format 1, which kept only a fingerprint of some of them.

        If that is the fingerprint of the first stored definition, or of today's seeds, then those were its settings,
        with the types that its layout has.
        """
        last = record if record.mapping else history.last
        first = next((load for load in history.records if load.definition), None)
        if first and first.definition and last and first.mapping == last.mapping:
            settings, rename = first.definition, history.renamer(record.id, {}, until=first.id)
        elif not last or last.mapping == self.format_1_fingerprint(spec):
            settings, rename = self._settings(spec), history.renamer(record.id, self.renamed_columns(spec.name))
        else:
            return None
        then = {rename(field): field for field in layout.types}
        columns = {
            then.get(field, field): {**column, "type": layout.types[then[field]]}
            if "type" in column and field in then
            else column
            for field, column in settings["columns"].items()
        }
        inferred = [kind for field, kind in layout.types.items() if field not in columns]
        rounded = any(kind.startswith(("decimal", "double", "timestamp")) for kind in inferred)
        table = {name: value for name, value in settings["table"].items() if not (rounded and name == "keeps_text")}
        return {**settings, "table": table, "columns": columns}

    def format_1_fingerprint(self, spec: TableSpec) -> str:
        """Gives the fingerprint that format 1 would have stored of these seeds."""
        columns = []
        for column in (*spec.columns, *spec.rules):
            parent = column.references and self.catalog.table(column.references)
            seen = column if parent and parent.versioned and parent.surrogate_key else replace(column, as_of=None)
            source = " + ".join("|".join(map(str, alternatives)) for alternatives in column.source)
            columns.append(f"{(column.renamed_from or column.name).casefold()} {source} {_listed(seen, _1_COLUMN)}")
        dataset = spec.dataset and replace(spec.dataset, skip_footer=spec.dataset.skip_footer or None)
        parts = [_listed(spec, _1_TABLE), _listed(dataset, _1_DATASET) if dataset else "", *sorted(columns)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


_1_TABLE = "where deletes_missing deletes_where changed_at source_table"
_1_COLUMN = "key scd expression formats references on_missing as_of"
_1_DATASET = "query delimiter quote encoding header skip_rows skip_footer sheet decimal null_values timezone"


def _listed(spec: TableSpec | ColumnSpec | DatasetSpec, names: str) -> str:
    values, defaults = vars(spec), _DEFAULTS[type(spec)]
    return ",".join(f"{name}={values[name]}" for name in names.split() if values[name] != defaults[name])


def with_tables_renamed(settings: Json, renamed: Mapping[str, str]) -> Json:
    """Gives the settings with these parents and source tables under their new names."""
    names = {former.casefold(): name.casefold() for former, name in renamed.items()}
    source = dict(settings["source"])
    if "tables" in source:
        source["tables"] = sorted(names.get(name, name) for name in source["tables"])
    columns = {
        field: {**column, **{n: names[column[n]] for n in ("references", "from_source") if column.get(n) in names}}
        for field, column in settings["columns"].items()
    }
    later = {names.get(n, n): with_tables_renamed(each, renamed) for n, each in settings.get("later", {}).items()}
    return {**settings, "source": source, "columns": columns} | ({"later": later} if later else {})


def _place(dataset: DatasetSpec, parameters: Mapping[str, str]) -> dict[str, Any]:
    """Says where a dataset is. A connection goes by its name, since its URL may hold a secret."""
    place: dict[str, Any] = {"connection": dataset.connection.name.casefold(), "path": dataset.path}
    if dataset.holds_files and has_valid_connection(dataset):
        pattern = PathPattern(dataset.path)
        used, place["kind"] = set(pattern.parameters), "files"
        place["path_gives"] = sorted(used - set(parameters)) + ["{date}"] * pattern.dated
    elif dataset.kind == "python":  # only running it would tell which parameters it takes
        used, place["kind"] = placeholder_names(dataset.path) | (set(parameters) - {"schema", "table"}), "python"
    else:
        used, place["kind"] = placeholder_names(dataset.query or dataset.path), dataset.kind
        place |= {"query": dataset.query} if dataset.query else {}
    values = {name: parameters[name] for name in sorted(used) if name in parameters}
    return place | {
        "parameters": values | {name: values[name].casefold() for name in {"schema", "table"} & set(values)}
    }


_DEFAULTS = {
    spec: {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(spec)}
    for spec in STORED_APART
}


def _own_settings(spec: TableSpec | ColumnSpec | DatasetSpec) -> dict[str, Any]:
    """Gives every field that is not at its default, so that one which a later release adds is stored as well."""
    apart, values = STORED_APART[type(spec)], vars(spec)
    changed = (name for name, default in _DEFAULTS[type(spec)].items() if name not in apart and values[name] != default)
    return {name: _json(values[name]) for name in changed}


def _json(value: object) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, tuple | list):
        return [_json(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _json(item) for name, item in value.items()}
    if is_dataclass(value) and type(value).__str__ is object.__str__:
        return {field.name: _json(getattr(value, field.name)) for field in fields(value) if field.compare}
    return f"{value.total_seconds():g}s" if isinstance(value, timedelta) else str(value)


def stored_column(name: str, settings: Json) -> ColumnSpec:
    """Reads a column back from a stored definition: a plain, untyped one that makes its value as that one did."""
    kept: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in settings.items() if key in _OF_ITS_VALUE
    }
    return ColumnSpec(name, source=tuple(map(stored_alternatives, settings.get("source") or ())), **kept)


def stored_alternatives(texts: Sequence[str]) -> Alternatives:
    return tuple(map(_selector, texts))


def _selector(text: str) -> Selector:
    if text[:1] == "#" and text[1:].isdecimal():
        return Selector("position", text[1:])
    is_pattern = len(text) > 2 and text[0] == text[-1] == "/"
    return Selector("pattern", text[1:-1]) if is_pattern else Selector("name", text)
