"""Translates a query for another engine, if it uses only SQL that is known to mean the same there.

sqlglot translates far more, but not always to the same result: T-SQL's `len` passes over trailing spaces, and its
cast to an integer cuts where DuckDB's rounds. So a query is first checked against the lists here.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from sqlglot import ErrorLevel, exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.annotate_types import annotate_types
from sqlglot.optimizer.qualify import qualify
from sqlglot.schema import MappingSchema

from metaflow_dagster.errors import UsageError
from metaflow_dagster.metadata.engines import DUCKDB, POSTGRESQL, SQL_SERVER, Engine
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.sql import parse, tables_read
from metaflow_dagster.warehouse.base import StoredColumn, Warehouse
from metaflow_dagster.warehouse.names import split

_Type = exp.DataType.Type
_SAME_EVERYWHERE = {
    *(exp.Select, exp.From, exp.Join, exp.Where, exp.Group, exp.Having, exp.Qualify, exp.Order, exp.Ordered),
    *(exp.Limit, exp.Distinct, exp.Union, exp.Intersect, exp.Except, exp.With, exp.CTE, exp.Subquery, exp.Exists),
    *(exp.Table, exp.TableAlias, exp.Column, exp.Alias, exp.Identifier, exp.Star, exp.Paren, exp.Var),
    *(exp.Literal, exp.Null, exp.Boolean, exp.DataType, exp.DataTypeParam),
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Is, exp.In, exp.Between, exp.And, exp.Or, exp.Not),
    *(exp.Case, exp.If, exp.Coalesce, exp.Nullif, exp.Mul, exp.Mod, exp.Neg, exp.Abs),
    *(exp.Count, exp.Sum, exp.Min, exp.Max, exp.Window, exp.WindowSpec),
    *(exp.RowNumber, exp.Rank, exp.DenseRank, exp.Lag, exp.Lead),
    *(exp.Upper, exp.Lower, exp.Trim, exp.Replace, exp.Year, exp.Month, exp.Day),
}
_SAME_TEXT_FORM = (*exp.DataType.TEXT_TYPES, *exp.DataType.INTEGER_TYPES, _Type.DATE)
_CASTS = (_Type.DATE, _Type.TIMESTAMP, _Type.TIMESTAMPNTZ, _Type.DOUBLE)
_UNITS = ("year", "quarter", "month", "day")
_BYTEWISE = {POSTGRESQL: exp.to_identifier("C", quoted=True), SQL_SERVER: exp.var("Latin1_General_100_BIN2")}
_CASE_MAPPING = {POSTGRESQL: exp.to_identifier("und-x-icu", quoted=True), SQL_SERVER: exp.var("Latin1_General_CS_AS")}


@dataclass(frozen=True)
class _Relation:
    name: str  # as the warehouse spells it
    columns: tuple[StoredColumn, ...]


def translate(sql: str, source: Engine, target: Engine, warehouse: Warehouse) -> str:
    """Gives the query in the dialect of `target`, which is the warehouse's engine, or raises `UsageError`."""
    try:
        if source == SQL_SERVER:
            raise ValueError("its comparisons of text follow the collation of its own database")
        read = (f"{schema or source.default_schema}.{name}" for schema, name in tables_read(sql, source.dialect))
        relations = {name.lower(): _relation(warehouse, name) for name in read}
        query = _qualified(parse(sql, source.dialect), source, relations)
        unsure = (node for node in query.walk() if not _means_the_same(node, source))
        if doubtful := next(
            (node for node in unsure if target == SQL_SERVER or not _same_in_duckdb_and_postgres(node)), None
        ):
            raise ValueError(f"`{doubtful.sql(source.dialect)}` is not known to mean the same there")
        for node in reversed(list(query.walk())):  # each node after all that are inside it
            if (rewritten := _rewrite_for(node, target, relations)) is not node:
                node.replace(rewritten)
        return query.sql(target.dialect, identify=True, comments=False, unsupported_level=ErrorLevel.RAISE)
    except (ValueError, SqlglotError) as error:
        raise UsageError(
            f"The query cannot be translated from {source.name} for {target.name}: {str(error).rstrip('.')}. "
            f'Write it another way, or write all queries for {target.name} and set query_dialect = "{target.scheme}".'
        ) from None


