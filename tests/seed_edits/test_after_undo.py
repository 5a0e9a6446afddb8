"""A reload or a rebuild after `undo` neither loses what the table had, nor says that it mended what it could not."""

import pytest

from metaflow_dagster.errors import Refused
from tests.homes import DATED, dimension
from tests.seed_edits.small_star import follow_remedies, status

CODE = [{"table": "dw.part", "column": "code", "type": "text"}]


@pytest.mark.parametrize(("load", "codes"), [("append", "A"), ("replace", "A"), ("consolidate", "AB")])
def test_a_rebuild_keeps_the_files_that_an_undone_consolidation_repeated(home, load, codes):
    home.one_table(CODE, DATED, load="consolidate")
    home.load("in/2026-03-01.csv", "code A")
    home.load("in/2026-03-02.csv", "code B")
    home.undo("dw.part")
    home.one_table(CODE, DATED, load=load)
    home.rebuild("dw.part")
    assert not home.load()
    assert home.rows("code") == [(code,) for code in codes]


def test_a_consolidation_stays_undone_when_its_folder_moves(home):
    home.one_table(CODE, DATED, load="consolidate")
    home.load("in/2026-03-01.csv", "code A")
    home.load("in/2026-03-02.csv", "code B")
    home.undo("dw.part")
    (home.path / "in").rename(home.path / "feed")
    home.one_table(CODE, "feed/{date}.csv", load="consolidate")
    home.load()
    assert home.rows("code") == [("A",)]


@pytest.mark.parametrize("verb", ["reload", "rebuild"])
def test_a_snapshot_comes_again_without_the_file_that_was_undone(home, verb):
    home.one_table(dimension(), "in/{date}/*.csv", deletes="missing")
    home.load("in/2026-03-01/a.csv", "code A")
    home.load("in/2026-03-01/b.csv", "code B")
    home.undo("dw.part")
    getattr(home, verb)("dw.part")
    assert not home.load()
    assert home.rows("code") == [("A",)]


def with_staging(home, staging, load, path=DATED, **cells):
    columns = [
        {"column": "code", "key": "business" * (load == "merge")},
        {"column": "copy", "expression": "code"} | cells,
    ]
    home.seeds(
        datasets=[{"dataset": "feed", "path": path}],
        tables=[
            {"table": "stg.part", "source": "feed", "load": staging},
            {"table": "dw.part", "source": "stg.part", "load": load},
        ],
        columns=[{"table": "dw.part", "type": "text", **column} for column in columns],
    )


@pytest.mark.parametrize(("staging", "load"), [("replace", "merge"), ("append", "append")])
def test_a_delivery_whose_staged_correction_was_undone_is_lost_until_it_is_put_back(home, staging, load):
    with_staging(home, staging, load)
    home.load("in/2026-03-01.csv", "code A")
    home.load("in/2026-03-01.csv", "code B")
    home.undo("dw.part")
    with_staging(home, staging, load, expression="lower(code)")
    assert status(home).remedy == "mfd reload dw.part --from 2026-03-01T00:00:01"
    for repair in (home.reload, home.rebuild):
        with pytest.raises(Refused, match="as it was before the correction that was undone"):
            repair("dw.part")
    home.deliver("in/2026-03-01.csv", "code A")
    follow_remedies(home)
    assert home.rows("copy") == [("a",)]


@pytest.mark.parametrize("staged_already", [False, True])
def test_such_a_delivery_is_lost_too_if_the_staging_came_after_the_undo(home, staged_already):
    home.one_table(CODE, DATED, load="append")
    home.load("in/2026-03-01.csv", "code A")
    home.load("in/2026-03-01.csv", "code B")
    home.undo("dw.part")
    with_staging(home, "replace", "append")
    if staged_already:
        home.load()
    with pytest.raises(Refused, match="as it was before the correction that was undone"):
        home.rebuild("dw.part")
    assert home.rows("code") == [("A",)]


@pytest.mark.parametrize("load", ["merge", "append"])
def test_an_undated_staged_file_stays_undone_through_reloads(home, load):
    with_staging(home, "replace", load, "in/*.csv")
    home.load("in/a.csv", "code A")
    home.load("in/b.csv", "code B")
    home.undo("dw.part")
    for _ in range(2):
        home.reload("dw.part")
        assert not home.load()
    home.load("in/c.csv", "code C")
    home.reload("dw.part")
    assert home.rows("code") == [("A",), ("C",)]


def with_mart(home, source, **cells):
    home.put("codes.sql", "select code from dw.part")
    home.seeds(
        datasets=[
            {"dataset": "feed", "path": DATED},
            {"dataset": "codes", "connection": "warehouse", "path": "codes.sql"},
        ],
        tables=[{"table": "dw.part", "source": "feed"}, {"table": "mart.part", "source": source, "load": "replace"}],
        columns=[*dimension(), {"table": "mart.part", "column": "code", "type": "text", **cells}],
    )


@pytest.fixture(params=["dw.part", "codes"])
def undone_mart(home, request):
    with_mart(home, request.param)
    home.load("in/2026-03-01.csv", "code A")
    home.load("in/2026-03-02.csv", "code B")
    home.undo("mart.part")
    with_mart(home, request.param, expression="lower(code)")
    return home


@pytest.mark.parametrize("verb", ["reload", "rebuild"])
def test_a_table_that_undid_its_sources_present_content_cannot_be_made_again(undone_mart, verb):
    with pytest.raises(Refused, match="since what its source now holds was undone"):
        getattr(undone_mart, verb)("mart.part")
    assert follow_remedies(undone_mart) == ["mfd reload mart.part --from 2026-03-01T00:00:01"]
    assert undone_mart.rows("code", "mart.part") == [("A",)]


def test_such_a_table_does_not_stop_the_reload_of_its_source_and_is_mended_by_the_next_delivery(undone_mart):
    assert undone_mart.reload("dw.part").ok
    assert status(undone_mart, "mart.part").state == "needs reload"
    undone_mart.load("in/2026-03-03.csv", "code C")
    assert undone_mart.status().ok
    assert undone_mart.rows("code", "mart.part") == [("a",), ("b",), ("c",)]
