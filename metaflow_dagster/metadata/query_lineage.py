"""Traces each column of a query's result to the tables' columns that it is made from.

The tables' own columns are not known here. So a column without a qualifier counts for every table that could have it,
and `*` is followed by name.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from sqlglot import exp

from metaflow_dagster.metadata.origins import ColumnOrigins, Origin, computed, whole_table
from metaflow_dagster.metadata.sql import parse


@cache
def query_origins(query: str, dialect: str, default_schema: str) -> ColumnOrigins:
    """Traces a query's columns. Raises ValueError if it is not valid SQL."""
    return _Tracer(default_schema).trace(parse(query, dialect), {}, {})


def view_origins(definition: str, dialect: str, default_schema: str) -> ColumnOrigins:
    """Traces a view's columns. DuckDB gives its `definition` as a CREATE VIEW, and PostgreSQL as the query alone."""
    parsed = parse(definition, dialect)
    if not isinstance(parsed, exp.Create):
        return _Tracer(default_schema).trace(parsed, {}, {})
    query, names = parsed.expression, [column.name for column in parsed.this.expressions]
    if isinstance(query, exp.Select) and len(names) == len(query.selects) and not query.is_star:
        query = query.select(*map(exp.alias_, (each.unalias() for each in query.selects), names), append=False)
    return _renamed(_Tracer(default_schema).trace(query, {}, {}), names)


Relations = Mapping[str, ColumnOrigins]  # by the name that the query uses


@dataclass(frozen=True)
class _Tracer:
    """Walks a sqlglot tree. `ctes` are the WITH queries in scope, and `visible` the relations that a name may mean."""

    default_schema: str

    def trace(self, node: exp.Expr, ctes: Relations, outer: Relations) -> ColumnOrigins:
        """Traces a query or a table. `outer` are the relations that a correlated subquery may refer to."""
        ctes = dict(ctes)
        for cte in node.ctes if isinstance(node, exp.Query) else ():
            ctes[cte.alias.casefold()] = _renamed(self.trace(cte.this, ctes, outer), cte.alias_column_names)
        if isinstance(node, exp.Select):
            return self._select(node, ctes, outer)
        if isinstance(node, exp.SetOperation):
            sides = [self.trace(side, ctes, outer) for side in (node.left, node.right)]
            return _side_by_side(sides) if node.args.get("by_name") else _union(*sides)
        if not node.args.get("pivots") and not node.args.get("joins") and isinstance(node, exp.Subquery):
            return _renamed(self.trace(node.this, ctes, outer), node.alias_column_names)
        if not node.args.get("pivots") and not node.args.get("joins") and isinstance(node, exp.Table) and node.name:
            return _renamed(self._table(node, ctes), node.alias_column_names)
        tables = (self._table(table, ctes).everything() for table in node.find_all(exp.Table) if table.name)
        return ColumnOrigins(
            unnamed=computed(self._inputs(node, ctes, outer)).union(*tables)
        )  # a pivot, unnest() and so on

    def _table(self, table: exp.Table, ctes: Relations) -> ColumnOrigins:
        if not table.db and table.name.casefold() in ctes:
            return ctes[table.name.casefold()]
        return whole_table(f"{table.db or self.default_schema}.{table.name}")

    def _select(self, select: exp.Select, ctes: Relations, outer: Relations) -> ColumnOrigins:
        """Traces one SELECT: first its FROM and joins, and then each item of its select list."""
        own: dict[str, ColumnOrigins] = {}
        for clause in filter(None, [select.args.get("from_"), *select.args.get("joins", ())]):
            alias = clause.this.alias_or_name.casefold() or str(len(own))
            own[alias] = _under_alias(self.trace(clause.this, ctes, {**outer, **own}), alias)
        visible, parts = {**outer, **own}, list[ColumnOrigins]()
        for projection in select.selects:
            # DuckDB lets a column use an earlier one by its alias.
            earlier = ColumnOrigins({name: found for part in parts for name, found in part.named.items()})
            parts.append(self._projection(projection, ctes, own, {**visible, "": earlier}))
        joins = ColumnOrigins(
            joined_columns=frozenset(_join_pairs(select, own)).union(*(each.joined_columns for each in own.values()))
        )
        return _side_by_side([*parts, joins])

    def _projection(self, node: exp.Expr, ctes: Relations, own: Relations, visible: Relations) -> ColumnOrigins:
        """Traces one item of a select list. `own` are the relations in that SELECT's FROM."""
        star = node.this if isinstance(node, exp.Column) else node
        if isinstance(star, exp.Star):
            qualifier = node.text("table").casefold()
            result = _side_by_side([own[qualifier]] if qualifier in own else list(own.values()))
            changed = [*(star.args.get("replace") or ()), *(star.args.get("rename") or ())]
            named = {each.alias.casefold(): self._inputs(each.this, ctes, visible) for each in changed}
            return replace(result, named={**result.named, **named})
        origins = self._inputs(node.unalias(), ctes, visible)
        if isinstance(node, exp.Alias | exp.Column) and not node.find(exp.Columns):
            return ColumnOrigins({node.alias_or_name.casefold(): origins})
        return ColumnOrigins(unnamed=computed(origins))

    def _inputs(self, node: exp.Expr, ctes: Relations, visible: Relations) -> frozenset[Origin]:
        """Returns the origins of an expression."""
        if isinstance(node, exp.Column) and not node.is_star:
            return _column(node, visible)
        if isinstance(node, exp.Query):
            return self.trace(node, ctes, visible).everything()
        if isinstance(node, exp.Star | exp.Columns | exp.PositionalColumn) and not isinstance(node.parent, exp.Count):
            return _side_by_side(list(visible.values())).everything()
        if isinstance(node, exp.Dot) and isinstance(node.right, exp.Func) and (names := _dotted(node.left)):
            return computed(
                _resolve_name(names, visible) | self._inputs(node.right, ctes, visible)
            )  # as in email.lower()
        inputs = frozenset[Origin]().union(*(self._inputs(part, ctes, visible) for part in node.iter_expressions()))
        return inputs if isinstance(node, exp.Paren) else computed(inputs)


