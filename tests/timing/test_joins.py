from datetime import timedelta

import pytest

from metaflow_dagster.errors import Refused
from metaflow_dagster.home.query_warnings import query_warnings
from metaflow_dagster.ledger.records import now
from tests.homes import DATED, dimension

JOIN = "select e.code, e.town, c.segment from stage.erp e left join stage.crm c using (code)"


def seeds(home, lookup, query=JOIN, **table):
    home.put("part.sql", query)
    home.seeds(
        datasets=[
            {"dataset": "erp", **lookup},
            {"dataset": "crm", "path": DATED},
            {"dataset": "query", "path": "part.sql", "connection": "warehouse"},
        ],
        tables=[
            *({"table": f"stage.{name}", "source": name, "load": "replace"} for name in ("erp", "crm")),
            {"table": "dw.part", "source": "query", "deletes": "missing", **table},
        ],
        columns=dimension(town={"scd": "2"}, segment={"scd": "2"}),
    )


@pytest.fixture(params=["database", "file"])
def move(request, home, erp):
    """Sets up the join with A in Ayr, and gives a function that moves A in the undated input."""
    erp.run("create table part (code text, town text); insert into part values ('A', '')")
    seeds(home, {"path": "erp.csv"} if request.param == "file" else {"path": "main.part", "connection": "erp"})

    def move(town):
        erp.run(f"update part set town = '{town}'")
        home.deliver("erp.csv", f"code,town A,{town}")

    move("Ayr")
    return move


def export(home, day, segment):
    home.deliver(f"in/2026-03-{day:02}.csv", f"code,segment A,{segment}")


def history(home):
    """Each version, with the day on which it starts, or with `load` for the time of a load."""
    rows = home.query("select town, segment, _valid_from from dw.part order by _valid_from").rows()
    return [f"{town} {segment} {at.day if at < now() - timedelta(hours=1) else 'load'}" for town, segment, at in rows]


def test_files_keep_their_dates_until_the_undated_input_changes(home, move):
    export(home, 1, "tin")
    export(home, 2, "iron")
    home.load()
    home.load()
    export(home, 3, "zinc")
    export(home, 4, "lead")
    move("Ely")
    home.load()
    export(home, 5, "gold")
    home.load()
    dated = ["Ayr tin 1", "Ayr iron 2", "Ayr zinc 3", "Ayr lead 4"]
    assert history(home) == [*dated, "Ely lead load", "Ely gold load"]


def test_a_late_file_settles_in_staging_and_the_run_says_so(home, move):
    export(home, 2, "iron")
    home.load()
    move("Ely")
    home.load()
    export(home, 1, "tin")
    assert "the history of dw.part stays as it is" in " ".join(note for load in home.load() for note in load.notes)
    export(home, 2, "gold")
    home.load()
    assert history(home) == ["Ayr iron 2", "Ely iron load", "Ely gold load"]


def test_a_change_outranks_a_file_that_is_dated_tomorrow(home, move):
    home.load(f"in/{now() + timedelta(1):%Y-%m-%d}.csv", "code,segment A,tin")
    for town in ("Ely", "Rye"):
        move(town)
        home.load()
    assert [line.split()[0] for line in history(home)] == ["Ayr", "Ely", "Rye"]


def test_reload_and_rebuild_keep_what_they_cannot_reproduce(home, move):
    export(home, 1, "tin")
    home.load()
    move("Ely")
    home.load()
    home.put("part.sql", JOIN.replace("e.town", "upper(e.town) as town"))
    home.reload("dw.part")
    assert history(home) == ["Ayr tin 1", "ELY tin load"]
    move("Rye")
    home.run("stage.erp")
    home.reload("dw.part")
    home.reload("*")
    assert history(home) == ["Ayr tin 1", "ELY tin load", "RYE tin load"]
    assert {table.state for table in home.status().tables} == {"loaded"}
    with pytest.raises(Refused, match="--lose-history"):
        home.rebuild("dw.part")


def test_a_change_in_a_table_outside_the_seeds_has_no_date_either(home):
    home.execute("create table main.towns as select 'A' as code, 'Ayr' as town")
    seeds(home, {"path": "erp.csv"}, JOIN.replace("stage.erp", "main.towns"))
    export(home, 1, "tin")
    home.load()
    home.execute("update main.towns set town = 'Ely'")
    home.load()
    assert history(home) == ["Ayr tin 1", "Ely tin load"]


def test_a_reload_does_not_give_old_dates_what_a_table_outside_the_seeds_holds_now(home):
    home.execute("create table main.towns as select 'A' as code, 'Ayr' as town")
    seeds(home, {"path": "erp.csv"}, JOIN.replace("stage.erp", "main.towns"))
    for day, town in ((1, "Ely"), (2, "Rye")):
        export(home, day, "tin")
        home.load()
        home.execute(f"update main.towns set town = '{town}'")
    home.reload("dw.part")
    assert history(home) == ["Ayr tin 1", "Ely tin 2", "Rye tin load"]


@pytest.mark.parametrize(
    ("query", "warns"),
    [
        ("select code, town from dw.part", True),
        ("select * from dw.part -- _is_current", True),
        ("select code, town from dw.part_current", False),
        ("select code from dw.part where _is_current and not _is_deleted", False),
        ("select town from stage.crm c join dw.part p on p.sk = c.part", False),
        ("select code from stage.crm", False),
    ],
)
def test_validate_points_out_a_query_that_ignores_the_flags(home, query, warns):
    home.put("report.sql", query)
    home.seeds(
        datasets=[{"dataset": "crm", "path": DATED}, {"dataset": "q", "path": "report.sql", "connection": "warehouse"}],
        tables=[
            {"table": "stage.crm", "source": "crm", "load": "replace"},
            {"table": "dw.part", "source": "crm", "deletes": "missing"},
            {"table": "out.report", "source": "q", "load": "replace"},
        ],
        columns=dimension(town={"scd": "2"}),
    )
    assert ["read dw.part_current" in text for text in query_warnings(home.validate())] == [True] * warns


def test_validate_points_out_such_a_query_in_a_later_source(home):
    home.put("report.sql", "select code from dw.part")
    home.seeds(
        datasets=[{"dataset": "crm", "path": DATED}, {"dataset": "q", "path": "report.sql", "connection": "warehouse"}],
        tables=[{"table": "dw.part", "source": "crm", "deletes": "missing"}, {"table": "dw.all", "source": "crm|q"}],
        columns=[*dimension(), *dimension("dw.all")],
    )
    (warning,) = query_warnings(home.validate())
    assert "report.sql reads dw.part with its deleted rows" in warning
