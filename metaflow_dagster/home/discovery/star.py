"""Drafts a star from a database's keys: facts, dimensions with their parents flattened in, bridges and a calendar."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from metaflow_dagster.conform.column_names import bare_name
from metaflow_dagster.errors import UsageError, suggestion
from metaflow_dagster.home.discovery.draft import Row
from metaflow_dagster.home.discovery.modelling import Model, quoted, select
from metaflow_dagster.home.discovery.naming import UniqueNames, snake_case
from metaflow_dagster.home.discovery.staged import (
    Relationship,
    StagedColumn,
    StagedTable,
    ancestors,
    bridge_tables,
    event_tables,
    event_times,
)

MAX_JOINS = 16  # a densely linked schema has too many chains of parents to join them all

_DAYS = "select date '1900-01-01' + cast(n as int) as calendar_date\nfrom generate_series(0, 73048) as days (n)"
_CALENDAR = {  # column: type and expression
    "year": ("int", "year(calendar_date)"),
    "quarter": ("int", "quarter(calendar_date)"),
    "month": ("int", "month(calendar_date)"),
    "year_month": ("text", "strftime(calendar_date, '%Y-%m')"),
    "month_name": ("text", "monthname(calendar_date)"),
    "day_of_month": ("int", "day(calendar_date)"),
    "iso_year": ("int", "isoyear(calendar_date)"),
    "iso_week": ("int", "week(calendar_date)"),
    "day_of_week": ("int", "isodow(calendar_date)"),
    "day_name": ("text", "dayname(calendar_date)"),
    "is_weekend": ("boolean", "isodow(calendar_date) > 5"),
}


@dataclass(frozen=True)
class JoinedTable:
    """One table in a query's FROM. `path` is the chain of foreign keys that leads to it."""

    table: StagedTable
    alias: str
    clause: str  # its `from` or `left join`
    path: tuple[Relationship, ...] = ()  # empty for the first


def _join_parents(first: StagedTable, follows: Callable[[StagedTable], bool]) -> tuple[list[JoinedTable], bool]:
    """Joins the parents that `follows` accepts, nearest first. Also tells whether there were more than MAX_JOINS."""
    paths: list[tuple[Relationship, ...]] = [()]
    for path in paths:
        table = path[-1].parent if path else first
        if len(paths) <= MAX_JOINS + 1:
            paths += [(*path, each) for each in table.relationships if _should_follow(table, each, path, follows)]
    start = JoinedTable(first, first.name, f"from {quoted(first.current)} as {quoted(first.name)}")
    joined = {start.path: start}
    kept = paths[1 : MAX_JOINS + 1]
    for path, alias in zip(kept, _aliases(first, kept), strict=True):
        child, parent = joined[path[:-1]].alias, path[-1].parent
        pairs = zip(parent.key, path[-1].columns, strict=True)
        on = " and ".join(f"{quoted(alias, theirs.name)} = {quoted(child, own.name)}" for theirs, own in pairs)
        joined[path] = JoinedTable(
            parent, alias, f"left join {quoted(parent.current)} as {quoted(alias)} on {on}", path
        )
    return list(joined.values()), len(paths) > MAX_JOINS + 1


def _should_follow(
    table: StagedTable, step: Relationship, path: Sequence[Relationship], follows: Callable[[StagedTable], bool]
) -> bool:
    """Whether to follow one more foreign key.

    A foreign key in a cycle is followed only as the first step: an employee has a manager, but not the manager's.
    """
    return follows(step.parent) and not (path and table in ancestors(step.parent))


def _aliases(first: StagedTable, paths: Sequence[tuple[Relationship, ...]]) -> list[str]:
    """Names each joined parent by its role. If two have one role, the first step tells them apart: `store_city`."""
    roles, names = Counter(path[-1].role for path in paths), UniqueNames([first.name])
    wanted = (path[-1:] if roles[path[-1].role] == 1 or len(path) == 1 else (path[0], path[-1]) for path in paths)
    return [names.take(snake_case("_".join(step.role for step in steps), "parent")) for steps in wanted]


def _prefixed(alias: str, column: str) -> str:
    """Prefixes a column without repeating words: `store_city` and `city_name` give `store_city_name`."""
    own, more = alias.split("_"), column.split("_")
    shared = max(count for count in range(len(more) + 1) if count == 0 or own[-count:] == more[:count])
    return snake_case("_".join([*own, *more[shared:]]), column)


def draft_star(model: Model, tables: Sequence[StagedTable], named: Sequence[str]) -> None:
    """Drafts a fact for each table `named`, or else for each that records events, and all that those need."""
    events = event_tables(tables)
    facts = dict.fromkeys((_find_table(name, tables) for name in named), "you named it") or events
    if not facts:
        raise UsageError(
            "No table seems to record events: none has a date, a foreign key and no name of its own. "
            "Name the tables that are to be facts, as in `--star orders payments`."
        )
    star = _Star(model, {*events, *facts})
    for table, reason in facts.items():
        star.add_fact(table, reason)
    reached = {each for table in facts for each in ancestors(table)}
    for table in bridge_tables(tables, star.events):
        if not named or any(each.parent in reached for each in table.relationships):
            star.add_bridge(table)


