"""The reports, from results made by hand."""

import csv
import io
import json
import sqlite3
import sys
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal

import polars as pl

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.reports import frames, runs, statuses
from metaflow_dagster.conform.drift import Drift
from metaflow_dagster.home.results import Status, TableStatus
from metaflow_dagster.ledger.records import Counts, Hold
from metaflow_dagster.loading.results import LoadResult, Progress, RunResult, TableResult
from metaflow_dagster.tables.writing import Example

NOON = datetime(2026, 3, 1, 12)


def load(n=1, **more):
    return LoadResult(n, "dw.part", f"in/{n}.csv", NOON, Counts(read=3, inserted=2, updated=1), **more)


def run_of(*tables):
    return RunResult(tables, batches=1, seconds=1)


def words(capsys):
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def test_hundreds_of_loads_are_summed_and_their_drift_is_cut_short(capsys):
    loads = tuple(load(n, drift=(Drift("added", f"c{n}"),)) for n in range(400))
    runs.show_run(run_of(TableResult("dw.part", loads)))
    lines = words(capsys)
    assert ["dw.part", "400", "1,200", "800", "400"] in lines
    assert ["and", "395", "more"] in lines
    assert len(lines) < 15


def test_hundreds_of_tables_end_in_one_line_that_keeps_the_total(capsys):
    runs.show_run(run_of(*(TableResult(f"dw.t{n}", (load(),)) for n in range(200))))
    assert ["170", "more", "tables", "170", "510", "340", "170"] in words(capsys)


def test_accept_is_offered_only_where_a_guard_holds(capsys):
    runs.show_hold(Hold("dw.my part", "in/1.csv", "too many deletes", NOON, guard="max_deletes"))
    assert "mfd accept 'dw.my part'" in capsys.readouterr().out
    runs.show_hold(Hold("dw.part", "in/1.csv", "no such column", NOON))
    out = capsys.readouterr().out
    assert "mfd skip dw.part" in out
    assert "accept" not in out


def test_one_failure_of_many_tables_is_told_once(capsys):
    runs.show_run(run_of(*(TableResult(f"s.t{n}", failure="erp is down") for n in range(50))))
    out = capsys.readouterr().out
    assert out.count("erp is down") == 1
    assert "50 failed" in out


def test_a_plan_shows_ddl_and_rows_before_and_after(capsys):
    examples = (Example(None, {"code": "P4"}), Example({"code": "P1", "qty": None}, {"code": "P1", "qty": 6}))
    runs.show_plan(run_of(TableResult("dw.part", (load(ddl=("create table dw.part",), examples=examples),))))
    out = capsys.readouterr().out
    for text in ("create table dw.part", "+ code=P4", "~ code=P1: qty NULL -> 6", "Nothing was changed"):
        assert text in out


def test_the_status_of_a_thousand_tables_fits_a_screen_and_leads_with_the_hold(capsys):
    held = TableStatus("dw.last", "held", hold=Hold("dw.last", "in/9.csv", "in/9.csv:2: bad", NOON))
    status = Status((*(TableStatus(f"dw.t{n}", "loaded", rows=n) for n in range(999)), held))
    statuses.show_status(status, everything=False)
    lines = words(capsys)
    assert lines[1] == ["dw.last", "held"]
    assert len(lines) < 30
    statuses.show_status(status, everything=True)
    assert len(words(capsys)) > 1000


def test_data_is_neither_markup_nor_an_escape_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.table(["[red]h"], [["[/bold] :smile: \x1b]0;x\x07\nb"]])
    terminal.say("\x9b2J\u202e\r")
    out = capsys.readouterr().out
    for text in ("[red]h", "[/bold] :smile: \\x1b]0;x\\x07\\nb", "\\x9b2J\\u202e\\r"):
        assert text in out


def test_a_piped_table_is_not_wrapped(capsys):
    terminal.table(["a", "n"], [["x" * 500, "1"], ["{y}", "22"]], right=[1])
    assert capsys.readouterr().out.splitlines()[1:] == ["x" * 500 + "   1", "{y}".ljust(500) + "  22"]


