"""What Dagster shows after a load: partitions, counts, changed rows and the check."""

import re
from datetime import timedelta
from pathlib import Path
from urllib.parse import unquote

import pytest
import yaml

from metaflow_dagster import Home
from metaflow_dagster.orchestration.reporting import reporter
from tests.orchestration.homes import ERP, PARTS, STAGED, erp
from tests.orchestration.shown import key, values

SNAPSHOTS = STAGED | {"tables": "table,source,deletes\ndw.part,days,missing"}


@pytest.fixture
def parts(scratch, launch):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1\nB,1")
    assert launch().success
    return scratch


def test_the_untouched_sample_is_all_green(scratch, shown, launch):
    scratch.sample()
    assert launch().success
    for table in Home(scratch.path).status().tables:
        assert set(shown.partitions(table.table).values()) == {"MATERIALIZED"}
        assert (shown.verdict(table.table), shown.rows(table.table)) == ("passed", table.rows)
    assert list(shown.partitions("dw.sale")) == [f"staging.sale (2026-03-0{day}.csv)" for day in (1, 2, 3)]
    assert shown.latest("sources.crm_snapshots")["latest file"].endswith("2026-03-03.csv")
    assert [
        column.name for column in shown.latest("dw.customer")["dagster/column_schema"].columns if not column.description
    ] == []


def test_a_run_that_loads_nothing_writes_nothing(parts, instance, launch):
    events = launch().all_events
    assert [event for event in events if "ASSET" in event.event_type_value] == []


def test_a_check_that_a_later_materialization_hides_is_reported_again(parts, instance, launch):
    """Two runs at once can leave the one's check before the other's materialization."""
    instance.report_runless_asset_event(instance.get_latest_materialization_event(key("dw.part")).asset_materialization)
    assert [each.asset_key for each in launch().get_asset_check_evaluations()] == [key("dw.part")]


def test_a_name_that_comes_again_is_numbered_and_a_correction_keeps_its_key(scratch, shown, launch):
    scratch.seeds(
        datasets="dataset,path\nlist,in/a, b.csv\ndays,in/{date}.csv".replace("in/a, b.csv", '"in/a, b.csv"'),
        tables="table,source,load\ns.list,list,replace\ns.days,days,replace",
    )
    for number in (1, 2):
        scratch.put("in/a, b.csv", f"n\n{number}")
        scratch.put("in/2026-03-01.csv", f"n\n{number}")
        launch()
    assert shown.materialized("s.list") == ["a b.csv", "a b.csv #2"]
    assert shown.materialized("s.days") == ["2026-03-01.csv"] * 2
    launch("undo", table="s.days")
    assert shown.materialized("s.days") == ["2026-03-01.csv"] * 3


def test_only_the_newest_keys_are_kept(parts, shown, launch, monkeypatch):
    monkeypatch.setattr(reporter, "KEYS_KEPT", 2)
    for number in (2, 3, 4):
        parts.put(f"in/part/{number}.csv", f"code,weight\nA,{number}")
    launch()
    assert shown.partitions("dw.part") == {"3.csv": "MATERIALIZED", "4.csv": "MATERIALIZED"}


def test_the_keys_of_the_first_release_are_removed(parts, instance, launch):
    instance.add_dynamic_partitions("mfd_batches", ["2026-03-01_10-00-00.000"])
    launch()
    assert instance.get_dynamic_partitions("mfd_batches") == []


def test_counts_say_what_they_count_and_changed_values_are_marked(parts, shown, launch):
    parts.put("in/part/2.csv", "code,weight\nA,2\nB,1\n[x](y),3")
    launch()
    latest = shown.latest("dw.part")
    labels = ("dagster/row_count", "current members", "members inserted", "members updated", "rows unchanged")
    assert [latest[label] for label in labels] == [3, 3, 1, 1, 1]
    for words in ("A sample", "~~` 1 `~~ → **` 2 `**", "` [x](y) `"):
        assert words in latest["changed rows"]


