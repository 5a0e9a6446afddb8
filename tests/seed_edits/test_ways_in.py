"""A table's rows do not depend on the way that its files take: another folder, or staging."""

import pytest

from tests.homes import DATED, ScratchHome, dimension
from tests.seed_edits.small_star import TRACKED, follow_remedies

PLAIN = [{"table": "dw.part", "column": name, "type": "text"} for name in ("code", "town")]


def seeds(home, path, load, staging=None, columns=None, **dataset):
    stage = [{"table": "stage.part", "source": "feed", "load": staging}] if staging else []
    home.seeds(
        datasets=[{"dataset": "feed", "path": path, **dataset}],
        tables=[*stage, {"table": "dw.part", "source": "stage.part" if staging else "feed", "load": load}],
        columns=columns or (dimension(town=TRACKED) if load == "merge" else PLAIN),
    )


@pytest.mark.parametrize("path", [DATED, "in/*.csv"])
@pytest.mark.parametrize("load", ["merge", "append"])
@pytest.mark.parametrize(
    ("before", "after"), [(None, "append"), (None, "replace"), ("append", None), ("replace", None)]
)
def test_staging_comes_and_goes_without_loading_anything_twice(home, path, load, before, after):
    seeds(home, path, load, before)
    home.load("in/2026-03-01.csv", "code,town A,Ayr")
    home.load("in/2026-03-02.csv", "code,town A,Ely")
    home.undo("dw.part")
    home.load("in/2026-03-03.csv", "code,town A,Rye")
    seeds(home, path, load, after)
    home.deliver("in/2026-03-04.csv", "code,town A,Ash")
    assert follow_remedies(home) == []
    assert home.rows("town") == [("Ash",), ("Ayr",), ("Rye",)]
    home.reload("dw.part")
    assert home.rows("town") == [("Ash",), ("Ayr",), ("Rye",)]


def test_a_correction_finds_what_was_loaded_before_the_staging(any_home):
    seeds(any_home, DATED, "append")
    any_home.load("in/2026-03-01.csv", "code,town A,Ayr")
    seeds(any_home, DATED, "append", "append")
    any_home.load()
    any_home.load("in/2026-03-01.csv", "code,town A,Ely")
    assert any_home.rows("town") == [("Ely",)]


@pytest.mark.parametrize("name", ["{date}.csv", "*.csv"])
def test_a_moved_folder_loads_nothing_twice(any_home, name):
    home = any_home
    seeds(home, f"in/{name}", "append")
    home.load("in/2026-03-01.csv", "code,town A,Ayr")
    home.load("in/2026-03-02.csv", "code,town B,Ely")
    seeds(home, f"feed/{name}", "append")
    home.load()
    (home.path / "in").rename(home.path / "feed")
    home.load("feed/2026-03-02.csv", "code,town B,Ely C,Rye")
    assert (home.rows("code"), home.load()) == ([("A",), ("B",), ("C",)], [])
    home.reload("dw.part")
    assert home.rows("code") == [("A",), ("B",), ("C",)]


def test_after_a_move_an_undated_file_that_repeats_an_archived_one_is_news(home):
    seeds(home, "in/*.csv", "merge")
    home.load("in/1.csv", "code,town A,Ayr")
    seeds(home, "feed/*.csv", "merge")
    home.load("feed/2.csv", "code,town A,Ely")
    home.load("feed/3.csv", "code,town A,Ayr")
    assert home.rows("town", "dw.part_current") == [("Ayr",)]


@pytest.mark.parametrize("staging", ["replace", "append"])
@pytest.mark.parametrize(
    ("column", "dataset", "days"),
    [
        ({}, {}, ["1.1 1.10", "2 1e3"]),
        ({}, {}, ["5 6", "2.50 6"]),
        ({}, {}, ["2026-03-01 2026-03-02", "2026-03-01T10:00 2026-03-02"]),
        ({}, {}, ["true false", "TRUE false"]),
        ({"expression": "v || '!'"}, {}, ["1 2", "1.50 2.50"]),
        ({"type": "date", "format": "%d%m%Y"}, {}, ["31012026 11022026"]),
        ({"type": "decimal(9,3)"}, {"decimal": ","}, ["1.250 3", "1,5 2"]),
        ({"type": "decimal(9,3)", "expression": "cast(v as decimal(9,3))"}, {"decimal": ","}, ["1.250 3,5"]),
        ({"type": "timestamp"}, {"timezone": "Europe/Berlin"}, ["2026-03-01T10:00:00 2026-03-02"]),
    ],
)
def test_untyped_staging_changes_nothing(tmp_path, staging, column, dataset, days):
    results = []
    for way in (None, staging):
        home = ScratchHome(tmp_path / str(way))
        seeds(home, DATED, "merge", way, dimension(v={**TRACKED, **column}), delimiter=";", **dataset)
        for day, values in enumerate(days, 1):
            rows = (f"{code};{value}" for code, value in zip("AB", values.split(), strict=True))
            home.load(f"in/2026-03-0{day}.csv", " ".join(["code;v", *rows]))
        results.append(home.versions("code, v"))
    assert results[0] == results[1] != []


def test_a_query_that_copies_a_staged_code_gets_it_as_written(home):
    home.put("q.sql", "select n as code, price * 2 as twice from stage.part")
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "q", "path": "q.sql", "connection": "warehouse"}],
        tables=[{"table": "stage.part", "source": "feed", "load": "replace"}, {"table": "dw.part", "source": "q"}],
        columns=dimension(twice={"type": "int"}),
    )
    home.load("in/2026-03-01.csv", "n,price 1,5")
    home.load("in/2026-03-02.csv", "n,price 1,5 1.1,2.50 1.10,1")
    assert home.rows("code, twice") == [("1", 10), ("1.1", 5), ("1.10", 2)]
