"""A `merge` table with several sources. tests/history/test_two_sources.py has its rules against a model."""

import itertools
import sqlite3
from contextlib import closing
from datetime import datetime

import pytest

from metaflow_dagster.errors import MetadataError
from tests.homes import dimension

CRM = {"from": "crm"}
FILES = {
    "erp/2026-03-01.csv": "code,town A,Ayr B,Ely",
    "crm/2026-03-02.csv": "id,segment a,gold b,iron c,tin",
    "erp/2026-03-03.csv": "code,town A,Rye",
    "crm/2026-03-04.csv": "id,segment b,lead",
    "erp/2026-03-05.csv": "code,town A,Rye B,Ely",
}
HISTORY = [
    ("A", "Ayr", None, 1, 2),
    ("A", "Ayr", "gold", 2, 3),
    ("A", "Rye", "gold", 3, None),
    ("B", "Ely", None, 1, 2),
    ("B", "Ely", "iron", 2, 3),
    ("B", "Ely", "lead", 5, None),
    ("C", None, "tin", 2, None),
]
IN_ERP = {"path": "main.part", "connection": "db"}


def columns(crm="crm", **more):
    rows = dimension(**{"town": {"scd": "2"}, "segment": {"scd": "2", "from": crm}} | more)
    rows[1] |= {"normalize": "upper"}
    return [*rows, {"table": "dw.part", "column": "code", "key": "business", "from": crm, "source": "id"}]


def seeds(home, rows=None, source="erp|crm", others=(), erp=(), crm=(), **table):
    staged = [{"table": name, "source": name[6:], "load": "replace"} for name in source.split("|") if "." in name]
    home.seeds(
        datasets=[
            {"dataset": "erp", "path": "erp/{date}.csv"} | dict(erp),
            {"dataset": "crm", "path": "crm/{date}.csv"} | dict(crm),
        ],
        tables=[*staged, {"table": "dw.part", "source": source, "deletes": "missing"} | table, *others],
        columns=rows or columns(source.split("|")[-1]),
    )


def deliver_all(home):
    for name, lines in FILES.items():
        home.deliver(name, lines)


def database(home, sql):
    home.settings('[connections.db]\nurl = "sqlite:///db.sqlite"\n')
    with closing(sqlite3.connect(home.path / "db.sqlite")) as connection:
        connection.executescript(sql)


def history(home, table="dw.part"):
    return home.versions("code, town, segment", table)


def current(home):
    return home.rows("code, town, segment", "dw.part_current")


def state(home):
    (status,) = [each for each in home.status().tables if each.table == "dw.part"]
    return status.state, status.remedy


@pytest.mark.parametrize("order", list(itertools.permutations(FILES))[::-40])
def test_arrival_order_does_not_matter(home, order):
    seeds(home)
    for name in order:
        home.load(name, FILES[name])
    assert history(home) == HISTORY


def test_plan_run_reload_and_rebuild(any_home):
    home = any_home
    seeds(home)
    deliver_all(home)
    assert home.status().tables[0].pending == 5
    assert [load.delivery for load in home.plan().tables[0].loads] == list(FILES)
    loads = home.load()
    assert [(load.counts.inserted, load.counts.deleted) for load in loads] == [(2, 0), (1, 0), (0, 1), (0, 0), (0, 0)]
    assert not any(load.drift for load in loads)
    keys = home.rows("sk, code, _valid_from")
    for again in (home.reload, home.rebuild):
        assert len(again(["dw.part"]).tables[0].loads) == 5
        assert (history(home), home.rows("sk, code, _valid_from")) == (HISTORY, keys)
    assert home.load() == [] and state(home)[0] == "loaded"


@pytest.mark.parametrize("source", ["stage.erp|stage.crm", "erp|stage.crm", "stage.erp|crm"])
def test_staging_changes_nothing_and_a_dependent_gets_every_date(home, source):
    rows = [*columns(source.split("|")[1]), *dimension("mart.part", town={"scd": "2"}, segment={"scd": "2"})]
    seeds(home, rows, source, [{"table": "mart.part", "source": "dw.part", "deletes": "missing"}])
    deliver_all(home)
    home.load()
    assert history(home) == history(home, "mart.part") == HISTORY
    for again in (home.reload, home.rebuild):
        again(["dw.part"])
        assert history(home) == HISTORY
    home.load()
    assert history(home, "mart.part") == HISTORY


def test_a_staged_source_is_not_late_because_another_is_ahead(home):
    seeds(home, source="stage.erp|stage.crm")
    for name in sorted(FILES, key=lambda name: name.startswith("crm")):
        home.load(name, FILES[name])
    assert history(home) == HISTORY


