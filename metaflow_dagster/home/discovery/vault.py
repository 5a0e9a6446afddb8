"""Drafts a Data Vault from a database's keys: hubs, links, satellites, and views that read them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home.discovery.draft import Row
from metaflow_dagster.home.discovery.modelling import Model, quoted, select, text_literal
from metaflow_dagster.home.discovery.staged import Relationship, StagedColumn, StagedTable, ancestors

_LOAD_DATE, _RECORD_SOURCE, _IS_DELETED = "load_date", "record_source", "is_deleted"
_FIRST_SEEN = [
    {"column": _LOAD_DATE, "type": "timestamp", "scd": "0"},
    {"column": _RECORD_SOURCE, "type": "text", "scd": "0"},
]


@dataclass(frozen=True)
class _HubOrLink:
    """A hub or a link, and the name of its hash key."""

    table: str
    hash_key: str


def draft_vault(model: Model, tables: Sequence[StagedTable]) -> None:
    """Drafts the vault of all the tables that have a primary key."""
    keyed = [table for table in tables if table.key]
    if not keyed:
        raise UsageError("No table of the source has a primary key, so there is no hub. Use `mfd discover` alone.")
    model.used.update(keyed)
    _Vault(model, keyed).draft()


def _supertype(table: StagedTable) -> Relationship | None:
    """Returns the foreign key that is the table's whole primary key, if any.

    An employee is a person, and so shares that hub.
    """
    own = table.key_relationships
    return own[0] if len(own) == 1 and table not in ancestors(own[0].parent) else None


def _is_association(table: StagedTable) -> bool:
    """Whether the table's key is made of several foreign keys, so that it becomes a link and not a hub."""
    own = table.key_relationships
    return len(own) > 1 and not any(table in ancestors(each.parent) for each in own)


