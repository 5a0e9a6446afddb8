from datetime import date
from decimal import Decimal

import pytest

from metaflow_dagster.errors import MetadataError
from tests.homes import DATED
from tests.landing.layouts import QTY, settled, text_of


def to_files(home, source, target, load="replace", dependent=None, columns=QTY, timezone="", **table):
    tables = [{"table": "lake.part", "source": "feed", "target": "out", "load": load, **table}]
    tables += [{"table": "dw.part", "source": "lake.part", "load": dependent}] if dependent else []
    home.seeds(
        datasets=[{"dataset": "feed", "path": source}, {"dataset": "out", "path": target, "timezone": timezone}],
        tables=tables,
        columns=[{**column, "table": "*.part"} for column in columns],
    )


def written(home):
    files = (path.relative_to(home.path).as_posix() for path in (home.path / "out").rglob("*") if path.is_file())
    return {path.removeprefix("out/"): text_of(home, path) for path in files}


@pytest.mark.parametrize("extension", ["csv", "tsv", "psv", "csv.gz", "parquet", "pq", "json", "jsonl", "xlsx"])
def test_each_format_carries_values_on_to_a_dependent(home, extension):
    columns = [{"column": name, "type": kind} for name, kind in [("a", "text"), ("b", "decimal(9,2)"), ("c", "date")]]
    to_files(home, DATED, f"out/{{table}}/{{date:%Y/%m/%d}}.{extension}", dependent="append", columns=columns)
    home.deliver("in/2026-03-01.csv", "a,b,c 007,1.50,2026-01-31")
    home.load("in/2026-03-02.csv", "a,b,c =1+1,,")
    assert home.rows("a, b, c") == [("007", Decimal("1.50"), date(2026, 1, 31)), ("=1+1", None, None)]
    assert (home.path / f"out/part/2026/03/02.{extension}").is_file()


@pytest.mark.parametrize(("extension", "separator"), [("csv", ","), ("tab", "\t"), ("psv", "|")])
def test_every_delimited_target_keeps_values_as_written(home, extension, separator):
    to_files(home, DATED, f"out/part.{extension}", columns=[])
    home.load("in/2026-03-01.csv", "a,b 1.10,x 1.2,y")
    lines = (home.path / f"out/part.{extension}").read_text().splitlines()
    assert [line.split(separator) for line in lines] == [["a", "b"], ["1.10", "x"], ["1.2", "y"]]


def test_a_parameter_cannot_ask_for_a_format_that_is_only_read(home):
    to_files(home, DATED, "out/{name}", parameters="target.name=part.ods")
    assert "ods files can be read but not written" in home.held("in/2026-03-01.csv", "qty 1")


def test_the_path_takes_parameters_from_the_source_and_from_the_table(home):
    to_files(home, "in/{division}/{date}.csv", "out/{zone}/{division}.csv", parameters="target.zone=clean")
    home.deliver("in/north/2026-03-01.csv", "qty 1")
    home.load("in/south/2026-03-01.csv", "qty 2")
    assert written(home) == {"clean/north.csv": "qty 1", "clean/south.csv": "qty 2"}


def test_a_time_in_the_path_is_in_the_targets_zone(home):
    to_files(home, "in/{date:%Y%m%dT%H}.csv", "out/{date:%Y%m%dT%H}.csv", timezone="Asia/Tokyo")
    home.load("in/20260301T20.csv", "qty 1")
    assert list(written(home)) == ["20260302T05.csv"]


def test_a_late_delivery_gets_its_own_dated_file(home):
    to_files(home, DATED, "out/{date}.csv")
    home.load("in/2026-03-02.csv", "qty 2")
    home.load("in/2026-03-01.csv", "qty 1")
    assert written(home) == {"2026-03-01.csv": "qty 1", "2026-03-02.csv": "qty 2"}


def test_a_late_delivery_does_not_overwrite_a_newer_one_of_its_month(home):
    to_files(home, DATED, "out/{date:%Y-%m}.csv")
    home.load("in/2026-03-02.csv", "qty 2")
    home.load("in/2026-03-01.csv", "qty 1")
    assert written(home) == {"2026-03.csv": "qty 2"}
    assert settled(home)


def test_one_scope_never_overwrites_an_older_file_of_another(home):
    to_files(home, "in/{division}/{date}.csv", "out/{date}.csv")
    home.deliver("in/north/2026-03-01.csv", "qty 1")
    home.load("in/north/2026-03-02.csv", "qty 2")
    assert "would overwrite out/2026-03-01.csv" in home.held("in/south/2026-03-01.csv", "qty 3")


