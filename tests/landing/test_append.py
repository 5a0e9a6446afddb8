import gzip
import os

import duckdb
import pytest

from tests.homes import DATED, dimension
from tests.landing.layouts import QTY, settled, staged


def quantities(home, table="dw.part"):
    return [qty for (qty,) in home.rows("qty", table)]


def with_dependent(home, path="in/*.csv", load="append", **staging):
    staged(home, QTY, path, {"load": "append", **staging}, load=load)


def test_files_load_by_date_and_then_by_name_with_numbers_in_order(home):
    home.one_table(QTY, "in/*_{date}.csv", load="append")
    names = ["in/b9_20260301.csv", "in/b10_2026-03-01.csv", "in/a_2026-03-02.csv"]
    for number, name in enumerate(names):
        home.deliver(name, f"qty {number}")
    assert [load.delivery for load in home.load()] == names


def test_work_files_are_ignored(home):
    home.one_table(QTY, "in/*", {"format": "csv"}, load="append")
    for name in ("a.tmp", "a.part", "~$a.csv", ".a.csv"):
        home.deliver(f"in/{name}", "qty 9")
    home.load("in/a.csv", "qty 1")
    assert quantities(home) == [1]


def test_touching_a_file_or_moving_it_away_and_back_does_nothing(home):
    home.one_table(QTY, load="append")
    home.load("in/a.csv", "qty 1")
    os.utime(home.path / "in/a.csv", (1, 1))
    assert home.load() == []
    (home.path / "in/a.csv").unlink()
    assert home.load() == []
    assert home.load("in/a.csv", "qty 1") == []


def test_changing_a_file_back_is_a_change(home):
    home.one_table(QTY, DATED, load="append")
    for qty in (1, 2, 1):
        home.load("in/2026-03-01.csv", f"qty {qty}")
        assert quantities(home) == [qty]


def test_a_grown_file_adds_its_new_rows_even_if_they_repeat_old_ones(any_home):
    with_dependent(any_home)
    for lines in ("qty 1", "qty 1 1", "qty 1 1 2"):
        any_home.load("in/a.csv", lines)
    assert quantities(any_home, "stg.part") == quantities(any_home) == [1, 1, 2]


@pytest.mark.parametrize("lines", ["qty 1", "qty 1 22", "qty 3 1 2"])
def test_a_rewritten_file_is_held_and_accepting_adds_it(home, lines):
    home.one_table(QTY, load="append")
    home.load("in/a.csv", "qty 1 2")
    assert "on_rewrite" in home.held("in/a.csv", lines)
    assert quantities(home) == [1, 2]
    home.accept("dw.part")
    assert quantities(home) == sorted([1, 2, *map(int, lines.split()[1:])])


@pytest.mark.parametrize(("policy", "expected"), [("replace", [3, 4, 9]), ("add", [1, 2, 3, 4, 9])])
def test_a_rewrite_reaches_the_dependents(home, policy, expected):
    with_dependent(home, on_rewrite=policy)
    home.deliver("in/other.csv", "qty 9")
    for lines in ("qty 1", "qty 1 2", "qty 3", "qty 3 4"):
        home.load("in/a.csv", lines)
    assert quantities(home, "stg.part") == quantities(home) == expected


def test_a_copy_is_held_whatever_its_row_order(home):
    home.one_table(QTY, load="append")
    home.load("in/a.csv", "qty 1 2")
    assert "in/a.csv" in home.held("in/b.csv", "qty 2 1")
    assert home.status().tables[0].remedy == "mfd skip dw.part"
    home.skip("dw.part")
    assert home.load() == []
    assert quantities(home) == [1, 2]


def test_equal_rows_under_another_parameter_or_date_are_no_copy(home):
    home.one_table(QTY, "in/{division}/{date}.csv", load="append")
    for name in ("north/2026-03-01", "north/2026-03-02", "south/2026-03-01"):
        home.deliver(f"in/{name}.csv", "qty 1")
    home.load()
    assert quantities(home) == [1, 1, 1]


