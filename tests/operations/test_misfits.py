"""`status` names the files that seem meant for a table, but that do not fit its path."""

import pytest

from tests.operations.processes import mfd


@pytest.mark.parametrize(
    ("path", "misfits", "others"),
    [
        ("in/{date}.csv", ["in/2026-3-22.csv", "in/2026-03-21 (1).csv"], ["in/2026-03-01.csv", "in/notes.csv"]),
        ("in/a_{date:%Y%m%d}.csv", ["in/a_2026-03-01.csv"], ["in/a_20260301.csv", "in/a_lines_20260301.csv"]),
        ("in/{date}/a.csv", ["in/2026-3-22/a.csv"], ["in/2026-03-01/a.csv", "in/2026-03-01/all.csv"]),
        ("in/a.csv", ["in/a (1).csv", "in/a - Copy.csv"], ["in/a.csv", "in/a_old.csv", "in/a (2).csv.tmp"]),
        ("in/{date}_a.csv", ["in/2026-03-01_a (1).csv"], ["in/2026-03-01_b.csv"]),
        ("in/*.csv", [], ["in/a (1).csv", "in/readme.txt"]),
    ],
)
def test_near_misses_are_found_and_unrelated_files_are_not(home, path, misfits, others):
    home.seeds(
        datasets=[{"dataset": "feed", "path": path}], tables=[{"table": "s.a", "source": "feed", "load": "append"}]
    )
    for name in [*misfits, *others]:
        home.deliver(name, "n 1")
    assert sorted(home.status().tables[0].misfits) == sorted(misfits)


def test_a_file_that_another_table_reads_is_no_misfit_and_renaming_one_loads_it(home, capsys):
    home.seeds(
        datasets=[{"dataset": "a", "path": "in/{date}.csv"}, {"dataset": "b", "path": "in/{date}_b.csv"}],
        tables=[{"table": f"s.{name}", "source": name, "load": "append"} for name in "ab"],
    )
    home.deliver("in/2026-03-01_b.csv", "n 1")
    home.load("in/2026-3-2.csv", "n 2")
    assert [table.misfits for table in home.status().tables] == [("in/2026-3-2.csv",), ()]
    mfd(home.path, "status")
    assert "does not fit the path in datasets.csv: in/2026-3-2.csv" in " ".join(capsys.readouterr().out.split())
    (home.path / "in/2026-3-2.csv").rename(home.path / "in/2026-03-02.csv")
    assert [load.table for load in home.load()] == ["s.a"]
    assert home.status().tables[0].misfits == ()