def _relation(warehouse: Warehouse, name: str) -> _Relation:
    """Finds a table of the warehouse, or the view of one's current rows."""
    for table in warehouse.tables():
        for spelling in (table, table + VIEW_SUFFIX):
            if spelling.lower() == name.lower():
                return _Relation(spelling, warehouse.describe(table) or ())
    raise ValueError(f"it reads {name}, which is no table of the warehouse")


def _qualified(query: exp.Expr, source: Engine, relations: Mapping[str, _Relation]) -> exp.Expr:
    """Expands `*`, USING and GROUP BY ALL, and gives each column its table and type.

    Names become lower case, but for those of the result's columns.
    """
    spellings = {column.name.lower(): column.name for each in relations.values() for column in each.columns}
    spellings |= {alias.alias.lower(): alias.alias for alias in query.find_all(exp.Alias)}
    for name in query.find_all(exp.Identifier):
        name.set("this", name.name.lower())
    tables: dict[str, dict[str, object]] = {}
    for name_, relation in relations.items():
        types = {column.name.lower(): str(column.type or "unknown") for column in relation.columns}
        tables.setdefault(split(name_)[0], {})[split(name_)[1]] = types
    schema = MappingSchema(dict(tables), dialect=DUCKDB.dialect, normalize=False)
    query = qualify(query, source.dialect, db=source.default_schema, schema=schema)
    for select in query.find_all(exp.Select):
        if (group := select.args.get("group")) and group.args.get("all"):
            plain = (each.unalias() for each in select.selects if not each.find(exp.AggFunc, exp.Window))
            select.set("group", None)
            select.group_by(*(each.copy() for each in plain if each.find(exp.Column)), copy=False)
    assert isinstance(query, exp.Query)
    results = [each.args["alias"] for each in query.selects if isinstance(each, exp.Alias)]
    clauses = (clause for key in ("order", "qualify") if (clause := query.args.get(key)))
    results += [column.this for clause in clauses for column in clause.find_all(exp.Column) if not column.table]
    for name in results:
        name.set("this", spellings.get(name.name, name.name))
    return annotate_types(query, schema, dialect=source.dialect)


def _means_the_same(node: exp.Expr, source: Engine) -> bool:
    """Whether the node has the same meaning in all engines, once `_rewrite_for` has been applied."""
    match node:
        case exp.Cast() if type(node) is exp.Cast:
            return _casts_alike(node)
        case exp.DPipe():
            return all(part.is_type(*_SAME_TEXT_FORM) for part in (node.left, node.right))
        case exp.Add() | exp.Sub():
            return all(part.is_type(*exp.DataType.NUMERIC_TYPES) for part in (node.left, node.right))
        case exp.Div() | exp.Avg():
            return source == DUCKDB  # which always gives a double
        case exp.Round():
            return bool(node.this.is_type(_Type.DECIMAL))
        case exp.Like():
            return node.right.is_string and not re.search(r"[\\\[]", node.right.name)
        case exp.DateTrunc() | exp.TimestampTrunc():
            return node.text("unit").lower() in _UNITS
        case exp.Extract():
            return node.name.lower() in _UNITS
        case exp.Join():
            return not node.method and node.kind in ("", "INNER", "OUTER", "CROSS")
        case exp.Distinct():
            return not node.args.get("on")
        case exp.Union():
            return not node.args.get("by_name")
    return type(node) in _SAME_EVERYWHERE