def test_a_correction_takes_new_keys_and_leaves_other_deliveries_alone(home):
    key = {"table": "dw.part", "column": "sk", "type": "bigint", "key": "surrogate"}
    home.one_table([key, *QTY], DATED, load="append")
    home.deliver("in/2026-03-01.csv", "qty 1 2")
    home.load("in/2026-03-02.csv", "qty 3")
    home.load("in/2026-03-01.csv", "qty 4")
    assert home.rows("sk, qty") == [(3, 3), (4, 4)]


def test_a_dependent_that_missed_a_correction_still_corrects_its_delivery(home):
    with_dependent(home, DATED)
    home.load("in/2026-03-01.csv", "qty 1")
    home.deliver("in/2026-03-01.csv", "qty 2")
    home.run("stg.part")
    home.load("in/2026-03-01.csv", "qty 3")
    assert quantities(home) == [3]
    assert settled(home)


def test_a_merge_forgets_what_a_corrected_append_no_longer_says(home):
    staged(home, dimension(colour={"scd": "2"}), DATED, {"load": "append"})
    home.deliver("in/2026-03-01.csv", "code,colour P1,red")
    home.load("in/2026-03-02.csv", "code,colour P1,blue")
    home.load("in/2026-03-02.csv", "code,colour P2,tan")
    assert home.versions("code, colour") == [("P1", "red", 1, None), ("P2", "tan", 2, None)]


def test_replace_gets_all_the_rows_of_an_append_source(home):
    with_dependent(home, load="replace")
    home.deliver("in/1.csv", "qty 1")
    home.load("in/2.csv", "qty 2")
    assert quantities(home) == [1, 2]


@pytest.mark.parametrize("name", ["in/[1].parquet", "in/1.parquet.gz"])
@pytest.mark.parametrize("value", ["'{}'::time", "{{'inner': ['{}'::time]}}"])
def test_the_end_of_the_day_in_parquet_is_not_taken_for_null(home, tmp_path_factory, name, value):
    def deliver(time):
        draft = tmp_path_factory.mktemp("draft") / "draft.parquet"
        duckdb.execute(f"copy (select 1 as id, {value.format(time)} as closes) to ?", [str(draft)])
        home.put(name, gzip.compress(draft.read_bytes()) if name.endswith(".gz") else draft.read_bytes())

    home.one_table([{"table": "dw.part", "column": "*"}], path="in/*", load="append")
    deliver("24:00:00")
    assert "'closes' holds the time 24:00" in home.held()
    deliver("23:24:00")
    assert home.load()[0].counts.inserted == 1


@pytest.mark.parametrize("names", [("Gruß“", "Müller Köln Düren"), ("Müller Köln Düren", "JOSÉ\u2019S")])
def test_windows_1252_with_a_stretch_that_could_pass_for_utf_8(home, names):
    plain = f"{'x' * 100}\n" * 600
    home.one_table([{"table": "dw.part", "column": "name", "type": "text"}], load="append")
    home.put("in/1.csv", f"name\n{plain}{names[0]}\n{plain}{names[1]}\n".encode("cp1252"))
    home.load()
    assert home.rows("name", where="name not like 'x%'") == sorted((name,) for name in names)


@pytest.mark.parametrize("row", range(6))
@pytest.mark.parametrize("padded", [" x,y", "x,y "])
def test_one_padded_value_is_found_wherever_the_search_is_cut(home, monkeypatch, row, padded):
    monkeypatch.setattr("metaflow_dagster.datasets.formats.csv.trimming._PIECE_BYTES", 6)
    home.one_table([{"table": "dw.part", "column": "*"}], load="append")
    home.put("in/1.csv", "a,b\n" + "".join(f"{padded if n == row else 'x,y'}\n" for n in range(6)))
    home.load()
    assert home.rows("a, b") == [("x", "y")] * 6
