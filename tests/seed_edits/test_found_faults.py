"""Plain forms of the histories on which test_any_edits.py once failed."""

import pytest

from tests.homes import DATED, dimension
from tests.seed_edits.remedies import follow_remedies

FEED = {"dataset": "feed", "path": DATED}


def star(home, part=None, reference=None, columns=None, staging=None, sale=None):
    """dw.sale refers to dw.part, which may have staging in front of it."""
    staged = [{"table": "stg.part", "source": "feed", "load": staging}] if staging else []
    home.seeds(
        datasets=[FEED, {"dataset": "sales", "path": "sales/{date}.csv"}],
        tables=[
            *staged,
            {"table": "dw.part", "source": "stg.part" if staging else "feed", **(part or {})},
            {"table": "dw.sale", "source": "sales", "load": "append", "max_rejects": "100%", **(sale or {})},
        ],
        columns=[
            *(columns or dimension(town={})),
            {"table": "dw.sale", "column": "id", "type": "int"},
            {"table": "dw.sale", "column": "part", "references": "dw.part", "source": "code", **(reference or {})},
        ],
    )


def sold(home):
    return home.rows("id, code", "dw.sale left join dw.part on sk = part")


def test_a_rebuilt_table_is_not_stale(home):
    home.one_table(dimension(town={}), DATED, max_age="1d")
    home.load("in/2026-03-01.csv", "code,town A,Ayr")
    home.rebuild("dw.part")
    assert home.status().ok


def test_staging_does_not_advise_a_reload_that_its_dependent_would_refuse(home):
    star(home)
    home.deliver("in/2026-03-01.csv", "code,town 1,Ayr")
    home.load("in/2026-03-02.csv", "code,town 1,Ely")
    columns = dimension(town={})
    columns[1]["type"] = "int"
    star(home, staging="replace", columns=columns)
    home.run()
    follow_remedies(home)
    assert home.rows("code, town") == [(1, "Ely")]


def test_a_fact_with_two_broken_parents_is_mended(home):
    def seeds(kind):
        parents = ("dw.part", "dw.site")
        home.seeds(
            datasets=[FEED],
            tables=[
                *({"table": name, "source": "feed"} for name in parents),
                {"table": "dw.sale", "source": "feed", "load": "append"},
            ],
            columns=[
                *({"table": name, "column": "code", "type": kind, "key": "business"} for name in parents),
                *({"table": "dw.sale", "column": name[3:], "references": name, "source": "code"} for name in parents),
            ],
        )

    seeds("text")
    home.load("in/2026-03-01.csv", "code 01")
    seeds("int")
    follow_remedies(home)
    assert home.rows("part, site", "dw.sale") == [(1, 1)]


@pytest.mark.parametrize(("on_missing", "rows"), [("unknown", [(1, "A"), (2, None)]), ("reject", [(1, "A")])])
def test_a_member_inferred_under_earlier_seeds_counts_as_missing(any_home, on_missing, rows):
    star(any_home)
    any_home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    any_home.load("sales/2026-03-01.csv", "id,code 1,A 2,Z")
    star(any_home, reference={"on_missing": on_missing})
    follow_remedies(any_home)
    assert sold(any_home) == rows


@pytest.mark.parametrize("on_missing", ["unknown", "reject"])
def test_facts_find_the_members_that_new_seeds_give_their_parent(home, on_missing):
    star(home, {"where": "code = 'A'"}, {"on_missing": on_missing})
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr B,Ely")
    home.load("sales/2026-03-01.csv", "id,code 1,A 2,B")
    star(home, {}, {"on_missing": on_missing})
    assert follow_remedies(home) == ["mfd reload dw.part", "mfd reload dw.sale"]
    assert sold(home) == [(1, "A"), (2, "B")]


def test_a_reload_brings_an_undone_staged_file_that_has_been_corrected(home):
    star(home, staging="replace")
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    home.load("in/2026-03-02.csv", "code,town B,Ely")
    home.undo("dw.part")
    home.undo("dw.part")
    home.held("in/2026-03-01.csv", "code,town A,Rye")
    follow_remedies(home)
    assert home.rows("code, town") == [("A", "Rye")]


def test_staging_that_waits_for_a_broken_table_names_its_remedy(home):
    star(home, staging="replace")
    home.load("in/2026-03-01.csv", "code,town 1,Ayr")
    star(home, staging="replace", columns=dimension(town={"type": "varchar(3)"}))
    home.deliver("in/2026-03-02.csv", "code,town 1,Ely")
    home.deliver("in/2026-03-03.csv", "code,town 1,Rye")
    home.run()
    assert home.status().tables[0].remedy == "mfd rebuild dw.part"


def test_working_in_a_late_file_does_not_hide_an_edit_from_the_earlier_loads(home):
    star(home, staging="replace")
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    home.load("in/2026-03-03.csv", "code,town B,Ely")
    star(home, staging="replace", columns=dimension(town={"expression": "upper(town)"}))
    home.held("in/2026-03-02.csv", "code,town C,Rye")
    assert follow_remedies(home) == ["mfd reload stg.part --from 2026-03-02", "mfd reload dw.part"]
    assert home.rows("town") == [("AYR",), ("ELY",), ("RYE",)]


def test_a_file_that_is_moved_staged_and_corrected_at_once_is_loaded_once(home):
    columns = [{"table": "dw.part", "column": "id", "type": "int"}]
    home.one_table(columns, DATED, load="append")
    home.load("in/2026-03-01.csv", "id 1")
    (home.path / "in").rename(home.path / "feed")
    home.deliver("feed/2026-03-01.csv", "id 2")
    home.seeds(
        datasets=[{"dataset": "feed", "path": "feed/{date}.csv"}],
        tables=[
            {"table": "stg.part", "source": "feed", "load": "append"},
            {"table": "dw.part", "source": "stg.part", "load": "append"},
        ],
    )
    follow_remedies(home)
    assert home.rows("id") == [(2,)]
