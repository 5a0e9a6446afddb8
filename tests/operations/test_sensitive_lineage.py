"""The `sensitive` mark follows the values, and masks nothing else."""

import pytest

from tests.homes import dimension
from tests.operations.test_erase import traces

HIDDEN = {"sensitive": "true"}
FILE = "code,E-Mail,town A,secret,Ayr"


def layers(home, columns, query="select * from dw.part", **staging):
    home.put("mart.sql", query)
    home.seeds(
        datasets=[
            {"dataset": "feed", "path": "in/*.csv"},
            {"dataset": "lake", "path": "lake/part.csv"},
            {"dataset": "q", "path": "mart.sql", "connection": "warehouse"},
        ],
        tables=[
            {"table": "stg.part", "source": "feed", "load": "replace", **staging},
            {"table": "stg.twin", "source": "feed", "load": "replace"},
            {"table": "dw.part", "source": "stg.part"},
            {"table": "lake.part", "source": "dw.part", "load": "replace", "target": "lake"},
            {"table": "mart.back", "source": "lake.part", "load": "replace"},
            {"table": "mart.part", "source": "q", "load": "replace"},
        ],
        columns=columns,
    )


def profiles(home):
    return {name: home.profile(name) for name, table in home.catalog().tables.items() if not table.target}


QUERY = "select code, town, upper(mail) as shout from dw.part"
MARKS = {
    "by name": dimension(mail={"source": "e_mail", **HIDDEN}, town={}),
    "by pattern": dimension(mail={"source": "/Mail$/", **HIDDEN}, town={}),
    "by position": dimension(mail={"source": "#2", **HIDDEN}, town={}),
    "through an expression": dimension(mail={"expression": "code || lower(email)", **HIDDEN}, town={}),
    "in staging": [
        *dimension(mail={"source": "email"}, town={}),
        {"table": "stg.part", "column": "*", "source": "/Mail/", **HIDDEN},
        {"table": "stg.part", "column": "*"},
    ],
    "behind a query": [
        *dimension(mail={"source": "email"}, town={}),
        {"table": "mart.part", "column": "shout", **HIDDEN},
        {"table": "mart.part", "column": "*"},
    ],
}


@pytest.mark.parametrize("columns", MARKS.values(), ids=MARKS)
def test_one_mark_masks_the_values_in_every_table(home, columns):
    layers(home, columns, QUERY)
    home.deliver("in/1.csv", FILE)
    reports = [home.plan(), home.run()]
    assert all(report.ok for report in reports)
    assert "secret" not in str([reports, profiles(home)]).lower()
    assert all("'Ayr'" in str(profile) and "'A'" in str(profile) for profile in profiles(home).values())


@pytest.mark.parametrize("value", ["{'row': p}::text", "p['mail']", "mail.lower()"])
def test_a_query_keeps_the_mark_however_it_names_the_column(home, value):
    layers(home, MARKS["by name"], f"select code, {value} as copy from dw.part p")
    home.deliver("in/1.csv", FILE)
    assert "secret" not in repr([home.plan(), home.run()])
    home.erase("dw.part", "A")
    assert home.rows("code, copy", "mart.part") == [("A", None)]


def test_a_column_that_is_named_like_its_table_is_no_whole_row(home):
    layers(home, MARKS["by name"], "select code, upper(town) as copy from dw.part town")
    home.load("in/1.csv", FILE)
    home.erase("dw.part", "A")
    assert home.rows("code, copy", "mart.part") == [("A", "AYR")]


def test_a_query_may_not_take_the_values_through_a_view(any_home):
    home = any_home
    layers(home, MARKS["by name"], "select code, town from dw.part")
    home.load("in/1.csv", FILE)
    home.execute("create view inner_v as select * from dw.part")
    home.execute("create view outer_v (code, town, contact) as select code, town, lower(mail) from inner_v")
    for columns in ("*", "code, contact"):
        home.put("mart.sql", f"select {columns} from outer_v")
        assert "sensitive values of dw.part through the view" in home.held()
    home.put("mart.sql", "select code, town from outer_v")
    home.load()
    assert home.rows("code, town", "mart.part") == [("A", "Ayr")]


def test_bad_rows_of_unmarked_staging_are_masked(home):
    staged = [{"table": "stg.part", "column": "email", "type": "varchar(3)"}, {"table": "stg.part", "column": "*"}]
    layers(home, staged + dimension(mail={"source": "email", **HIDDEN}, town={}), QUERY)
    reports = [home.held("in/1.csv", FILE), home.accept("stg.part"), home.rejects()]
    assert reports[-1][0].raw == {"code": "A", "E-Mail": "***", "town": "Ayr"}
    assert "secret" not in str(reports)


