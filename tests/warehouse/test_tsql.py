"""Parses the T-SQL that is written for SQL Server. Where there is no such server, as in CI, nothing else checks it."""

import sys
from contextlib import ExitStack
from datetime import datetime
from types import SimpleNamespace

import polars as pl
import pytest
import sqlalchemy as sa
import sqlglot
from sqlalchemy.dialects.mssql.base import MSDialect
from sqlglot import exp

from metaflow_dagster.errors import Unavailable, UsageError
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.metadata.column_types import BIGINT, BINARY, BOOLEAN, INT, TEXT, TIMESTAMP, UUID
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.warehouse import open_warehouse
from metaflow_dagster.warehouse import schema_changes as changes
from metaflow_dagster.warehouse.base import Condition, StoredColumn
from metaflow_dagster.warehouse.mssql import catalog, copy_in, ddl, views
from metaflow_dagster.warehouse.mssql.clauses import TsqlClauses
from metaflow_dagster.warehouse.mssql.connection import translate_errors
from metaflow_dagster.warehouse.mssql.copy_out import stream_user_query

ODD = "it's ]; a"
COLUMNS = {"id": INT, ODD: TEXT, "at": TIMESTAMP, "live": BOOLEAN, "blob": BINARY, "guid": UUID}
TABLE = catalog.SqlServerTable(
    "d]w",
    "t",
    tuple(map(StoredColumn, COLUMNS, COLUMNS.values())),
    dict(zip(COLUMNS, ["int", "nvarchar", "datetime2", "bit", "varbinary", "uniqueidentifier"], strict=True)),
    object_id=1,
    column_names=dict(enumerate(COLUMNS)),
    unindexable=frozenset([ODD]),
    not_null=frozenset(["id"]),
    identity=None,
    collations={ODD: "Turkish_CI_AS"},
)
VALUES = [1, "a", datetime(2026, 3, 1), True, b"a", "aaaaaaaa-0000-4000-8000-00000000000a"]
ROWS = pl.DataFrame([pl.Series(n, [v, None], dtype_of(t)) for (n, t), v in zip(COLUMNS.items(), VALUES, strict=True)])


def parsed(statement):
    sql = statement if isinstance(statement, str) else str(statement.compile(dialect=MSDialect(paramstyle="qmark")))
    [tree] = sqlglot.parse(sql, "tsql")
    assert not tree.find(exp.Command), sql
    return tree


def test_statements_on_rows():
    session = SimpleNamespace(after_transaction=[])
    clauses = TsqlClauses(copy_in.Staging(session, None), TABLE, ExitStack())
    tests = [
        Condition(name, way, value) for name, value in zip(COLUMNS, VALUES, strict=True) for way in ("=", "!=", "<")
    ]
    where = clauses.conditions([*tests, Condition("id", "in", range(99)), Condition("id", "in", [])])
    staged = clauses.stage(ROWS)
    for statement in [
        clauses.select(COLUMNS).where(*where, clauses.has_key_in(ROWS)).order_by(*clauses.order_by(ODD)),
        sa.select(clauses.maximum(ODD)),
        clauses.count().where(*where),
        sa.delete(clauses.table).where(clauses.has_key_in(ROWS)),
        sa.update(clauses.table)
        .values({clauses.column("guid"): clauses.assignable(ROWS["guid"], staged.c[5], "guid")})
        .where(*clauses.join_conditions(ROWS, staged, ["id", ODD])),
    ]:
        tree = parsed(statement)
        assert ("d]w", "t") in {(table.db, table.name) for table in tree.find_all(exp.Table)}
        assert {column.name for column in tree.find_all(exp.Column) if column.table == "t"} <= set(COLUMNS)


def test_schema_changes(monkeypatch):
    sent = []
    for module in (ddl, views):
        monkeypatch.setattr(module, "run", lambda _, sql: sent.append(sql) or [])
    known = SimpleNamespace(
        find={"d]w.t": TABLE}.get,
        find_view=lambda _: None,
        find_schema=str,
        indexes=lambda _: (),
        forget=lambda _: None,
    )
    editor = ddl.SchemaEditor(SimpleNamespace(after_transaction=[], execute=sent.append), known)
    for change in [
        changes.CreateTable("d]w.new", COLUMNS),
        changes.AddColumn("d]w.t", "live", BOOLEAN, True),
        changes.WidenColumn("d]w.t", "id", BIGINT),
        changes.RenameColumn("d]w.t", ODD, "b"),
        changes.DropColumn("d]w.t", ODD),
        changes.CreateView("d]w.t_current", "d]w.t", {"live": True}),
        changes.DefineView("d]w.v", "select 1 as a from dw.t; -- done"),
        changes.SetPrimaryKey("d]w.t", ("id",)),
        changes.CreateIndex("d]w.t", (ODD,)),
        changes.Comment("d]w.t", ODD, ODD),
        changes.RenameTable("d]w.t", "d]w.u"),
        changes.DropTable("d]w.t"),
    ]:
        editor.apply(change)
    assert {type(parsed(statement)) for statement in sent} >= {exp.Create, exp.Alter, exp.Drop, exp.Update}
    assert "ALTER TABLE [d]]w].[t] ALTER COLUMN [id] bigint NOT NULL" in sent
    assert "ALTER TABLE [d]]w].[t] ALTER COLUMN [it's ]]; a] nvarchar(850) COLLATE Turkish_CI_AS" in sent


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Cannot insert duplicate key row in object 'dw.t'. The duplicate key value is (secret).", "dw.t"),
        (
            "String or binary data would be truncated in table 't', column 'a'. Truncated value: 'secret'.",
            "longer text",
        ),
        ("Conversion failed when converting the nvarchar value 'secret' to data type int.", "Conversion failed"),
        (
            "Cannot insert the value NULL into column 'a', table 'db.dw.t'; column does not allow nulls.",
            "dw.t.a is NOT",
        ),
    ],
)
def test_sql_servers_messages_get_a_remedy_and_lose_their_values(tmp_path, message, shown):
    import mssql_python

    with (
        pytest.raises(Unavailable, match=shown) as failure,
        translate_errors(Settings(tmp_path, "mssql://u:secret@db/a", "")),
    ):
        raise mssql_python.IntegrityError("", f"[Microsoft][SQL Server]{message}")
    assert "secret" not in str(failure.value)


def test_a_missing_driver_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "metaflow_dagster.warehouse.mssql.server", None)
    with pytest.raises(Unavailable, match=r"pip install .*\[mssql\]"):
        open_warehouse(Settings(tmp_path, "mssql://u@127.0.0.1/a", ""), print)


@pytest.mark.parametrize(
    "ending",
    [
        " commit",
        " as a into b",
        "delete a",
        "update a set b = 1",
        "drop table a",
        ".5delete a",
        "e1delete a",
        "+0x1update a set b = 1",
        "; a",
        "/**/drop table a",
    ],
)
def test_a_query_with_a_second_statement_never_reaches_the_server(ending):
    with pytest.raises(UsageError):
        list(stream_user_query(None, f"select 1{ending}"))
