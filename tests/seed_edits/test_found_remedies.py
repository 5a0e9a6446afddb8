"""Histories in which `status` once named the wrong remedy, or gave a wrong reason for it."""

import shlex
import sqlite3
from contextlib import closing

import pytest

from metaflow_dagster.errors import Refused
from tests.homes import DATED, dimension
from tests.seed_edits.small_star import follow_remedies, status
from tests.seed_edits.test_any_edits import Player

HISTORIES = {
    "a later source is removed": ({"part_second_source": "tier"}, [("edit", "part_second_source", None)]),
    "a late file is held, and its folder moves": (
        {"part_staging": "replace"},
        [("deliver", "part", 1, 2), ("run",), ("edit", "folder", "feed")],
    ),
    "undated files gain a date and staging": ({"sale_files": "undated"}, [("edit", "sale_staging", "append")]),
    "a new source has the twin of an inferred member": (
        {"part_where": "code <> '1'"},
        [("edit", "part_second_source", "")],
    ),
    "a correction has no good row": (
        {"part_key": "code site", "sale_feed": "other_sale", "sale_load": "replace", "on_missing": "reject"},
        [("deliver", "sale", 3, 4)],
    ),
    "an append behind append staging becomes replace": ({"sale_staging": "append"}, [("edit", "sale_load", "replace")]),
    "a merge becomes replace as it gains append staging": (
        {"sale_load": "merge"},
        [("edit", "sale_staging", "append"), ("edit", "sale_load", "replace")],
    ),
    "a consolidation becomes an append as its folder moves": (
        {"sale_load": "consolidate"},
        [("deliver", "sale", 4, 1), ("run",), ("edit", "folder", "feed"), ("edit", "sale_load", "append")],
    ),
    "another file has the same rows": ({"rate": "records second"}, [("edit", "rate", "sheet second")]),
    "a late file has a row for a footer": (
        {"comment": "4", "skip_footer": "1", "part_where": "code <> '1'"},
        [("deliver", "part", 3, 9)],
    ),
    "an inactive parent's key is edited": (
        {"key_type": "int"},
        [("edit", "part", "inactive"), ("edit", "key_type", "text"), ("follow_remedies",)],
    ),
    "a new database gives fewer rows than the table took": (
        {"rate": "main.rate"},
        [("edit", "rate", "sheet second"), ("follow_remedies",), ("edit", "rate", "main.other_rate")],
    ),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_the_remedies_lead_to_what_a_fresh_home_has(tmp_path, history):
    Player(tmp_path).replay(*HISTORIES[history])


def with_sources(home, source):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "crm", "path": "crm/{date}.csv"}],
        tables=[{"table": "dw.part", "source": source}],
        columns=dimension(),
    )


@pytest.mark.parametrize("pending", [False, True], ids=["alone", "beside a new file of its name"])
def test_the_files_of_a_removed_source_are_not_called_gone(home, pending):
    with_sources(home, "feed|crm")
    home.deliver("in/2026-03-01.csv", "code A")
    home.load("crm/2026-03-02.csv", "code B")
    if pending:
        home.deliver("in/2026-03-02.csv", "code A")
    with_sources(home, "feed")
    assert "needs 'crm', which is no longer among its sources. To keep it" in status(home).reason
    assert follow_remedies(home) == ["mfd rebuild dw.part --lose-history"]
    assert home.rows("code") == [("A",)]


def test_a_file_that_is_only_out_of_sight_is_not_called_gone(home):
    home.one_table(dimension(), "in/{region}/{date}.csv")
    home.deliver("in/north/2026-03-01.csv", "code A")
    home.load("in/south/2026-03-02.csv", "code B")
    with pytest.raises(Refused, match=r"south/2026-03-02\.csv, which --param leaves out"):
        home.reload("dw.part", params={"region": "north"})
    home.one_table(dimension(), "in/{region}th/{date}.txt")
    with pytest.raises(Refused, match=r"south/2026-03-02\.csv, which its dataset no longer finds"):
        home.rebuild("dw.part")