def test_a_database_with_a_watermark_and_a_file(home):
    database(home, "create table part (code, town, rev int); insert into part values ('A', 'Ayr', 1), ('B', 'Ely', 2)")
    seeds(home, erp=IN_ERP, deletes="", watermark="rev", where="town <> 'Ely'")
    home.load()
    home.load("crm/2026-03-02.csv", "id,segment a,gold")
    database(home, "update part set town = 'Rye', rev = 3 where code = 'A'")
    assert [load.counts.read for load in home.load()] == [1]
    expected = [("A", None, "gold"), ("A", "Ayr", "gold"), ("A", "Rye", "gold")]
    assert home.rows("code, town, segment") == expected
    seeds(
        home,
        columns(segment=CRM | {"scd": "2", "expression": "upper(segment)"}),
        erp=IN_ERP,
        deletes="",
        watermark="rev",
        where="town <> 'Ely'",
    )
    assert state(home) == ("needs reload", "mfd reload dw.part")
    home.reload(["dw.part"])
    assert home.rows("code, town, segment") == [(code, town, "GOLD") for code, town, _ in expected]
    assert state(home)[0] == "loaded"


def test_a_database_as_a_later_source_deletes_nothing_and_adds_nothing_to_the_journal_when_read_again(home):
    database(home, "create table part (id, segment); insert into part values ('a', 'gold'), ('c', 'tin')")
    seeds(home, crm=IN_ERP)
    home.load("erp/2026-03-01.csv", "code,town A,Ayr")
    (journal,) = home.rows(
        "table_schema || '.' || table_name", "information_schema.tables", "table_name like 'journal%'"
    )
    database(home, "delete from part where id = 'c'")
    entries = home.rows("count(*)", journal[0])
    home.load()
    assert home.rows("count(*)", journal[0]) == entries
    assert current(home) == [("A", "Ayr", "gold"), ("C", None, "tin")]


def test_a_held_file_of_a_later_source_is_accepted_or_skipped(home):
    seeds(home, columns(size=CRM | {"type": "int"}))
    home.load("erp/2026-03-01.csv", "code,town A,Ayr")
    assert "crm/2026-03-02.csv:3" in home.held("crm/2026-03-02.csv", "id,segment,size a,gold,1 b,tin,x")
    assert home.accept("dw.part").ok
    assert [reject.column for reject in home.rejects()] == ["size"]
    home.held("crm/2026-03-03.csv", "id,size a,1")
    home.skip("dw.part")
    (load,) = home.load("erp/2026-03-04.csv", "code,town A,Rye")
    assert not load.drift
    home.held("crm/2026-03-05.csv", "id,size a,1")
    (home.path / "crm/2026-03-05.csv").unlink()
    assert "was held, and is gone" in home.held()
    home.skip("dw.part")
    assert (current(home), state(home)[0]) == ([("A", "Rye", "gold")], "loaded")


def test_a_file_does_not_lift_the_hold_on_a_database(home):
    database(home, "create table part (id, wrong)")
    seeds(home, crm=IN_ERP)
    assert "segment" in home.held()
    home.deliver("erp/2026-03-01.csv", "code,town A,Ayr")
    with home.loader() as loader:  # as the sensor runs, without reading databases
        result = loader.load("dw.part")
    assert len(result.loads) == 1 and "segment" in result.hold.reason
    home.skip("dw.part")
    assert state(home)[0] == "loaded"


def test_sources_that_spell_a_key_differently_are_held(home):
    rows = columns()
    rows[1]["normalize"] = ""
    seeds(home, rows)
    home.load("erp/2026-03-01.csv", "code,town A,Ayr")
    reason = home.held("crm/2026-03-02.csv", "id,segment a,gold")
    assert "has the key 'a'" in reason and "its member 'A'" in reason and "normalize=upper" in reason
    seeds(home)
    assert state(home) == ("held", "mfd reload dw.part")
    home.reload(["dw.part"])
    home.load()
    assert current(home) == [("A", "Ayr", "gold")]


def unnormalized(home):
    rows = columns()
    rows[1]["normalize"] = ""
    seeds(home, rows)


def test_a_twin_of_a_deleted_member_is_held(home):
    unnormalized(home)
    home.load("erp/2026-03-01.csv", "code,town A,Ayr B,Ely")
    home.load("erp/2026-03-02.csv", "code,town B,Ely")
    assert "its member 'A'" in home.held("crm/2026-03-03.csv", "id,segment a,gold")


