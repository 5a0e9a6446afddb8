"""The filter that drops unchanged records before they are parsed, and the optional `_row_hash`."""

import json
import os
import random
import sqlite3
import tempfile
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from metaflow_dagster.conform.sql_rewrite import is_stable
from metaflow_dagster.datasets.formats.base import ORIGIN
from metaflow_dagster.datasets.formats.csv.block import parse
from metaflow_dagster.datasets.formats.csv.skipping import SkippingParser
from metaflow_dagster.delimited.layout import LayoutOptions, find_layout
from metaflow_dagster.frames.names import FINGERPRINT, PROBLEM
from metaflow_dagster.loading import unchanged_rows
from metaflow_dagster.loading.fingerprints import Stage
from metaflow_dagster.merge.unchanged import StoredFingerprints, fingerprints_of_rows, fingerprints_of_texts
from metaflow_dagster.tables.journal import journal_name
from tests.homes import DATED, ScratchHome, counting_unchanged, dimension, in_pieces, reference

GOOD = ["A,Ayr,1", "B,Rye,2", 'C,"Ely, Cambs",3', 'D,"two\nlines",4', "E, Wem ,5", "F,,", 'G,"x\nA,Ayr,1\ny",7']
ODD = ["A,Ayr,9", "A, Ayr,1", "b,Rye,2", "B,Rye,many", 'H,5" nail,8', "I,short", "J,a,1,long", "", ",,", "#A,Ayr,1"]
ODD += ['K,"open,1', "code,town,qty", "Total,,22", "A,Ayr,-1", "L,NULL,1", 'L,"NULL",1', "M,a\\,b,1"]
OPTIONS = [{}, {}, {"skip_footer": "1"}, {"comment": "#"}, {"null_values": "NULL"}, {"escape": "\\"}]


@pytest.fixture(autouse=True)
def early(monkeypatch):
    """Even a small delivery is filtered as it is read."""
    monkeypatch.setattr(unchanged_rows, "FEW_ROWS", 0)


@pytest.fixture
def filtered():
    with counting_unchanged(Counter()) as counts:
        yield counts


@contextmanager
def plain_path():
    start = unchanged_rows.UnchangedRows.__init__
    with patch.object(unchanged_rows.UnchangedRows, "__init__", lambda *given: start(*given[:-1], trusted=False)):
        yield


def outcome(folder, columns, table, dataset, files):
    """All that a user can see of loading these files one by one. One that is held is then deleted."""
    home, seen = ScratchHome(folder), []
    home.one_table(columns, DATED, dataset, **table)
    with home.loader() as loader:
        for day, text in files:
            home.put(name := f"in/2026-03-0{day}.csv", text)
            loader.connections.forget(loader.catalog.table("dw.part"))
            result = loader.load("dw.part")
            assert not result.failure
            seen += [[load.counts for load in result.loads], result.hold and result.hold.reason]
            (folder / name).unlink()
        warehouse = loader.ledger.warehouse
        for name in filter(warehouse.describe, ("dw.part", "_mfd.rejects", journal_name("dw.part"))):
            rows = pl.concat(warehouse.query(f"select * from {name}"))
            rows = rows.drop("_inserted", "_last_updated", "_fingerprint", strict=False)
            in_order = [day for day, _ in files] == sorted({day for day, _ in files})
            seen += [sorted(map(repr, rows.rows()))] if in_order or "journal" not in name else []
    return repr(seen).replace(str(folder), "")


@st.composite
def deliveries(draw):
    files, header = [], "code,town,qty" + draw(st.sampled_from(["", "", ",spare"]))
    for number, day in enumerate(draw(st.sampled_from([(1, 2, 3), (1, 2, 3), (1, 3, 2), (1, 2, 2)]))):
        lines = draw(st.permutations(GOOD))[: draw(st.integers(5, 7))]
        for line in draw(st.lists(st.sampled_from(ODD + GOOD), max_size=3 if number else 1)):
            lines.insert(draw(st.integers(0, len(lines))), line)
        lines = [f"{line},{number}" if "spare" in header and line else line for line in lines]
        end = draw(st.sampled_from(["\n", "\n", "\r\n", "\r"]))
        files.append((day, end.join([header, *lines]) + end))
    return files


