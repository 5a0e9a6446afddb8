"""A delivery that is written as it is read must give what it gives when it is read in one piece."""

from contextlib import contextmanager, nullcontext

import polars as pl
import pytest

from metaflow_dagster.ledger.blobs import Blobs
from metaflow_dagster.tables.table import Table
from tests.homes import DATED, ScratchHome, dimension, in_pieces, reference

MEMBERS = " ".join(f"M{n},{n}" for n in range(30))
COUNTED = dimension(qty={"type": "int", "scd": 2})


@contextmanager
def counting(monkeypatch, method):
    calls, real = [], getattr(Table, method)
    with monkeypatch.context() as patch:
        patch.setattr(Table, method, lambda *arguments: calls.append(1) or real(*arguments))
        yield calls


@pytest.mark.parametrize("deletes", ["", "missing"])
@pytest.mark.parametrize(
    ("late", "members", "taken_back"),
    [("Z,1", 31, False), ("M3,3 Z,1", 31, True), ("M3,99 Z,1", 30, True), ("M3,bad Y,bad Z,1", 31, False)],
    ids=["nothing odd", "a repeat", "a conflict", "bad rows"],
)
def test_a_first_load_with_a_surprise_at_its_end(any_home, tmp_path, monkeypatch, deletes, late, members, taken_back):
    def loaded(home):
        home.one_table(COUNTED, path=DATED, deletes=deletes, max_rejects=5)
        loads = home.load("in/2026-03-02.csv", f"code,qty {MEMBERS} {late}")
        loads += home.load("in/2026-03-01.csv", f"code,qty {MEMBERS} Y,5")
        return home.versions("sk, code, qty, _is_deleted"), [load.counts for load in loads]

    whole = loaded(ScratchHome(tmp_path / "whole"))
    with in_pieces(), counting(monkeypatch, "empty_again") as emptied:
        assert loaded(any_home) == whole
    assert (whole[1][0].inserted, bool(emptied)) == (members, taken_back)


def test_keys_that_were_taken_back_are_not_in_the_book(any_home):
    any_home.one_table(dimension(qty={"type": "int"}), max_rejects=2)
    with in_pieces():
        any_home.load("in/1.csv", f"code,qty {MEMBERS} M0,99")
    with any_home.loader() as loader:
        book = pl.concat(Blobs(loader.ledger.warehouse, "dw.part", 0).get("keys"))
    assert book.rows() == any_home.rows("sk, code") == [(n, f"M{n}") for n in range(1, 30)]


@pytest.mark.parametrize("load", ["append", "replace"])
def test_a_bad_row_at_the_end_takes_back_what_was_written(any_home, monkeypatch, load):
    any_home.one_table([{"table": "dw.part", "column": "qty", "type": "int"}], load=load)
    any_home.load("in/1.csv", "code,qty A,7")
    with in_pieces(), counting(monkeypatch, "insert") as inserts:
        assert "in/2.csv:32" in any_home.held("in/2.csv", f"code,qty {MEMBERS} Z,bad")
    assert inserts and any_home.rows("qty") == [(7,)]
    with in_pieces(), counting(monkeypatch, "insert") as inserts:
        assert any_home.held() and not inserts


def test_keys_that_repeat_from_the_start_are_written_once(home, monkeypatch):
    home.one_table(COUNTED)
    with in_pieces(), counting(monkeypatch, "empty_again") as emptied:
        home.load("in/1.csv", f"code,qty A,1 A,1 {MEMBERS}")
    assert not emptied and home.rows("count(*)") == [(31,)]


@pytest.mark.parametrize("reading", [nullcontext, in_pieces])
def test_a_copy_is_held_as_one_although_a_constraint_would_refuse_it(any_home, reading):
    any_home.one_table([{"table": "dw.part", "column": "code", "type": "text"}], load="append")
    any_home.execute("create schema dw; create table dw.part (code text primary key)")
    any_home.load("in/1.csv", f"code,qty {MEMBERS}")
    any_home.deliver("in/2.csv", f"code,qty {MEMBERS}")
    with reading():
        assert any_home.plan().tables[0].hold.guard == "copy"
        assert "the same rows" in any_home.held()


def test_a_plan_keeps_nothing_of_a_held_delivery(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "{table}/*.csv"}],
        tables=[
            {"table": "dw.part", "source": "feed"},
            {"table": "dw.a", "source": "feed", "load": "replace", "max_deletes": 1},
            {"table": "dw.b", "source": "feed", "load": "append"},
        ],
        columns=[
            *dimension(),
            {"table": "dw.a", "column": "part", **reference("dw.part", "code")},
            {"table": "dw.b", "column": "part", **reference("dw.part", "code", on_missing="reject")},
        ],
    )
    home.deliver("part/1.csv", "code A")
    home.load("a/1.csv", "code A A A A")
    home.deliver("a/2.csv", "code NEW")
    home.deliver("b/1.csv", "code NEW")
    assert [table.table for table in home.plan().tables if table.hold] == ["dw.a", "dw.b"]


def test_facts_keep_their_order_around_a_parent_that_must_be_inferred(any_home):
    any_home.seeds(
        datasets=[{"dataset": "feed", "path": "{table}/*.csv"}],
        tables=[{"table": "dw.part", "source": "feed"}, {"table": "dw.sale", "source": "feed", "load": "append"}],
        columns=[
            *dimension(),
            {"table": "dw.sale", "column": "sk", "type": "bigint", "key": "surrogate"},
            {"table": "dw.sale", "column": "id", "type": "int"},
            {"table": "dw.sale", "column": "part", **reference("dw.part", "code")},
        ],
    )
    any_home.deliver("part/1.csv", "code A")
    with in_pieces():
        any_home.load("sale/1.csv", "id,code " + " ".join(f"{n},{'B' if n == 20 else 'A'}" for n in range(1, 41)))
    assert any_home.rows("sk, id, part", "dw.sale") == [(n, n, 2 if n == 20 else 1) for n in range(1, 41)]