def _column(column: exp.Column, visible: Relations) -> frozenset[Origin]:
    return _resolve_name([part.name.casefold() for part in column.parts], visible)


def _dotted(node: exp.Expr) -> list[str]:
    """Gives the parts of a name such as `p.email`, and none for any other expression."""
    parts = list(node.flatten()) if isinstance(node, exp.Dot) else [node]
    return [part.name.casefold() for part in parts] if all(isinstance(p, exp.Identifier) for p in parts) else []


def _resolve_name(parts: Sequence[str], visible: Relations) -> frozenset[Origin]:
    """Finds what a name stands for: a column, with or without its table before it and fields after it, or a row."""
    for at, table in enumerate(parts[:-1]):
        if table in visible:
            found = visible[table].origins(parts[at + 1])
            return computed(found) if parts[at + 2 :] else found
    found, name = frozenset[Origin]().union(*(each.origins(parts[0]) for each in visible.values())), parts[-1]
    if name in visible and not any(name in each.named for each in visible.values()):
        found |= {replace(origin, unless=name) for origin in visible[name].everything()}
    return computed(found) if parts[1:] else found


def _join_pairs(select: exp.Select, own: Relations) -> Iterator[tuple[Origin, Origin]]:
    """Yields the pairs of columns that a SELECT's joins make equal, by USING or by `=` in ON."""
    for join in select.args.get("joins", ()):
        groups = [
            [origin for relation in own.values() for origin in relation.origins(column.name)]
            for column in join.args.get("using") or ()
        ]
        condition = join.args.get("on")
        for test in condition.flatten() if isinstance(condition, exp.And) else [condition]:
            if isinstance(test, exp.EQ) and isinstance(test.left, exp.Column) and isinstance(test.right, exp.Column):
                groups.append([*_column(test.left, own), *_column(test.right, own)])
        yield from ((one, other) for group in groups for one in group for other in group if other.copied)


def _side_by_side(parts: Sequence[ColumnOrigins]) -> ColumnOrigins:
    """Combines the columns of several relations. A name that one has may also come through another's `*`."""
    starred = frozenset[Origin]().union(*(part.star_tables for part in parts))
    named: dict[str, frozenset[Origin]] = {}
    for part in parts:
        for name, origins in part.named.items():
            named[name] = origins | named.get(name, ColumnOrigins(star_tables=starred - part.star_tables).origins(name))
    unnamed = frozenset[Origin]().union(*(part.unnamed for part in parts))
    return ColumnOrigins(named, starred, unnamed, frozenset(pair for part in parts for pair in part.joined_columns))


def _union(upper: ColumnOrigins, lower: ColumnOrigins) -> ColumnOrigins:
    """Combines the two sides of a UNION, matching their columns by position."""
    upper, lower = _under_alias(upper, "upper"), _under_alias(lower, "lower")
    if upper.star_tables and lower.star_tables and list(upper.named) == list(lower.named):
        return _side_by_side([upper, lower])  # `select *` twice, from tables that are taken to be alike
    if upper.star_tables or upper.unnamed:
        return _add_to_every_column(upper, lower.everything())
    return _side_by_side([upper, _renamed(lower, list(upper.named))])


def _renamed(result: ColumnOrigins, names: Sequence[str]) -> ColumnOrigins:
    """Renames columns by position. Where the positions are not known, each new name may be any of the columns."""
    names = [name.casefold() for name in names]
    if not names:
        return result
    if result.star_tables or result.unnamed or len(names) > len(result.named):
        return replace(result, named={**result.named, **dict.fromkeys(names, result.everything())})
    names += list(result.named)[len(names) :]
    return replace(result, named=dict(zip(names, result.named.values(), strict=True)))


def _add_to_every_column(result: ColumnOrigins, origins: frozenset[Origin]) -> ColumnOrigins:
    named = {name: own | origins for name, own in result.named.items()}
    return replace(result, named=named, unnamed=result.unnamed | origins)


def _under_alias(result: ColumnOrigins, alias: str) -> ColumnOrigins:
    """Puts `alias` at the front of every origin's `alias_path`."""

    def under(origin: Origin) -> Origin:
        return replace(origin, alias_path=(alias, *origin.alias_path))

    return ColumnOrigins(
        {name: frozenset(map(under, origins)) for name, origins in result.named.items()},
        frozenset(map(under, result.star_tables)),
        frozenset(map(under, result.unnamed)),
        frozenset((under(one), under(other)) for one, other in result.joined_columns),
    )
