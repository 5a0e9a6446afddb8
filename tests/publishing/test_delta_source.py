"""A Delta table as a source."""

import shutil
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
from deltalake import DeltaTable, write_deltalake

from tests.homes import dimension

DELTA = {"format": "delta"}


def write(home, mode="overwrite", options=None, **columns):
    write_deltalake(home.path / "lake/part", pl.DataFrame(columns), mode=mode, **options or {})


def test_a_new_version_is_a_new_delivery(any_home):
    home = any_home
    home.one_table(dimension(town={"scd": "2"}), "lake/part", DELTA, deletes="missing")
    write(home, code=["A", "B"], town=["Ayr", "Ely"])
    (load,) = home.load()
    assert load.delivery.startswith("lake/part version 0") and home.load() == []
    write(home, "append", code=["C"], town=["Hull"])
    DeltaTable(home.path / "lake/part").delete("code = 'B'")
    (load,) = home.load()
    assert (load.counts.inserted, load.counts.deleted) == (1, 1)
    assert not home.undo("dw.part").read_again and home.load() == []
    shutil.rmtree(home.path / "lake")
    for town in ("Rye", "Rye", "Wick"):  # another table, which reaches the same version
        write(home, code=["A", "B"], town=[town, "Ely"])
    home.load()
    assert home.rows("town", where="code = 'A'") == [("Ayr",), ("Wick",)]
    assert home.reload("dw.part").ok and home.rebuild("dw.part", lose_history=True).ok
    assert home.rows("town") == [("Ely",), ("Wick",)]
    assert home.harvest().ok


def test_types_partitions_and_where(home):
    home.one_table([{"table": "dw.part", "column": "*"}], "lake/{table}", DELTA, load="replace", where="n > 1")
    values = {"at": [datetime(2026, 3, 1, 6, tzinfo=UTC)] * 2, "price": [Decimal("1.10")] * 2, "tags": [["a"], ["b"]]}
    write(home, options={"partition_by": "site"}, n=[1, 2], site=["n", "a/b"], place=[{"town": "Ayr"}] * 2, **values)
    home.load()
    assert home.rows('n, site, "place.town", "at", price, tags') == [
        (2, "a/b", "Ayr", datetime(2026, 3, 1, 6), Decimal("1.10"), '["b"]')
    ]
    DeltaTable(home.path / "lake/part").delete()
    assert "would remove" in home.held()


def test_a_watermark_appends_only_the_new_rows(home):
    home.one_table([{"table": "dw.part", "column": "*"}], "lake/part", DELTA, load="append", watermark="n")
    write(home, n=[1, 2])
    home.load()
    write(home, "append", n=[2, 3])
    home.load()
    DeltaTable(home.path / "lake/part").optimize.compact()
    home.load()
    assert home.rows("n") == [(1,), (2,), (2,), (3,)]


def test_a_held_version_can_be_skipped_and_a_missing_table_fails_until_it_is_back(home):
    home.one_table(dimension(), "lake/part", DELTA)
    assert "There is no Delta table at lake/part" in home.run().tables[0].failure
    write(home, code=["A", None])
    assert "version 0" in home.held()
    home.skip("dw.part")
    assert home.load() == []
    write(home, code=["A"])
    home.load()
    (home.path / "lake").rename(home.path / "away")
    assert not home.run().ok
    (home.path / "away").rename(home.path / "lake")
    assert home.load() == [] and home.status().ok


def test_discover_does_not_take_a_delta_table_for_parquet_files(home):
    write(home, code=["A"])
    home.deliver("lake/town.csv", "code,town A,Ayr")
    assert "dataset of format 'delta'" in " ".join(home.discover("lake").notes)
    assert [name.partition(".")[2] for name in home.catalog().tables] == ["town"]


def test_erase_reaches_a_table_that_reads_a_copy(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}, {"dataset": "lake", "path": "lake/part", **DELTA}],
        tables=[{"table": "dw.part", "source": "feed", "publish": "lake"}, {"table": "dw.back", "source": "lake"}],
        columns=[*dimension(town={"sensitive": "true"}), *dimension("dw.back", town={})],
    )
    home.deliver("in/1.csv", "code,town A,Ayr B,Ely")
    home.run("dw.part")
    home.load()
    assert home.erase("dw.part", "A").ok
    assert home.rows("code, town", "dw.back") == [("A", None), ("B", "Ely")]
