"""`key=hash`, and references to it."""

import hashlib

import pytest

from metaflow_dagster.errors import MetadataError, Refused
from tests.homes import dimension, in_pieces

UNKNOWN = "0" * 32


def md5(text):
    return hashlib.md5(text.encode()).hexdigest().upper()


def hashed(table="dw.part", key="code", **attributes):
    return [{"table": table, "column": "sk", "key": "hash"}, *dimension(table, key, **attributes)[1:]]


def star(home, columns, **reference):
    home.seeds(
        datasets=[{"dataset": "parts", "path": "parts/{date}.csv"}, {"dataset": "sales", "path": "sales/*.csv"}],
        tables=[
            {"table": "dw.part", "source": "parts", "deletes": "missing", "max_deletes": "100%"},
            {"table": "dw.sale", "source": "sales", "load": "append"},
        ],
        columns=[
            *columns,
            {"table": "dw.sale", "column": "part", "source": "code", "references": "dw.part"} | reference,
        ],
    )


def follow_remedy(home, table):
    (status,) = [each for each in home.status().tables if each.table == table]
    assert (status.state, status.remedy) == ("held", f"mfd rebuild {table}")
    home.rebuild([table])
    home.load()
    assert {each.state for each in home.status().tables} == {"loaded"}


def test_the_key_is_that_of_automate_dv(home):
    columns = hashed(key="site number day")
    columns[2:] = [columns[2] | {"type": "decimal(6,2)"}, columns[3] | {"type": "date"}]
    home.one_table(columns)
    home.load("in/1.csv", "site,number,day n,7.50,2026-03-01 ,8,")
    assert set(home.rows("sk")) == {(md5("N||7.5||2026-03-01"),), (md5("^^||8||^^"),)}


def test_versions_share_their_members_key_through_late_files_and_undo(home):
    star(home, hashed(town={"scd": "2"}))
    home.deliver("sales/1.csv", "code A Z")
    home.load("parts/2026-03-01.csv", "code,town A,Ayr")
    home.load("parts/2026-03-05.csv", "code,town A,Rye Z,Zed")
    home.load("parts/2026-03-03.csv", "code,town A,Ely")
    a, z = md5("A"), md5("Z")
    assert home.versions("town, sk") == [("Ayr", a, 1, 3), ("Ely", a, 3, 5), ("Rye", a, 5, None), ("Zed", z, 5, None)]
    home.undo("dw.part")
    home.undo("dw.part")
    assert home.rows("town, sk, _is_inferred") == [(None, z, True), ("Ayr", a, False)]
    assert set(home.rows("part", "dw.sale")) == {(a,), (z,)}
    with pytest.raises(Refused, match=r"dw\.sale refers to members"):
        home.undo("dw.part")


def test_the_unknown_member_is_all_zeros_and_is_never_missing(home):
    star(home, hashed(town={}), on_missing="unknown")
    home.deliver("sales/1.csv", "code A Z")
    home.load("parts/2026-03-01.csv", "code,town A,Ayr")
    home.load("parts/2026-03-02.csv", "code,town A,Ely")
    home.undo("dw.part")
    assert home.rows("sk, town, _is_deleted") == [(UNKNOWN, None, False), (md5("A"), "Ayr", False)]
    assert home.rows("part", "dw.sale") == [(UNKNOWN,), (md5("A"),)]


@pytest.mark.parametrize("parent", [dimension, hashed, lambda **cells: dimension(**cells)[1:]])
@pytest.mark.parametrize("scd", ["1", "2"])
def test_a_reference_within_the_key_gives_its_parents_parts(home, parent, scd):
    as_of = "current" if parent is dimension and scd == "2" else ""
    home.seeds(
        datasets=[{"dataset": name, "path": name + "/{date}.csv"} for name in ("parts", "lots")],
        tables=[{"table": "dw.part", "source": "parts"}, {"table": "dw.lot", "source": "lots", "deletes": "missing"}],
        columns=[
            *parent(town={"scd": scd}),
            {"table": "dw.lot", "column": "part", "key": "business", "references": "dw.part", "as_of": as_of},
            *hashed("dw.lot", key="number", size={"scd": "2"}),
        ],
    )
    home.deliver("parts/2026-03-01.csv", "code,town a,Ayr")
    home.load("lots/2026-03-01.csv", "part,number,size a,1,x b,1,x")
    home.deliver("parts/2026-03-02.csv", "code,town a,Ely")
    home.load("lots/2026-03-04.csv", "part,number,size a,1,x b,1,x")
    home.load("lots/2026-03-03.csv", "part,number,size b,1,x")  # gives a second version to one that it does not name
    assert sorted(home.rows("sk", "dw.lot")) == sorted([(md5("A||1"),), (md5("A||1"),), (md5("B||1"),)])


