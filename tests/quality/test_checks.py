"""checks.csv: in a load, in a plan, in a reload and on what is stored."""

import sqlite3
from contextlib import closing

import pytest

from metaflow_dagster.cli.app import invoke
from metaflow_dagster.errors import MetadataError, Refused
from tests.homes import DATED, ScratchHome, dimension, scratch_postgres

ONE_EMAIL = {
    "table": "dw.part",
    "check": "one_email",
    "sql": "select email from dw.part group by 1 having count(*) > 1",
}
SAME_COUNT = {"table": "dw.part", "check": "count", "sql": "select count(*) from {this}", "connection": "erp"}


def emails(home, *checks, email=None):
    home.one_table(dimension(email=email or {}))
    home.seeds(checks=checks)
    home.load("in/1.csv", "code,email A,ann@example.com")


def outcomes(results):
    return {result.check: result.outcome for result in results}


def erp(home, script):
    home.settings('[connections.erp]\nurl = "sqlite:///erp.db"')
    with closing(sqlite3.connect(home.path / "erp.db")) as connection:
        connection.executescript(script)


def test_a_failed_check_rolls_the_load_back_until_it_is_mended(any_home):
    home = any_home
    emails(home, ONE_EMAIL)
    home.deliver("in/2.csv", "code,email B,ann@example.com")
    assert home.plan().tables[0].hold.guard == "check one_email"
    reason = home.held()
    assert "in/2.csv fails the check 'one_email' (metadata_seeds/checks.csv:2): it returns 1 row." in reason
    assert "email='ann@example.com'" in reason
    assert home.rows("code") == [("A",)]
    (load,) = home.load("in/2.csv", "code,email B,bob@example.com")
    assert outcomes(load.checks) == outcomes(home.check().results) == {"one_email": "passed"}


def test_a_first_load_that_fails_leaves_no_table(any_home):
    any_home.one_table(dimension(email={}))
    any_home.seeds(checks=[ONE_EMAIL])
    assert "one_email" in any_home.held("in/1.csv", "code,email A,x B,x")
    assert outcomes(any_home.check().results) == {"one_email": "not run"}
    any_home.skip("dw.part")
    any_home.load("in/2.csv", "code,email A,x")


def test_accept_lifts_all_the_failed_checks_once(home):
    emails(home, ONE_EMAIL, {"table": "dw.*", "check": "no B", "sql": "select code from {this} where code = 'B'"})
    assert "and the check 'no B'" in home.held("in/2.csv", "code,email B,ann@example.com")
    assert home.accept("dw.part").ok
    assert outcomes(home.status().tables[0].checks) == {"one_email": "accepted", "no B": "accepted"}
    assert not home.check().ok
    assert home.reload("dw.part").ok and home.rebuild("dw.part").ok
    assert "one_email" in home.held("in/3.csv", "code,email C,cy@example.com")


def test_a_warning_commits_and_is_recorded_without_its_values(home):
    emails(home, ONE_EMAIL | {"severity": "warn"})
    (load,) = home.load("in/2.csv", "code,email B,ann@example.com")
    assert load.checks[0].examples == ("email='ann@example.com'",)
    assert outcomes(home.status().tables[0].checks) == outcomes(home.check().results) == {"one_email": "failed"}
    assert home.check().ok and home.rows("count(*)", "_mfd.loads", "detail like '%ann@%'") == [(0,)]
    home.undo("dw.part")
    assert outcomes(home.status().tables[0].checks) == {"one_email": "passed"}