class _Vault:
    """Adds hubs, links, satellites and their views to a model."""

    def __init__(self, model: Model, tables: Sequence[StagedTable]) -> None:
        self._model, self._tables = model, tables
        self._keyed: dict[StagedTable, _HubOrLink] = {}

    def draft(self) -> None:
        satellites: dict[StagedTable, list[str]] = {}
        for table in self._tables:
            root = self._root(table)[0]
            name = self._model.name(f"sat_{table.name}")
            self._add_satellite(name, table, self._hub_or_link(root), self._hash_columns(table), table.attributes)
            satellites.setdefault(root, []).append(name)
        for table in self._tables:
            in_key = table.key_relationships if _supertype(table) or _is_association(table) else []
            for relationship in (each for each in table.relationships if each not in in_key):
                self._add_relationship(table, relationship)
        for root, names in satellites.items():
            if not _is_association(root):
                self._add_point_in_time(root, names)
        self._model.notes.append(
            "Each primary key has a hub, and each foreign key a link. A satellite (sat_) keeps a table's other columns "
            "with their history, and an effectivity satellite (eff_) says when a link held."
        )

    def _root(self, table: StagedTable) -> tuple[StagedTable, tuple[StagedColumn, ...]]:
        """Returns the topmost supertype, which owns the key, and this table's columns in the order of that key."""
        if not (supertype := _supertype(table)):
            return table, table.key
        root, theirs = self._root(supertype.parent)
        own = dict(zip(supertype.parent.key, supertype.columns, strict=True))
        return root, tuple(own[column] for column in theirs)

    def _hash_columns(self, table: StagedTable) -> list[StagedColumn]:
        """Lists the columns that make up the table's hash key, in order."""
        root, columns = self._root(table)
        own = dict(zip(root.key, columns, strict=True))
        if not _is_association(root):
            return list(columns)
        return [own[column] for each in root.key_relationships for column in self._parent_hash_columns(each)]

    def _parent_hash_columns(self, relationship: Relationship) -> list[StagedColumn]:
        """Lists the child's columns that make up its parent's hash key, in order."""
        own = dict(zip(relationship.parent.key, relationship.columns, strict=True))
        return [own[column] for column in self._hash_columns(relationship.parent)]

    def _hub_or_link(self, table: StagedTable) -> _HubOrLink:
        """Returns the table's hub or link, and adds it on first use."""
        root = self._root(table)[0]
        if root not in self._keyed:
            self._keyed[root] = self._add_association(root) if _is_association(root) else self._add_hub(root)
        return self._keyed[root]

    def _add_hub(self, table: StagedTable) -> _HubOrLink:
        """Adds a hub, fed by every table that shares the key."""
        model = self._model
        sources = sorted((each for each in self._tables if self._root(each)[0] is table), key=lambda t: t is not table)
        names = model.column_names(_LOAD_DATE, _RECORD_SOURCE)
        key = [names.take(column.name) for column in table.key]
        hub = _HubOrLink(model.name(f"hub_{table.name}"), names.take(f"{table.name}_hk"))
        rows = [{"column": name, "type": c.type, "key": "business"} for name, c in zip(key, table.key, strict=True)]
        seen = "\nunion all\n".join(
            self._first_seen(each, zip(self._root(each)[1], key, strict=True)) for each in sources
        )
        listed = ", ".join(map(quoted, key))
        sql = (
            "-- For another source of these keys, add its select with union all. The first to have a key is recorded.\n"
            "with seen as (\n" + "\n".join(f"    {line}" for line in seen.splitlines()) + "\n)\n"
            f"select distinct on ({listed}) *\nfrom seen\norder by {listed}, {_LOAD_DATE}, {_RECORD_SOURCE}"
        )
        columns = [{"column": hub.hash_key, "key": "hash"}, *rows, *_FIRST_SEEN]
        model.add_table(hub.table, columns, f"One row for each key that {table.name} has ever had.", sql)
        if sources[1:]:
            model.notes.append(f"{hub.table} also serves {', '.join(t.name for t in sources[1:])}, with the same key.")
        return hub

    def _add_association(self, table: StagedTable) -> _HubOrLink:
        ends = [(each.role, each.parent, self._parent_hash_columns(each)) for each in table.key_relationships]
        link = self._add_link(table.name, table, ends)[0]
        self._model.notes.append(f"{link.table} stands for {table.name}, whose key is made of foreign keys.")
        return link

    def _add_relationship(self, table: StagedTable, relationship: Relationship) -> None:
        """Adds a link for a foreign key, and an effectivity satellite that says when the source had each row of it."""
        name = f"{table.name}_{relationship.role}"
        ends = [
            (table.name, table, self._hash_columns(table)),
            (relationship.role, relationship.parent, self._parent_hash_columns(relationship)),
        ]
        link, references = self._add_link(name, table, ends, relationship.columns)
        own = {
            "column": link.hash_key,
            "key": "business",
            "source": " + ".join(row["source"] for row in references),
            "references": link.table,
        }
        columns = [
            own,
            *({**row, "key": ""} for row in references),
            {"column": _RECORD_SOURCE, "type": "text", "scd": "2"},
        ]
        satellite = self._model.name(f"eff_{name}")
        cells = {"parameters": f"table={link.table.partition('.')[2]}", "deletes": "missing", "on_drift": "ignore"}
        self._model.add_table(satellite, columns, f"When each row of {link.table} held.", **cells)
        self._add_insert_only(satellite, columns)

    def _add_link(
        self,
        name: str,
        table: StagedTable,
        ends: Sequence[tuple[str, StagedTable, Sequence[StagedColumn]]],
        set_columns: Sequence[StagedColumn] = (),
    ) -> tuple[_HubOrLink, list[Row]]:
        """Adds a link of the rows in which `set_columns` are not NULL. Returns it, and its references.

        Each end has a role, a table, and the columns that hold that table's key.
        """
        model, names = self._model, self._model.column_names(_LOAD_DATE, _RECORD_SOURCE)
        selected = {column: names.take(column.name) for column in dict.fromkeys(c for *_, own in ends for c in own)}
        references = [
            {
                "column": names.take(f"{role}_hk"),
                "key": "business",
                "source": " + ".join(selected[column] for column in own),
                "references": self._hub_or_link(parent).table,
            }
            for role, parent, own in ends
        ]
        link = _HubOrLink(model.name(f"link_{name}"), names.take(f"{name}_hk"))
        sql = self._first_seen(table, selected.items(), "last_updated")
        if set_columns:
            sql += "\nwhere " + " and ".join(f"{quoted(column.name)} is not null" for column in set_columns)
        description = f"One row for each pair of {' and '.join(role for role, *_ in ends)} that has ever been seen."
        columns = [{"column": link.hash_key, "key": "hash"}, *references, *_FIRST_SEEN]
        model.add_table(link.table, columns, description, sql)
        return link, references

    def _first_seen(
        self, table: StagedTable, columns: Iterable[tuple[StagedColumn, str]], time: str = "inserted"
    ) -> str:
        """Selects these columns under these names, with the load date and the record source."""
        selected = [quoted(column.name) + f" as {quoted(name)}" * (name != column.name) for column, name in columns]
        origin = [f"{self._model.audit(time)} as {_LOAD_DATE}", f"{self._record_source(table)} as {_RECORD_SOURCE}"]
        return select([*selected, *origin], f"from {quoted(table.current)}")

    def _record_source(self, table: StagedTable) -> str:
        return text_literal(f"{self._model.connection}.{table.draft.place}")

    def _add_satellite(
        self,
        name: str,
        table: StagedTable,
        parent: _HubOrLink,
        parts: Sequence[StagedColumn],
        kept: Sequence[StagedColumn],
    ) -> None:
        """Adds a satellite with the history of the `kept` columns. `parts` make up the hash key of its `parent`."""
        names = self._model.column_names(parent.hash_key, _LOAD_DATE, _RECORD_SOURCE, _IS_DELETED)
        source = " + ".join(column.name for column in parts)
        columns = [
            {"column": parent.hash_key, "key": "business", "source": source, "references": parent.table},
            {"column": _RECORD_SOURCE, "type": "text", "scd": "2", "expression": self._record_source(table)},
        ]
        for column in kept:
            own = names.take(column.name)
            columns.append(
                {"column": own, "type": column.type, "scd": "2", "source": column.name * (own != column.name)}
            )
        cells = {"source": table.table, "deletes": "missing", "on_drift": "ignore"}
        self._model.add_table(name, columns, f"One row for each version of each row of {table.name}.", **cells)
        self._add_insert_only(name, columns)

    def _add_insert_only(self, satellite: str, columns: Sequence[Row]) -> None:
        """Adds a satellite's insert-only view: a row for each version, and one with the last values for each delete."""
        key, *others = (quoted(column["column"]) for column in columns)
        start, end = self._model.audit("valid_from"), self._model.audit("valid_to")

        def rows(time: str, deleted: str, *clauses: str) -> str:
            selected = [key, f"{time} as {_LOAD_DATE}", f"{deleted} as {_IS_DELETED}", *others]
            return select(
                selected, f"from {quoted(satellite)} as ended" if clauses else f"from {quoted(satellite)}", *clauses
            )

        has_no_successor = (
            f"where {end} is not null and not exists (\n"
            f"    select 1 from {quoted(satellite)} as later\n"
            f"    where later.{key} = ended.{key} and later.{start} = ended.{end}\n)"
        )
        self._model.add_view(
            self._model.name(f"{satellite.partition('.')[2]}_insert_only"),
            f"{satellite} with a row for each change, which no later load alters.",
            f"{rows(start, 'false')}\nunion all\n{rows(end, 'true', has_no_successor)}",
        )

    def _add_point_in_time(self, table: StagedTable, satellites: Sequence[str]) -> None:
        """Adds a hub's point-in-time view: for each change of a member, the version that each satellite then had."""
        hub = self._keyed[table]
        key, start, end = quoted(hub.hash_key), self._model.audit("valid_from"), self._model.audit("valid_to")
        moments = [
            f"    select {key}, {time} as as_of from {quoted(name)}" + f" where {end} is not null" * (time == end)
            for name in satellites
            for time in (start, end)
        ]
        aliases = [name.partition(".")[2] for name in satellites]
        columns = [
            f"moments.{key}",
            "moments.as_of",
            f"lead(moments.as_of) over (partition by moments.{key} order by moments.as_of) as as_of_end",
            *(f"{quoted(alias)}.{start} as {quoted(f'{alias}_{_LOAD_DATE}')}" for alias in aliases),
        ]
        joins = [
            f"left join {quoted(name)} as {alias}\n"
            f"    on {alias}.{key} = moments.{key} and {alias}.{start} <= moments.as_of\n"
            f"    and ({alias}.{end} > moments.as_of or {alias}.{end} is null)"
            for name, alias in zip(satellites, map(quoted, aliases), strict=True)
        ]
        self._model.add_view(
            self._model.name(f"pit_{table.name}"),
            f"For each change to a member of {hub.table}, the version of each satellite that then came into force.",
            "with moments as (\n" + "\n    union\n".join(moments) + "\n)\n" + select(columns, "from moments", *joins),
        )
