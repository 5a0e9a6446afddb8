import io

import polars as pl
import pytest

from metaflow_dagster.errors import UsageError
from tests.homes import DATED, dimension, in_pieces, reference

SECRET = "secret"
EMAIL = {"scd": "2", "sensitive": "true"}


def traces(home):
    """Every table, kind of Parquet blob and warehouse file that has the secret."""
    with home.loader() as loader:
        warehouse = loader.ledger.warehouse
        frames = [(name, pl.concat(warehouse.query(f"select * from {name}"))) for name in warehouse.tables()]
    pieces = pl.concat(rows for name, rows in frames if name in ("_mfd.blobs", "_mfd.undo_data")).sort("part")
    number = pl.when(pl.col("part") < 2**32).then("part").otherwise(pl.col("part") // 2**32)
    blobs = pieces.group_by("kind", "table_name", "load_id", number).agg("parquet")
    frames += [(f"blob {kind}", pl.read_parquet(io.BytesIO(b"".join(parquet)))) for kind, *_, parquet in blobs.rows()]
    files = {"file" for path in home.path.glob("*warehouse.duckdb*") if SECRET.encode() in path.read_bytes()}
    return {name for name, rows in frames if SECRET in str(rows.rows())} | files


def day(home, number, rows, header="code,email,qty"):
    return home.load(f"in/2026-03-0{number}.csv", f"{header} {rows}")


@pytest.fixture
def erased(any_home):
    any_home.one_table(dimension(email=EMAIL, qty={"type": "int"}), path=DATED, max_rejects="9")
    day(any_home, 2, "A,secret1,1 B,kept,1")
    day(any_home, 4, "A,secret2,1 B,kept,many")
    day(any_home, 4, "A,secret3,1 B,kept,many")
    day(any_home, 6, "A,secret4,many A,secret5,1,ragged")
    found = traces(any_home)
    assert {"dw.part", "_mfd.rejects", "blob rows", "blob entries"} <= found
    assert any("journal" in name for name in found)
    assert any_home.postgres or "file" in found, "compression would hide a trace from this test"
    report = any_home.erase("dw.part", "A")
    assert (report.rows, len(report.files)) == ({"dw.part": 2}, 3)
    return any_home


def test_erase_leaves_no_trace_and_later_loads_bring_none_back(erased):
    assert traces(erased) == set()
    assert erased.versions("sk, code, email") == [
        (1, "A", None, 2, 4),
        (2, "B", "kept", 2, None),
        (3, "A", None, 4, None),
    ]
    day(erased, 7, "A,secret6,2 A,secret7,many")
    day(erased, 3, "A,secret8,1")
    assert erased.versions("sk, email", "dw.part")[::2] == [(1, None, 2, 4), (3, None, 4, None)]
    assert "secret" not in str(erased.plan())
    assert traces(erased) == set()


def test_undo_and_reload_bring_nothing_back(erased):
    erased.reload("dw.part")
    assert traces(erased) == set()
    assert erased.versions("sk, code") == [(1, "A", 2, 4), (2, "B", 2, None), (3, "A", 4, None)]


def test_undo_restores_others_but_not_the_erased(erased):
    erased.undo("dw.part")
    erased.undo("dw.part")
    assert erased.rows("code, email") == [("A", None), ("A", None), ("B", "kept")]
    assert traces(erased) == set()


def layered(home, key, **staging):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "lake", "path": "lake/{date}.parquet"}],
        tables=[
            {"table": "raw.part", "source": "feed", "load": "replace", "target": "lake"},
            {"table": "stg.part", "source": "raw.part", "load": "replace", **staging},
            {"table": "dw.part", "source": "stg.part"},
            {"table": "mart.part", "source": "dw.part", "load": "replace"},
        ],
        columns=[
            {"table": "dw.part", "column": "id", "key": "business", **key},
            {"table": "dw.part", "column": "mail", "source": "email", **EMAIL},
        ],
    )