@pytest.mark.parametrize("verb", ["reload", "rebuild"])
def test_a_reload_is_checked_once_at_its_end(any_home, verb):
    home = any_home
    home.one_table(dimension(email={}), DATED)
    home.deliver("in/2026-03-01.csv", "code,email A,x1 B,x1")
    home.load("in/2026-03-02.csv", "code,email B,x2")
    home.seeds(checks=[ONE_EMAIL])
    assert home.status().tables[0].state == "loaded"
    assert outcomes(getattr(home, verb)("dw.part").tables[0].loads[-1].checks) == {"one_email": "passed"}
    home.one_table(dimension(email={"expression": "left(email, 1)"}), DATED)
    with pytest.raises(Refused, match="would then fail the check 'one_email'"):
        getattr(home, verb)("dw.part")
    assert home.rows("email") == [("x1",), ("x2",)]
    home.seeds(checks=[ONE_EMAIL | {"severity": "warn"}])
    assert getattr(home, verb)("dw.part").ok
    assert outcomes(home.status().tables[0].checks) == {"one_email": "failed"}


@pytest.mark.parametrize(
    "cells, shown",
    [
        ({"sql": "select * from dw.part"}, "code='A'"),
        ({"sql": "select code, upper(email), email || 'x' as y from dw.part"}, "code='A'"),
        ({"sql": "with p as (select code, email as e from dw.part) select * from p"}, "code='A'"),
        ({"sql": "select p from dw.part p"}, "1 row"),
        ({"sql": "select * from mine"}, "1 row"),
        ({"sql": "select cast(email as int) from dw.part"}, "fails on a value"),
        ({"sql": "select max(email) from dw.part", "equals": "select 'ann@other'"}, "differs"),
    ],
)
def test_sensitive_values_are_masked(any_home, cells, shown):
    home = any_home
    emails(home, ONE_EMAIL, email={"sensitive": "true"})
    home.execute("create view mine as select email as address from dw.part")
    home.seeds(checks=[ONE_EMAIL | cells])
    for text in (str(home.check()), home.held("in/2.csv", "code,email A,ann@example.org")):
        assert shown in text and "ann@" not in text.lower()


def test_results_on_stored_rows_are_kept_only_if_asked(any_home):
    home = any_home
    emails(home, ONE_EMAIL)
    home.seeds(checks=[ONE_EMAIL | {"sql": "select 1"}])
    for record, shown in ((False, "passed"), (True, "failed")):
        assert not home.check(record=record).ok
        (status,) = home.status().tables
        assert (status.state, status.rows, outcomes(status.checks)) == ("loaded", 1, {"one_email": shown})
    assert home.undo("dw.part").delivery == "in/1.csv"


def test_a_broken_check_holds_the_load_and_does_not_stop_the_others(any_home):
    home = any_home
    emails(home, ONE_EMAIL)
    home.seeds(
        checks=[ONE_EMAIL | {"check": "typo", "sql": "select emial from dw.part", "severity": "warn"}, ONE_EMAIL]
    )
    assert not home.check().ok
    assert outcomes(home.check().results) == {"typo": "error", "one_email": "passed"}
    reason = home.held("in/2.csv", "code,email B,b")
    assert reason.startswith("metadata_seeds/checks.csv:2: the check 'typo'") and "emial" in reason
    home.seeds(checks=[ONE_EMAIL])
    assert home.load()


def test_a_table_loads_after_those_that_its_checks_read(home):
    home.put("checks/known.sql", "select code from dw.part\nexcept select code from dw.list;\n")
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}],
        tables=[{"table": name, "source": "feed", "load": "replace"} for name in ("dw.part", "dw.list")],
        checks=[
            {"table": "dw.part", "check": "known", "sql": "checks/known.sql"},
            {"table": "dw.list", "check": "back", "sql": "select 1 from dw.part where false"},
        ],
    )
    first, second = home.load("in/1.csv", "code A")
    assert (outcomes(first.checks), outcomes(second.checks)) == ({"back": "not run"}, {"known": "passed"})
    assert len(home.load("in/2.csv", "code B")) == 2


