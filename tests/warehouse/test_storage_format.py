"""How a DuckDB warehouse is stored, and `compact`."""

import duckdb
import pytest

from metaflow_dagster.errors import Refused, Unavailable
from tests.homes import ScratchHome, dimension, scratch_postgres


def storage_version(home):
    with duckdb.connect(home.path / "warehouse.duckdb", read_only=True) as connection:
        return connection.sql("select tags['storage_version'] from duckdb_databases() where not internal").fetchall()


def test_a_new_warehouse_keeps_the_older_format_through_an_erasure(home):
    home.one_table(dimension(name={"sensitive": "true"}))
    home.load("in/1.csv", "code,name A,Ada")
    assert storage_version(home) == [("v1.2.0+",)]
    home.erase("dw.part", "A")
    assert storage_version(home) == [("v1.2.0+",)]


def test_compact_compresses_an_old_file_and_loads_go_on(home):
    home.execute("""
        set force_compression = 'uncompressed';
        create table mine as select i, 'The same words in every row' as words from range(100000) t(i);
        create view few as from mine where i < 2
    """)
    home.one_table(dimension(town={"scd": "2"}))
    home.load("in/1.csv", "code,town A,Ayr")
    assert storage_version(home) != [("v1.2.0+",)]

    compacted = home.compact()

    assert compacted.bytes_after == (home.path / "warehouse.duckdb").stat().st_size < compacted.bytes_before / 3
    assert storage_version(home) == [("v1.2.0+",)]
    assert home.rows("i", "few") == [(0,), (1,)]
    (load,) = home.load("in/2.csv", "code,town A,Ayr B,Rye")
    assert (load.counts.inserted, load.counts.updated) == (1, 0)
    assert home.rows("sk, code", "dw.part_current") == [(1, "A"), (2, "B")]


def test_a_file_that_needs_a_later_format_is_left_as_it_is_and_can_be_erased_from(home):
    home.execute("create table mine as select 1::variant as anything")
    home.one_table(dimension(name={"sensitive": "true"}))
    home.load("in/1.csv", "code,name A,Ada")
    with pytest.raises(Unavailable, match="VARIANT"):
        home.compact()
    home.erase("dw.part", "A")
    assert home.rows("code, name") == [("A", None)]
    assert [path.name for path in home.path.glob("*warehouse*")] == ["warehouse.duckdb"]


def test_compact_makes_no_warehouse(home):
    home.one_table(dimension())
    with pytest.raises(Refused, match="nothing to compact"):
        home.compact()
    assert not (home.path / "warehouse.duckdb").exists()


def test_compact_leaves_postgres_to_the_server(tmp_path):
    with scratch_postgres() as url:
        home = ScratchHome(tmp_path, url)
        home.one_table(dimension())
        home.load("in/1.csv", "code A")
        with pytest.raises(Refused, match="Only a DuckDB warehouse"):
            home.compact()