def _find_table(name: str, tables: Sequence[StagedTable]) -> StagedTable:
    for same in (str, bare_name):
        found = [table for table in tables if same(name) in (same(table.draft.place), same(table.draft.name))]
        if len(found) == 1:
            return found[0]
    if found:
        raise UsageError(f"'{name}' could be {' or '.join(table.draft.place for table in found)}. Give its schema too.")
    nearest = suggestion(name, (table.draft.name for table in tables)) or " `mfd harvest` lists what a source has."
    raise UsageError(f"The source has no table '{name}'.{nearest}")


@dataclass
class _Query:
    """A table's columns: what its query selects, and their rows of columns.csv."""

    names: UniqueNames
    selected: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    _given: dict[tuple[str, StagedColumn], str] = field(default_factory=dict)

    def add(self, source: JoinedTable, column: StagedColumn, wanted: str, **cells: str) -> None:
        """Selects a column, under the name `wanted` or a free one like it."""
        name = self._given[source.alias, column] = self.names.take(wanted)
        self.selected.append(quoted(source.alias, column.name) + f" as {quoted(name)}" * (name != column.name))
        self.rows.append({"column": name, "type": column.type, **cells})

    def name(self, source: JoinedTable, column: StagedColumn) -> str:
        """Returns the name under which a column is selected."""
        return self._given[source.alias, column]

    def has(self, source: JoinedTable, column: StagedColumn) -> bool:
        return (source.alias, column) in self._given


