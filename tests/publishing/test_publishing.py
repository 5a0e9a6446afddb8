"""A published copy equals its table after every command."""

import json
import os
import shutil
import subprocess
import time
from datetime import timedelta
from unittest.mock import patch

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from metaflow_dagster.datasets.delta import writing
from metaflow_dagster.datasets.delta.folder import DeltaFolder
from metaflow_dagster.errors import MetadataError, Unavailable
from metaflow_dagster.ledger.copies import Copies
from metaflow_dagster.tables.layout import AUDIT_TYPES
from tests.homes import DATED, WAREHOUSES, dimension, reference
from tests.object_stores import new_bucket, new_container
from tests.operations.processes import Child, mfd, unix_only, wait_until
from tests.publishing.copies import assert_equal, commits, read_delta
from tests.servers import server

DELTA = {"path": "lake/{table}", "format": "delta"}
PARQUET = {"path": "lake/{table}.parquet"}
FORMATS = pytest.mark.parametrize("lake", [DELTA, PARQUET], ids=["delta", "parquet"])
TOWN = {"town": {"scd": "2", "sensitive": "true"}}


def star(home, lake=DELTA, part=None, columns=TOWN, on_missing="", **sale):
    name = (part or {}).get("table", "dw.part")
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "s", "path": "s/*.csv"}, {"dataset": "lake", **lake}],
        tables=[
            {"table": name, "source": "feed", "publish": "lake", **(part or {})},
            {"table": "dw.sale", "source": "s", "load": "append", "publish": "lake", **sale},
        ],
        columns=[
            *dimension(name, **columns),
            {"table": "dw.sale", "column": "sold", "type": "date"},
            {"table": "dw.sale", "column": "part", **reference(name, "code", as_of="sold", on_missing=on_missing)},
        ],
    )


def start(home, *arguments, **cells):
    star(home, *arguments, **cells)
    home.deliver("in/2026-03-01.csv", "code,town,size A,Auchtermuchty,1 B,Ely,2")
    home.deliver("in/2026-03-09.csv", "code,town,size A,Rye,1")
    home.load("s/1.csv", "sold,code 2026-03-05,A")


def check(home, names=("part", "sale")):
    for name in names:
        place = home.path / "lake" / name
        copy = read_delta(place) if place.is_dir() else pl.read_parquet(f"{place}.parquet")
        assert_equal(copy, home.query(f"select * from dw.{name}"))


def states(home):
    return [table.state for table in home.status().tables]


def data_files(home, name="part"):
    return sorted((home.path / "lake" / name).glob("*.parquet"))


def files_with(home, text):
    files = [path for path in (home.path / "lake").rglob("*") if path.is_file()]
    return [p for p in files if text in (str(pl.read_parquet(p).rows()) if p.suffix == ".parquet" else p.read_text())]


@FORMATS
def test_the_copy_follows_every_load_and_repair(any_home, lake):
    home = any_home
    start(home, lake, max_rejects="0")
    home.deliver("s/2.csv", "sold,code 2026-03-05,Z")
    home.deliver("in/2026-03-03.csv", "code,town A,Hull")
    in_capitals = {"town": {**TOWN["town"], "expression": "upper(town)"}}
    for command in (
        lambda: home.run("dw.sale"),  # infers a member
        lambda: home.run("dw.part"),  # corrects a reference
        lambda: home.undo("dw.part"),
        lambda: home.undo("dw.part", "in/2026-03-09.csv"),
        lambda: (star(home, lake, columns=in_capitals, max_rejects="0"), home.reload("dw.part")),
        lambda: home.rebuild("dw.part"),
        lambda: home.undo("dw.sale"),
        lambda: (home.deliver("s/3.csv", "sold,code 2026-03-06,B never,B"), home.run(), home.accept("dw.sale")),
        lambda: home.erase("dw.part", "A"),
    ):
        before = [home.query(f"select * from dw.{name}").rows() for name in ("part", "sale")]
        command()
        assert before != [home.query(f"select * from dw.{name}").rows() for name in ("part", "sale")]
        check(home)
    assert states(home) == ["loaded", "loaded"]


@FORMATS
def test_the_copy_follows_edits_of_the_seeds(home, lake):
    start(home, lake)
    for columns in (
        {**TOWN, "size": {"type": "int"}},
        {**TOWN, "size": {"type": "decimal(20,2)"}},
        {**TOWN, "area": {"type": "decimal(20,2)", "source": "size", "renamed_from": "size"}},
    ):
        star(home, lake, columns=columns)
        home.load()
        check(home)
        home.reload("dw.part")
        check(home)
    star(home, lake, {"table": "dw.item", "renamed_from": "dw.part"})
    home.load()
    check(home, ["item", "sale"])


