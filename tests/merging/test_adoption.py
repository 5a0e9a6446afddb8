import re

import pytest

from tests.homes import DATED, dimension

VERSIONED = """
    create schema dw;
    create table dw.part (sk int primary key, code varchar(9), town text, since date, until date, note text);
    insert into dw.part values
        (5, 'A', 'Ayr', '2026-03-01', '2026-03-03', 'one'), (9, 'A', 'Rye', '2026-03-04', '9999-12-31', 'two'),
        (7, 'B', 'Ely', '2026-03-02', '9999-12-31', 'three')
"""
RENAMED = '[audit_columns]\nvalid_from = "since"\nvalid_to = "until"\n'


def test_keys_stay_and_equal_rows_are_not_changed(any_home):
    any_home.execute(
        """create schema dw; create table dw.part (sk int, code text, size smallint, "DWhash" bytea);
        insert into dw.part values (30, 'A', 1, 'x'), (4, 'B', 2, 'y')"""
    )
    any_home.settings('[audit_columns]\nrow_hash = "DWhash"\n')
    any_home.one_table(dimension(size={"type": "int"}))
    (load,) = any_home.load("in/1.csv", "code,size A,1 B,70000 C,3")
    assert (load.counts.inserted, load.counts.updated, load.counts.ignored) == (1, 1, 1)
    assert any_home.rows('sk, size, octet_length("DWhash"), _is_deleted') == [
        (4, 70000, 32, False),
        (30, 1, 32, False),
        (31, 3, 32, False),
    ]


def test_rows_without_a_key_get_one(home):
    home.execute("create schema dw; create table dw.part as from (values ('A'), ('B')) t(code)")
    home.one_table(dimension())
    home.load("in/1.csv", "code C")
    assert home.rows("sk, code") == [(1, "A"), (2, "B"), (3, "C")]


def test_versions_are_continued_and_otherwise_left_alone(any_home):
    any_home.execute(VERSIONED)
    any_home.settings(RENAMED)
    any_home.one_table(dimension(town={"scd": "2"}), path=DATED)
    any_home.load("in/2026-03-09.csv", "code,town A,Wem B,Ely")
    any_home.load("in/2026-03-06.csv", "code,town A,Ash")
    rows = any_home.rows("sk, town, note, since, until, _is_current, _is_deleted")
    assert [(*row[:3], row[3].day, row[4] and row[4].day, *row[5:]) for row in rows] == [
        (5, "Ayr", "one", 1, 3, False, False),
        (7, "Ely", "three", 2, 31, True, False),
        (9, "Rye", "two", 4, 6, False, False),
        (10, "Wem", None, 9, None, True, False),
        (11, "Ash", None, 6, 9, False, False),
    ]


def test_a_delivery_older_than_the_adopted_history_is_held(home):
    home.execute(VERSIONED)
    home.settings(RENAMED)
    home.one_table(dimension(town={"scd": "2"}), path=DATED)
    assert "runs to 2026-03-04" in home.held("in/2026-03-02.csv", "code,town A,Wem")


@pytest.mark.parametrize(
    ("damage", "scd", "says"),
    [
        ("select 1", "1", "more than one row for 'A'"),
        ("update dw.part set until = '2026-03-05' where sk = 5", "2", "versions that overlap for 'A'"),
    ],
)
def test_a_table_that_is_already_wrong_is_refused_and_left_as_it_is(home, damage, scd, says):
    home.execute(f"{VERSIONED}; {damage}")
    home.settings(RENAMED)
    before = home.rows("*")
    home.one_table(dimension(town={"scd": scd}), path=DATED)
    assert says in home.held("in/2026-03-09.csv", "code,town A,Wem")
    assert home.rows("*") == before


def test_a_table_whose_ledger_was_lost_keeps_its_rows_through_undo(home):
    home.one_table(dimension())
    home.load("in/1.csv", "code A")
    home.execute("drop schema _mfd cascade")
    (home.path / "in/1.csv").unlink()
    home.load("in/2.csv", "code B")
    home.undo("dw.part")
    assert home.rows("code") == [("A",)]


@pytest.mark.parametrize(
    ("made", "says", "cure"),
    [
        ("table dw.part (code text, note text not null)", r"part\.note is NOT NULL.*map it", "drop table dw.part"),
        ("table dw.part (code text, size int not null)", r"part\.size is NOT NULL.*coalesce", "drop table dw.part"),
        ("table dw.part (code text check (code = 'A'))", "drop that constraint", "drop table dw.part"),
        ("view dw.part as select 1 as a", r"view .* named dw\.part,.*tables\.csv", "drop view dw.part"),
        ("table dw.part_current (a int)", r"table named dw\.part_current,.*tables\.csv", "drop table dw.part_current"),
    ],
)
def test_what_stands_in_the_way_is_named_with_a_remedy(any_home, made, says, cure):
    any_home.execute(f"create schema dw; create {made}")
    any_home.one_table(dimension(size={"type": "int"}), deletes="missing")
    any_home.deliver("in/1.csv", "code,size A,1 B,")
    (table,) = any_home.run().tables
    assert re.search(says, table.failure or table.hold.reason)
    any_home.execute(cure)
    any_home.load()
    assert any_home.rows("code, size") == [("A", 1), ("B", None)]


def test_a_stored_end_of_day_is_not_taken_for_null(any_home):
    any_home.execute("create schema dw; create table dw.part (sk bigint, code text, closes time)")
    any_home.execute("insert into dw.part values (1, 'A', '24:00:00')")
    any_home.one_table(dimension(closes={"type": "time"}))
    any_home.deliver("in/1.csv", "code,closes A,")
    (table,) = any_home.run().tables
    assert "24:00" in (table.failure or table.hold.reason)