@pytest.mark.parametrize("staged", [False, True])
def test_reconciliation_waits_for_the_last_pending_delivery(home, staged):
    erp(home, "create table part (code); insert into part values ('A'), ('B')")
    home.one_table(dimension(), DATED)
    if staged:
        staging = {"table": "staging.part", "source": "feed", "load": "replace"}
        home.seeds(tables=[staging, {"table": "dw.part", "source": "staging.part"}])
    home.seeds(checks=[SAME_COUNT | {"equals": 'select count(*) from "{table}"'}])
    home.deliver("in/2026-03-01.csv", "code A")
    loads = home.load("in/2026-03-02.csv", "code B")
    assert [check.outcome for load in loads for check in load.checks] == ["not run", "passed"]
    reason = home.held("in/2026-03-03.csv", "code C")
    assert "it differs from erp by 1." in reason and "`sql` gives '3', and `equals` gives '2'" in reason


def test_a_database_table_reconciles_with_its_own_source(any_home):
    home = any_home
    erp(home, "create table part (code text primary key); insert into part values ('A'), ('B')")
    home.one_table(dimension(), "main.part", {"connection": "erp"})
    home.seeds(checks=[SAME_COUNT | {"equals": "select count(*) from part", "connection": ""}])
    home.load()
    erp(home, "delete from part where code = 'B'")
    assert "differs from erp by 1" in home.held()
    assert home.accept("dw.part").ok


def test_values_of_each_type_reconcile_with_a_server_in_another_timezone(home, tmp_path):
    values = ["count(*)", "sum(amount)", "avg(amount)", "max(sold)", "max(seen)", "max(day)", "min(code)"]
    with scratch_postgres() as url:
        ScratchHome(tmp_path / "erp", url).execute(
            "create table part (code text primary key, amount numeric, sold timestamp, seen timestamptz, day date);"
            "insert into part values ('A', 1.10, '2026-03-01 10:00:00.5', '2026-03-01 10:00+05', '2026-03-01')"
        )
        home.settings(f'[connections.erp]\nurl = "{url}"')
        home.one_table([{"table": "dw.part", "column": "*"}], "part", {"connection": "erp", "timezone": "Europe/Oslo"})
        both = (
            {"check": f"c{n}", "sql": f"select {value} from dw.part", "equals": f"select {value} from part"}
            for n, value in enumerate(values)
        )
        home.seeds(checks=[{"table": "dw.part", **check} for check in both])
        (load,) = home.load()
    assert [check.outcome for check in load.checks] == ["passed"] * len(values)


def test_running_a_table_without_its_staging_does_not_get_past_a_reconciliation(home):
    erp(home, "create table part (code text); insert into part values ('A'), ('B')")
    home.one_table(dimension(), "main.part", {"connection": "erp"})
    staging = {"table": "staging.part", "source": "feed", "load": "replace"}
    home.seeds(
        tables=[staging, {"table": "dw.part", "source": "staging.part", "where": "code <> 'B'"}],
        checks=[SAME_COUNT | {"equals": "select count(*) from part"}],
    )
    assert "differs from erp by 1" in home.held()
    assert not home.run("dw.part").ok
    assert outcomes(home.accept("dw.part").tables[0].loads[0].checks) == {"count": "accepted"}


@pytest.mark.parametrize("severity, loads", [("hold", 0), ("warn", 1)])
def test_a_source_that_cannot_be_asked_fails_the_table_unless_the_check_only_warns(home, severity, loads):
    erp(home, "create table other (code)")
    home.one_table(dimension())
    home.seeds(checks=[SAME_COUNT | {"equals": "select count(*) from part", "severity": severity}])
    home.deliver("in/1.csv", "code A")
    (table,) = home.run().tables
    assert (len(table.loads), "no such table" in (table.failure or "")) == (loads, not loads)