def with_town(home, table=None, **town):
    home.one_table(dimension(town=town), DATED, **(table or {}))


@pytest.mark.parametrize(
    ("table", "town", "told"),
    [
        ({}, {"expression": "uper(town)"}, "`uper(town)`, cannot be evaluated"),
        ({}, {"expression": "town + 1"}, "`town + 1`, cannot be evaluated"),
        ({"where": "upper(town)"}, {}, "not true or false"),
        ({"where": "uper(town) = 'A'"}, {"type": "varchar(5)"}, "cannot be evaluated"),
    ],
)
def test_invalid_sql_is_blamed_on_the_seeds_and_costs_no_history(home, table, town, told):
    with_town(home)
    home.load("in/2026-03-01.csv", "code,town A,Ayr")
    with_town(home, table, **town)
    trouble = status(home)
    assert trouble.remedy == f"mfd {'rebuild' if 'type' in town else 'reload'} dw.part"
    assert "Mend the seeds of dw.part first" in trouble.reason and told in trouble.reason
    with_town(home, expression="upper(town)")
    assert follow_remedies(home) == ["mfd reload dw.part"]
    assert home.rows("town") == [("AYR",)]


def test_a_column_that_old_files_lack_is_named_until_they_are_written_again(home):
    home.one_table(dimension(), DATED)
    home.load("in/2026-03-01.csv", "code A")
    home.load("in/2026-03-02.csv", "code,town A,Ayr")
    with_town(home)
    assert "needs 'town', which in/2026-03-01.csv lacks" in status(home).reason
    assert status(home).remedy == "mfd reload dw.part --from 2026-03-02"
    home.deliver("in/2026-03-01.csv", "code,town A,Rye")
    assert status(home).remedy == "mfd reload dw.part"
    assert home.reload("dw.part").ok


def test_a_rebuild_that_an_old_file_would_stop_says_so(home):
    home.one_table(dimension(), DATED)
    home.load("in/2026-03-01.csv", "code A")
    home.load("in/2026-03-02.csv", "code,town A,Ayr")
    home.one_table(dimension(key="code town"), DATED)
    assert "cannot load in/2026-03-01.csv: there is no column 'town'" in status(home).reason


def test_a_late_file_that_no_reload_could_work_in_is_to_be_skipped(home):
    tables = [{"table": "stg.part", "source": "feed", "load": "replace"}, {"table": "dw.part", "source": "stg.part"}]
    home.seeds(datasets=[{"dataset": "feed", "path": DATED}], tables=tables, columns=dimension())
    home.load("in/2026-03-02.csv", "code B")
    home.held("in/2026-03-01.csv", "code A")
    assert status(home, "stg.part").remedy == "mfd reload stg.part --from 2026-03-01"
    (home.path / "in/2026-03-02.csv").unlink()
    trouble = status(home, "stg.part")
    assert trouble.remedy == "mfd skip stg.part"
    assert "needs in/2026-03-02.csv, which is gone" in trouble.reason
    home.skip("stg.part")
    assert home.status().ok


def hold_a_file_and_move_the_folder(home):
    home.one_table(dimension(), "in/{region}/{date}.csv", deletes="missing", max_deletes="1")
    home.load("in/north/2026-03-01.csv", "code A B C")
    home.held("in/north/2026-03-02.csv", "code A")
    (home.path / "in").rename(home.path / "feed")
    home.one_table(dimension(), "feed/{region}/{date}.csv", deletes="missing", max_deletes="1")


def test_a_held_file_moves_with_its_folder(home):
    hold_a_file_and_move_the_folder(home)
    assert status(home).remedy == "mfd run dw.part"
    assert home.held().startswith("feed/north/2026-03-02.csv")
    assert home.accept("dw.part").ok
    assert home.status().ok
    assert home.rows("code", where="not _is_deleted") == [("A",)]


