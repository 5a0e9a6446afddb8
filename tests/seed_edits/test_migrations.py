"""Edits that are applied to the stored table, and the remedies for those that are not."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from metaflow_dagster.errors import MetadataError, Refused, UsageError
from tests.homes import DATED, dimension
from tests.seed_edits.small_star import TRACKED, follow_remedies, sold, star, status


def typed_key(kind, **attributes):
    return [{**row, "type": kind} if row["column"] == "code" else row for row in dimension(**attributes)]


def two_versions_and_their_sales(home, **options):
    star(home, dimension(town=TRACKED), as_of="sold", **options)
    home.deliver("in/2026-03-01.csv", "code,town A,Ayr")
    home.deliver("in/2026-03-05.csv", "code,town A,Rye")
    home.load("sales/2026-03-06.csv", "id,sold,code 1,2026-03-03,A 2,2026-03-06,A")


@pytest.mark.parametrize("kind", ["text", "bigint"])
def test_a_new_surrogate_key_reaches_the_childs_rows_journal_and_undo_data(any_home, kind):
    home, parent = any_home, typed_key(kind, name={})
    options = {"keyed": True, "fact": {"deletes": "missing"}}
    star(home, parent[1:], **options)
    home.deliver("in/2026-03-01.csv", "code,name 3,three 2,two 1,one")
    home.load("sales/2026-03-02.csv", "id,sold,code 7,2026-03-02,3")
    home.load("sales/2026-03-04.csv", "id,sold,code 7,2026-03-02,1")
    star(home, parent, **options)
    assert follow_remedies(home) == []
    assert home.rows("name", "dw.sale_current join dw.part on sk = part") == [("one",)]
    home.load("sales/2026-03-03.csv", "id,sold,code 7,2026-03-02,2")
    assert sold(home, "name") == [(7, "one")]
    home.undo("dw.sale")
    home.undo("dw.sale")
    assert sold(home, "name") == [(7, "three")]


def test_the_unknown_member_stays_minus_one_when_its_table_gains_a_surrogate_key(home):
    star(home, typed_key("int", name={})[1:], on_missing="unknown")
    home.deliver("in/2026-03-01.csv", "code,name 5,five")
    home.load("sales/2026-03-02.csv", "id,sold,code 1,2026-03-02,5 2,2026-03-02,9")
    star(home, typed_key("int", name={}), on_missing="unknown")
    home.load()
    assert sold(home, "sk, code") == [(1, 1, 5), (2, -1, None)]


def test_a_table_stays_versioned_when_its_last_type_2_column_goes(home):
    two_versions_and_their_sales(home, table={"deletes": "missing"})
    star(home, dimension(), table={"deletes": "missing"}, as_of="sold")
    home.load("sales/2026-03-07.csv", "id,sold,code 3,2026-03-02,A")
    assert sold(home, "town") == [(1, "Ayr"), (2, "Rye"), (3, "Ayr")]


def test_another_as_of_moves_the_stored_references(any_home):
    two_versions_and_their_sales(any_home)
    star(any_home, dimension(town=TRACKED), as_of="current")
    assert follow_remedies(any_home) == []
    assert sold(any_home, "town") == [(1, "Rye"), (2, "Rye")]


def test_a_child_that_was_away_catches_up_with_late_files_and_undone_members(any_home):
    home = any_home
    two_versions_and_their_sales(home)
    home.deliver("in/2026-03-07.csv", "code,town B,Ash")
    home.load("sales/2026-03-08.csv", "id,sold,code 3,2026-03-08,B")
    home.one_table(dimension(town=TRACKED), DATED)
    home.undo("dw.part")
    home.load("in/2026-03-02.csv", "code,town A,Ely")
    star(home, dimension(town=TRACKED), as_of="sold")
    assert status(home, "dw.sale").reason == "Its references have yet to catch up with dw.part."
    home.load()
    assert sold(home, "code, town") == [(1, "A", "Ely"), (2, "A", "Rye"), (3, "B", None)]


def test_reordered_key_parts_hold_only_a_reference_that_goes_by_position(home):
    star(home, dimension(key="x y", name={}), source="x + y")
    home.deliver("in/2026-03-01.csv", "x,y,name 1,2,one-two 2,1,two-one")
    home.load("sales/2026-03-02.csv", "id,sold,x,y 1,2026-03-02,1,2")
    star(home, dimension(key="y x", name={}), source="x + y")
    assert "parts are in another order" in home.held()
    star(home, dimension(key="y x", name={}), source="y + x")
    home.load("sales/2026-03-03.csv", "id,sold,x,y 2,2026-03-02,1,2")
    assert (sold(home, "name"), status(home, "dw.sale").state) == ([(1, "one-two"), (2, "one-two")], "loaded")


def test_a_key_that_becomes_text_is_reloaded_with_its_children(any_home):
    home = any_home
    star(home, typed_key("int", town={}), table={"deletes": "missing"})
    home.deliver("in/2026-03-01.csv", "code,town 007,Ayr")
    home.load("sales/2026-03-02.csv", "id,sold,code 1,2026-03-02,007")
    star(home, typed_key("text", town={}), table={"deletes": "missing"})
    assert follow_remedies(home) == ["mfd reload dw.part", "mfd reload dw.sale"]
    assert (home.rows("code", "dw.part_current"), sold(home, "code")) == ([("007",)], [(1, "007")])


def erp(home, script):
    home.settings('[connections.erp]\nurl = "sqlite:///erp.sqlite"\n')
    with closing(sqlite3.connect(home.path / "erp.sqlite")) as source:
        source.executescript(script)


def test_a_database_key_that_is_read_differently_leaves_no_double(home):
    erp(home, "create table t(code text, town text); insert into t values ('007', 'Ayr'), ('8', 'Rye')")
    home.one_table(typed_key("int", town={}), "main.t", {"connection": "erp"})
    home.load()
    home.one_table(typed_key("text", town={}), "main.t", {"connection": "erp"})
    assert follow_remedies(home) == ["mfd reload dw.part"]
    assert home.rows("code, _is_deleted") == [("007", False), ("7", True), ("8", False)]


@pytest.mark.parametrize("load", ["append", "merge"])
def test_a_watermark_starts_afresh_on_another_source(home, load):
    erp(
        home,
        "create table t(id int); insert into t values (100); create table u(id int); insert into u values (1), (2)",
    )
    columns = [{"table": "dw.part", "column": "id", "type": "int", "key": "business" if load == "merge" else ""}]
    home.one_table(columns, "main.t", {"connection": "erp"}, load=load, watermark="id")
    home.load()
    home.one_table(columns, "main.u", {"connection": "erp"}, load=load, watermark="id")
    assert follow_remedies(home) == ["mfd reload dw.part"]
    assert home.rows("id", where="not _is_deleted and id < 100") == [(1,), (2,)]


def test_a_column_that_comes_back_has_kept_its_history(any_home):
    home, both = any_home, dimension(town=TRACKED, tier=TRACKED)
    for day, (columns, row) in enumerate([(both, "Ayr,gold"), (both[:-1], "Ely,iron"), (both, "Rye,iron")], 1):
        home.one_table(columns, DATED, deletes="missing")
        home.load(f"in/2026-03-0{day}.csv", f"code,town,tier A,{row}")
    assert home.rows("tier", where="town = 'Ayr'") == [("gold",)]
    assert follow_remedies(home) == ["mfd reload dw.part"]
    assert home.versions("town, tier") == [("Ayr", "gold", 1, 2), ("Ely", "iron", 2, 3), ("Rye", "iron", 3, None)]


@pytest.mark.parametrize(("gone", "since"), [(["01"], "2026-03-05"), (["01", "05"], "2026-03-05T00:00:01")])
def test_where_files_are_gone_the_remedy_keeps_the_history(home, gone, since):
    two_versions_and_their_sales(home)
    for day in gone:
        (home.path / f"in/2026-03-{day}.csv").unlink()
    star(home, dimension(town={**TRACKED, "expression": "upper(town)"}), as_of="sold")
    assert follow_remedies(home) == [f"mfd reload dw.part --from {since}"]
    assert sold(home, "town") == [(1, "Ayr"), (2, "RYE" if len(gone) == 1 else "Rye")]


def test_a_new_column_that_old_files_lack_is_reloaded_from_the_first_that_has_it(home):
    home.one_table(dimension(town={}), DATED)
    home.load("in/2026-03-01.csv", "code,town A,Ayr")
    home.load("in/2026-03-02.csv", "code,town,tier B,Rye,gold")
    home.one_table(dimension(town={}, tier={}), DATED)
    assert follow_remedies(home) == ["mfd reload dw.part --from 2026-03-02"]
    assert home.rows("code, tier") == [("A", None), ("B", "gold")]


def test_a_scope_and_an_erasure_survive_a_wider_key(home):
    def keyed(kind):
        columns = dimension(key="site code", email={"sensitive": "true"})
        columns[1]["type"] = kind
        home.one_table(columns, "in/{site}/{date}.csv", deletes="missing")

    keyed("int")
    home.load("in/5/2026-03-05.csv", "code,email A,a")
    home.erase("dw.part", ["5", "A"])
    keyed("decimal(12,2)")
    home.load("in/5/2026-03-01.csv", "code,email A,a B,b")
    assert home.rows("code, email, _is_deleted") == [("A", None, False), ("B", "b", True)]


def test_doubles_widened_to_text_are_written_as_a_load_writes_them(any_home):
    any_home.one_table(dimension(size={"type": "double"}))
    any_home.load("in/1.csv", "code,size A,5 B,1e20")
    any_home.one_table(dimension(size={"type": "text"}))
    any_home.load()
    assert any_home.rows("size") == [("1e+20",), ("5.0",)]


def test_a_renamed_table_keeps_its_history_erasures_undo_and_dependents(any_home):
    home = any_home

    def seeds(name, **cells):
        home.seeds(
            datasets=[{"dataset": "feed", "path": DATED}],
            tables=[
                {"table": name, "source": "feed", "load": "append", **cells},
                {"table": "dw.copy", "source": name, "load": "append"},
            ],
        )

    seeds("stage.old")
    home.load("in/2026-03-01.csv", "n 1")
    seeds("other.New", renamed_from="stage.old")
    assert status(home, "other.New").reason == "It is to be renamed from stage.old."
    assert [str(change) for change in home.plan().tables[0].changes] == ["migrated: is renamed from stage.old"]
    home.load("in/2026-03-02.csv", "n 2")
    seeds("other.new")
    home.load("in/2026-03-01.csv", "n 3")
    assert home.rows("n", "dw.copy") == [(2,), (3,)]
    assert home.rows("distinct table_name", "_mfd.loads") == [("dw.copy",), ("other.new",)]


def test_a_renamed_parent_goes_on_correcting_its_children(any_home):
    home = any_home
    two_versions_and_their_sales(home)
    shutil.rmtree(home.path / "in")
    star(home, dimension("dw.item", town=TRACKED), "dw.item", {"renamed_from": "dw.part"}, as_of="sold")
    home.load("in/2026-03-02.csv", "code,town A,Ely")
    assert sold(home, "town", "dw.item") == [(1, "Ely"), (2, "Rye")]
    assert (home.rows("town", "dw.item_current"), home.status().ok) == ([("Rye",)], True)


def test_a_renaming_that_came_too_late_or_from_a_seeded_table_is_refused(home):
    two_versions_and_their_sales(home)
    home.seeds(
        tables=[{"table": "dw.item", "source": "feed", "load": "append"}],
        columns=[{"table": "dw.item", "column": "code"}],
    )
    home.load()
    home.seeds(tables=[{"table": "dw.item", "source": "feed", "load": "append", "renamed_from": "dw.part"}])
    assert "both have been loaded" in home.held()
    star(home, dimension(town=TRACKED), table={"renamed_from": "dw.sale"}, as_of="sold")
    with pytest.raises(MetadataError, match="still in the seeds"):
        home.validate()


def test_drop_takes_children_first_and_leaves_nothing(any_home):
    home = any_home
    two_versions_and_their_sales(home)
    with pytest.raises(Refused, match="still in the seeds"):
        home.drop("dw.sale")
    home.seeds(
        tables=[{"table": "dw.x", "source": "feed", "load": "append"}], columns=[{"table": "dw.x", "column": "code"}]
    )
    with pytest.raises(UsageError, match=r"Did you mean 'dw\.part'"):
        home.drop("dw.prat")
    with pytest.raises(Refused, match=r"mfd drop dw\.sale"):
        home.drop("dw.part")
    assert [home.drop(table).rows for table in ("dw.sale", "DW.part")] == [2, 2]
    left = home.rows("table_name", "information_schema.tables", "table_schema = 'dw' or table_name like 'journal%'")
    assert left == home.rows("table_name", "_mfd.loads") == home.rows("table_name", "_mfd.blobs") == []
    assert home.rows("table_name", "_mfd.undo_data") == []
