"""Small tables share a commit, and trouble in one of them spoils none of the others."""

from unittest.mock import patch

import pytest

from metaflow_dagster.errors import StillChanging
from metaflow_dagster.loading.load import DeliveryLoad
from metaflow_dagster.warehouse.duck.session import Session
from tests.homes import dimension

TABLES = "abcdefgh"


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def tables(home, request):
    home.settings(f"parallel = {request.param}")
    home.seeds(
        datasets=[{"dataset": "feed", "path": "{table}/{date}.csv"}],
        tables=[{"table": f"dw.{name}", "source": "feed", "deletes": "missing"} for name in TABLES],
        columns=dimension("dw.*", size={"type": "int", "scd": "2"}),
    )
    for name in TABLES:
        home.deliver(f"{name}/2026-03-01.csv", "code,size A,1 B,1")
    return home


def loaded(home):
    return home.rows("table_name, rows_inserted, rows_updated", "_mfd.loads", "delivery like '%03-02.csv'")


def second_day(home, **others):
    home.load()
    for name in TABLES:
        home.deliver(f"{name}/2026-03-02.csv", others.get(name, "code,size A,2 B,1 C,1"))


def test_small_tables_take_few_commits_and_can_each_be_undone(tables):
    second_day(tables)
    with patch.object(Session, "_commit", autospec=True, side_effect=Session._commit) as commit:
        assert len(tables.load()) == len(TABLES)
    assert commit.call_count < len(TABLES) - 3
    tables.undo("dw.c")
    assert tables.versions("code, size", "dw.c") == [("A", 1, 1, None), ("B", 1, 1, None)]
    assert len(tables.rows("code", "dw.d")) == 4


def test_held_tables_leave_nothing_behind_and_the_others_load_once(tables):
    second_day(tables, c="code,size A,2 B,x", h="code,size Y,1 Z,1")  # one is held before it writes, and one after
    result = tables.run()
    assert {table.table: table.hold.guard for table in result.tables if table.hold} == {
        "dw.c": "max_rejects",
        "dw.h": "max_deletes",
    }
    assert loaded(tables) == [(f"dw.{name}", 1, 1) for name in "abdefg"]
    assert sum(len(table.loads) for table in result.tables) == 6
    assert tables.versions("code, size", "dw.h") == [("A", 1, 1, None), ("B", 1, 1, None)]
    assert tables.rows("sk, code, size", "dw.b") == [(1, "A", 1), (2, "B", 1), (3, "A", 2), (4, "C", 1)]


def test_a_load_that_is_tried_again_keeps_nothing_of_its_first_try(tables):
    second_day(tables)
    check, failures = DeliveryLoad._check, [StillChanging("It changed.")]

    def changes_once(load, *arguments):
        if load.spec.name == "dw.c" and failures:
            raise failures.pop()
        return check(load, *arguments)

    with patch.object(DeliveryLoad, "_check", changes_once):
        tables.load()
    assert loaded(tables) == [(f"dw.{name}", 1, 1) for name in TABLES]


def test_a_view_of_tables_that_load_in_different_commits_is_made(tables):
    tables.put(
        "metadata_seeds/views.csv", "view,sql\ndw.both_ends,select code from dw.a union all select code from dw.h\n"
    )
    tables.load()
    assert len(tables.rows("code", "dw.both_ends")) == 4