def test_rows_refer_to_each_other(home):
    home.one_table([*hashed(), {"table": "dw.part", "column": "boss", "references": "dw.part"}])
    home.load("in/1.csv", "code,boss A,B B, C,Z")
    assert home.rows("code, boss") == [("A", md5("B")), ("B", None), ("C", md5("Z")), ("Z", None)]


@pytest.mark.parametrize("files", [["A a"], ["A", "a"], ["A B C D E F G H I J K L a"]])
def test_two_members_with_one_hash_are_held(home, files):
    home.one_table(hashed())
    for number, codes in enumerate(files):
        home.deliver(f"in/{number}.csv", f"code {codes}")
    with in_pieces():
        assert "'A' and 'a' would have the same hash key" in home.held()
    columns = hashed()
    columns[1] |= {"normalize": "trim|upper"}
    home.one_table(columns)
    if len(files) > 1:
        home.rebuild(["dw.part"])
    home.load()
    assert home.rows("code", where=f"sk = '{md5('A')}'") == [("A",)]


def test_a_rebuild_infers_again_what_children_refer_to_and_leaves_them_alone(home):
    star(home, hashed(town={"scd": "2"}))
    home.deliver("sales/1.csv", "code A z")
    home.load("parts/2026-03-01.csv", "code,town A,Ayr")
    (home.path / "sales/1.csv").unlink()
    star(home, hashed(town={}))
    follow_remedy(home, "dw.part")
    assert home.rows("code, town", "dw.sale join dw.part on sk = part") == [("A", "Ayr"), ("z", None)]


def test_a_table_gains_a_hash_key_in_place(home):
    columns = hashed(town={"scd": "2"})
    columns[1] |= {"type": "int"}
    star(home, columns[1:], on_missing="unknown")
    home.deliver("sales/1.csv", "code 1 9")
    home.deliver("parts/2026-03-01.csv", "code,town 1,Ayr")
    home.load("parts/2026-03-02.csv", "code,town 1,Ely")
    star(home, columns, on_missing="unknown")
    home.load()
    assert {each.state for each in home.status().tables} == {"loaded"}
    assert home.rows("code, sk") == [(None, UNKNOWN), (1, md5("1")), (1, md5("1"))]
    assert home.rows("part", "dw.sale") == [(UNKNOWN,), (md5("1"),)]


@pytest.mark.parametrize("kinds", [(dimension, hashed), (hashed, dimension)])
def test_changing_between_a_counter_and_a_hash_rebuilds_the_children_too(home, kinds):
    star(home, kinds[0](town={}))
    home.deliver("sales/1.csv", "code A")
    home.load("parts/2026-03-01.csv", "code,town A,Ayr")
    star(home, kinds[1](town={}))
    follow_remedy(home, "dw.part")
    assert home.rows("town", "dw.sale join dw.part on sk = part") == [("Ayr",)]


def test_reordering_the_parts_needs_a_rebuild(home):
    star(home, hashed(key="site code"), source="")
    home.deliver("sales/1.csv", "site,code N,A")
    home.load("parts/2026-03-01.csv", "site,code N,A")
    star(home, hashed(key="code site"), source="")
    follow_remedy(home, "dw.part")
    assert home.rows("sk") == home.rows("part", "dw.sale") == [(md5("A||N"),)]


def test_an_adopted_table_gets_its_keys_unless_it_has_others(home):
    home.execute("create schema dw; create table dw.part (sk text, code text); insert into dw.part values ('x', 'a')")
    home.one_table(hashed())
    assert "not the hash of its business key" in home.held("in/1.csv", "code b")
    home.execute("update dw.part set sk = null")
    home.load()
    assert home.rows("code, sk") == [("a", md5("A")), ("b", md5("B"))]


@pytest.mark.parametrize(
    "key, reference, fault",
    [({"type": "bigint"}, {}, "32 hex digits"), ({}, {"as_of": "current"}, "Empty as_of")],
)
def test_faults(home, key, reference, fault):
    first, *others = hashed(town={"scd": "2"})
    star(home, [first | key, *others], **reference)
    with pytest.raises(MetadataError, match=fault):
        home.run()