def test_no_result_depends_on_the_filter(filtered):
    @seed(int(os.environ.get("MFD_SEED", 1)))
    @settings(
        max_examples=int(os.environ.get("MFD_HISTORIES", 25)),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        files=deliveries(),
        scd=st.sampled_from("0122"),
        normalize=st.sampled_from(["", "upper"]),
        check=st.sampled_from(["", "qty > 0", "qty > 0 or random() > 1"]),
        deletes=st.sampled_from(["missing", ""]),
        max_rejects=st.sampled_from(["100%", "100%", "1"]),
        dataset=st.sampled_from(OPTIONS),
        pieces=st.booleans(),
        few_rows=st.sampled_from([0, 0, 100]),
    )
    def compare(files, scd, normalize, check, deletes, max_rejects, dataset, pieces, few_rows):
        columns = dimension(town={"scd": scd}, qty={"type": "int", "check": check})
        columns[1]["normalize"] = normalize
        task = columns, {"deletes": deletes, "max_rejects": max_rejects}, dataset, files
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(patch.object(unchanged_rows, "FEW_ROWS", few_rows))
            if pieces:
                stack.enter_context(in_pieces())
            with plain_path():
                expected = outcome(folder / "plain", *task)
            assert outcome(folder / "filtered", *task) == expected

    compare()
    assert set(filtered) == set(Stage)


class Knowing:
    """A filter that knows the fingerprints in a list."""

    def __init__(self, known):
        self.known, self.skipped = known, []

    def fingerprints(self, records):
        return fingerprints_of_texts(records, salt=1)

    def find(self, fingerprints):
        return pl.Series([self.known.index(f) if f in self.known else None for f in fingerprints], dtype=pl.UInt32)

    def note_skipped(self, found):
        self.skipped += found.to_list()


def test_skipping_leaves_out_only_whole_records_that_were_read_before():
    layout, pick, skipped = find_layout("code,town,qty\nA,b,1\n", "", LayoutOptions(",", '"')), random.Random(1), 0
    lines = [*GOOD, *GOOD, *ODD, 'D,"two\r\nlines",4', 'lines",4', 'N,"a ""b""",1', 'O, "pad" ,1', '"']

    def read(parse, blocks):
        rows, rest, line = [], b"", 0
        for more in [*blocks, b""]:
            if rest + more:
                block = parse(rest + more, layout, not more)
                rows += [{PROBLEM: None} | row | {ORIGIN: row[ORIGIN] + line} for row in block.frame.to_dicts()]
                rest, line = block.rest, line + block.lines
        return [row for row in rows if row["s0"] or row[PROBLEM]]

    def values(row):
        return row["s0"], row["s1"], row["s2"], row[PROBLEM]

    def blocks():
        end = pick.choice(["\n", "\n", "\r\n"])
        text = "".join(line + end for line in pick.choices(pick.choice([GOOD, lines]), k=9)).encode().splitlines(True)
        cut = pick.randrange(1, len(text))
        return [b"".join(text[:cut]), b"".join(text[cut:])]

    stored = {}
    for _ in range(int(os.environ.get("MFD_HISTORIES", 60))):
        text, known = blocks(), Knowing(list(stored))
        expected, rows = read(parse, text), read(SkippingParser(known, spared=1).parse, text)
        kept = {row[ORIGIN]: values(row) for row in rows}
        assert kept == {row[ORIGIN]: values(row) for row in expected if row[ORIGIN] in kept}
        left_out = [values(row) for row in expected if row[ORIGIN] not in kept]
        assert left_out == [stored[known.known[place]] for place in known.skipped]
        stored |= {row[FINGERPRINT]: values(row) for row in rows if not row[PROBLEM]}
        skipped += len(left_out)
    assert skipped > 100


@pytest.mark.parametrize("extension", ["csv", "parquet", "jsonl", "xlsx"])
def test_every_format_is_filtered(any_home, filtered, extension):
    any_home.one_table(dimension(qty={"type": "int", "scd": 2}), f"in/*.{extension}", deletes="missing")
    (any_home.path / "in").mkdir()
    for number, (codes, quantities) in enumerate([("ABCDE", [1, 2, 3, 4, 5]), ("FDCBA", [6, 4, 3, 9, 1])]):
        rows = pl.DataFrame({"code": list(codes), "qty": quantities, "exported": number})
        writer = {"jsonl": "ndjson", "xlsx": "excel"}.get(extension, extension)
        getattr(rows, f"write_{writer}")(any_home.path / f"in/{number}.{extension}")
        (load,) = any_home.load()
    counts = load.counts
    assert (counts.read, counts.inserted, counts.updated, counts.deleted, counts.ignored) == (5, 1, 1, 1, 3)
    assert filtered == {Stage.FIELDS: 3}