def test_values_of_two_engines_are_compared_by_meaning(home):
    cases = [
        ("0.3::decimal(9,2)", "0.1 + 0.2", "", "passed"),
        ("3", "'3.0'", "", "passed"),
        ("100.01", "100", "", "failed"),
        ("100.01", "100", "1E-02", "passed"),
        ("98", "100", "2%", "passed"),
        ("97.9", "100", "2%", "failed"),
        ("date '2026-03-01'", "'2026-03-01'", "", "passed"),
        ("date '2026-03-01'", "'2026-03-01 09:00:00'", "", "failed"),
        ("timestamp '2026-03-01 09:00:00'", "'2026-03-01T09:00:00Z'", "", "passed"),
        ("'007'", "'7'", "", "failed"),
        ("true", "1", "", "passed"),
        ("null::int", "null", "", "passed"),
        ("null::int", "0", "", "failed"),
        ("1, 2", "1", "", "error"),
        ("1", "1 where false", "", "error"),
    ]
    erp(home, "create table part (code)")
    emails(home, ONE_EMAIL)
    cells = ({"sql": f"select {a}", "equals": f"select {b}", "tolerance": most} for a, b, most, _ in cases)
    home.seeds(checks=[SAME_COUNT | row | {"check": str(n)} for n, row in enumerate(cells)])
    assert [(*case[:3], result.outcome) for case, result in zip(cases, home.check().results, strict=True)] == cases


def test_a_tables_own_row_beats_a_globs(home):
    emails(home, ONE_EMAIL | {"table": "dw.*", "sql": "select 1"}, ONE_EMAIL)
    assert outcomes(home.check().results) == {"one_email": "passed"}


@pytest.mark.parametrize(
    "cells, says",
    [
        ({"check": "first"}, "already has the check 'first'"),
        ({"check": "a|b"}, "plain name"),
        ({"table": "dw.prat"}, "Did you mean 'dw.part'"),
        ({"sql": "delete from dw.part"}, "holds no query"),
        ({"sql": "select 1; select 2"}, "2 SQL statements"),
        ({"sql": "gone.sql"}, "'gone.sql' cannot be read"),
        ({"sql": "select {tabel}"}, "Did you mean 'table'"),
        ({"tolerance": "1"}, "goes with 'equals'"),
        ({"equals": "select 1", "tolerance": "some"}, "neither a number nor a percentage"),
        ({"equals": "select 1", "connection": "home"}, "holds files"),
        ({"equals": "select 1", "connection": "epr"}, "unknown connection"),
        ({"equals": "select count(*) from {this}", "connection": "erp"}, "is a table of the warehouse"),
        ({"severity": "error"}, "hold"),
    ],
)
def test_faults_in_the_seed(home, cells, says):
    erp(home, "")
    home.one_table(dimension())
    home.seeds(checks=[ONE_EMAIL | {"check": "first"}, ONE_EMAIL | cells])
    with pytest.raises(MetadataError) as raised:
        home.validate()
    (problem,) = raised.value.problems
    assert problem.place == "metadata_seeds/checks.csv:3" and says in problem.message


def test_the_repository_records_the_checks(home):
    erp(home, "create table part (code)")
    home.one_table(dimension())
    home.seeds(checks=[ONE_EMAIL, SAME_COUNT | {"equals": "select 1", "severity": "warn"}])
    home.harvest()
    home.seeds(checks=[SAME_COUNT | {"equals": "select 2"}])
    home.harvest()
    with closing(sqlite3.connect(home.path / ".mfd/repository.sqlite")) as repository:
        now = repository.execute("select table_name, check_name, severity, options from current_checks").fetchall()
        assert now == [("dw.part", "count", "hold", '{"equals": "select 2", "connection": "erp"}')]
        assert repository.execute("select count(*) from sat_dataset_checks").fetchall() == [(4,)]


@pytest.mark.parametrize("severity, word, code", [("hold", "failed", 1), ("warn", "warned", 0)])
def test_the_commands_exit_code_follows_the_severity(home, capsys, severity, word, code):
    emails(home, ONE_EMAIL)
    home.seeds(checks=[ONE_EMAIL | {"sql": "select code from dw.part", "severity": severity}])
    assert invoke(["check", "dw.*", "--home", str(home.path)]) == code
    assert f"  code='A'\n\n1 check: 1 {word}." in capsys.readouterr().out
