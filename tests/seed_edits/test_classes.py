"""The class that each edit gets, from `validate --against`, `plan` and `status` alike."""

from dataclasses import fields

import pytest

from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec
from metaflow_dagster.tables.changes import CLASSES
from metaflow_dagster.tables.definition import STORED_APART
from tests.homes import DATED, ScratchHome, dimension
from tests.seed_edits.small_star import TRACKED, status

COLUMNS = dimension(town=TRACKED, size={"type": "int"})


@pytest.mark.parametrize("spec", [TableSpec, DatasetSpec, ColumnSpec])
def test_every_field_of_the_specs_has_a_class(spec):
    assert {field.name for field in fields(spec)} == set(CLASSES[spec]) | STORED_APART[spec]


def edited(name, **cells):
    return [{**row, **cells} if row["column"] == name else row for row in COLUMNS]


@pytest.mark.parametrize(
    ("edit", "kind", "state"),
    [
        ({"description": "Parts", "max_rejects": "5"}, "cosmetic", "loaded"),
        ({"columns": edited("size", type="bigint")}, "migrated", "loaded"),
        ({"columns": edited("size", column="area", source="size", renamed_from="size")}, "migrated", "loaded"),
        ({"columns": COLUMNS[:-1]}, "migrated", "loaded"),
        ({"path": "moved/{date}.csv"}, "migrated", "loaded"),
        ({"columns": edited("size", type="text")}, "migrated", "needs reload"),
        ({"columns": edited("town", expression="upper(town)")}, "from now on", "needs reload"),
        ({"where": "size > 0"}, "from now on", "needs reload"),
        ({"dataset": {"null_values": "-"}}, "from now on", "needs reload"),
        ({"columns": edited("code", source="code|number")}, "from now on", "needs reload"),
        ({"columns": edited("code", expression="lower(code)")}, "breaking", "held"),
        ({"columns": edited("town", scd="1")}, "breaking", "held"),
        ({"columns": edited("town", type="int")}, "breaking", "held"),
        ({"path": "in/*.csv"}, "breaking", "held"),
    ],
)
def test_every_command_gives_an_edit_the_same_class(tmp_path, edit, kind, state):
    main, home = ScratchHome(tmp_path / "main"), ScratchHome(tmp_path / "home")
    for each in (main, home):
        each.one_table(COLUMNS, DATED)
    home.load("in/2026-03-01.csv", "code,town,size A,Ayr,1")
    home.one_table(**{"columns": COLUMNS, "path": DATED, **edit})
    comparison = home.compare(main.path)
    assert {change.kind for change in comparison.changes["dw.part"]} == {kind}
    assert home.plan().tables[0].changes == comparison.changes["dw.part"]
    assert (comparison.ok, home.run().ok, status(home).state) == (kind != "breaking", kind != "breaking", state)
    if kind == "breaking":
        home.one_table(COLUMNS, DATED)
        home.load()
        assert status(home).state == "loaded"


def test_a_field_with_no_class_is_breaking(home, monkeypatch):
    home.one_table(COLUMNS)
    home.load("in/1.csv", "code,town,size A,Ayr,1")
    monkeypatch.delitem(CLASSES[TableSpec], "description")
    home.one_table(COLUMNS, description="Parts")
    assert "mfd rebuild dw.part" in home.held()


def test_plan_lists_an_edited_query(home):
    home.seeds(
        datasets=[
            {"dataset": "feed", "path": "in/*.csv"},
            {"dataset": "q", "path": "q.sql", "connection": "warehouse"},
        ],
        tables=[{"table": t, "source": s, "load": "replace"} for t, s in (("stage.a", "feed"), ("dw.part", "q"))],
    )
    home.put("q.sql", "select n from stage.a")
    home.load("in/1.csv", "n 1")
    home.put("q.sql", "select n + 1 as n from stage.a")
    assert list(map(str, home.plan().tables[1].changes)) == ["from now on: its query, q.sql, was edited"]


@pytest.mark.parametrize("url", ["postgresql://u:${NO_SUCH_PASSWORD}@127.0.0.1:${NO_SUCH_PORT}/erp", "${NO_SUCH_URL}"])
def test_comparing_needs_no_password(tmp_path, url):
    main, home = ScratchHome(tmp_path / "main"), ScratchHome(tmp_path / "home")
    for each, path in ((main, "public.a"), (home, "public.b")):
        each.settings(f'warehouse = "{url}"\n[connections.erp]\nurl = "{url}"\n')
        each.one_table(
            [{"table": "dw.part", "column": "id"}], path, {"connection": "erp"}, load="append", watermark="id"
        )
    assert [change.kind for change in home.compare(main.path).changes["dw.part"]] == ["breaking"]
    assert home.compare(home.path).changes == {}


def test_comparing_covers_wildcards_and_tables_that_come_and_go(tmp_path):
    main, home = ScratchHome(tmp_path / "main"), ScratchHome(tmp_path / "home")
    for each, load, other in ((main, "append", "dw.old"), (home, "replace", "dw.new")):
        each.seeds(
            datasets=[{"dataset": "feed", "path": "in/{table}.csv"}],
            tables=[
                {"table": "raw.*", "source": "feed", "load": load},
                {"table": other, "source": "feed", "load": load},
            ],
        )
    kinds = {name: changes[0].kind for name, changes in home.compare(main.path).changes.items()}
    assert kinds == {"raw.any_other": "breaking", "dw.new": "migrated", "dw.old": "cosmetic"}


def test_an_unexpected_error_stops_only_its_table(home, monkeypatch):
    from metaflow_dagster.loading.row_writer import AppendWriter

    home.seeds(
        datasets=[{"dataset": "feed", "path": "in/*.csv"}],
        tables=[{"table": f"dw.{load}ed", "source": "feed", "load": load} for load in ("append", "replace")],
    )
    home.deliver("in/1.csv", "n 1")
    with monkeypatch.context() as patched:
        patched.setattr(AppendWriter, "guard", lambda *_: 1 / 0)
        broken, sound = home.run().tables
    assert "Unexpected ZeroDivisionError at " in broken.failure
    assert (sound.ok, sound.rows) == (True, 1)
    home.load()
    assert home.rows("n", "dw.appended") == [(1,)]