def _same_in_duckdb_and_postgres(node: exp.Expr) -> bool:
    """Whether it is SQL that DuckDB has from PostgreSQL, with the same meaning."""
    match node:
        case exp.Add() | exp.Sub():
            return node.left.is_type(_Type.DATE) and node.right.is_type(_Type.INT)
        case exp.GenerateSeries():
            return isinstance(node.parent, exp.Table) and all(bound.is_int for bound in node.iter_expressions())
        case exp.Cast() if node.to.is_type(_Type.INT) and isinstance(node.this, exp.Column) and node.parent_select:
            series = (each.parent for each in node.parent_select.find_all(exp.GenerateSeries))
            return any(isinstance(table, exp.Table) and table.alias == node.this.table for table in series)
        case exp.Tuple():
            return isinstance(node.parent, exp.Distinct) and node.arg_key == "on"
    return isinstance(node, exp.Greatest | exp.Least | exp.Distinct)


def _casts_alike(cast: exp.Cast) -> bool:
    if cast.to.is_type(*exp.DataType.TEXT_TYPES):  # other engines cut the text to a length
        return not cast.to.expressions and cast.this.is_type(*_SAME_TEXT_FORM)
    if cast.to.is_type(_Type.INT, _Type.BIGINT):
        return bool(cast.this.is_type(*exp.DataType.INTEGER_TYPES))
    return cast.to.is_type(*_CASTS) or (cast.to.is_type(_Type.DECIMAL) and bool(cast.to.expressions))


def _rewrite_for(node: exp.Expr, target: Engine, relations: Mapping[str, _Relation]) -> exp.Expr:
    """Adds the casts and collations that make the target engine give the source's result for this node."""
    match node:
        case exp.Table() if node.db:
            return _select_stored(relations[f"{node.db}.{node.name}"], target).subquery(node.args["alias"])
        case exp.Avg():
            values = node.this.expressions[0] if isinstance(node.this, exp.Distinct) else node.this
            values.replace(_cast(values, "double"))
        case exp.Div():
            node.set("this", _cast(node.left, "double"))
        case exp.Year() | exp.Month() | exp.Day() if target != SQL_SERVER:
            return _cast(exp.Extract(this=exp.var(node.key), expression=node.this), "bigint")
        case exp.Upper() | exp.Lower() if target in _BYTEWISE:
            node.set("this", _collated(node.this, _CASE_MAPPING[target]))
            return _collated(node, _BYTEWISE[target])
        case exp.Extract():
            return _cast(node, "bigint")
        case exp.DPipe():
            node.set("this", _cast(node.left, target.text_type))
            node.set("expression", _cast(node.right, target.text_type))
        case exp.Cast() if node.to.is_type(*exp.DataType.TEXT_TYPES):
            return _cast(node.this, target.text_type)
        case exp.Column() if target == SQL_SERVER and _is_condition(node):
            return exp.paren(node.eq(1))
        case exp.Literal() if node.is_string and target == SQL_SERVER and not node.name.isascii():
            return exp.National(this=node.name)
    return node


def _is_condition(node: exp.Expr) -> bool:
    """Whether the node stands where T-SQL needs a condition, and so takes no boolean column."""
    parent = node.parent
    if isinstance(parent, exp.Paren):
        return _is_condition(parent)
    if isinstance(parent, exp.If):  # in `case a when b then`, b is a value
        return node.arg_key == "this" and not (isinstance(parent.parent, exp.Case) and parent.parent.this)
    return isinstance(parent, exp.Where | exp.Having | exp.Join | exp.And | exp.Or | exp.Not)


def _cast(value: exp.Expr, type_name: str) -> exp.Expr:
    return exp.Cast(this=value.copy(), to=exp.DataType.build(type_name))


def _collated(text: exp.Expr, collation: exp.Expr) -> exp.Expr:
    return exp.Collate(this=exp.paren(text), expression=collation.copy())


def _select_stored(relation: _Relation, target: Engine) -> exp.Select:
    """Selects a table's columns under lower-case names. Its text compares by code point, as it does in DuckDB."""
    columns = []
    for column in relation.columns:
        value: exp.Expr = exp.column(column.name, quoted=True)
        if target in _BYTEWISE and column.type and column.type.kind == "text":
            value = _collated(value, _BYTEWISE[target])
        columns.append(exp.alias_(value, column.name.lower(), quoted=True))
    schema, name = split(relation.name)
    return exp.select(*columns).from_(exp.table_(name, schema, quoted=True))
