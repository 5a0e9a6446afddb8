"""Work that cannot be done, or has still to be, never passes for done."""

import pytest

from metaflow_dagster.cli import main
from metaflow_dagster.errors import MetadataError
from metaflow_dagster.sources.queries import is_polled
from tests.homes import DATED, dimension, reference

QUERY = {"dataset": "query", "connection": "warehouse", "path": "q.sql"}
SHARE = '[connections.share]\nurl = "mount"'


def test_run_and_status_name_the_table_that_pending_deliveries_wait_for(home, capsys):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}],
        tables=[{"table": "stg.part", "source": "feed", "load": "replace"}, {"table": "dw.part", "source": "stg.part"}],
        columns=dimension(),
    )
    home.deliver("in/2026-03-01.csv", "code A")
    home.deliver("in/2026-03-02.csv", "code B")
    assert main(["run", "stg.part", "--home", str(home.path)]) == 0
    assert "Still pending for stg.part: 1, until dw.part has moved on" in capsys.readouterr().out
    assert main(["status", "--home", str(home.path)]) == 0
    assert "dw.part has to move on first" in capsys.readouterr().out
    assert [table.pending_until for table in home.run().tables] == [None, None]


@pytest.mark.parametrize("table", ["raw.part", "raw.*"])
def test_a_connection_whose_folder_is_missing_fails_until_it_is_there(home, table):
    home.settings(SHARE)
    home.seeds(
        datasets=[{"dataset": "feed", "path": "{table}.csv", "connection": "share"}],
        tables=[{"table": table, "source": "feed", "load": "replace"}],
    )
    (result,) = home.run().tables
    assert "of connection 'share' is not there" in result.failure
    assert not home.harvest().ok
    (home.path / "mount").mkdir()
    assert home.run().ok


def test_a_folder_that_a_table_writes_to_need_not_exist_yet(home):
    home.settings(SHARE)
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}, {"dataset": "out", "path": "a.csv", "connection": "share"}],
        tables=[
            {"table": "lake.part", "source": "feed", "load": "replace", "target": "out"},
            {"table": "raw.part", "source": "out", "load": "replace"},
        ],
    )
    assert home.run().ok


def test_appending_a_query_that_reads_no_table_of_the_catalog_needs_a_watermark(home):
    home.put("q.sql", "select * from other.part")
    home.seeds(datasets=[QUERY], tables=[{"table": "dw.part", "source": "query", "load": "append"}])
    with pytest.raises(MetadataError, match=r"tables\.csv:2: load=append would add all rows"):
        home.validate()


@pytest.mark.parametrize(("reads", "polled"), [("raw.a", False), ("other.b", True), ("raw.a, other.b", True)])
def test_a_query_is_polled_if_it_reads_a_table_outside_the_catalog(home, reads, polled):
    home.put("q.sql", f"select * from {reads}")
    home.seeds(
        datasets=[QUERY, {"dataset": "feed", "path": "in/*.csv"}],
        tables=[{"table": t, "source": s, "load": "replace"} for t, s in (("raw.a", "feed"), ("dw.b", "query"))],
    )
    catalog = home.catalog()
    assert [is_polled(table, catalog) for table in catalog.select(())] == [False, polled]


@pytest.mark.parametrize("source", ["dw.sale", "query"])
def test_a_table_built_from_a_fact_follows_its_corrected_references(any_home, source):
    home = any_home
    home.put("q.sql", "select part from dw.sale")
    home.seeds(
        datasets=[QUERY, {"dataset": "feed", "path": DATED}, {"dataset": "sales", "path": "sales/*.csv"}],
        tables=[
            {"table": "dw.part", "source": "feed"},
            {"table": "dw.sale", "source": "sales", "load": "append"},
            {"table": "mart.sale", "source": source, "load": "replace"},
        ],
        columns=[
            *dimension(colour={"scd": "2"}),
            {"table": "dw.sale", "column": "part", **reference("dw.part", "code", as_of="current")},
        ],
    )
    home.deliver("sales/1.csv", "code A")
    home.load("in/2026-03-01.csv", "code,colour A,red")
    home.load("in/2026-03-02.csv", "code,colour A,blue")
    assert home.rows("part", "mart.sale") == home.rows("part", "dw.sale") == [(2,)]
    assert home.load() == []
    home.undo("dw.part")
    home.load()
    assert home.rows("part", "mart.sale") == home.rows("part", "dw.sale") == [(1,)]


def test_an_untyped_column_fed_from_text_keeps_its_stored_type(any_home):
    any_home.execute("create schema dw; create table dw.part (sk bigint, code text, qty int)")
    any_home.one_table(dimension(qty={"type": ""}))
    any_home.load("in/1.csv", "code,qty A,5")
    assert any_home.rows("qty") == [(5,)]
    assert "'many'" in any_home.held("in/2.csv", "code,qty A,many")


def test_a_remedy_quotes_an_odd_name_and_the_name_selects_its_table(home):
    name = "dw.parts, old+"
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}],
        tables=[{"table": name, "source": "feed"}],
        columns=dimension(name),
    )
    home.held("in/1.csv", "kode A")
    (home.path / "in/1.csv").unlink()
    assert f"`mfd skip '{name}'`" in home.run([name]).tables[0].hold.reason


def test_a_table_built_from_a_fact_follows_a_staged_parent_through_all_its_batches(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "sales", "path": "sales/*.csv"}],
        tables=[
            {"table": "stg.part", "source": "feed", "load": "replace"},
            {"table": "dw.part", "source": "stg.part"},
            {"table": "dw.sale", "source": "sales", "load": "append"},
            {"table": "mart.sale", "source": "dw.sale", "load": "replace"},
        ],
        columns=[
            *dimension(colour={"scd": "2"}),
            {"table": "dw.sale", "column": "part", **reference("dw.part", "code", as_of="current")},
        ],
    )
    home.deliver("sales/1.csv", "code A")
    home.load("in/2026-03-01.csv", "code,colour A,red")
    home.deliver("in/2026-03-02.csv", "code,colour A,blue")
    home.load("in/2026-03-03.csv", "code,colour A,green")
    assert home.rows("part", "mart.sale") == [(3,)]
