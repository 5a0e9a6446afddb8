import pytest

from metaflow_dagster.errors import Refused, UsageError
from tests.homes import DATED, ScratchHome, dimension, reference

FILES = {
    1: "A,Ayr,01 B,Ely,01 C,Rye,01",
    2: "A,Oops,02 C,Rye,01 D,Oops,02",
    3: "A,Oops,02 B,Ely,01 C,Rye,01",
    4: "A,Ayr,04 B,Ely,01 C,Ely,04",
}


def deliver(home, days):
    for day in days:
        rows = (f"{row[:-2]}2026-03-{row[-2:]}" for row in FILES[day].split())
        home.deliver(f"in/2026-03-0{day}.csv", " ".join(["code,town,at", *rows]))
    home.load()


@pytest.mark.parametrize("day", [1, 2])
@pytest.mark.parametrize(
    ("scd", "table"),
    [("2", {}), ("2", {"deletes": "missing"}), ("2", {"changed_at": "at"}), ("0", {}), ("1", {"load": "append"})],
)
def test_the_table_is_as_if_the_delivery_had_never_come(home, tmp_path, scd, table, day):
    fresh = ScratchHome(tmp_path / "fresh")
    for each, days in ((home, FILES), (fresh, [other for other in FILES if other != day])):
        each.one_table(dimension(town={"scd": scd}), DATED, **table)
        deliver(each, days)
    home.undo("dw.part", f"in/2026-03-0{day}.csv")
    assert home.load() == []
    shown = "code, town" + ", _valid_from, _valid_to" * (scd == "2")
    real = "_valid_from is distinct from _valid_to" if scd == "2" else "true" if table else "not _is_deleted"
    assert home.rows(shown, where=real) == fresh.rows(shown)


def test_a_correction_goes_with_what_it_corrected_and_references_and_dependents_follow(any_home):
    home = any_home
    sale = [{"column": "day", "type": "date"}, {"column": "part", **reference("dw.part", "code", as_of="day")}]
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "sales", "path": "sales.csv"}],
        tables=[
            {"table": "dw.part", "source": "feed"},
            {"table": "dw.sale", "source": "sales", "load": "append"},
            {"table": "out.part", "source": "dw.part", "load": "replace"},
        ],
        columns=dimension(town={"scd": "2"}) + [{"table": "dw.sale", **row} for row in sale],
    )
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    home.deliver("in/2026-03-02.csv", "code,town A,Oops")
    home.load("in/2026-03-03.csv", "code,town B,Ely")
    home.deliver("sales.csv", "code,day A,2026-03-02")
    home.load("in/2026-03-02.csv", "code,town A,Worse")
    home.undo("dw.part", "in/2026-03-02.csv")
    home.load()
    assert home.rows("town", "dw.sale join dw.part on sk = part") == [("Ayr",)]
    assert home.rows("town", "out.part") == [("Ayr",), ("Ely",)]
    home.reload("dw.part")
    assert home.versions("town") == [("Ayr", 1, None), ("Ely", 3, None)]
    home.load("in/2026-03-02.csv", "code,town A,Rye")
    assert home.rows("town", "dw.sale join dw.part on sk = part") == [("Rye",)]


def test_behind_staging_a_delivery_goes_by_its_file_and_stays_out(home):
    tables = [
        {"table": "stage.part", "source": "feed", "load": "replace"},
        {"table": "dw.part", "source": "stage.part"},
    ]
    home.seeds(datasets=[{"dataset": "feed", "path": DATED}], tables=tables, columns=dimension(town={"scd": "2"}))
    deliver(home, [1, 2, 4])
    with pytest.raises(Refused, match=r"mfd undo dw\.part --delivery"):
        home.undo("stage.part", "in/2026-03-02.csv")
    home.undo("dw.part", "in/2026-03-02.csv")
    for again in (home.reload, home.rebuild):
        again("dw.part")
        assert home.rows("town", where="code = 'A'") == [("Ayr",)]
    home.undo("stage.part", "in/2026-03-02.csv")
    assert home.load() == []


def test_an_unknown_or_undated_delivery_is_refused(home):
    home.one_table(dimension())
    home.load("in/monday.csv", "code A")
    with pytest.raises(UsageError, match=r"Did you mean 'in/monday\.csv'"):
        home.undo("dw.part", "monday.csv")
    with pytest.raises(Refused, match="has no date"):
        home.undo("dw.part", "in/monday.csv")