def test_a_database_is_filtered(home, filtered):
    home.settings(f"[connections.erp]\nurl = {json.dumps(f'sqlite:///{home.path}/erp.db')}")
    home.one_table(dimension(qty={"type": "int"}), "part", {"connection": "erp"})
    first = "create table part (code text, qty int); insert into part values ('A', 1), ('B', 2)"
    for script in (first, "update part set qty = 3 where code = 'B'"):
        with closing(sqlite3.connect(home.path / "erp.db")) as database:
            database.executescript(script)
        home.load()
    assert (home.rows("code, qty"), filtered) == ([("A", 1), ("B", 3)], {Stage.FIELDS: 1})


def test_the_same_line_under_another_header_or_other_seeds_is_read_again(home):
    home.one_table(dimension(a={}, b={}))
    home.load("in/1.csv", "code,a,b A,x,y B,x,y")
    home.load("in/2.csv", "code,b,a A,x,y B,x,y")
    assert home.rows("distinct a, b") == [("y", "x")]
    home.one_table(dimension(a={"normalize": "upper"}, b={}))
    home.load("in/3.csv", "code,b,a A,x,y B,x,y")
    assert home.rows("distinct a, b") == [("Y", "x")]


def test_a_new_rule_is_applied_to_unchanged_records(home):
    home.one_table(dimension(qty={"type": "int"}))
    home.load("in/1.csv", "code,qty A,-1 B,1")
    home.one_table(dimension(qty={"type": "int", "check": "qty > 0"}))
    assert "in/2.csv:2" in home.held("in/2.csv", "code,qty A,-1 B,1")


def test_an_expression_that_changes_by_itself_is_evaluated_again(home):
    home.one_table(dimension(seen={"expression": "code || uuid()"}))
    home.load("in/1.csv", "code A B")
    assert home.load("in/2.csv", "code A B")[0].counts.updated == 2


@pytest.mark.parametrize(
    ("sql", "stable"),
    [("upper(a) || b", True), ("cast(a as int) > 0", True), ("current_date", False), ("a < now()", False)],
)
def test_which_expressions_are_stable(sql, stable):
    assert is_stable(sql) == stable


def test_an_unknown_parent_is_looked_up_again(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "{table}/*.csv"}],
        tables=[{"table": "dw.shop", "source": "feed"}, {"table": "dw.part", "source": "feed"}],
        columns=dimension("dw.shop") + dimension(shop=reference("dw.shop", "shop", on_missing="unknown")),
    )
    home.deliver("shop/1.csv", "code S")
    home.load("part/1.csv", "code,shop A,T B,S")
    home.deliver("shop/2.csv", "code T")
    home.load("part/2.csv", "code,shop A,T B,S")
    assert home.rows("code, shop") == [("A", 2), ("B", 1)]


def test_a_fingerprint_tells_nothing_of_what_an_expression_hides(home):
    home.one_table(dimension(last_four={"expression": "right(card, 4)"}))
    home.load("in/1.csv", "code,card A,4000000000001234")
    before = home.rows("_fingerprint")
    home.load("in/2.csv", "code,card A,4999999999991234")
    assert home.rows("_fingerprint") == before != [(None,)]


def test_an_erased_member_has_no_fingerprint(any_home):
    any_home.one_table(dimension(name={"sensitive": "true", "scd": 2}))
    any_home.load("in/1.csv", "code,name A,Ada B,Bo")
    any_home.load("in/2.csv", "code,name A,Adah B,Bo")
    any_home.erase("dw.part", "A")
    any_home.load("in/3.csv", "code,name A,Adah B,Bo")
    assert any_home.rows("code, name", where="_fingerprint is not null or name is not null") == [("B", "Bo")]