def test_a_deleted_member_and_a_new_version_are_called_so(scratch, shown, launch):
    scratch.seeds(**SNAPSHOTS).put("in/2026-03-01.csv", "code,colour\nA,red\nB,red\nC,red")
    scratch.put("in/2026-03-02.csv", "code,colour\nA,blue\nC,red")
    launch()
    latest = shown.latest("dw.part")
    rows = {line.split(" | ")[0]: line for line in latest["changed rows"].splitlines()[4:]}
    assert sorted(rows) == ["| deleted", "| new version"]
    assert "` B `" in rows["| deleted"]
    assert "~~` red `~~ → **` blue `**" in rows["| new version"]
    assert (latest["current members"], latest["members deleted"]) == (2, 1)


def test_a_parent_shows_the_members_that_a_child_infers(parts, shown, launch):
    parts.put("in/order/1.csv", "number,part\n7,Z")
    launch(select=["dw.order"])
    assert [(shown.rows("dw.part"),)] == parts.rows("select count(*) from dw.part")
    assert (shown.latest("dw.part")["current members"], shown.latest("dw.part")["members inserted"]) == (3, 2)


def test_a_hold_is_red_its_child_waits_and_both_clear_when_it_is_mended(parts, shown, launch):
    parts.put("in/part/2.csv", "code,weight\nC,heavy")
    parts.put("in/order/1.csv", "number,part\n7,A")
    launch(select=["dw.part"])
    assert (shown.verdict("dw.part"), shown.verdict("dw.order")) == ("ERROR: Held", "WARN: Waits for dw.part")
    for words in ("2.csv:2", "/guess/accept/", "/guess/skip/playground/setup?config=table%3A%20dw.part"):
        assert words in shown.findings("dw.part")
    assert shown.partitions("dw.part") == {"1.csv": "MATERIALIZED", "2.csv": "MISSING"}

    (parts.path / "in/part/2.csv").unlink()
    launch()
    assert "is gone" in shown.findings("dw.part")
    assert "/guess/skip/" in shown.findings("dw.part")

    parts.put("in/part/2.csv", "code,weight\nC,3")
    launch()
    assert (shown.verdict("dw.part"), shown.verdict("dw.order")) == ("passed", "passed")
    assert shown.latest("sources.feed (part)")["latest file"] == "in/part/2.csv"


@pytest.mark.parametrize("on_drift", ["add", "ignore"])
def test_a_column_that_is_left_out_warns_until_the_seeds_deal_with_it(parts, shown, launch, monkeypatch, on_drift):
    monkeypatch.setattr("metaflow_dagster.home.overview.RECENT", timedelta(microseconds=1))
    for number in (2, 3):
        parts.put(f"in/part/{number}.csv", f"code,weight,shade\nA,{number},dark")
    launch()
    assert shown.verdict("dw.part") == "WARN: Column left out"
    assert "'shade', and dw.part is loaded without it" in shown.findings("dw.part")
    parts.seeds(tables=f"table,source,on_drift\ndw.part,feed,{on_drift}\ndw.order,feed,\ndw.other,feed,")
    launch()
    assert "left out" not in shown.verdict("dw.part")


def test_rejected_rows_and_drift_warn_until_a_later_clean_delivery(parts, shown, launch, monkeypatch):
    parts.seeds(tables="table,source,max_rejects\ndw.part,feed,1\ndw.order,feed,\ndw.other,feed,")
    parts.put("in/part/2.csv", "weight,code\n1,A\nheavy,B")
    parts.put("in/part/3.csv", "weight,code\n2,A")
    launch()
    assert shown.verdict("dw.part") == "WARN: Rows rejected. Columns changed"
    monkeypatch.setattr("metaflow_dagster.home.overview.RECENT", timedelta(microseconds=1))
    launch()
    assert shown.verdict("dw.part") == "passed"


