from datetime import timedelta
from unittest.mock import patch

import pytest

from metaflow_dagster.datasets.databases.pool import Databases
from metaflow_dagster.ledger.records import now
from tests.homes import dimension, reference

ROWS = "('Ayr', 'A', 1), ('Ely', 'B', 2), ('Rye', 'C', 3)"


def follow(home, erp, rows=ROWS, columns=None, **table):
    erp.run(f"create table part (town varchar(9), code varchar(9), rev integer); insert into part values {rows}")
    table = {"watermark": "rev", "deletes": "missing", **table}
    home.one_table(columns or dimension(town={"scd": "2"}), f"{erp.schema}.part", {"connection": "erp"}, **table)


def after(home, erp, script):
    """Changes the source and runs. Gives the current towns, and the columns of each read of the source."""
    erp.run(script)
    with patch.object(Databases, "read", autospec=True, side_effect=Databases.read) as read:
        home.load()
    return [town for (town,) in home.rows("town", "dw.part_current")], [call.args[-1] for call in read.call_args_list]


@pytest.mark.parametrize("erp", ["sqlite", "postgres", "mariadb"], indirect=True)
def test_deletes_are_found_from_the_keys_and_a_restored_row_comes_back(home, erp):
    follow(home, erp)
    assert after(home, erp, "select 1") == (["Ayr", "Ely", "Rye"], [None])
    script = "delete from part where code = 'A'; update part set town = 'Hull', rev = 4 where code = 'B'"
    assert after(home, erp, script) == (["Hull", "Rye"], [None, ["code"]])
    assert after(home, erp, "insert into part values ('York', 'A', 1)")[0] == ["Hull", "Rye", "York"]
    home.undo("dw.part")
    home.undo("dw.part")
    assert after(home, erp, "delete from part where code <> 'B'")[0] == ["Hull"]


def test_a_row_that_leaves_where_is_deleted_and_an_emptied_source_is_held(home, erp):
    follow(home, erp, where="town <> 'Gone'", columns=dimension(town={}))
    home.load()
    assert after(home, erp, "update part set town = 'Gone', rev = 4 where code = 'A'")[0] == ["Ely", "Rye"]
    erp.run("delete from part")
    assert "would delete 2 of the 2" in home.held()


def test_a_bad_row_is_not_missing_and_is_rejected_only_once(home, erp):
    follow(home, erp, ROWS + ", ('Too long', 'D', 0)", dimension(town={"type": "varchar(4)"}))
    home.held()
    home.accept("dw.part")
    erp.run("update part set town = 'Too long', rev = 4 where code = 'A'")
    home.held()
    home.accept("dw.part")
    for script in ("update part set rev = 5 where code = 'B'", "select 1"):
        assert after(home, erp, script) == (["Ayr", "Ely", "Rye"], [None, ["code"]])


def test_members_leave_and_return_at_the_load_when_rows_have_their_own_times(home, erp):
    columns = dimension(town={"scd": "2"}, at={"type": "timestamp", "source": "rev", "format": "epoch_s"})
    follow(home, erp, columns=columns, changed_at="at")
    home.load()
    assert after(home, erp, "delete from part where code = 'A'")[0] == ["Ely", "Rye"]
    assert after(home, erp, "insert into part values ('York', 'A', 9)")[0] == ["Ely", "Rye", "York"]


def test_a_key_with_a_reference_from_a_warehouse_query(home, erp):
    erp.run(f"create table part (town text, code text, rev integer); insert into part values {ROWS}")
    home.deliver("codes.csv", "code A B C")
    home.put("part.sql", "select * from stage.part")
    home.seeds(
        datasets=[
            {"dataset": "erp", "path": "main.part", "connection": "erp"},
            {"dataset": "codes", "path": "codes.csv"},
            {"dataset": "query", "path": "part.sql", "connection": "warehouse"},
        ],
        tables=[
            {"table": "stage.part", "source": "erp", "load": "replace"},
            {"table": "dw.code", "source": "codes"},
            {"table": "dw.part", "source": "query", "watermark": "rev", "deletes": "missing"},
        ],
        columns=[
            *dimension("dw.code"),
            {"table": "dw.part", "column": "code", "key": "business", **reference("dw.code", "code")},
            {"table": "dw.part", "column": "town"},
        ],
    )
    home.load()
    assert after(home, erp, "delete from part where code = 'A'")[0] == ["Ely", "Rye"]
    assert after(home, erp, "insert into part values ('York', 'A', 1)")[0] == ["Ely", "Rye", "York"]


def test_a_read_that_changes_nothing_is_no_delivery_for_max_age(home, erp):
    follow(home, erp, max_age="1h")
    with patch("metaflow_dagster.tables.transaction.now", lambda: now() - timedelta(hours=2)):
        home.load()
    assert home.run().tables[0].stale
    erp.run("delete from part where code = 'A'")
    assert not home.run().tables[0].stale