@pytest.mark.parametrize(
    ("key", "spelt", "typed"),
    [
        ({"type": "text", "source": "code"}, "A", "A"),
        ({"type": "int", "source": "code"}, "0081", "81"),
        ({"type": "text", "expression": "'n-' || upper(code)"}, "x", "n-X"),
        ({"type": "date", "source": "code", "format": "%d/%m/%Y"}, "03/04/1990", "1990-04-03"),
    ],
)
def test_erase_follows_the_key_upstream_however_it_is_spelt(home, key, spelt, typed):
    layered(home, key)
    day(home, 1, f"{spelt},secret1", "code,email")
    day(home, 2, f"{spelt},secret2", "code,email")
    report = home.erase("dw.part", typed)
    assert report.rows == {"dw.part": 2, "stg.part": 1, "mart.part": 1}
    assert {"lake/2026-03-01.parquet", "in/2026-03-02.csv"} <= set(report.files)
    assert traces(home) == set()
    home.reload("raw.part")
    assert pl.read_parquet(home.path / "lake/2026-03-01.parquet")["email"].to_list() == [None]
    day(home, 3, f"{spelt},secret3", "code,email")
    assert home.rows("email", "stg.part") == [(None,)]
    assert pl.read_parquet(home.path / "lake/2026-03-03.parquet")["email"].to_list() == [None]
    assert home.rows("mail") == [(None,), (None,)]


@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("source", ["feed", "dw.part"])
def test_erase_fails_until_no_file_of_a_target_has_the_values(home, source, kind):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "out", "path": "out/{date}." + kind}],
        tables=[
            {"table": "dw.part", "source": "feed"},
            {"table": "out.part", "source": source, "load": "replace", "target": "out"},
        ],
        columns=dimension(email=EMAIL),
    )
    day(home, 1, "B,kept", "code,email")
    day(home, 2, "A,secret1", "code,email")
    day(home, 3, "A,secret2", "code,email")

    def named():
        report = home.erase("dw.part", "A")
        days = [day for day in (1, 2, 3) if f"out/2026-03-0{day}" in " ".join(report.notes)]
        assert report.ok == (not days)
        return days

    assert named() == [2, 3]
    home.reload("out.part")
    if source == "dw.part":  # whose past content cannot be had again
        assert named() == [2]
        (home.path / f"out/2026-03-02.{kind}").unlink()
    assert named() == []
    day(home, 4, "A,secret3", "code,email")


def test_the_old_files_of_a_target_without_the_key_are_named_after_its_rebuild(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "out", "path": "out/{date}.csv"}],
        tables=[
            {"table": "dw.part", "source": "feed"},
            {"table": "out.mail", "source": "dw.part", "load": "replace", "target": "out"},
        ],
        columns=[*dimension(email=EMAIL), {"table": "out.mail", "column": "email"}],
    )
    day(home, 1, "A,secret1 B,kept", "code,email")
    day(home, 2, "A,secret2 B,kept", "code,email")
    assert "mfd rebuild out.mail" in " ".join(home.erase("dw.part", "A").notes)
    home.rebuild("out.mail", lose_history=True)
    (note,) = home.erase("dw.part", "A").notes
    assert "out/2026-03-01.csv" in note and "out/2026-03-02.csv" not in note
    (home.path / "out/2026-03-01.csv").unlink()
    assert home.erase("dw.part", "A").ok
    assert "secret" not in (home.path / "out/2026-03-02.csv").read_text()


