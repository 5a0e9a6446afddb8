"""`mfd migrate`: a home that has moved goes on as its twin does, which stayed on DuckDB."""

import os
import shutil
from contextlib import ExitStack

import duckdb
import polars as pl
import pytest

from metaflow_dagster import Home
from metaflow_dagster.errors import Refused, UsageError
from metaflow_dagster.warehouse.duck.warehouse import DuckDBWarehouse
from tests.homes import WAREHOUSES, dimension, scratch_postgres
from tests.operations.processes import Child, mfd, unix_only

TIMES = ["_inserted", "_last_updated", "_load_id"]
CUSTOMERS = "sample_data/raw/customer"


def point_at(home, url, text=""):
    (home.path / "metadata_seeds/settings.toml").write_text(f'warehouse = "{url}"\n{text}')


def content(home, leave_out=TIMES):
    with home.loader() as loader:
        warehouse = loader.ledger.warehouse
        names = [name for name in (*warehouse.tables(), *warehouse.views()) if not name.startswith("_mfd.")]
        tables = {name: pl.concat(warehouse.query(f"select * from {name}")).drop(leave_out) for name in names}
    return {name: (rows.schema, rows.sort(rows.columns).rows()) for name, rows in tables.items()}


def load(home):
    result = home.run()
    assert result.ok, [table for table in result.tables if not table.ok]
    return [each.load_id for table in result.tables for each in table.loads]


def deliver(home, day, city):
    text = (home.path / CUSTOMERS / "2026-03-03.csv").read_text(encoding="utf-8")
    lines = (line for line in text.splitlines() if not line.startswith("C001"))
    new = [f"C001,Mara Quill,mara@example.com,{city},gold", f"N{day},New,n@example.com,{city},gold"]
    (home.path / CUSTOMERS / f"2026-03-{day:02}.csv").write_text("\n".join([*lines, *new, ""]), encoding="utf-8")


@pytest.mark.parametrize("route", ["postgres duckdb", "postgres mssql duckdb"])
def test_the_sample_moves_and_goes_on_as_if_it_had_stayed(tmp_path, route):
    with ExitStack() as stack:
        urls = [stack.enter_context(WAREHOUSES[kind]()) or "duckdb:///back.duckdb" for kind in route.split()]
        moved = Home.init(tmp_path / "moved")
        deliver(moved, 20, "Far")
        last_id = max(load(moved))
        homes = moved, twin = moved, Home(shutil.copytree(moved.path, tmp_path / "twin"))
        for step, url in enumerate(urls):
            before = content(moved, [])
            migrated = moved.migrate(url)
            assert (migrated.ok, migrated.outcome, migrated.left_behind) == (True, "copied", ())
            assert content(moved, []) == before
            point_at(moved, url)
            assert content(moved, []) == before
            assert load(moved) == []
            for home in homes:
                if step:
                    home.undo("dw.customer")  # a load that the previous engine made
                deliver(home, 10 + step, f"Late{step}")
                ids = load(home)
                erased = home.erase("dw.customer", f"C00{2 + step}")
                bytes_remain = home is moved and url.startswith("mssql")
                assert (erased.ok, "sp_clean_db" in str(erased.notes)) == (not bytes_remain, bytes_remain)
                deliver(home, 21 + step, f"Next{step}")
                load(home)
                if home is moved:
                    assert min(ids) > last_id
                    last_id = max(ids)
            assert content(moved) == content(twin), url
            assert moved.query("select name from dw.customer where code = 'C002'")["name"].unique().item() is None


@pytest.fixture
def parts(home):
    home.one_table(dimension(size={"type": "decimal(5,2)", "scd": "2"}), path="in/{date}.csv", description="Parts")
    home.load("in/2026-03-01.csv", "code,size a,1 b,2")
    home.load("in/2026-03-02.csv", "code,size a,3 b,2")
    return home


def test_a_server_gets_the_keys_indexes_and_comments_that_it_would_have_made(parts, tmp_path):
    catalog = """
        select tablename || regexp_replace(indexdef, '.* USING', '') from pg_indexes where schemaname in ('dw', '_mfd')
        union all select obj_description('dw.part'::regclass)
        union all select concat_ws(' ', table_name, column_name, data_type, is_nullable) from information_schema.columns
        where table_schema in ('dw', '_mfd') order by 1"""
    with scratch_postgres() as moved, scratch_postgres() as fresh:
        parts.migrate(moved)
        point_at(parts, fresh)
        parts.load()
        expected = parts.query(catalog)
        point_at(parts, moved)
        assert parts.query(catalog).rows() == expected.rows()


def test_it_changes_no_byte_of_the_origin_and_can_be_repeated_until_the_two_differ(parts):
    before = (parts.path / "warehouse.duckdb").read_bytes()
    assert parts.migrate("duckdb:///new.duckdb", dry_run=True).rows["dw.part"] == 3
    assert not (parts.path / "new.duckdb").exists()
    assert [parts.migrate("duckdb:///new.duckdb").outcome for _ in range(2)] == ["copied", "already there"]
    assert (parts.path / "warehouse.duckdb").read_bytes() == before
    parts.load("in/2026-03-03.csv", "code,size a,4")
    with pytest.raises(Refused, match="is a warehouse already"):
        parts.migrate("duckdb:///new.duckdb")