def test_a_file_that_does_not_fit_the_path_is_a_warning(scratch, shown, launch):
    scratch.seeds(**SNAPSHOTS).put("in/2026-3-22.csv", "code,colour\nA,red")
    launch()
    assert shown.verdict("dw.part") == "WARN: A file does not fit the path"
    assert "in/2026-3-22.csv" in shown.findings("dw.part")


def test_a_new_warehouse_starts_the_table_afresh(parts, instance, shown, launch):
    (parts.path / "warehouse.duckdb").unlink()
    parts.put("in/part/1.csv", "code,weight\nA,1")
    launch()
    assert (shown.materialized("dw.part"), shown.latest("dw.part")["rows read"]) == (["1.csv"], 1)
    assert instance.has_asset_key(key("dw.part"))


def changes(shown, table):
    """What each row of the table's sample is called."""
    return [line.split(" | ")[0].removeprefix("| ") for line in shown.latest(table)["changed rows"].splitlines()[4:]]


def test_updates_do_not_crowd_a_deleted_member_out_of_the_sample(scratch, shown, launch):
    scratch.seeds(**SNAPSHOTS | {"columns": STAGED["columns"].replace(",,2", ",,1")})
    scratch.put("in/2026-03-01.csv", "code,colour\n" + "\n".join(f"{code},red" for code in "ABCDEF"))
    scratch.put("in/2026-03-02.csv", "code,colour\n" + "\n".join(f"{code},blue" for code in "ABCEF"))
    launch()
    assert sorted(changes(shown, "dw.part")) == ["deleted", "updated", "updated", "updated"]


def test_a_sample_pairs_versions_by_the_key_that_the_source_declares(scratch, shown, launch):
    erp(scratch, "create table part (code text primary key, colour text)", "insert into part values ('A', 'red')")
    scratch.seeds(
        ERP,
        datasets="dataset,path,connection\nerp,main.part,erp",
        tables="table,source\ndw.part,erp",
        columns="table,column,scd\ndw.part,colour,2",
    )
    launch()
    erp(scratch, "update part set colour = 'blue'", "insert into part values ('B', 'green')")
    launch()
    assert sorted(changes(shown, "dw.part")) == ["inserted", "new version"]


@pytest.mark.parametrize(("more", "called"), [("", "new version"), ("\nC,red", "inserted or new version")])
def test_a_version_whose_member_is_masked_is_not_called_an_insert(scratch, shown, launch, more, called):
    columns = "table,column,type,key,scd,sensitive\ndw.part,code,text,business,,true\ndw.part,colour,text,,2,"
    scratch.seeds(**SNAPSHOTS | {"columns": columns}).put("in/2026-03-01.csv", "code,colour\nA,red\nB,red")
    scratch.put("in/2026-03-02.csv", f"code,colour\nA,blue\nB,green{more}")
    launch()
    assert set(changes(shown, "dw.part")) == {"version closed", called}


def test_the_members_on_show_follow_an_undo_that_keeps_the_row_count(scratch, shown, launch):
    columns = STAGED["columns"].replace(",,2", ",,1")
    scratch.seeds(**STAGED | {"tables": "table,source,deletes\ndw.part,days,colour = 'none'", "columns": columns})
    for day, rows in enumerate(["A,red\nB,red", "B,none", "A,blue"], 1):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\n{rows}")
    launch()
    before = shown.latest("dw.part")
    Home(scratch.path).undo("dw.part", delivery="in/2026-03-02.csv")
    launch()
    after = shown.latest("dw.part")
    assert [(each["dagster/row_count"], each["current members"]) for each in (before, after)] == [(2, 1), (2, 2)]


def test_a_partition_drops_the_counts_of_a_correction_that_is_undone(scratch, shown, launch):
    scratch.seeds(**STAGED | {"tables": "table,source\ndw.part,days"})
    for rows in ("A,red", "A,red\nB,red"):
        for day in (1, 2):
            scratch.put(f"in/2026-03-0{day}.csv", f"code,colour\n{rows}")
        launch()
    for _ in range(2):
        Home(scratch.path).undo("dw.part")
    launch()
    assert [shown.partition("dw.part", f"2026-03-0{day}.csv")["rows read"] for day in (1, 2)] == [1, 1]