def test_erase_reaches_the_quarantine_and_holds_from_before_the_mark(any_home):
    def seeds(**mark):
        any_home.seeds(
            datasets=[{"dataset": "feed", "path": DATED}],
            tables=[
                {"table": "stg.part", "source": "feed", "load": "append", "max_rejects": "1"},
                {"table": "dw.part", "source": "stg.part"},
            ],
            columns=dimension("stg.part", pay={"type": "int"})[1:] + dimension(pay={"type": "int", **mark}),
        )

    seeds()
    day(any_home, 1, "Å,secret1 Å,5", "code,pay")
    assert "secret2" in any_home.held("in/2026-03-02.csv", "code,pay Å,secret2 B,bad")
    seeds(sensitive="true")
    assert any_home.erase("dw.part", "Å").rows == {"dw.part": 1, "stg.part": 1}
    assert traces(any_home) == set()
    assert "secret2" not in any_home.held()
    assert any_home.accept("stg.part").ok
    assert traces(any_home) == set()
    assert "bad" in str(any_home.rows("raw", "_mfd.rejects"))


def test_a_source_tables_own_key_is_left_alone(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}],
        tables=[{"table": "stg.part", "source": "feed"}, {"table": "dw.part", "source": "stg.part"}],
        columns=dimension("stg.part", key="email", code={}) + dimension(email=EMAIL),
    )
    day(home, 1, "A,secret", "code,email")
    erased = home.erase("dw.part", "A")
    assert not erased.ok and "stg.part still holds 'email', as its business key" in erased.notes[0]
    assert home.rows("email", "stg.part") == [("secret",)]


def test_an_erasure_outlasts_renaming_and_widening(home):
    def columns(kind, **attributes):
        return [
            {"table": "dw.part", "column": "code", "type": kind, "key": "business"},
            *dimension(key="", **attributes),
        ]

    home.one_table(columns("int", email=EMAIL), path=DATED)
    day(home, 1, "7,secret1", "code,email")
    home.erase("dw.part", "7")
    home.one_table(columns("decimal(14,2)", mail={**EMAIL, "source": "email", "renamed_from": "email"}), path=DATED)
    day(home, 2, "7,secret2 70,kept", "code,email")
    assert home.rows("mail") == [(None,), ("kept",)]


def test_a_key_with_a_reference_to_a_versioned_parent(home):
    line = dimension("dw.line", key="no", note={"sensitive": "true"})
    line.append(
        {"table": "dw.line", "column": "part", "key": "business", **reference("dw.part", "code", as_of="current")}
    )
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}],
        tables=[{"table": "dw.part", "source": "feed"}, {"table": "dw.line", "source": "feed"}],
        columns=dimension(colour={"scd": "2"}) + line,
    )
    for number in (1, 2):
        day(home, number, f"A,c{number},1,secret{number} B,red,1,kept", "code,colour,no,note")
    assert home.erase("dw.line", ["1", "A"]).rows == {"dw.line": 1}
    day(home, 3, "A,c3,1,secret3", "code,colour,no,note")
    assert (home.rows("note", "dw.line"), traces(home)) == ([(None,), ("kept",)], set())


def test_what_erase_refuses_and_a_member_that_is_yet_to_come(home):
    home.one_table(dimension(email={}))
    with pytest.raises(UsageError, match="not in the warehouse"):
        home.erase("dw.part", "A")
    home.load("in/1.csv", "code,email B,kept")
    with pytest.raises(UsageError, match="no sensitive column"):
        home.erase("dw.part", "A")
    home.one_table(dimension(email={"sensitive": "true"}))
    with pytest.raises(UsageError, match="one value for each part"):
        home.erase("dw.part", ["A", "B"])
    assert "No stored row" in home.erase("dw.part", "A").notes[0]
    home.load("in/2.csv", "code,email A,secret")
    assert home.rows("code, email") == [("A", None), ("B", "kept")]


def test_erase_reaches_undo_data_that_is_stored_in_pieces(any_home):
    any_home.one_table(dimension(email=EMAIL, qty={}), path="in/{date}.csv")
    with in_pieces():
        day(any_home, 1, f"A,{SECRET},1 B,b,1")
        day(any_home, 2, f"A,{SECRET},2 B,b,2")
        assert "blob rows" in traces(any_home)
        any_home.erase("dw.part", ["A"])
    assert not traces(any_home)
    any_home.undo("dw.part")
    assert any_home.rows("code, email, qty") == [("A", None, "1"), ("B", "b", "1")]