def test_append_overwrites_only_the_file_of_the_delivery_that_it_corrects(home):
    to_files(home, "in/*_{date}.csv", "out/{date}.csv", "append")
    home.load("in/a_2026-03-01.csv", "qty 1")
    home.load("in/a_2026-03-01.csv", "qty 2")
    assert "would overwrite" in home.held("in/b_2026-03-01.csv", "qty 3")
    assert written(home) == {"2026-03-01.csv": "qty 2"}


def test_replacing_a_file_that_grew_leaves_none_of_its_earlier_rows(home):
    to_files(home, "in/*.csv", "out/{date:%Y%m%dT%H%M%S%f}.csv", "append", "append", on_rewrite="replace")
    for lines in ("qty 1", "qty 1 2", "qty 3"):
        home.load("in/a.csv", lines)
    assert sorted(written(home).values()) == ["qty", "qty 3"]
    assert home.rows("qty") == [(3,)]


def test_an_empty_first_delivery_writes_no_file_and_holds_no_dependent(home):
    to_files(home, DATED, "out/{date}.csv", "append", "append")
    home.deliver("in/2026-03-01.csv", "qty")
    home.load("in/2026-03-02.csv", "qty 1")
    assert written(home) == {"2026-03-02.csv": "qty 1"}
    assert home.rows("qty") == [(1,)]


def test_a_target_does_not_shrink_to_nothing(home):
    to_files(home, "in/*.csv", "out/part.csv")
    home.load("in/a.csv", "qty 1")
    assert "remove 1 of the 1" in home.held("in/a.csv", "qty")
    assert written(home) == {"part.csv": "qty 1"}


def test_a_reload_rewrites_each_dated_file_however_the_table_grew(home):
    to_files(home, DATED, "out/{date}.csv", dependent="append", max_deletes="1")
    home.deliver("in/2026-03-01.csv", "qty,n 1,5")
    home.load("in/2026-03-02.csv", "qty,n 2,6 3,7 4,8")
    columns = [{**QTY[0], "source": "n|qty"}]
    to_files(home, DATED, "out/{date}.csv", dependent="append", columns=columns, max_deletes="1")
    home.reload("lake.part")
    assert written(home) == {"2026-03-01.csv": "qty 5", "2026-03-02.csv": "qty 6 7 8"}
    assert home.rows("qty") == [(5,), (6,), (7,), (8,)]
    assert home.status("lake.part").tables[0].rows == 3


def test_a_written_file_that_is_gone_holds_the_dependent_until_a_reload(home):
    to_files(home, "in/*.csv", "out/part.csv", dependent="replace")
    home.deliver("in/a.csv", "qty 1")
    home.run("lake.part")
    (home.path / "out/part.csv").unlink()
    assert "mfd reload lake.part" in home.held()
    home.reload("lake.part")
    home.load()
    assert home.rows("qty") == [(1,)]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("in/*.csv", "in/all.csv"),
        ("in/part.csv", "out/../in/{table}.CSV"),
        ("**/*.csv", "out/{date}.csv"),
        ("in/{site}/{date}.csv", "in/{site}/{date}.csv"),
        ("in/*.csv", "link/all.csv"),
    ],
)
def test_a_target_may_not_be_among_its_sources_files(home, source, target):
    (home.path / "link").symlink_to("in")
    to_files(home, source, target)
    with pytest.raises(MetadataError, match="overwrite its own source"):
        home.validate()
    to_files(home, source, target.removesuffix(".csv").removesuffix(".CSV") + ".parquet")
    home.validate()


def test_a_target_may_not_be_among_the_files_of_a_source_upstream(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}, {"dataset": "out", "path": "in/all.csv"}],
        tables=[
            {"table": "stg.part", "source": "feed", "load": "replace"},
            {"table": "lake.part", "source": "stg.part", "load": "replace", "target": "out"},
        ],
    )
    with pytest.raises(MetadataError, match=r"'in/all\.csv', which stg\.part reads"):
        home.validate()


def test_a_delivery_with_no_rows_keeps_the_row_count(home):
    to_files(home, DATED, "out/{date}.csv", "append")
    home.load("in/2026-03-01.csv", "qty 1 2")
    home.load("in/2026-03-02.csv", "qty")
    assert home.status().tables[0].rows == 2


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_a_new_warehouse_takes_over_the_files_that_it_would_write_the_same(home, extension):
    to_files(home, DATED, f"out/{{date}}.{extension}", "append", "append")
    home.deliver("in/2026-03-01.csv", "qty 1")
    home.load("in/2026-03-02.csv", "qty 2")
    (home.path / "warehouse.duckdb").unlink()
    assert "no load of this warehouse wrote" in home.held("in/2026-03-02.csv", "qty 3")
    (home.path / f"out/2026-03-02.{extension}").unlink()
    home.load()
    assert home.rows("qty") == [(1,), (3,)]