@pytest.mark.parametrize("scd", [1, 2])
def test_undo_puts_fingerprints_back_except_an_erased_member_s(any_home, scd):
    any_home.one_table(dimension(name={"sensitive": "true", "scd": scd}))
    any_home.load("in/1.csv", "code,name A,Ada B,Bo")
    before = any_home.rows("code, _fingerprint", where="code = 'B' and _fingerprint is not null")
    any_home.load("in/2.csv", "code,name A,Adah B,Bob")
    any_home.erase("dw.part", "A")
    any_home.undo("dw.part")
    assert any_home.rows("code, _fingerprint") == [("A", None), *before]


@pytest.mark.parametrize("scd", [1, 2])
def test_a_change_that_was_undone_can_come_again(any_home, scd):
    any_home.one_table(dimension(town={"scd": scd}), deletes="missing")
    any_home.load("in/1.csv", "code,town A,Ayr B,Ely")
    any_home.load("in/2.csv", "code,town A,Rye B,Ely")
    any_home.undo("dw.part")
    any_home.load("in/3.csv", "code,town A,Rye B,Ely")
    assert any_home.rows("town", "dw.part_current") == [("Ely",), ("Rye",)]


def test_reload_restores_a_row_that_was_edited_by_hand(home):
    home.one_table(dimension(town={}))
    home.load("in/1.csv", "code,town A,Ayr B,Ely")
    home.execute("update dw.part set town = 'edited'")
    home.reload("dw.part")
    assert home.rows("town") == [("Ayr",), ("Ely",)]


def test_a_member_that_the_first_source_named_and_took_back_is_named_again(home):
    home.seeds(
        datasets=[{"dataset": name, "path": name + "/{date}.csv"} for name in ("erp", "crm")],
        tables=[{"table": "dw.part", "source": "erp|crm", "deletes": "missing", "max_deletes": "100%"}],
        columns=dimension(town={}, segment={"from": "crm"}),
    )
    home.load("crm/2026-03-01.csv", "code,segment A,x")
    home.load("erp/2026-03-02.csv", "code,town A,")
    home.undo("dw.part")
    home.load("erp/2026-03-03.csv", "code,town A,")
    home.load("erp/2026-03-04.csv", "code,town B,Ely")
    assert home.rows("code", where="_is_deleted") == [("A",)]


def has_hash(home):
    return "_row_hash" in home.query("select * from dw.part").columns


def test_row_hash_comes_on_request_and_stays_until_it_is_refused(any_home):
    home = any_home
    home.one_table(dimension(town={"scd": 2}))
    home.load("in/1.csv", "code,town A,Ayr B,Ely")
    assert not has_hash(home)
    home.settings("audit_columns.row_hash = true")
    assert home.load("in/2.csv", "code,town A,Ayr B,Ely")[-1].counts.ignored == 2
    home.settings()
    home.load("in/3.csv", "code,town A,Rye B,Ely")
    assert home.rows("count(distinct _row_hash), count(*)") == [(3, 3)]
    home.rebuild("dw.part")
    assert has_hash(home)
    home.settings("audit_columns.row_hash = false")
    home.load()
    assert not has_hash(home)
    assert home.rows("town", "dw.part_current") == [("Ely",), ("Rye",)]


def fingerprints(numbers):
    return fingerprints_of_texts(pl.Series(numbers, dtype=pl.Int64).cast(pl.String), salt=1)


def test_stored_fingerprints_find_nearly_all_that_are_there_and_none_that_is_not():
    stored = StoredFingerprints(pl.concat([fingerprints(range(50_000)), fingerprints([None])]))
    assert not stored.find(fingerprints([None, *range(50_000, 100_000)])).count()
    found = stored.find(fingerprints(range(50_000)))
    assert found.count() > 49_900 and (found == pl.Series(range(50_000))).all()


def test_a_fingerprint_that_two_rows_share_is_not_found():
    assert StoredFingerprints(fingerprints([1] * 100 + [2])).find(fingerprints([1, 2])).to_list() == [None, 100]


def test_fingerprints_of_rows_keep_fields_apart():
    rows = pl.DataFrame({"a": ["ab", "a", "", None, "ab"], "b": ["", "b", "ab", "ab", None]})
    assert fingerprints_of_rows(rows, salt=1).n_unique() == rows.height
