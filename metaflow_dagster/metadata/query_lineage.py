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
    """Raises ValueError if the query is not valid SQL."""
    return _Tracer(default_schema).trace(parse(query, dialect), {}, {})


def view_origins(definition: str, dialect: str, default_schema: str) -> ColumnOrigins:
    """The same for a view. DuckDB gives its definition as a CREATE VIEW, and PostgreSQL as the query alone."""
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
    default_schema: str

    def trace(self, node: exp.Expr, ctes: Relations, outer: Relations) -> ColumnOrigins:
        """`outer` are the relations that a correlated subquery may refer to."""
        ctes = dict(ctes)
        for cte in node.ctes if isinstance(node, exp.Query) else ():
            ctes[cte.alias.casefold()] = _renamed(self.trace(cte.this, ctes, outer), cte.alias_column_names)
        if isinstance(node, exp.Select):
            return self._select(node, ctes, outer)
        if isinstance(node, exp.SetOperation):
            sides = [self.trace(side, ctes, outer) for side in (node.left, node.right)]
            return _merged(sides) if node.args.get("by_name") else _stacked(*sides)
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
        own: dict[str, ColumnOrigins] = {}
        for clause in filter(None, [select.args.get("from_"), *select.args.get("joins", ())]):
            alias = clause.this.alias_or_name.casefold() or str(len(own))
            own[alias] = _mentioned(self.trace(clause.this, ctes, {**outer, **own}), alias)
        visible, parts = {**outer, **own}, list[ColumnOrigins]()
        for projection in select.selects:
            # DuckDB lets a column use an earlier one by its alias.
            earlier = ColumnOrigins({name: found for part in parts for name, found in part.named.items()})
            parts.append(self._projection(projection, ctes, own, {**visible, "": earlier}))
        joins = ColumnOrigins(equal=frozenset(_equated(select, own)).union(*(each.equal for each in own.values())))
        return _merged([*parts, joins])

    def _projection(self, node: exp.Expr, ctes: Relations, own: Relations, visible: Relations) -> ColumnOrigins:
        star = node.this if isinstance(node, exp.Column) else node
        if isinstance(star, exp.Star):
            qualifier = node.text("table").casefold()
            result = _merged([own[qualifier]] if qualifier in own else list(own.values()))
            changed = [*(star.args.get("replace") or ()), *(star.args.get("rename") or ())]
            named = {each.alias.casefold(): self._inputs(each.this, ctes, visible) for each in changed}
            return replace(result, named={**result.named, **named})
        origins = self._inputs(node.unalias(), ctes, visible)
        if isinstance(node, exp.Alias | exp.Column) and not node.find(exp.Columns):
            return ColumnOrigins({node.alias_or_name.casefold(): origins})
        return ColumnOrigins(unnamed=computed(origins))

    def _inputs(self, node: exp.Expr, ctes: Relations, visible: Relations) -> frozenset[Origin]:
        """What an expression is made from."""
        if isinstance(node, exp.Column) and not node.is_star:
            return _column(node, visible)
        if isinstance(node, exp.Query):
            return self.trace(node, ctes, visible).everything()
        if isinstance(node, exp.Star | exp.Columns | exp.PositionalColumn) and not isinstance(node.parent, exp.Count):
            return _merged(list(visible.values())).everything()
        if isinstance(node, exp.Dot) and isinstance(node.right, exp.Func) and (names := _dotted(node.left)):
            return computed(_named(names, visible) | self._inputs(node.right, ctes, visible))  # as in email.lower()
        inputs = frozenset[Origin]().union(*(self._inputs(part, ctes, visible) for part in node.iter_expressions()))
        return inputs if isinstance(node, exp.Paren) else computed(inputs)


def _column(column: exp.Column, visible: Relations) -> frozenset[Origin]:
    return _named([part.name.casefold() for part in column.parts], visible)


def _dotted(node: exp.Expr) -> list[str]:
    """Gives the parts of a name such as `p.email`, and none for any other expression."""
    parts = list(node.flatten()) if isinstance(node, exp.Dot) else [node]
    return [part.name.casefold() for part in parts] if all(isinstance(p, exp.Identifier) for p in parts) else []


def _named(parts: Sequence[str], visible: Relations) -> frozenset[Origin]:
    """Finds what a name stands for: a column, with or without its table before it and fields after it, or a row."""
    for at, table in enumerate(parts[:-1]):
        if table in visible:
            found = visible[table].origins(parts[at + 1])
            return computed(found) if parts[at + 2 :] else found
    found, name = frozenset[Origin]().union(*(each.origins(parts[0]) for each in visible.values())), parts[-1]
    if name in visible and not any(name in each.named for each in visible.values()):
        found |= {replace(origin, unless=name) for origin in visible[name].everything()}
    return computed(found) if parts[1:] else found


def _equated(select: exp.Select, own: Relations) -> Iterator[tuple[Origin, Origin]]:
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


def _merged(parts: Sequence[ColumnOrigins]) -> ColumnOrigins:
    """Side by side. A name that one has may also come through another's `*`."""
    starred = frozenset[Origin]().union(*(part.passed_on for part in parts))
    named: dict[str, frozenset[Origin]] = {}
    for part in parts:
        for name, origins in part.named.items():
            named[name] = origins | named.get(name, ColumnOrigins(passed_on=starred - part.passed_on).origins(name))
    unnamed = frozenset[Origin]().union(*(part.unnamed for part in parts))
    return ColumnOrigins(named, starred, unnamed, frozenset(pair for part in parts for pair in part.equal))


def _stacked(upper: ColumnOrigins, lower: ColumnOrigins) -> ColumnOrigins:
    """A UNION: the lower query's columns go under the upper one's, by position."""
    upper, lower = _mentioned(upper, "upper"), _mentioned(lower, "lower")
    if upper.passed_on and lower.passed_on and list(upper.named) == list(lower.named):
        return _merged([upper, lower])  # `select *` twice, from tables that are taken to be alike
    if upper.passed_on or upper.unnamed:
        return _with_everywhere(upper, lower.everything())
    return _merged([upper, _renamed(lower, list(upper.named))])


def _renamed(result: ColumnOrigins, names: Sequence[str]) -> ColumnOrigins:
    """Under new names, given by position. Where positions are not known, each may be any of the columns."""
    names = [name.casefold() for name in names]
    if not names:
        return result
    if result.passed_on or result.unnamed or len(names) > len(result.named):
        return replace(result, named={**result.named, **dict.fromkeys(names, result.everything())})
    names += list(result.named)[len(names) :]
    return replace(result, named=dict(zip(names, result.named.values(), strict=True)))


def _with_everywhere(result: ColumnOrigins, origins: frozenset[Origin]) -> ColumnOrigins:
    named = {name: own | origins for name, own in result.named.items()}
    return replace(result, named=named, unnamed=result.unnamed | origins)


def _mentioned(result: ColumnOrigins, alias: str) -> ColumnOrigins:
    def under(origin: Origin) -> Origin:
        return replace(origin, mention=(alias, *origin.mention))

    return ColumnOrigins(
        {name: frozenset(map(under, origins)) for name, origins in result.named.items()},
        frozenset(map(under, result.passed_on)),
        frozenset(map(under, result.unnamed)),
        frozenset((under(one), under(other)) for one, other in result.equal),
    )