def test_a_held_file_that_did_not_move_with_its_folder_is_gone(home):
    hold_a_file_and_move_the_folder(home)
    (home.path / "feed/north/2026-03-02.csv").unlink()
    home.deliver("feed/south/2026-03-02.csv", "code A B C")
    assert "in/north/2026-03-02.csv was held, and is gone" in home.held()


@pytest.mark.parametrize("staged", [False, True], ids=["direct", "staged"])
@pytest.mark.parametrize(("old", "new"), [("*", "{date}"), ("{date}", "*")])
def test_files_that_move_and_gain_or_lose_their_date_are_not_lost(home, old, new, staged):
    columns = [{"table": "dw.part", "column": "code", "type": "text"}]
    home.one_table(columns, f"in/{old}.csv", load="append")
    home.load("in/2026-03-01.csv", "code A")
    (home.path / "in").rename(home.path / "feed")
    staging = [{"table": "stg.part", "source": "feed", "load": "append"}] * staged
    home.seeds(
        datasets=[{"dataset": "feed", "path": f"feed/{new}.csv"}],
        tables=[*staging, {"table": "dw.part", "source": "stg.part" if staged else "feed", "load": "append"}],
    )
    assert follow_remedies(home) == ["mfd rebuild dw.part"]
    assert home.rows("code") == [("A",)]


def by_region(home, key_type, way, sql="select * from part where region = {region}"):
    home.settings('[connections.erp]\nurl = "sqlite:///erp.db"')
    home.put("part.sql", sql)
    columns = dimension(town={"scd": "2"})
    columns[1]["type"] = key_type
    staging = [{"table": "stg.part", "source": "feed", "load": "replace"}] * (way == "staged")
    table = {"source": "stg.part" if staging else "feed", "watermark": "mark" * (way == "watermark")}
    home.seeds(
        datasets=[{"dataset": "feed", "connection": "erp", "path": "part.sql"}],
        tables=[*staging, {"table": "dw.part", **table}],
        columns=columns,
    )


def load_regions_and_edit_the_key(home, way):
    with closing(sqlite3.connect(home.path / "erp.db")) as erp:
        erp.executescript("""
            create table part (code text, town text, region text, mark integer);
            insert into part values ('01', 'Ayr', 'north', 1), ('2', 'Ayr', 'north', 2);
            insert into part values ('03', 'Rye', 'south', 3), ('4', 'Rye', 'south', 4);
        """)
    by_region(home, "int", way)
    assert all(home.run(params={"region": region}).ok for region in ("north", "south"))
    by_region(home, "text", way)


def live(home):
    return [code for (code,) in home.rows("code", where="_is_current and not _is_deleted")]


@pytest.mark.parametrize("way", ["direct", "watermark", "staged"])
def test_a_reload_for_one_parameter_deletes_no_member_of_another(any_home, way):
    home = any_home
    load_regions_and_edit_the_key(home, way)
    for region, codes in [("north", ["01", "2", "3", "4"]), ("south", ["01", "03", "2", "4"])]:
        trouble = status(home)
        _, verb, *tables, option, value = shlex.split(trouble.remedy)
        assert (trouble.state, verb, option, value) == ("held", "reload", "--param", f"region={region}")
        home.reload(tables, params={"region": region})
        assert live(home) == codes
    assert home.status().ok
    assert home.run(params={"region": "north"}).ok
    assert home.rows("code, _is_deleted") == [(code, code in "13") for code in ("01", "03", "1", "2", "3", "4")]


def test_one_reload_is_enough_once_the_parameter_has_gone(home):
    load_regions_and_edit_the_key(home, "direct")
    by_region(home, "text", "direct", "select * from part")
    assert follow_remedies(home) == ["mfd reload dw.part"]
    assert live(home) == ["01", "03", "2", "4"]
