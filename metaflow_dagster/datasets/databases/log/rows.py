"""Gives a table's copy and its logged changes as readings, with the values that a plain read of the table has."""

import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import polars as pl
from adbc_driver_manager import Error

from metaflow_dagster.datasets.databases import arrow, postgres_catalog
from metaflow_dagster.datasets.databases.base import ReadRequest, ResultColumn, ResultSet
from metaflow_dagster.datasets.databases.log.backlog import NUMBER
from metaflow_dagster.datasets.databases.log.decoding import (
    ACTION,
    IS_DELETE,
    IS_INSERT,
    IS_UPDATE,
    Changes,
    first,
    left_out,
    new,
    old,
)
from metaflow_dagster.datasets.databases.log.logged_table import LoggedColumn, LoggedTable
from metaflow_dagster.datasets.databases.log.position import COMMIT_TIME, NEW_COPY
from metaflow_dagster.datasets.databases.log.server import LogServer, qualified
from metaflow_dagster.datasets.databases.reading import DatabaseReading
from metaflow_dagster.datasets.databases.sql_parameters import ParameterBinder, SqlSyntax
from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, TIMESTAMP
from metaflow_dagster.metadata.sql import double_quoted

# The columns that follow the table's own in a reading of changes
CHANGED_AT, SEQUENCE, DELETED = "_mfd_commit_time", "_mfd_sequence", "_mfd_deleted"

_MAY_BE_NAN = ("float4", "float8", "numeric")
_WRITTEN_DIFFERENTLY = ("array", "money", "inet")  # in the log than in a read
_BAD_VALUE = "22"  # the class of SQLSTATE


def read_copy(server: LogServer, table: LoggedTable, request: ReadRequest, place: str) -> DatabaseReading:
    """Reads the table's rows in the server's transaction."""
    fields = [column.field for column in table.columns]
    selections = [postgres_catalog.selection(column.oid) for column in table.columns]
    sql = arrow.statement(request, _binder(server), fields, selections)
    return DatabaseReading(place, ResultSet(fields, server.batches(sql)), table.primary_key, request.null_values)


def _binder(server: LogServer) -> ParameterBinder:
    return ParameterBinder(SqlSyntax(), server.literal, double_quoted)