def test_erase_blanks_what_is_derived_and_nothing_else(any_home):
    derived = {
        "login": {"expression": "upper(email)"},
        "again": {"source": "#2"},
        "label": {"expression": "email || town"},
    }
    marked = {"tag": {"expression": "code || phone", "sensitive": "true"}, "shout": {"expression": "upper(code)"}}
    any_home.one_table(dimension(email=EMAIL, town={}, **derived, **marked))
    any_home.load("in/1.csv", "code,email,town,phone a,secret,Ayr,secret b,kept,Ayr,1")
    assert set(any_home.erase("dw.part", "a").columns) == {"email", "login", "again", "label", "tag"}
    any_home.load("in/2.csv", "code,email,town,phone a,secret,Ely,secret")
    assert any_home.rows("code, email, login, again, label, tag, shout, town") == [
        ("a", None, None, None, None, None, "A", "Ely"),
        ("b", "kept", "KEPT", "kept", "keptAyr", "b1", "B", "Ayr"),
    ]


def with_mart(home, query=None, columns=(), load="replace", source="dw.part"):
    home.put("mart.sql", query or "select 1")
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "q", "path": "mart.sql", "connection": "warehouse"}],
        tables=[
            {"table": "stg.part", "source": "feed", "load": "replace"},
            {"table": "dw.part", "source": "stg.part"},
            {"table": "mart.part", "source": "q" if query else source, "load": load},
            {"table": "mart.copy", "source": "mart.part", "load": "replace"},
        ],
        columns=dimension(email=EMAIL, boss={}) + [{"table": "mart.part", **column} for column in columns],
    )
    day(home, 1, "A,secret1,B B,kept,A", "code,email,boss")
    day(home, 2, "A,secret2,B B,kept,A", "code,email,boss")


MAIL = {"column": "mail", "expression": "email || '!'"}
MARTS = {
    "renamed": {"columns": [{"column": "who", "source": "code"}, MAIL]},
    "another spelling": {
        "columns": [{"column": "k", "key": "business", "expression": "lower(code)"}, MAIL],
        "load": "merge",
    },
    "by surrogate key": {"columns": [{"column": "sk"}, MAIL]},
    "a sibling": {"columns": [{"column": "code"}, MAIL], "source": "stg.part", "load": "append"},
    "the same files": {"columns": [{"column": "who", "source": "code"}, MAIL], "source": "feed", "load": "append"},
    "by reference": {
        "columns": [{"column": "p", **reference("dw.part", "code", as_of="current")}, MAIL],
        "source": "stg.part",
    },
    "a query": {"query": "select code as who, email || '!' as mail from dw.part_current"},
    "a self-join": {
        "query": "select e.code, e.boss, m.email || '!' as mail from dw.part e join dw.part m on e.boss = m.code"
    },
}


@pytest.mark.parametrize("mart", MARTS.values(), ids=MARTS)
def test_erase_reaches_the_tables_downstream(home, mart):
    with_mart(home, **mart)
    assert {"mart.part", "mart.copy"} <= traces(home)
    home.erase("dw.part", "A")
    for _ in range(2):
        assert traces(home) == set()
        assert set(home.rows("mail", "mart.part")) == set(home.rows("mail", "mart.copy")) == {(None,), ("kept!",)}
        day(home, 3, "A,secret3,B B,kept,A", "code,email,boss")


def test_erase_from_downstream_goes_up_through_a_query(any_home):
    with_mart(
        any_home,
        "select code as who, email as mail from dw.part_current",
        [{"column": "who", "key": "business"}, {"column": "mail"}],
        "merge",
    )
    assert any_home.erase("mart.part", "A").rows == {"mart.part": 1, "dw.part": 2, "stg.part": 1, "mart.copy": 1}
    assert traces(any_home) == set()


