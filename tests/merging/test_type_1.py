import polars as pl
import pytest

from metaflow_dagster.merge.row_hash import row_hashes
from metaflow_dagster.sources.repeats import digest_of, encoded
from tests.homes import dimension


def counts(loads):
    (load,) = loads
    return load.counts.inserted, load.counts.updated, load.counts.deleted, load.counts.ignored


def test_rows_are_inserted_updated_or_ignored(any_home):
    home = any_home
    home.one_table(dimension(town={}))
    assert counts(home.load("in/1.csv", "code,town K,Ayr B,Rye")) == (2, 0, 0, 0)
    (kept,) = home.rows("*", where="code = 'B'")
    assert counts(home.load("in/2.csv", "code,town N,Ely B,Rye K,Wem")) == (1, 1, 0, 1)
    assert home.rows("sk, code, town, _inserted = _last_updated") == [
        (1, "K", "Wem", False),
        (2, "B", "Rye", True),
        (3, "N", "Ely", True),
    ]
    assert home.rows("*", where="code = 'B'") == [kept]
    assert home.load() == []


def test_every_type_survives_and_is_recognised_again(any_home):
    values = {
        "int": "-7",
        "bigint": "9007199254740993",
        "decimal(20,4)": "1234567890123456.7891",
        "double": "NaN",
        "boolean": "true",
        "date": "9999-12-31",
        "time": "23:59:59.5",
        "timestamp": "0001-01-01T00:00:00",
        "binary": "00ff",
        "uuid": "123E4567-E89B-12D3-A456-426614174000",
    }
    names = [f"c{number}" for number in range(len(values))]
    any_home.one_table(dimension(**{name: {"type": kind} for name, kind in zip(names, values, strict=True)}))
    lines = f"code,{','.join(names)} A,{','.join(values.values())} B{',' * len(names)}"
    any_home.load("in/1.csv", lines)
    assert counts(any_home.load("in/2.csv", lines)) == (0, 0, 0, 2)
    any_home.execute("update dw.part set _fingerprint = null")
    assert counts(any_home.load("in/3.csv", lines)) == (0, 0, 0, 2)
    assert any_home.rows("count(_fingerprint)") == [(2,)]


@pytest.mark.parametrize("kind", ["int", "decimal(5,1)", "double", "date", "uuid", "binary"])
def test_a_key_of_any_type_with_no_surrogate(any_home, kind):
    key = {"date": "2026-03-01", "uuid": "123e4567-e89b-12d3-a456-426614174000", "binary": "0a"}.get(kind, "12")
    columns = [{"column": "id", "type": kind, "key": "business"}, {"column": "town", "type": "text"}]
    any_home.one_table([{"table": "dw.part", **column} for column in columns])
    any_home.load("in/1.csv", f"id,town {key},Ayr")
    any_home.load("in/2.csv", f"id,town {key},Rye")
    assert any_home.rows("town") == [("Rye",)]


def test_a_null_part_of_a_key_matches_itself(any_home):
    any_home.one_table(dimension(key="site bin", count={}))
    any_home.load("in/1.csv", "site,bin,count ,7,a N,,b")
    any_home.load("in/2.csv", "site,bin,count ,7,c N,,b")
    assert any_home.rows("sk, count") == [(1, "c"), (2, "b")]


def test_a_repeated_row_counts_once_and_a_conflict_names_both_lines(home):
    home.one_table(dimension(town={}))
    home.load("in/1.csv", "code,town A,Ayr B,Rye A,Ayr")
    assert home.rows("sk, code") == [(1, "A"), (2, "B")]
    reason = home.held("in/2.csv", "code,town A,Ayr C,Ely A,Wem")
    assert "in/2.csv:2: the key 'A' is also at in/2.csv:4" in reason
    home.accept("dw.part")
    assert home.rows("code, town") == [("A", "Ayr"), ("B", "Rye"), ("C", "Ely")]
    assert [reject.raw["town"] for reject in home.rejects()] == ["Ayr", "Wem"]


def test_an_absent_optional_column_keeps_its_values(home):
    home.one_table(dimension(town={}, note={"optional": "true"}))
    home.load("in/1.csv", "code,town,note A,Ayr,old")
    home.load("in/2.csv", "code,town A,Rye B,Ely")
    assert home.rows("code, town, note") == [("A", "Rye", "old"), ("B", "Ely", None)]


def test_type_0_keeps_the_first_value_that_is_given(home):
    home.one_table(dimension(first={"scd": "0"}))
    for number, value in enumerate(["", "one", "two"]):
        home.load(f"in/{number}.csv", f"code,first A,{value}")
    assert home.rows("first") == [("one",)]


def test_awkward_column_names_stay_text(any_home):
    any_home.one_table([*dimension(), {"table": "dw.part", "column": "*", "scd": "2"}], path="in/{date}.csv")
    header = 'code,^.*$,"a""b",_at,_key,%(x)s,part0,anchor'
    any_home.load("in/2026-03-02.csv", f"{header} A,a,b,c,d,e,f,g")
    any_home.load("in/2026-03-01.csv", f"{header} A,z,b,c,d,e,f,g")
    assert any_home.rows('"^.*$", "a""b", _at, _key, anchor') == [("a", "b", "c", "d", "g"), ("z", "b", "c", "d", "g")]


def test_swapping_one_column_for_another_fools_no_hash(home):
    home.one_table(dimension(town={}))
    home.load("in/1.csv", "code,town A,Ayr")
    home.one_table(dimension(city={}))
    home.load("in/2.csv", "code,city A,Ayr")
    assert home.rows("town, city") == [("Ayr", "Ayr")]


def test_different_rows_are_never_encoded_alike():
    texts = [None, "", "a", "\x1f", "a\x1f", "\x1fa", '{"a":"","b":null}']
    rows = pl.DataFrame([(a, b) for a in texts for b in texts], schema=["a", "b"], orient="row")
    assert encoded(rows, ["a", "b"]).n_unique() == row_hashes(rows, rows.schema).n_unique() == rows.height


def test_the_ledgers_digest_is_the_same_in_every_release():
    assert digest_of([pl.DataFrame({"a": ["A", ""], "b": [3, None]})]) == "f2d918fb01b0aef88cad2500"


def test_the_hash_is_the_same_in_every_release():
    rows = pl.DataFrame({".code": ["A"], ".size": [3]})
    assert row_hashes(rows, rows.schema).item() == "5a3ad38234cd30aebc71a12f42bfedeca5c35d6a93646a1fc4f7871ba8380874"