def test_the_mark_stays_on_a_column_that_leaves_the_seeds_until_it_is_declared_without(home):
    derived = {"login": {"expression": "upper(email)"}}
    layers(home, dimension(mail={"source": "email", **HIDDEN}, town={}, **derived), "select code, mail from dw.part")
    home.load("in/1.csv", FILE)
    layers(home, dimension(town={}), "select code, mail from dw.part")
    for number in (2, 3):
        assert "secret" not in str(profiles(home)).lower()
        assert "secret" not in str(home.load(f"in/{number}.csv", f"code,E-Mail,town A,secret,Ayr B{number},b,Ely"))
    assert set(home.erase("dw.part", "A").columns) == {"mail", "login"}
    assert traces(home) == set()
    layers(home, dimension(mail={"source": "email"}, town={}), "select code, mail from dw.part")
    assert "***" not in str(profiles(home))


def test_a_column_derived_after_an_erasure_does_not_bring_the_value_back(home):
    home.one_table(dimension(email=HIDDEN))
    home.load("in/1.csv", "code,email A,secret B,kept")
    home.erase("dw.part", "A")
    home.one_table(dimension(email=HIDDEN, login={"expression": "email || '!'"}))
    home.reload("dw.part")
    assert home.rows("code, login") == [("A", None), ("B", "kept!")]


def keyed_by(*key, **more):
    return [
        *({"table": "dw.part", "key": "business", **part} for part in key),
        *dimension(key="", email=HIDDEN, **more),
    ]


INT_CODE, TEXT_CODE = {"column": "code", "type": "int"}, {"column": "code", "type": "text"}
NEW_KEYS = {
    "int to text": (INT_CODE, "7", keyed_by(TEXT_CODE)),
    "text to int": (TEXT_CODE, "007", keyed_by(INT_CODE)),
    "an expression": (TEXT_CODE, "007", keyed_by({**TEXT_CODE, "expression": "'n' || code"})),
    "another key": (INT_CODE, "7", keyed_by({"column": "id"})),
    "a renamed key": (
        INT_CODE,
        "7",
        keyed_by({"column": "no", "type": "text", "source": "code", "renamed_from": "code"}),
    ),
}


@pytest.mark.parametrize(("key", "typed", "columns"), NEW_KEYS.values(), ids=NEW_KEYS)
def test_an_erasure_outlasts_a_rebuild_under_another_key(home, key, typed, columns):
    home.one_table(keyed_by(key))
    home.load("in/1.csv", "code,id,email 007,x,secret 8,y,kept")
    home.erase("dw.part", typed)
    home.one_table(columns)
    home.rebuild("dw.part")
    home.load("in/2.csv", "code,id,email 007,x,secret2")
    assert (home.rows("email"), traces(home)) == ([(None,), ("kept",)], set())


def test_a_delivery_without_the_key_of_an_erasure_is_held(home):
    home.one_table(keyed_by(INT_CODE))
    home.load("in/1.csv", "code,id,email 007,x,secret")
    home.erase("dw.part", "7")
    home.one_table(keyed_by({"column": "id"}))
    home.rebuild("dw.part")
    assert "their values would come back" in home.held("in/2.csv", "id,email x,secret")
    home.load("in/2.csv", "code,id,email 7,x,secret")
    assert traces(home) == set()


def test_an_erasure_outlasts_a_renaming_and_a_parent_that_gains_a_surrogate_key(any_home):
    def seeds(parent, line="dw.line", **table):
        any_home.seeds(
            datasets=[{"dataset": "feed", "path": "in/*.csv"}],
            tables=[{"table": "dw.part", "source": "feed"}, {"table": line, "source": "feed", **table}],
            columns=[
                *parent,
                *dimension(line, key="no", note=HIDDEN),
                {"table": line, "column": "part", "key": "business", "references": "dw.part", "source": "code"},
            ],
        )

    seeds(dimension()[1:])
    any_home.load("in/1.csv", "code,no,note A,1,secret B,1,secret C,1,kept")
    any_home.erase("dw.line", ["1", "A"])
    seeds(dimension()[1:], "dw.item", renamed_from="dw.line")
    any_home.erase("dw.item", ["1", "B"])
    seeds(dimension(), "dw.item")
    any_home.rebuild("dw.item")
    any_home.load("in/2.csv", "code,no,note A,1,secret2 B,1,secret2")
    assert (any_home.rows("note", "dw.item"), traces(any_home)) == ([(None,), (None,), ("kept",)], set())


def test_the_remedy_for_a_table_without_the_members_key_works(home):
    layers(home, MARKS["by name"], "select mail from dw.part")
    home.load("in/1.csv", FILE)
    for _ in range(2):
        report = home.erase("dw.part", "A")
        assert not report.ok and any("`mfd rebuild mart.part`" in note for note in report.notes)
    assert "mart.part" in traces(home)
    home.rebuild("mart.part")
    assert any("`mfd reload lake.part`" in note for note in report.notes)
    home.reload("lake.part")
    assert home.erase("dw.part", "A").ok
    assert traces(home) == set()


@pytest.mark.parametrize("first", [True, False])
def test_the_first_row_of_a_file_without_its_header_is_not_shown(home, first):
    home.one_table(dimension(email=HIDDEN))
    if not first:
        home.load("in/1.csv", "code,email A,a")
    assert "may have no header" in home.held("in/2.csv", "B,secret C,c")
    assert "secret" not in str([home.plan(), home.status()]) and traces(home) == set()
    home.load("in/2.csv", "code,email B,b C,c")