def test_added_rows_are_appended_and_an_idle_run_writes_nothing(any_home):
    home = any_home
    start(home, on_missing="unknown")
    first = data_files(home, "sale")
    home.load("s/2.csv", "sold,code 2026-03-06,B 2026-03-06,B")
    home.load("in/2026-03-10.csv", "code,town C,Hull")
    (new,) = set(data_files(home, "sale")) - set(first)
    assert pl.read_parquet(new).height == 2
    assert commits(home.path / "lake/sale")[1:] == commits(home.path / "lake/part")[1:] == ["Append"]
    with patch.object(DeltaFolder, "open", side_effect=AssertionError):
        home.load()
    home.load("s/3.csv", "sold,code 2026-03-06,Z")
    check(home)
    assert -1 in read_delta(home.path / "lake/part")["sk"]


def test_plan_publishes_nothing_and_a_copy_catches_up_after_a_pause(home):
    star(home)
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    assert home.plan().ok and not (home.path / "lake").exists()
    start(home)
    star(home, publish="")
    home.load("in/2026-03-03.csv", "code,town A,Hull")
    star(home)
    assert states(home) == ["loaded", "pending"]
    home.load()
    check(home)


@FORMATS
def test_a_copy_that_was_deleted_or_edited_is_written_again(home, lake):
    start(home, lake)
    shutil.rmtree(home.path / "lake")
    home.load()
    check(home)
    if lake is DELTA:
        DeltaTable(home.path / "lake/sale").delete()
    else:
        pl.DataFrame({"a": [1]}).write_parquet(home.path / "lake/sale.parquet")
    home.load()
    check(home)


@FORMATS
def test_a_copy_goes_back_with_a_restored_warehouse(home, lake):
    start(home, lake)
    backup = (home.path / "warehouse.duckdb").read_bytes()
    home.load("s/2.csv", "sold,code 2026-03-06,B")
    (home.path / "s/2.csv").unlink()
    home.put("warehouse.duckdb", backup)
    home.load()
    check(home)


def test_small_files_are_joined_and_anothers_optimize_costs_no_rewrite(home):
    start(home)
    with patch.object(writing, "SMALL_FILES", 3):
        for number in range(2, 5):
            home.load(f"s/{number}.csv", f"sold,code 2026-03-0{number},B")
    table = DeltaTable(home.path / "lake/sale")
    assert len(table.file_uris()) == 2
    table.optimize.compact()
    home.load("s/5.csv", "sold,code 2026-03-05,B")
    check(home)
    assert set(commits(home.path / "lake/sale")[1:]) == {"Append"}
    assert not [path for path in (home.path / "lake/sale/_delta_log").glob("*.json") if "2026-03" in path.read_text()]


@pytest.mark.parametrize("step", [(writing, "_schema"), (Copies, "save")], ids=["before commit", "after commit"])
def test_an_interrupted_run_leaves_the_old_copy_or_the_new(home, step):
    start(home)
    old, real = read_delta(home.path / "lake/sale"), getattr(*step)

    def interrupted(*arguments):
        if len(data_files(home, "sale")) > 1:
            raise KeyboardInterrupt
        return real(*arguments)

    with patch.object(*step, interrupted), pytest.raises(KeyboardInterrupt):
        home.load("s/2.csv", "sold,code 2026-03-06,B")
    assert read_delta(home.path / "lake/sale").height == old.height + (step[0] is Copies)
    assert states(home) == ["loaded", "pending"]
    home.load()
    check(home)


@FORMATS
def test_a_failure_leaves_the_load_committed_and_is_retried(any_home, lake):
    home = any_home
    star(home, lake)
    home.put("lake", "a file in the way")
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    home.deliver("s/1.csv", "sold,code 2026-03-05,A")
    result = home.run()
    assert all(table.loads and "is loaded, but its published copy" in table.failure for table in result.tables)
    assert [(each.state, each.remedy) for each in home.status().tables][1] == ("failed", "mfd run dw.sale")
    with pytest.raises(Unavailable, match="was taken back"):
        home.undo("dw.sale")
    assert not home.erase("dw.part", "A").ok
    (home.path / "lake").unlink()
    home.load()
    check(home)
    assert home.status().ok


@pytest.mark.parametrize("other", ["files", "table"])
def test_a_folder_that_holds_something_else_is_left_alone(home, other):
    star(home)
    if other == "files":
        home.put("lake/part/mine/notes.txt", "mine")
    else:
        write_deltalake(home.path / "lake/part", pl.DataFrame({"a": [1]}))
    before = sorted((home.path / "lake").rglob("*"))
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    assert "which was not published from here" in home.run().tables[0].failure
    assert sorted((home.path / "lake").rglob("*")) == before
    shutil.rmtree(home.path / "lake/part")
    home.load()


