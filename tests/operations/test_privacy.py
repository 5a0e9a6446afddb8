"""Files and folders that must not give values away, or be lost."""

import os
import stat

import pytest


@pytest.mark.skipif(os.name != "posix", reason="file modes")
@pytest.mark.parametrize("command", ["run", "harvest"])
@pytest.mark.parametrize(("before", "after"), [(None, 0o700), (0o755, 0o700), (0o770, 0o770)])
def test_the_state_folder_is_private_unless_it_was_shared_with_a_group(home, command, before, after):
    home.one_table([], load="replace")
    if before:
        (home.path / ".mfd").mkdir()
        (home.path / ".mfd").chmod(before)
    getattr(home, command)()
    assert stat.S_IMODE((home.path / ".mfd").stat().st_mode) == after


def test_a_delivery_whose_parameter_leads_the_target_onto_its_source_is_held(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/{site}.csv"}, {"dataset": "out", "path": "{site}/in.csv"}],
        tables=[{"table": "lake.part", "source": "feed", "target": "out", "load": "replace", "where": "qty > 1"}],
    )
    home.load("in/north.csv", "qty 1 2")
    assert "overwrite its own source" in home.held("in/in.csv", "qty 1 2")
    assert (home.path / "in/in.csv").read_text() == "qty\n1\n2\n"


@pytest.mark.parametrize(("formulas", "written"), [("", "'=1+1 ''=2"), ("keep", "=1+1 '=2")])
def test_tables_that_read_a_csv_target_get_the_original_text(home, formulas, written):
    home.seeds(
        datasets=[
            {"dataset": "feed", "path": "in/*.csv"},
            {"dataset": "out", "path": "out/{table}.csv", "formulas": formulas},
            {"dataset": "lake", "path": "out/*.csv"},
        ],
        tables=[
            {"table": "lake.part", "source": "feed", "target": "out", "load": "replace"},
            {"table": "dw.by_table", "source": "lake.part", "load": "replace"},
            {"table": "dw.by_path", "source": "lake", "load": "replace"},
        ],
    )
    home.load("in/1.csv", "note =1+1 '=2")
    home.load()
    assert (home.path / "out/part.csv").read_text().split()[1:] == written.split()
    assert home.rows("note", "dw.by_table") == home.rows("note", "dw.by_path") == [("'=2",), ("=1+1",)]