@dataclass(frozen=True)
class ChangeRows:
    """Makes a change feed of logged changes: a new key also deletes the old one, and so does leaving `where`.

    After the table's columns come CHANGED_AT, SEQUENCE and DELETED. If values were left out, then `flags` and
    `first_key` follow.
    """

    server: LogServer
    table: LoggedTable
    request: ReadRequest
    changes: Changes
    if_left_out: str  # the remedy for a value that is needed, and was left out

    @property
    def flags(self) -> dict[int, int]:
        """For each column with values that were left out, the position of the column that says in which rows."""
        start = len(self.table.columns) + 3
        return {at: start + number for number, at in enumerate(sorted(self.changes.incomplete))}

    @property
    def first_key(self) -> dict[int, int]:
        """For each key column, the position of the value that it had in the row before this delivery."""
        start = len(self.table.columns) + 3 + len(self.flags)
        return {at: start + number for number, at in enumerate(self.changes.key if self.flags else ())}

    def read(self, place: str) -> DatabaseReading:
        fields = [column.field for column in self.table.columns]
        fields += [ResultColumn(CHANGED_AT, TIMESTAMP), ResultColumn(SEQUENCE, BIGINT), ResultColumn(DELETED, BOOLEAN)]
        fields += [ResultColumn(f"_mfd_left_out_{at}", BOOLEAN) for at in self.flags]
        fields += [replace(fields[at], name=f"_mfd_first_{at}") for at in self.first_key]
        with closing(self._batches()) as batches:
            return DatabaseReading(place, ResultSet(fields, batches), self.table.primary_key, self.request.null_values)

    def _batches(self) -> Generator[Sequence[pl.Series], None, None]:
        for changes in filter(len, self.changes):
            rows = self._within_where(self._with_nans(self._last_of_each_transaction(self._as_feed(changes))))
            yield [
                *(self._as_read(rows[new(at)], column) for at, column in enumerate(self.table.columns)),
                *rows.select(COMMIT_TIME, NUMBER, IS_DELETE, *map(left_out, self.flags)),
                *(self._as_read(rows[first(at)], self.table.columns[at]) for at in self.first_key),
            ]

    def _as_feed(self, changes: pl.DataFrame) -> pl.DataFrame:
        """Turns each delete, and the old key of each update that changes the key, into a delete row."""
        key = self.changes.key
        moved = IS_UPDATE & pl.any_horizontal(pl.col(old(at)).ne_missing(pl.col(new(at))) for at in key)
        gone = changes.filter(IS_DELETE | moved).with_columns(pl.col(old(at)).alias(new(at)) for at in key)
        written = changes.filter(~IS_DELETE).with_columns(pl.col(NUMBER) * 2 + 1)
        if gone.is_empty():
            return written
        return pl.concat([self._as_deletes(gone).with_columns(pl.col(NUMBER) * 2), written]).sort(NUMBER)

    def _as_deletes(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Makes deletes of these rows, with nothing but their key."""
        others = (at for at in range(len(self.table.columns)) if at not in self.changes.key)
        blank = [pl.lit(None, pl.String).alias(new(at)) for at in others]
        return rows.with_columns(
            pl.lit("D").alias(ACTION), *blank, *(pl.lit(False).alias(left_out(at)) for at in self.flags)
        )

    def _last_of_each_transaction(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Keeps each key's last change in a transaction, since no reader of the source ever saw the others.

        An insert that follows another change of its key becomes an update.
        """
        same = pl.struct(COMMIT_TIME, *map(new, self.changes.key))
        if rows.select(same.hash().n_unique()).item() == rows.height:
            return rows
        replaces = IS_INSERT & ~same.is_first_distinct()
        rows = rows.with_columns(pl.when(replaces).then(pl.lit("U")).otherwise(ACTION).alias(ACTION))
        return rows.filter(same.is_last_distinct())

    def _with_nans(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Restores NaN and the infinities, which wal2json writes as NULL, by asking the source for those rows."""
        numeric = (at for at, column in enumerate(self.table.columns) if column.type_name in _MAY_BE_NAN)
        is_null = {at: pl.col(new(at)).is_null() & ~IS_DELETE & ~pl.col(left_out(at)) for at in numeric}
        if not (doubtful := [at for at, nulls in is_null.items() if rows.select(nulls.any()).item()]):
            return rows
        key, names = self.changes.key, [double_quoted(column.name) for column in self.table.columns]
        asked = rows.filter(pl.any_horizontal(is_null[at] for at in doubtful)).select(NUMBER, *map(new, key))
        odd = {at: f"CASE WHEN t.{names[at]}::text ~ '[NI]' THEN t.{names[at]}::text END" for at in doubtful}
        same = " AND ".join(f"t.{names[at]} = given.{new(at)}::{self.table.columns[at].sql_type}" for at in key)
        found = self._ask(
            asked,
            {f"odd{at}": sql for at, sql in odd.items()},
            f"JOIN {qualified(self.table.name)} AS t ON {same} WHERE coalesce({', '.join(odd.values())}) IS NOT NULL",
        )
        rows = rows.join(found, on=NUMBER, how="left", maintain_order="left")
        rows = rows.with_columns(pl.when(is_null[at]).then(f"odd{at}").otherwise(new(at)).alias(new(at)) for at in odd)
        return rows.drop(f"odd{at}" for at in odd)

    def _within_where(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Has the server apply `where`, which is in its own dialect. An update that fails it becomes a delete."""
        if not self.request.where:
            return rows
        where = _binder(self.server).bind(self.request.where, self.request.parameters)
        whole_row = _mentions_whole_row(where, self.table.name.name)
        used = {at: c for at, c in enumerate(self.table.columns) if whole_row or _mentions(where, c.name)}
        for at in (at for at in used if rows[left_out(at)].any()):
            fault = f"`where` needs '{used[at].name}', and the log leaves out a large value that has not changed."
            raise Held(f"{fault} {self.if_left_out}", NEW_COPY)
        columns = ", ".join(f"{_typed(new(at), c)} AS {double_quoted(c.name)}" for at, c in used.items())
        condition = f"EXISTS (SELECT FROM (SELECT {columns}) AS {double_quoted(self.table.name.name)} WHERE ({where}))"
        inside = self._ask(rows.filter(~IS_DELETE).select(NUMBER, *map(new, used)), {}, f"WHERE {condition}")
        stays = IS_DELETE | pl.col(NUMBER).is_in(inside[NUMBER].implode())
        return pl.concat([rows.filter(stays), self._as_deletes(rows.filter(~stays, IS_UPDATE))]).sort(NUMBER)

    def _as_read(self, texts: pl.Series, column: LoggedColumn) -> pl.Series:
        """Gives a column in a form that `cast_or_text` takes as it would take that of a plain read."""
        if column.type_name == "bool":
            return texts.str.starts_with("t")
        if column.type_name == "bytea":
            return texts.str.strip_prefix("\\x").str.decode("hex")
        if column.type_name == "timestamptz":
            return texts.str.replace(r"\+00$", "+00:00")
        if column.type_name not in _WRITTEN_DIFFERENTLY or texts.null_count() == len(texts):
            return texts
        distinct = texts.drop_nulls().unique().to_frame("value").with_row_index(NUMBER)
        sql = postgres_catalog.selection(column.oid).format(f"({_typed('value', column)})")
        return texts.replace_strict(distinct["value"], self._ask(distinct, {"read": sql}).sort(NUMBER)["read"])

    def _ask(self, given: pl.DataFrame, texts: Mapping[str, str], rest: str = "") -> pl.DataFrame:
        """Sends rows to the server as the table `given`. Gives NUMBER and these expressions, under their names."""
        columns = ", ".join(f"{name} {'bigint' if name == NUMBER else 'text'}" for name in given.columns)
        source = f"json_to_recordset({self.server.literal(given.write_json())}) AS given({columns})"
        sql = f"SELECT {', '.join([f'given.{NUMBER}', *texts.values()])} FROM {source} {rest}"
        schema = pl.Schema({NUMBER: pl.Int64, **dict.fromkeys(texts, pl.String)})
        named = f"SELECT * FROM ({sql}) AS answer({', '.join(schema)})"
        try:
            batches = self.server.batches(named, streamed=False)
            return pl.concat([pl.DataFrame(schema=schema), *map(pl.DataFrame, batches)])
        except Error as error:  # its whole text quotes the statement, whose values may be sensitive
            if not (error.sqlstate or "").startswith(_BAD_VALUE):
                raise Unavailable(
                    "".join(re.findall(r"(?:ERROR|FATAL): +(.*)", str(error))[:1]) or "it broke off"
                ) from None
        fault = "a logged value no longer fits its column's type, or makes `where` fail."
        raise Held(f"{fault} {self.if_left_out}", NEW_COPY)


def _typed(field: str, column: LoggedColumn) -> str:
    """Gives SQL that casts a logged text to its column's type."""
    text = f"given.{field}"
    if column.type_name == "bytea":
        return rf"decode(ltrim({text}, E'\\x'), 'hex')"
    return f"{text}::{column.sql_type}"


def _mentions_whole_row(sql: str, table: str) -> bool:
    """Tells whether the SQL has the table's name other than before a column's, as in `to_jsonb(part)`."""
    return _mentions(re.sub(r"""(\w+|"[^"]*")\s*\.\s*(?=[\w"])""", "", sql), table)


def _mentions(sql: str, column: str) -> bool:
    """Tells whether the SQL has the column's name as a word."""
    return re.search(rf"(?<!\w){re.escape(column.replace(chr(34), chr(34) * 2))}(?!\w)", sql, re.IGNORECASE) is not None