def test_old_files_go_after_the_retention_and_no_others(home):
    start(home)
    home.put("lake/part/notes.txt", "mine")
    home.load("in/2026-03-10.csv", "code,town B,Hull")
    with patch("time.time", return_value=time.time() + timedelta(days=2).total_seconds()):
        home.load()
    assert len(data_files(home)) == 2
    star(home, {**DELTA, "retention": "0h"})
    home.load()
    assert len(data_files(home)) == 1 and (home.path / "lake/part/notes.txt").exists()
    check(home)


@FORMATS
def test_erase_leaves_no_file_with_the_values(home, lake):
    start(home, lake)
    home.load("in/2026-03-10.csv", "code,town B,Hull")
    if lake is DELTA:  # as a killed run leaves one
        shutil.copy(data_files(home)[0], home.path / f"lake/part/part-mfd-{'0' * 32}.parquet")
    assert files_with(home, "Auchtermuchty")
    assert home.erase("dw.part", "A").ok
    assert files_with(home, "Auchtermuchty") == []
    check(home)


@FORMATS
def test_erase_fails_while_a_former_copy_is_there(home, lake):
    is_delta, lake = lake is DELTA, {**lake, "path": f"{home.path}/{lake['path']}"}
    start(home, lake)
    star(home, lake, {"table": "dw.item", "renamed_from": "dw.part"})
    home.load()
    erased = home.erase("dw.item", "A")
    assert not erased.ok and "lake/part" in " ".join(erased.notes)
    shutil.rmtree(home.path / "lake/part") if is_delta else (home.path / "lake/part.parquet").unlink()
    assert home.erase("dw.item", "A").ok
    assert files_with(home, "Auchtermuchty") == []


@pytest.mark.parametrize("warehouse", ["postgres", "mssql"])
def test_a_copy_goes_on_after_the_warehouse_has_moved(home, warehouse):
    start(home)
    with WAREHOUSES[warehouse]() as url:
        home.migrate(url)
        home = type(home)(home.path, url)
        home.load("s/2.csv", "sold,code 2026-03-06,B 2026-03-06,Z")
        assert commits(home.path / "lake/sale")[1:] == ["Append"]
        check(home)
        home.load("in/2026-03-03.csv", "code,town A,Hull")
        assert home.erase("dw.part", "A").ok
        assert files_with(home, "Auchtermuchty") == []
        check(home)


def connect(home, connection, **others):
    options = ", ".join(f"{name} = {json.dumps(value)}" for name, value in {**connection.options, **others}.items())
    home.settings(f'[connections.cloud]\nurl = "{connection.url}/a b"\noptions = {{ {options} }}\n')


@pytest.mark.parametrize("new", [new_container, new_bucket], ids=["azure", "s3"])
def test_an_object_store_takes_a_copy_and_gives_it_back(home, tmp_path_factory, new):
    connect(home, connection := new())
    star(home, lake := {**DELTA, "path": "lake #1/{table}", "connection": "cloud"})
    start(home, lake)
    home.load("s/2.csv", "sold,code 2026-03-06,B")
    home.load("in/2026-03-03.csv", "code,town A,Hull")
    assert home.erase("dw.part", "A").ok
    with home.loader() as loader:
        dataset = loader.catalog.table("dw.part").publish
        assert len(DeltaFolder(loader.connections.store(dataset), dataset, {"table": "part"}).files()) == 1
    reader = type(home)(tmp_path_factory.mktemp("reader"))
    connect(reader, connection)
    reader.seeds(
        datasets=[{"dataset": "lake", **lake}], tables=[{"table": "dw.*", "source": "lake", "load": "replace"}]
    )
    reader.settings((reader.path / "metadata_seeds/settings.toml").read_text() + OTHER_AUDIT_NAMES)
    reader.load()
    for name in ("part", "sale"):
        table = home.query(f"select * from dw.{name}")
        assert_equal(reader.query(f"select * from dw.{name}").select(table.columns), table)


OTHER_AUDIT_NAMES = "[audit_columns]\n" + "".join(
    f'{role} = "r_{role}"\n' for role in AUDIT_TYPES if role != "row_hash"
)


def test_a_wrong_key_is_not_shown(home):
    connect(home, new_container(), account_key="d3Jvbmcta2V5LXdyb25nLWtleQ==")
    star(home, {**DELTA, "connection": "cloud"})
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    failure = home.run().tables[0].failure
    assert "403" in failure and "d3Jvbmct" not in failure


def test_an_inactive_connection_pauses_the_copy_and_not_the_table(home):
    home.settings('[connections.far]\nurl = "far"\nactive = false\n')
    start(home, {**DELTA, "connection": "far"})
    assert states(home) == ["loaded", "loaded"] and not (home.path / "far").exists()