def test_a_correction_may_mend_a_spelling_but_not_make_a_twin(home):
    unnormalized(home)
    home.load("crm/2026-03-01.csv", "id,segment a,gold")
    assert "its member 'a'" in home.held("erp/2026-03-02.csv", "code,town A,Ayr")
    home.load("crm/2026-03-01.csv", "id,segment A,gold")
    assert "its member 'A'" in home.held("crm/2026-03-01.csv", "id,segment A_,gold 0A,tin")
    assert current(home) == [("A", "Ayr", "gold")]


@pytest.mark.parametrize("source", ["erp|crm", "stage.erp|stage.crm", "erp|stage.crm"])
def test_undated_sources_that_load_together_make_one_version(home, source):
    database(home, "create table part (code, town); insert into part values ('A', 'Ayr')")
    rows = [*columns(source.split("|")[1]), *dimension("mart.part", town={"scd": "2"}, segment={"scd": "2"})]
    seeds(home, rows, source, [{"table": "mart.part", "source": "dw.part"}], IN_ERP, {"path": "crm.csv"})
    home.load("crm.csv", "id,segment a,gold")
    database(home, "update part set town = 'Rye'")
    home.load("crm.csv", "id,segment a,tin")
    for table in ("dw.part", "mart.part"):
        assert home.rows("town, segment", table) == [("Ayr", "gold"), ("Rye", "tin")]


@pytest.mark.parametrize("others", [[], [{"table": "mart.part", "source": "dw.part", "load": "replace"}]])
def test_undated_files_take_turns_and_keep_their_times(home, others):
    rows = [*columns(), *({"table": other["table"], "column": "*"} for other in others)]
    seeds(home, rows, others=others, erp={"path": "erp/*.csv"}, crm={"path": "crm/*.csv"})
    for number, (town, segment) in enumerate([("Ayr", "gold"), ("Rye", "tin")]):
        home.deliver(f"erp/{number}.csv", f"code,town A,{town}")
        home.deliver(f"crm/{number}.csv", f"id,segment a,{segment}")
    home.load()
    versions = home.rows("town, segment, _valid_from")
    assert [row[:2] for row in versions] == [("Ayr", "gold"), ("Rye", "tin")]
    for again in (home.reload, home.rebuild):
        again(["dw.part"])
        assert home.rows("town, segment, _valid_from") == versions


def test_a_file_is_not_reconciled_with_a_database_that_the_run_does_not_read(home):
    database(home, "create table part (code, town); insert into part values ('A', 'Ayr')")
    seeds(home, erp=IN_ERP)
    count = {"sql": "select count(town) from dw.part_current", "equals": "select count(*) from part"}
    home.seeds(checks=[{"table": "dw.part", "check": "count", **count}])
    home.load()
    database(home, "insert into part values ('B', 'Ely')")
    home.deliver("crm/2026-03-02.csv", "id,segment a,tin")
    with home.loader() as loader:  # as the sensor runs
        (load,) = loader.load("dw.part").loads
    assert [check.outcome for each in (load, *home.load()) for check in each.checks] == ["not run", "passed"]


def test_a_source_is_added_without_a_reload_and_taken_away_by_a_rebuild(home):
    deliver_all(home)
    seeds(home, columns()[:3], source="erp")
    home.load()
    seeds(home)
    home.load()
    assert (history(home), state(home)[0]) == (HISTORY, "loaded")
    seeds(home, columns()[:3], source="erp")
    assert state(home) == ("held", "mfd rebuild dw.part --lose-history")
    home.rebuild(["dw.part"], lose_history=True)
    assert home.rows("code, town", "dw.part_current") == [("A", "Rye"), ("B", "Ely")]


@pytest.mark.parametrize("source", ["erp|crm", "erp|stage.crm", "stage.erp|stage.crm"])
@pytest.mark.parametrize("edit, code, segment", [("value", "0A", "GOLD"), ("key", "A", "gold")])
def test_one_sources_archived_file_does_not_keep_new_seeds_from_another(home, source, edit, code, segment):
    rows = columns(source.split("|")[1])
    seeds(home, rows, source)
    home.deliver("crm/2026-03-01.csv", "id,segment 0a,gold")
    home.deliver("erp/2026-03-02.csv", "code,town 0A,Ayr")
    home.load("erp/2026-03-03.csv", "code,town 0A,Rye")
    (home.path / "erp/2026-03-02.csv").unlink()
    rows[1] |= {"normalize": "zeros|upper"} if edit == "key" else {}
    rows[3] |= {"expression": "upper(segment)"} if edit == "value" else {}
    seeds(home, rows, source)
    remedy, _, since = state(home)[1].partition(" --from ")
    assert remedy == "mfd reload dw.part"
    home.reload(["dw.part"], datetime.fromisoformat(since))
    assert (current(home), state(home)[0]) == ([(code, "Rye", segment)], "loaded")
    assert home.load() == []