def test_what_others_made_is_copied_or_named_and_never_overwritten(parts):
    parts.execute("""create table rates as select 1.5 as rate; create table lists as select [1] as a;
        create view dw.mine as select 1""")
    with duckdb.connect(parts.path / "used.duckdb") as used:
        used.execute("create table rates as select 2")
    with pytest.raises(Refused, match=r"already has main\.rates"):
        parts.migrate("duckdb:///used.duckdb")
    migrated = parts.migrate("duckdb:///new.duckdb")
    assert (migrated.rows["main.rates"], migrated.left_behind) == (1, ("dw.mine", "main.lists"))


def test_a_copy_that_differs_is_not_committed(parts, monkeypatch):
    insert = DuckDBWarehouse.insert
    with monkeypatch.context() as patched, pytest.raises(Refused, match=r"other rows of dw\.part"):
        patched.setattr(
            DuckDBWarehouse,
            "insert",
            lambda self, table, rows: insert(self, table, rows.with_columns(pl.col("^size$").round(0) + 1)),
        )
        parts.migrate("duckdb:///new.duckdb")
    assert parts.migrate("duckdb:///new.duckdb").outcome == "copied"


def test_a_value_that_the_new_engine_lacks_names_its_table_and_column(parts):
    parts.execute("update dw.part set code = 'a' || chr(0)")
    with scratch_postgres() as url, pytest.raises(Refused, match=r"dw\.part cannot be copied.*'code'.*NUL"):
        parts.migrate(url)


def test_useless_destinations_are_refused(parts, tmp_path):
    for url in ["duckdb:///warehouse.duckdb", "sqlite:///a.db", "postgresql://u:${UNSET_WORD}@127.0.0.1/a"]:
        with pytest.raises(UsageError):
            parts.migrate(url)
    with pytest.raises(Refused, match="Nothing has been loaded"):
        Home.init(tmp_path / "new").migrate("duckdb:///new.duckdb")


def die_after_copying(path, url, table):
    Home(path).migrate(url, progress=lambda step: (step.table, step.text) == (table, "comparing") and os._exit(9))


@unix_only
@pytest.mark.parametrize("kind", WAREHOUSES)
def test_a_killed_migration_is_run_again(parts, kind):
    expected = content(parts)
    with WAREHOUSES[kind]() as url:
        url = url or "duckdb:///new.duckdb"
        assert Child(die_after_copying, parts.path, url, "dw.part").finish()[0] == 9
        assert "Copied the ledger and 1 table with 3 rows" in Child(mfd, parts.path, "migrate", "--to", url).succeed()
        point_at(parts, url)
        assert content(parts) == expected


def with_queries(home, **queries):
    columns = dimension("dw.Part", Size={"type": "int"}, born={"type": "date"}, price={"type": "decimal(5,2)"})
    for name, sql in queries.items():
        home.put(f"{name}.sql", sql)
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}]
        + [{"dataset": name, "connection": "warehouse", "path": f"{name}.sql"} for name in queries],
        tables=[{"table": "dw.Part", "source": "feed", "deletes": "missing"}]
        + [{"table": f"mart.{name}", "source": name, "load": "replace"} for name in queries],
        columns=columns,
        checks=[{"table": "dw.Part", "check": "half", "sql": "from {this} where size / 2 = 4.5"}],
        views=[{"view": "mart.halves", "sql": "select code, size / 2 as half from dw.part_current"}],
    )
    home.load("in/1.csv", "code,size,born,price a,1,2026-03-01,1.50 A,2,2026-04-01, é,4,,2.25")


@pytest.mark.parametrize("kind", ["postgres", "mssql"])
def test_queries_checks_and_views_go_on_in_their_own_dialect(home, kind):
    with_queries(home, total="select code || '!' as Name, avg(size) as mean, sum(size) as n from dw.part group by all")
    with WAREHOUSES[kind]() as url:
        migrated = home.migrate(url)
        assert (migrated.queries, migrated.query_dialect) == ({}, "duckdb")
        point_at(home, url)
        assert 'query_dialect = "duckdb"' in home.held("in/2.csv", "code,size,born,price a,3,, A,5,, é,4,,")
        point_at(home, url, 'query_dialect = "duckdb"')
        home.load()
        assert home.rows('"Name", mean, n', "mart.total") == [("A!", 5, 5), ("a!", 3, 3), ("é!", 4, 4)]
        assert home.rows("half", "mart.halves") == [(1.5,), (2,), (2.5,)]
        assert "'half'" in home.held("in/3.csv", "code,size,born,price a,9,, A,5,, é,4,,")


def test_queries_that_would_not_work_are_named_before_the_copy_and_after(home):
    with_queries(
        home,
        cut="select cast(price as int) as a from dw.part",
        unnamed="select count(*) from dw.part",
        fine="select code from dw.part",
    )
    said = []
    with scratch_postgres() as url:
        migrated = home.migrate(url, progress=lambda step: said.append(step.text))
    assert "cut.sql" in said[0] and "CAST(price AS INT)" in said[0].replace('"part".', "").replace('"', "")
    assert (migrated.ok, sorted(migrated.queries)) == (False, ["cut.sql (mart.cut)", "unnamed.sql (mart.unnamed)"])


def test_a_query_on_a_view_of_the_seeds_works_on_the_same_engine(home):
    with_queries(home)
    home.seeds(checks=[{"table": "dw.Part", "check": "half", "sql": "from mart.halves where half > 9"}])
    assert home.migrate("duckdb:///new.duckdb").queries == {}