class _Star:
    """Adds facts and bridges to a model, and each dimension when it is first referred to."""

    def __init__(self, model: Model, events: set[StagedTable]) -> None:
        self._model, self.events = model, events
        self._dimensions: dict[StagedTable, str] = {}
        self._versioned: set[StagedTable] = set()
        self._calendar = ""

    def add_fact(self, table: StagedTable, reason: str) -> None:
        """Adds a fact, joined to its headers: the events that it refers to, as an order line does to its order."""
        model, name = self._model, self._model.name(f"fact_{table.name}")
        joined = self._joined(name, table, headers=True)
        query = _Query(model.column_names())
        for source in joined:
            for column in _fact_columns(source):
                wanted = _prefixed(source.alias, column.name) if column.name in query.names else column.name
                query.add(source, column, wanted, key="business" * (not source.path and column in table.key))
        times = [query.name(source, c) for source in joined for c in event_times(source.table) if query.has(source, c)]
        references = [*self._references(query, joined, times[0] if times else "current"), *self._dates(query, times)]
        cells = {"load": "replace"}
        if table.key:
            query.selected.append(f"{self._newest_load(joined)} as {model.audit('load_id')}")
            cells = {"deletes": "missing", "watermark": model.settings.audit_columns["load_id"]}
        sql = select(query.selected, *(source.clause for source in joined))
        model.add_table(name, query.rows + references, f"One row for each row of {table.name}.", sql, **cells)
        model.notes.append(
            f"{name}: a fact, since {reason}."
            + _joins_note(joined, ", less any amounts, which would be counted once for each line")
            + (f" It points at each dimension as it was on {times[0]}." if times else "")
            + ("" if table.key else " It has no primary key, so each load replaces all its rows.")
        )

    def _newest_load(self, joined: Sequence[JoinedTable]) -> str:
        """Writes the SQL for a fact row's watermark: the last load that changed the row or any of its headers.

        A header that is gone counts as changed by its table's last delete.
        """
        load_id, is_deleted = self._model.audit("load_id"), self._model.audit("is_deleted")
        own, *others = (f"{quoted(source.alias)}.{load_id}" for source in joined)
        latest = (
            f"(select max({load_id}) from {quoted(source.table.table)} where {is_deleted})" for source in joined[1:]
        )
        parts = [own, *(f"coalesce({each}, {last})" for each, last in zip(others, latest, strict=True))]
        return "greatest(\n        " + ",\n        ".join(parts) + "\n    )" if others else own

    def _references(self, query: _Query, joined: Sequence[JoinedTable], as_of: str) -> Iterator[Row]:
        """Yields the fact's references to dimensions, as rows of columns.csv."""
        for source in joined:
            for each in source.table.relationships:
                if each.parent not in self.events and all(query.has(source, column) for column in each.columns):
                    wanted = f"{each.role}_key"
                    yield {
                        "column": query.names.take(
                            _prefixed(source.alias, wanted) if wanted in query.names else wanted
                        ),
                        "source": " + ".join(query.name(source, column) for column in each.columns),
                        "references": self._dimension(each.parent),
                        "as_of": as_of * (each.parent in self._versioned),
                    }

    def _dates(self, query: _Query, times: Sequence[str]) -> Iterator[Row]:
        """Yields the fact's references to the calendar, one for each of its times."""
        for time in times:
            column = query.names.take(f"{time}_key")
            yield {"column": column, "expression": _date_key(time), "references": self._date_dimension()}

    def _date_dimension(self) -> str:
        """Returns the calendar's name, and adds it on first use."""
        if not self._calendar:
            self._calendar = self._model.name("dim_date")
            rows = [
                {"column": "date_key", "type": "int", "key": "business", "expression": _date_key("calendar_date")},
                {"column": "calendar_date", "type": "date"},
                *({"column": name, "type": kind, "expression": sql} for name, (kind, sql) in _CALENDAR.items()),
            ]
            self._model.add_table(self._calendar, rows, "One row for each day from 1900 to 2099.", _DAYS)
        return self._calendar

    def _dimension(self, table: StagedTable) -> str:
        """Returns the name of the table's dimension, and adds it on first use.

        Every column is type 2, except a sensitive one, whose old values are better not kept.
        """
        if table in self._dimensions:
            return self._dimensions[table]
        model, name = self._model, self._dimensions.setdefault(table, self._model.name(f"dim_{table.name}"))
        joined = self._joined(name, table, headers=False)
        query = _Query(model.column_names())
        for source in joined:
            for column in _dimension_columns(source):
                is_key = not source.path and column in table.key
                cells = {"key": "business"} if is_key else {"scd": "1" if column.draft.sensitive else "2"}
                query.add(source, column, _prefixed(source.alias, column.name) if source.path else column.name, **cells)
        if any(row.get("scd") == "2" for row in query.rows):
            self._versioned.add(table)
        surrogate = {"column": query.names.take(f"{table.name}_key"), "type": "bigint", "key": "surrogate"}
        sql = select(query.selected, *(source.clause for source in joined))
        description = f"One row for each version of each row of {table.name}."
        model.add_table(name, [surrogate, *query.rows], description, sql, deletes="missing")
        model.notes.append(
            f"{name}: a dimension, since a fact or a bridge refers to {table.name}.{_joins_note(joined)}"
        )
        return name

    def add_bridge(self, table: StagedTable) -> None:
        """Adds a bridge for a many-to-many table.

        Its references are named `current_*_key`, so that nobody joins them to a fact's, which point at old versions.
        """
        model, name = self._model, self._model.name(f"bridge_{table.name}")
        model.used.add(table)
        key = table.key or table.foreign_keys
        kept = [column for column in table.columns if table.leaves_staging(column) or column in key]
        names = model.column_names(*(column.name for column in kept))
        rows = [{"column": column.name, "type": column.type, "key": "business" * (column in key)} for column in kept]
        rows += [
            {
                "column": names.take(f"current_{each.role}_key"),
                "source": " + ".join(column.name for column in each.columns),
                "references": self._dimension(each.parent),
                "as_of": "current" * (each.parent in self._versioned),
            }
            for each in table.relationships
            if each.parent not in self.events
        ]
        pair = " and ".join(each.role for each in table.relationships)
        cells = {"source": table.table, "deletes": "missing", "on_drift": "ignore" * (len(kept) < len(table.columns))}
        model.add_table(name, rows, f"One row for each pair of {pair}.", **cells)
        on = ", ".join(column.name for column in table.foreign_keys)
        model.notes.append(f"{name}: a bridge, since {table.name} pairs {pair}. Join it to facts by {on}.")

    def _joined(self, name: str, table: StagedTable, headers: bool) -> list[JoinedTable]:
        """Joins a table to its parents: those that are events if `headers` is set, or else those that are not."""
        joined, cut = _join_parents(
            table, lambda parent: (parent in self.events) == headers and not (headers and parent is table)
        )
        self._model.used.update(source.table for source in joined)
        if cut:
            self._model.notes.append(
                f"{name}: only the nearest {MAX_JOINS} parents were joined. Add others to its query."
            )
        return joined


def _fact_columns(source: JoinedTable) -> list[StagedColumn]:
    """Lists the columns that a joined table gives a fact. A header's amounts would be counted once for each line."""
    measures = source.table.measures if source.path else []
    return [column for column in _dimension_columns(source) if column not in measures]


def _dimension_columns(source: JoinedTable) -> list[StagedColumn]:
    """Lists the columns that a joined table gives a dimension.

    A parent's key is already there as a foreign key, and its sensitive columns are not spread any further.
    """
    table = source.table
    if not source.path:
        return [column for column in table.columns if table.leaves_staging(column) or column in table.key]
    others = (column for column in table.columns if table.leaves_staging(column) and not column.draft.sensitive)
    return [
        column for column in others if column not in table.key or (len(table.key) > 1 and column in table.foreign_keys)
    ]


def _date_key(column: str) -> str:
    return f"cast(strftime({quoted(column)}, '%Y%m%d') as int)"


def _joins_note(joined: Sequence[JoinedTable], but: str = "") -> str:
    return f" It takes in {', '.join(source.alias for source in joined[1:])}{but}." if joined[1:] else ""