def test_sources_change_places_by_a_rebuild(home):
    deliver_all(home)
    seeds(home)
    home.load()
    rows = columns(town={"scd": "2", "from": "erp"})
    rows[-1] |= {"normalize": "upper"}
    seeds(home, rows, source="crm|erp", max_deletes="100%")
    assert state(home) == ("held", "mfd rebuild dw.part")
    home.rebuild(["dw.part"])
    assert current(home) == [("B", "Ely", "lead")]


def test_a_later_sources_folder_moves_and_its_table_is_renamed(home):
    deliver_all(home)
    seeds(home, source="erp|stage.crm")
    home.load()
    (home.path / "crm").rename(home.path / "sales")
    renamed = {"table": "land.crm", "source": "crm", "load": "replace", "renamed_from": "stage.crm"}
    home.seeds(
        datasets=[{"dataset": "erp", "path": "erp/{date}.csv"}, {"dataset": "crm", "path": "sales/{date}.csv"}],
        tables=[renamed, {"table": "dw.part", "source": "erp|land.crm", "deletes": "missing"}],
        columns=columns("land.crm"),
    )
    assert not any(load.counts.read for load in home.load())
    home.load("sales/2026-03-04.csv", "id,segment b,zinc")
    assert (current(home)[1], state(home)[0]) == (("B", "Ely", "zinc"), "loaded")


def test_the_first_source_may_bring_its_columns_and_a_later_one_a_reference(home):
    _, code, _, _, crm_code = columns()
    rest = {"table": "dw.part", "column": "*", "scd": "2"}
    boss = {"table": "dw.part", "column": "boss", "references": "dw.part", "from": "crm"}
    seeds(home, [code, crm_code, rest, boss])
    home.load("crm/2026-03-01.csv", "id,boss,other a,b,1 b,,1")
    home.load("erp/2026-03-02.csv", "code,town A,Ayr")
    home.load("crm/2026-03-03.csv", "id,boss,other a,c,1")
    assert home.rows("code, town, boss", "dw.part_current") == [("A", "Ayr", "C"), ("B", None, None), ("C", None, None)]


@pytest.mark.parametrize("start", ["dw.part", "stage.crm"])
def test_erase_follows_a_later_source_through_its_own_key(home, start):
    email = {"from": "stage.crm", "source": "#3", "sensitive": "true"}
    staged = [{"table": "stage.crm", "column": "id", "key": "business"}, {"table": "stage.crm", "column": "*"}]
    seeds(home, [*columns("stage.crm", email=email), *staged], "stage.erp|stage.crm")
    home.deliver("crm/2026-03-01.csv", "id,segment,mail a,gold,a@x b,tin,b@x")
    home.load()
    home.load("erp/2026-03-02.csv", "code,town,size A,Ayr,1 B,Ely,2")
    erased = home.erase(start, ["a"])
    assert not erased.notes and any("crm" in place for place in erased.files)
    assert home.rows("mail", "stage.crm") == [(None,), ("b@x",)]
    assert home.rows("size", "stage.erp") == [(1,), (2,)]
    home.load("crm/2026-03-03.csv", "id,segment,mail a,iron,new@x")
    assert set(home.rows("code, email")) == {("A", None), ("B", "b@x")}


def test_a_mark_reaches_another_reader_of_a_later_source(home):
    copy = {"table": "raw.crm", "source": "crm", "load": "append"}
    seeds(home, columns(email=CRM | {"sensitive": "true"}), others=[copy])
    home.deliver("erp/2026-03-02.csv", "code,town A,Ayr")
    home.deliver("crm/2026-03-01.csv", "id,segment,email a,gold,a@x")
    assert "a@x" not in repr(home.plan())
    home.load()
    home.erase("dw.part", ["A"])
    assert home.rows("id, email", "raw.crm") == [("a", None)]


def test_an_erasure_outlasts_an_edit_of_the_key_in_every_source(home):
    rows = columns(email=CRM | {"sensitive": "true"})
    seeds(home, rows)
    home.deliver("erp/2026-03-02.csv", "code,town A,Ayr")
    home.load("crm/2026-03-01.csv", "id,segment,email a,gold,a@x")
    home.erase("dw.part", ["A"])
    rows[1] |= {"expression": "'n-' || code"}
    rows[-1] |= {"expression": "'n-' || id", "source": ""}
    seeds(home, rows)
    home.rebuild(["dw.part"])
    assert set(home.rows("code, email")) == {("N-A", None)}


