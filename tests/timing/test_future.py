from datetime import timedelta

import pytest

from metaflow_dagster.ledger.records import now
from tests.homes import DATED, dimension

TRACKED = dimension(town={"scd": "2"})


def test_a_misdated_file_holds_no_other_and_the_remedy_works(home):
    home.one_table(TRACKED, DATED)
    assert "2062-03-02.csv is dated 2062-03-02" in home.held("in/2062-03-02.csv", "code,town A,Ely")
    home.held("in/2026-03-01.csv", "code,town A,Ayr")
    assert home.rows("town") == [("Ayr",)]
    (home.path / "in/2062-03-02.csv").rename(home.path / "in/2026-03-02.csv")
    home.skip("dw.part")
    home.load()
    assert home.versions("town") == [("Ayr", 1, 2), ("Ely", 2, None)]


@pytest.mark.parametrize(("days", "limit", "loads"), [(1, "", True), (4, "", False), (4, "1w", True), (2, "0d", False)])
def test_the_limit(home, days, limit, loads):
    home.one_table(TRACKED, DATED, max_ahead=limit)
    home.deliver(f"in/{now() + timedelta(days):%Y-%m-%d}.csv", "code,town A,Ayr")
    assert home.run().ok == loads


def test_an_accepted_date_passes_through_staging_reload_and_rebuild(home):
    tables = [
        {"table": "stage.part", "source": "feed", "load": "replace"},
        {"table": "dw.part", "source": "stage.part"},
    ]
    home.seeds(datasets=[{"dataset": "feed", "path": DATED}], tables=tables, columns=TRACKED)
    home.held("in/2062-03-02.csv", "code,town A,Ely")
    home.accept("stage.part")
    home.load()
    assert home.reload("dw.part").ok and home.rebuild("dw.part").ok
    assert home.versions("town") == [("Ely", 2, None)]


def test_a_future_changed_at_is_accepted_once_and_another_is_held(home):
    home.one_table(TRACKED, changed_at="at", deletes="missing")
    assert "in/1.csv:3: 'at' is 2062-03-02" in home.held("in/1.csv", "code,town,at A,Ayr,2026-03-01 B,Ely,2062-03-02")
    home.accept("dw.part")
    home.load("in/2.csv", "code,town,at A,Rye,2026-03-03 B,Ely,2062-03-02")
    assert "in/3.csv:2" in home.held("in/3.csv", "code,town,at A,Ely,2061-01-01 B,Ely,2062-03-02")
    assert home.rows("town", "dw.part_current") == [("Ely",), ("Rye",)]


@pytest.mark.parametrize(
    ("erp", "kind", "load"),
    [("sqlite", "text", "merge"), ("sqlite", "datetime", "append"), ("postgres", "timestamptz", "merge")],
    indirect=["erp"],
)
def test_an_accepted_future_value_is_never_the_watermark(home, erp, kind, load):
    erp.run(f"create table part (code text primary key, at {kind})")
    table = {"load": load, "watermark": "at", "lookback": "" if kind == "text" else "1h"}
    home.one_table([{"table": "dw.part", "column": "code"}], f"{erp.schema}.part", {"connection": "erp"}, **table)
    erp.run("insert into part values ('A', '2026-03-01 10:00:00'), ('B', '2062-03-02 10:00:00')")
    assert "the watermark 'at' is 2062-03-02" in home.held()
    assert home.accept("dw.part").ok
    erp.run("insert into part values ('C', '2026-03-03 10:00:00')")
    home.load()
    assert home.rows("code") == [("A",), ("B",), ("C",)]
    assert home.reload("dw.part").ok
    assert home.rows("code") == [("A",), ("B",), ("C",)]