def test_the_link_to_reload_is_for_the_table_that_has_to_be_mended_first(scratch, shown, launch):
    columns = "table,column,type,key,expression\ns.a,n,int,business,\ns.a,m,int,,{}\ns.b c,n,int,business,{}"
    scratch.seeds(
        datasets="dataset,path,connection\nfeed,in/{date}.csv,\nboth,both.sql,warehouse",
        tables="table,source,load\ns.a,feed,\ns.b c,feed,\ns.both,both,replace",
        columns=columns.format("", ""),
    )
    scratch.put("both.sql", 'select n, m from s.a join s."b c" using (n)')
    scratch.put("in/2026-03-01.csv", "n,m\n1,1")
    assert launch().success
    scratch.seeds(columns=columns.format("2 * cast(m as int)", "2 * cast(n as int)"))
    launch()
    findings = values(shown.check("s.a").metadata)
    assert "`mfd reload 's.b c'`" in findings["Needs reload"]
    config = yaml.safe_load(unquote(findings["To reload s.b c"].partition("config=")[2]))
    assert config == {"select": ["s.b c"]}
    assert launch("reload", **config).success


PEOPLE = {
    "datasets": "dataset,path\ndays,in/{date}.csv",
    "tables": "table,source,load,max_rejects\nstg.p,days,replace,\ndw.p,stg.p,merge,1\nmart.p,dw.p,replace,",
    "columns": """
        table,column,type,key,source,expression,sensitive
        dw.p,code,text,business,,,
        dw.p,pin,int,,Secret,,{0}
        dw.p,twice,text,,,Secret || Secret,
        """,
}


def test_no_stored_event_has_a_value_that_is_sensitive_by_lineage(scratch, instance, shown, launch):
    scratch.seeds(**PEOPLE | {"columns": PEOPLE["columns"].format("true")})
    scratch.seeds(checks="table,check,sql,severity\nmart.p,all,select twice from mart.p,warn")
    for day, rows in enumerate(["A,918273645", "A,918273646\nB,918273x", "A,918273y\nB,918273z"], 1):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,Secret\n{rows}")
    assert not launch().success
    assert "'***'" in shown.findings("dw.p")
    assert launch("accept", table="dw.p").success
    assert all("` *** `" in shown.latest(table)["changed rows"] for table in ("stg.p", "mart.p"))
    stored = b"".join(file.read_bytes() for file in Path(instance.root_directory).rglob("*") if file.is_file())
    assert b"changed rows" in stored
    assert not re.search(rb"918273(64|[xyz])", stored)


def test_a_sample_is_taken_off_show_once_one_of_its_columns_is_marked(scratch, shown, launch):
    scratch.seeds(**PEOPLE | {"columns": PEOPLE["columns"].format("")})
    for day in (1, 2):
        scratch.put(f"in/2026-03-0{day}.csv", f"code,Secret\n{day},918273645")
    launch()
    tables = ("stg.p", "dw.p", "mart.p")
    assert all("918273645" in shown.latest(table)["changed rows"] for table in tables)
    scratch.seeds(columns=PEOPLE["columns"].format("true"))
    launch()
    assert [table for table in tables if "918273645" in str(shown.latest(table))] == []
    first = shown.partition("stg.p", "2026-03-01.csv")
    assert (first["rows read"], "changed rows" in first) == (1, False)


def test_each_partition_of_a_backfill_that_is_merged_together_has_its_own_counts(scratch, shown, launch):
    scratch.seeds(**SNAPSHOTS)
    for day in range(1, 16):
        scratch.put(f"in/2026-03-{day:02}.csv", f"code,colour\nA,{day}\n" + "\n".join(f"{n},red" for n in range(day)))
    launch()
    for day in range(2, 16):
        own = shown.partition("dw.part", f"2026-03-{day:02}.csv")
        assert [own["dagster/row_count"], own["members inserted"], own["members updated"]] == [2 * day, 1, 1]