def test_rules_and_guards_go_by_each_source(home):
    seeds(home, columns(segment=CRM | {"required": "true"}))
    home.put("erp/2026-03-01.csv", "code,town\nA,Ayr\nB,Ely")
    home.load("crm/2026-03-02.csv", "id,segment a,gold")
    home.put("erp/2026-03-03.csv", "code,town\nA,Ayr")  # the ERP's files never had a last line end
    home.load()
    assert "it is required" in home.held("crm/2026-03-04.csv", "id,segment a,")
    seeds(home, columns(segment=CRM | {"check": "segment <> town"}))
    assert "'town', which another source delivers" in home.held()


def test_one_old_delivery_of_a_later_source_is_taken_out(home):
    seeds(home)
    deliver_all(home)
    home.load()
    home.undo("dw.part", delivery="crm/2026-03-02.csv")
    assert home.load() == []
    assert [row for row in history(home) if row[-2] != row[-1]] == [
        ("A", "Ayr", None, 1, 3),
        ("A", "Rye", None, 3, None),
        ("B", "Ely", None, 1, 3),
        ("B", "Ely", "lead", 5, None),
    ]


def test_a_watermark_finds_deletes_and_keeps_its_place_through_many_other_deliveries(home):
    database(home, "create table part (code, town, rev int); insert into part values ('A', 'Ayr', 1), ('B', 'Ely', 2)")
    seeds(home, erp=IN_ERP, watermark="rev")
    home.load()
    for day in range(10, 22):
        home.deliver(f"crm/2026-03-{day}.csv", "id,segment b,gold c,tin")
    database(home, "delete from part where code = 'A'")
    last = home.load()[-1]
    assert (last.counts.read, last.counts.deleted) == (0, 1)
    assert current(home) == [("B", "Ely", "gold"), ("C", None, "tin")]


def test_a_dependent_of_a_database_and_a_file_keeps_each_change(home):
    database(home, "create table part (code, town); insert into part values ('A', 'Ayr')")
    rows = [*columns(), *dimension("mart.part", town={"scd": "2"}, segment={})]
    seeds(home, rows, others=[{"table": "mart.part", "source": "dw.part"}], erp=IN_ERP)
    home.load()
    for day, town in enumerate(["Ely", "Rye"], 1):
        database(home, f"update part set town = '{town}'")
        home.load(f"crm/2026-03-0{day}.csv", f"id,segment a,tier{day}")
    assert [row[1:] for row in home.rows("_valid_from, town, segment", "mart.part")] == [
        (town, "tier2") for town in ("Ayr", "Ely", "Rye")
    ]


def test_the_repository_has_every_source_and_its_key(home):
    seeds(home)
    home.harvest()
    with closing(sqlite3.connect(home.path / ".mfd/repository.sqlite")) as repository:
        dump = "\n".join(repository.iterdump())
    assert dump.count("from_source") == 2


def test_the_diagram_has_every_source(home):
    seeds(home)
    assert home.diagram().count("--> t0") == 2


@pytest.mark.parametrize(
    "row, cells, table, fault",
    [
        (3, {"from": "cmr"}, {}, "'cmr' is no source of dw.part. Did you mean 'crm'"),
        (3, {"type": ""}, {}, "'segment' needs a type"),
        (1, {"type": ""}, {}, "'code' needs a type"),
        (1, {"from": "crm"}, {}, "already declared"),
        (4, {"key": ""}, {}, "already declared"),
        (4, {"type": "int"}, {}, "another type"),
        (4, {"normalize": "lower"}, {}, "another case"),
        (0, CRM, {}, "comes from no source"),
        (3, {"column": "town"}, {}, "has one source"),
        (3, {"column": "*"}, {}, "first source only"),
        (2, {"key": "business", "scd": "", "from": "erp"}, {}, "has no row for 'crm'"),
        (0, {}, {"source": "erp|crm|CRM"}, "names a source twice"),
        (0, {}, {"source": "erp|cr"}, "unknown source 'cr'"),
        (0, {}, {"load": "append", "deletes": ""}, "only with load=merge"),
    ],
)
def test_faults(home, row, cells, table, fault):
    rows = columns()
    rows[row] |= cells
    seeds(home, rows, **table)
    with pytest.raises(MetadataError, match=fault):
        home.run()