AWKWARD = pl.DataFrame(
    {
        "*": ["", None, 'é "\x1b\n,'],
        "amount": pl.Series([Decimal("12345678901234567890.10"), None, Decimal(0)], dtype=pl.Decimal(38, 2)),
        "ratio": [float("nan"), float("-inf"), 0.1],
        "day": [date(9999, 12, 31), None, None],
        "at": pl.Series([1, None, 0]).cast(pl.Datetime("ns")),
        "bytes": [b"\x00\xff", None, b"a"],
        "list": [[1, None], None, []],
    }
)


def test_json_rounds_nothing(capsys):
    frames.write_json(AWKWARD)
    first, second, third = json.loads(capsys.readouterr().out)
    at = "1970-01-01T00:00:00.000000001"
    assert list(first.values()) == ["", "12345678901234567890.10", "NaN", "9999-12-31", at, "00ff", [1, None]]
    assert (second["*"], second["ratio"], third["*"], third["ratio"]) == (None, "-Infinity", 'é "\x1b\n,', 0.1)


def test_csv_keeps_null_apart_from_empty_text(capsys):
    frames.write_csv(AWKWARD)
    out = capsys.readouterr().out
    assert out.splitlines()[:3] == [
        "*,amount,ratio,day,at,bytes,list",
        '"",12345678901234567890.10,NaN,9999-12-31,1970-01-01 00:00:00.000000001,00ff,"[1, null]"',
        ",,-inf,,,,",
    ]
    assert list(csv.reader(io.StringIO(out)))[3][0] == 'é "\x1b\n,'


def test_no_rows_is_still_json_and_csv(capsys):
    frames.write_json(AWKWARD.clear())
    assert json.loads(capsys.readouterr().out) == []
    frames.write_csv(AWKWARD.clear())
    assert capsys.readouterr().out == "*,amount,ratio,day,at,bytes,list\n"


def test_a_log_hears_of_waits_at_once_and_of_work_only_when_it_is_long(capsys, monkeypatch):
    with progress.shown("Loading") as show:
        show(Progress("working", "dw.part", "in/1.csv", 10))
        show(Progress("waiting", "", "Waiting for process 7"))
    assert capsys.readouterr() == ("", "Waiting for process 7\n")
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.shown("Loading") as show:
        show(Progress("working", "dw.part", "in/1.csv", 2000))
    assert capsys.readouterr().err == "dw.part: in/1.csv (2,000 rows)\n"


def test_rows_too_wide_for_the_terminal_are_shown_one_value_to_a_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    frames.show_frame(pl.DataFrame({f"column_{n}": [n] for n in range(9)}))
    assert words(capsys)[:9] == [[f"column_{n}", str(n)] for n in range(9)]


def test_skip_is_not_offered_where_the_table_itself_is_held(mfd, parts, put):
    put("metadata_seeds/datasets.csv", "dataset,path\nfeed,days/{date}.csv\n")
    put("days/2026-02-30.csv", "code,qty,owner\nP1,5,Wren\n")
    for command in ("run", "status"):
        out = mfd(command, code=1).out
        assert "dw.part is held\n" in out
        assert "mfd skip" not in out
        assert "1 held" in out


def test_undo_says_that_a_database_is_read_again(mfd, put, tmp_path):
    with closing(sqlite3.connect(tmp_path / "erp.sqlite")) as erp:
        erp.executescript("create table stock (n integer primary key); insert into stock values (1)")
    put("metadata_seeds/settings.toml", '[connections.erp]\nurl = "sqlite:///erp.sqlite"\n')
    put("metadata_seeds/datasets.csv", "dataset,path,connection\nerp,main.stock,erp\n")
    put("metadata_seeds/tables.csv", "table,source\nraw.stock,erp\n")
    mfd("run")
    assert "The next run reads the source again." in mfd("undo", "raw.stock").out
    assert mfd("run", "--json").json["tables"][0]["rows"] == 1
