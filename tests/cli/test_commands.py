"""Each command against a real home."""

import json

import pytest


def rows(mfd, sql):
    return [tuple(row.values()) for row in mfd("query", sql, "--json").json]


def test_the_sample_loads_every_layer_and_then_has_nothing_to_do(mfd, tmp_path):
    mfd("init")
    assert "column" not in mfd("run").out
    assert len(list(tmp_path.glob("lake/clean/sale/*.parquet"))) == 3
    assert rows(mfd, "select count(*), sum(revenue)::text from dw.sale") == [(14, "326.05")]
    assert rows(mfd, "select count(name), count(list_price) from dw.product") == [(7, 7)]
    cities = "select order_no, city from dw.sale join dw.customer using (customer_key) where code = 'C001'"
    assert set(rows(mfd, cities)) == {(1001, "Ashby"), (1005, "Colwick"), (1011, "Colwick")}
    assert rows(mfd, "select code from dw.customer where _is_deleted") == [("C005",)]
    for table in ("date", "store", "product", "customer"):
        assert rows(mfd, f"select count(*) from dw.{table} where _is_inferred") == [(0,)]
    assert mfd("run").out == "Nothing to load.\n"
    assert "10 tables: 10 loaded." in mfd("status").out
    (tmp_path / "sample_data/next_day/2026-03-04.csv").rename(tmp_path / "sample_data/raw/customer/2026-03-04.csv")
    assert "column 'newsletter' was added" in mfd("run").out


def test_init_overwrites_nothing(mfd, put, tmp_path):
    put("shop/workspace.yaml", "mine")
    assert "workspace.yaml" in mfd("init", "shop", code=2).err
    assert [path.name for path in (tmp_path / "shop").iterdir()] == ["workspace.yaml"]
    put("other/metadata_seeds/notes.txt", "mine")
    mfd("init", "other", code=2)


@pytest.mark.parametrize(
    "command", ["validate", "plan", "run", "status", "rejects", "history", "harvest", "diagram", "reload dw.part"]
)
def test_a_report_is_json_and_nothing_else(mfd, parts, command):
    mfd("run")
    done = mfd(*command.split(), "--json")
    assert isinstance(done.json, dict | list)
    assert done.err == ""


def test_plan_shows_the_change_with_sensitive_values_masked_and_changes_nothing(mfd, parts, put):
    mfd("run")
    put("in/2.csv", "code,qty,owner\nP1,6,Larch\nP3,1,Fenn\n")
    out = mfd("plan").out
    assert "qty 5 -> 6" in out
    assert "P3" in out
    assert not any(name in out for name in ("Wren", "Larch", "Fenn"))
    assert rows(mfd, "select count(*) from dw.part") == [(2,)]


def test_a_hold_is_shown_by_run_and_status_until_it_is_accepted(mfd, parts, put):
    put("in/2.csv", "code,qty,owner\nP3,plenty,Fenn\nP4,1,Alder\n")
    for command in ("run", "status"):
        out = mfd(command, code=1).out
        assert "in/2.csv:2" in out
        assert "mfd accept dw.part" in out
        assert mfd(command, "--json", code=1).json["ok"] is False
    assert "mfd rejects dw.part" in mfd("accept", "dw.part").out
    out = mfd("rejects").out
    assert "plenty" in out
    assert "Fenn" not in out
    mfd("status")


def test_skip_undo_and_erase_say_what_they_did(mfd, parts, put):
    put("in/2.csv", "code,qty,owner\nP3,plenty,Fenn\n")
    put("in/3.csv", "code,qty,owner\nP4,1,Alder\n")
    mfd("run", code=1)
    assert "in/2.csv" in mfd("skip", "dw.part").out
    mfd("run")
    assert "in/3.csv" in mfd("undo", "dw.part").out
    assert "in/1.csv" in mfd("erase", "dw.part", "P1").out
    assert rows(mfd, "select code, owner from dw.part order by 1") == [("P1", None), ("P2", "Quill")]


def test_history_shows_drift_with_its_file(mfd, parts, put):
    put("in/2.csv", "code,qty,owner,size\nP1,5,Wren,XL\n")
    mfd("run")
    assert "in/2.csv  column 'size' was added" in mfd("history", "dw.part").out


def test_profile_counts_in_the_warehouse_and_masks(mfd, parts, put):
    mfd("profile", "dw.part", code=2)
    put("in/2.csv", "code,qty,owner\nP3,,\nP4,7,\n")
    mfd("run")
    columns = {column.pop("column"): column for column in mfd("profile", "dw.part", "--json").json}
    assert list(columns["qty"].values()) == ["int", 4, 1, 0.25, 2, 5, 7]
    assert (columns["owner"]["distinct"], columns["owner"]["low"]) == (2, "***")
    assert "25.0%" in mfd("profile", "dw.part").out


def test_a_mapping_is_printed_as_json_that_can_be_imported(mfd, parts, put):
    printed = mfd("mapping", "dw.part").out
    assert json.loads(printed)["type"] == "TabularTranslator"
    put("part.json", printed)
    mfd("mapping", "dw.part", "--import", "part.json")
    assert mfd("mapping", "dw.part").out == printed


def test_query_prints_a_table_or_csv_and_only_reads(mfd, parts):
    mfd("run")
    select = "select code, qty from dw.part order by 1"
    assert mfd("query", select).out == "code  qty\nP1      5\nP2      7\n"
    assert mfd("query", select, "--csv").out == "code,qty\nP1,5\nP2,7\n"
    mfd("query", "delete from dw.part", code=2)


def test_csv_output_has_no_live_formula_unless_raw(mfd, parts):
    select = """select '=1+1' as "=a", '=2'::enum('=2') as b, -5 as c, null::text as d"""
    assert mfd("query", select, "--csv").out == "'=a,b,c,d\n'=1+1,'=2,-5,\n"
    assert mfd("query", select, "--csv", "--raw").out == "=a,b,c,d\n=1+1,=2,-5,\n"
    mfd("query", select, "--raw", code=2)


def test_infinite_and_far_dates_are_printed_as_they_are(mfd, parts):
    values = "'infinity'::date a, '-infinity'::timestamp b, date '12000-01-02' c, null::date d"
    assert rows(mfd, f"select {values}") == [("infinity", "-infinity", "+12000-01-02", None)]
    assert "Cast it to text" in mfd("query", "select date '999999-01-01'", code=2).err