READER = """
import duckdb, duckdb_extension_delta, pathlib, sys
(extension,) = pathlib.Path(duckdb_extension_delta.__path__[0]).rglob("delta.duckdb_extension")
connection = duckdb.connect(config={"autoinstall_known_extensions": False})
connection.load_extension(str(extension))
connection.sql("from delta_scan(?)", params=[sys.argv[1]]).write_parquet(sys.argv[2])
"""
TYPES = {
    "int": "-5",
    "bigint": "9007199254740993",
    "double": "0.1",
    "decimal(5,2)": "-1.25",
    "decimal(38,10)": "1234567890123456789012345678.0123456789",
    "boolean": "true",
    "date": "0001-01-01",
    "timestamp": "9999-12-31T23:59:59.999999",
    "time": "01:02:03.000004",
    "uuid": "12345678-1234-1234-1234-123456789abc",
    "binary": "0x00ff",
}


def test_a_reader_that_shares_no_code_with_the_writer_sees_the_table(home, tmp_path):
    python, names = server("delta_reader"), [f"c{number}" for number in range(len(TYPES))]
    columns = {name: {"type": kind, "optional": "true"} for name, kind in zip(names, TYPES, strict=True)}
    columns = {**TOWN, **columns, "größe (m)": {"optional": "true"}}

    def check_with_duckdb():
        for name in ("part", "sale"):
            command = [python, "-c", READER, home.path / "lake" / name, tmp_path / "read.parquet"]
            subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": ""})
            table = home.query(f"select * from dw.{name}")
            table = table.with_columns(pl.col(pl.Time).dt.to_string("%H:%M:%S%.6f"))
            assert_equal(pl.read_parquet(tmp_path / "read.parquet"), table)

    start(home)
    star(home, columns=columns)
    home.load("in/2026-03-10.csv", f"code,town,{','.join(names)} C,Hull,{','.join(TYPES.values())}")
    home.load("s/2.csv", "sold,code 2026-03-06,B")
    check_with_duckdb()
    home.erase("dw.part", "A")
    DeltaTable(home.path / "lake/sale").create_checkpoint()
    home.load("s/3.csv", "sold,code 2026-03-06,Z")
    check_with_duckdb()


@pytest.mark.parametrize(
    ("lake", "cells", "fault"),
    [
        ({"path": "lake/{table}.csv"}, {}, "Set its format to 'delta' or 'parquet'"),
        ({**DELTA, "path": "lake"}, {}, "would both write 'lake'"),
        ({**DELTA, "path": "lake/{site}/{table}"}, {}, "{site} has no value"),
        ({**DELTA, "path": "lake/*"}, {}, "has a glob or a date"),
        ({**DELTA, "path": "{table}"}, {"parameters": "target.table=part/sale"}, "lead out of"),
        ({**DELTA, "path": "{at}"}, {"parameters": "at=a/b"}, "{at} has no value"),
        ({**DELTA, "delimiter": ";"}, {}, "'delimiter' is not for the format 'delta'"),
        ({**PARQUET, "retention": "1d"}, {}, "'retention' is for the format 'delta'"),
        (DELTA, {"target": "lake", "publish": ""}, "Name it in 'publish' instead"),
        (DELTA, {"source": "lake", "load": "replace"}, "overwrite its own source"),
    ],
)
def test_seeds_that_cannot_be_published_are_refused(home, lake, cells, fault):
    star(home, lake, **cells)
    with pytest.raises(MetadataError) as error:
        home.validate()
    assert fault in str(error.value)


def test_a_copy_may_not_lie_inside_another(home):
    star(home, {**DELTA, "path": "{at}"}, {"parameters": "at=lake"}, parameters="at=lake/sale")
    with pytest.raises(MetadataError, match=r"dw\.sale would be written inside the copy of dw\.part"):
        home.validate()


@unix_only
@FORMATS
def test_a_killed_run_leaves_a_whole_copy_and_the_next_catches_up(home, lake):
    def rows():
        place = home.path / "lake/sale"
        return (read_delta(place) if lake is DELTA else pl.read_parquet(f"{place}.parquet")).height

    start(home, lake)
    for number, delay in enumerate((0, 0.002, 0.01, 0.03), 2):
        before, files = rows(), set((home.path / "lake").rglob("*"))
        home.deliver(f"s/{number}.csv", "sold,code" + f" 2026-03-0{number},B" * 20_000)
        child = Child(mfd, home.path, "run")
        wait_until(lambda: set((home.path / "lake").rglob("*")) != files or rows() > before)  # noqa: B023
        child.kill_after(delay)
        assert rows() in (before, before + 20_000)
        home.load()
        check(home)
    assert not list((home.path / "lake").glob(".*"))