def buyers_and_sellers(home, source, key="code"):
    tables = [{"table": f"dw.{kind}", "source": source, "where": f"kind = '{kind}'"} for kind in ("buyer", "seller")]
    staging = [{"table": source, "source": "feed", "load": "replace"}] * (source != "feed")
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}],
        tables=staging + tables,
        columns=dimension("dw.buyer", key, email=EMAIL) + dimension("dw.seller", key, email=EMAIL),
    )


@pytest.mark.parametrize("source", ["feed", "stg.party"])
def test_the_same_key_in_other_rows_is_erased_once_the_operator_says_so(home, source):
    buyers_and_sellers(home, source)
    day(home, 1, "buyer,7,secret1 seller,7,secret2 buyer,8,gone", "kind,code,email")
    assert home.erase("dw.buyer", "8").ok
    erased = home.erase("dw.buyer", "7")
    assert not erased.ok and "`mfd erase dw.seller 7`" in erased.notes[0]
    assert home.rows("email", "dw.seller") == [("secret2",)]
    assert home.erase("dw.seller", "7").ok and home.erase("dw.buyer", "7").ok
    assert traces(home) == set()


@pytest.mark.parametrize("source", ["feed", "stg.party"])
def test_someone_else_with_the_same_key_keeps_their_values(home, source):
    buyers_and_sellers(home, source)
    day(home, 1, "buyer,7,secret seller,7,kept", "kind,code,email")
    assert not home.erase("dw.buyer", "7").ok
    buyers_and_sellers(home, source, "kind code")
    home.rebuild(["dw.buyer", "dw.seller"])
    assert home.erase("dw.buyer", ["buyer", "7"]).ok
    day(home, 2, "buyer,7,secret seller,7,kept", "kind,code,email")
    assert (home.rows("email", "dw.seller"), traces(home)) == ([("kept",)], set())


def with_sibling(home, columns, load="append", **part):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}],
        tables=[{"table": "dw.part", "source": "feed", **part}, {"table": "dw.list", "source": "feed", "load": load}],
        columns=dimension(email=EMAIL) + [{"table": "dw.list", "type": "text", **column} for column in columns],
    )


@pytest.mark.parametrize(
    ("columns", "load"),
    [([{"column": "email"}], "append"), ([{"column": "email", "key": "business"}, {"column": "code"}], "merge")],
    ids=["without the key", "keyed by the value"],
)
def test_a_sibling_that_keeps_the_values_fails_the_erasure_until_it_has_the_key(home, columns, load):
    with_sibling(home, columns, load)
    day(home, 1, "A,secret,1 B,kept,1")
    erased = home.erase("dw.part", "A")
    assert not erased.ok and "`mfd rebuild dw.list`" in erased.notes[0]
    with_sibling(home, [{"column": "email"}, {"column": "code", "key": "business"}], "merge")
    home.rebuild("dw.list")
    assert home.erase("dw.part", "A").ok
    assert traces(home) == set()


def test_an_archive_of_all_rows_is_erased_with_a_table_of_some(home):
    with_sibling(home, [{"column": "email"}, {"column": "code"}], where="qty = '1'")
    day(home, 1, "A,secret,1 B,kept,1")
    assert home.erase("dw.part", "A").ok
    assert traces(home) == set()


def test_the_member_is_followed_past_a_table_that_no_longer_has_it(home):
    columns = dimension(email=EMAIL)
    columns[1]["expression"] = "upper(code)"
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}],
        tables=[
            {"table": "raw.part", "source": "feed", "load": "append"},
            {"table": "stg.part", "source": "raw.part", "load": "replace", "where": "qty = 1"},
            {"table": "dw.part", "source": "stg.part"},
        ],
        columns=columns,
    )
    day(home, 1, "a,secret,2 b,kept,1")
    assert home.erase("dw.part", "A").ok
    assert traces(home) == set()
