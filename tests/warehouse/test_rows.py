"""Reading and writing rows, on every back end."""

import sys
from datetime import date, datetime, time
from decimal import Decimal
from itertools import product
from random import Random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.metadata import column_types as types
from metaflow_dagster.metadata.column_types import BIGINT, BINARY, INT, TEXT, ColumnType
from metaflow_dagster.warehouse.base import Condition
from metaflow_dagster.warehouse.schema_changes import (
    AddColumn,
    Comment,
    CreateIndex,
    CreateTable,
    CreateView,
    SetPrimaryKey,
)

PART = {"id": INT, "code": TEXT, "size": INT}
EXTREMES = {
    TEXT: ["", " a\t'\"\\N\r\n,\\. ", "é😀" * 20, "\\."],
    INT: [-(2**31), 2**31 - 1, 0, 1],
    BIGINT: [-(2**63), 2**63 - 1, 0, 1],
    ColumnType("decimal", precision=38, scale=9): [
        Decimal("9" * 29 + "." + "9" * 9),
        Decimal("-0.000000001"),
        Decimal(0),
        Decimal(10000),
    ],
    types.DOUBLE: [float("nan"), float("-inf"), 5e-324, 0.1 + 0.2],
    types.BOOLEAN: [True, False, True, False],
    types.DATE: [date.min, date.max, date(1969, 12, 31), date(2026, 3, 1)],
    types.TIME: [time.min, time.max, time(1, 2, 3), time(1, 2, 3, 400)],
    types.TIMESTAMP: [datetime.min, datetime.max, datetime(1969, 12, 31, 1, 2, 3, 400), datetime(2026, 3, 29, 2, 30)],
    BINARY: [b"", bytes(range(256)), b"\0", b"\\x00"],
    types.UUID: [f"{digit * 8}-0000-4000-8000-00000000000a" for digit in "09af"],
}
ODD_NAMES = ["*", "^x$", 'a"b', "it's", "100%", "%(x)s", "%s", ":x", "a.b", "$1", "?", "Größe", "c1", "t", "f", "rowid"]


def part(*rows):
    return pl.DataFrame(list(rows), schema={name: dtype_of(kind) for name, kind in PART.items()}, orient="row")


@pytest.fixture
def extremes(site):
    finite = {types.DOUBLE: [sys.float_info.max, -sys.float_info.max, sys.float_info.min, 0.1 + 0.2]}
    return EXTREMES | finite if site.is_sql_server else EXTREMES


def ids(frame):
    return sorted(frame["id"])


@pytest.fixture
def parts(warehouse):
    warehouse.alter(CreateTable("dw.part", PART))
    warehouse.insert("dw.part", part((1, "a", 1), (2, "a", None), (3, None, 1), (4, "", 2), (5, None, None)))
    return warehouse


@pytest.mark.parametrize("repeats", [1, 500])
def test_extreme_values_of_every_type_come_back_and_match_as_keys(warehouse, extremes, repeats):
    columns = {kind.kind: kind for kind in EXTREMES}
    rows = pl.DataFrame([pl.Series(k.kind, [*values, None] * repeats, dtype_of(k)) for k, values in extremes.items()])
    rows = rows.with_columns(id=pl.int_range(pl.len()))
    every = {**columns, "id": BIGINT}
    warehouse.alter(CreateTable("dw.every", every))
    warehouse.insert("dw.every", rows)
    assert [column.type for column in warehouse.describe("dw.every")] == list(every.values())
    assert_frame_equal(warehouse.read("dw.every", every).sort("id"), rows, check_exact=True)
    assert warehouse.update("dw.every", rows, ["id"]) == rows.height
    assert_frame_equal(pl.concat(warehouse.stream("dw.every", every, order_by=["id"])), rows, check_exact=True)
    for name in columns:
        assert warehouse.read("dw.every", {"id": BIGINT}, keys=rows.select(name)).height == rows.height, name
        value = rows[name][1]
        assert warehouse.count("dw.every", [Condition(name, "=", value)]) == rows[name].to_list().count(value), name


def test_empty_frames_keep_their_types(warehouse):
    columns = {kind.kind: kind for kind in EXTREMES}
    empty = pl.DataFrame(schema={name: dtype_of(kind) for name, kind in columns.items()})
    warehouse.alter(CreateTable("dw.every", columns))
    warehouse.insert("dw.every", empty)
    assert_frame_equal(warehouse.read("dw.every", columns), empty)
    assert_frame_equal(warehouse.read("dw.every", columns, keys=empty), empty)
    [chunk] = warehouse.stream("dw.every", columns)
    assert_frame_equal(chunk, empty)
    assert warehouse.update("dw.every", empty, ["int"]) == 0
    assert warehouse.maximum("dw.every", "int") is None


def test_conditions(parts):
    for condition, expected in [
        (Condition("code", "=", "a"), [1, 2]),
        (Condition("code", "=", None), [3, 5]),
        (Condition("code", "!=", None), [1, 2, 4]),
        (Condition("code", "!=", "a"), [3, 4, 5]),
        (Condition("size", "<", 2), [1, 3]),
        (Condition("size", "<", 2**40), [1, 3, 4]),
        (Condition("size", ">=", 2), [4]),
        (Condition("code", "in", ["a", "z"]), [1, 2]),
        (Condition("code", "in", ["", None]), [3, 4, 5]),
        (Condition("code", "in", [None]), [3, 5]),
        (Condition("code", "in", []), []),
        (Condition("id", "in", range(4, 70_000)), [4, 5]),
    ]:
        assert ids(parts.read("dw.part", PART, [condition])) == expected, condition
        assert ids(pl.concat(parts.stream("dw.part", PART, [condition]))) == expected, condition
        assert parts.count("dw.part", [condition]) == len(expected)
        assert parts.maximum("dw.part", "id", [condition]) == max(expected, default=None)


def test_null_keys_match_null_and_repeated_keys_repeat_no_row(parts):
    keys = part((0, "a", None), (0, "a", None), (0, None, None), (0, "", 2), (0, "", None)).drop("id")
    assert ids(parts.read("dw.part", PART, keys=keys)) == [2, 4, 5]
    assert ids(parts.read("dw.part", PART, [Condition("id", ">", 2)], keys)) == [4, 5]
    assert parts.delete("dw.part", keys=keys.clear()) == 0
    assert parts.delete("dw.part", [Condition("id", "<", 5)], keys) == 2
    assert ids(parts.read("dw.part", PART)) == [1, 3, 5]
    assert parts.delete("dw.part") == 3


def test_update_writes_to_every_matching_row(parts):
    assert parts.update("dw.part", pl.DataFrame({"code": ["a", None, "z"], "size": [7, 8, 9]}), ["code"]) == 4
    assert parts.read("dw.part", PART).sort("id")["size"].to_list() == [7, 7, 8, 2, 8]


def test_update_may_swap_the_values_that_it_matches_on(parts):
    moves = pl.DataFrame({"size": [1, 2, None], "new": [2, None, 1]})
    assert parts.update("dw.part", moves, ["size"], {"new": "size"}) == 5
    assert parts.read("dw.part", PART).sort("id")["size"].to_list() == [2, 1, 2, None, 1]


def test_update_with_nothing_to_set_only_counts(parts):
    assert parts.update("dw.part", pl.DataFrame({"code": ["a"]}), ["code"]) == 2


def test_reading_casts_and_keys_may_be_of_the_wider_type(parts):
    wider = {"id": TEXT, "size": ColumnType("decimal", precision=12, scale=2)}
    assert parts.read("dw.part", wider, keys=pl.DataFrame({"id": ["1", "02", "x"]})).rows() == [("1", Decimal("1.00"))]


def test_columns_without_a_type_and_columns_left_out_are_null(parts):
    parts.insert("dw.part", pl.DataFrame({"id": [6], "size": [None]}))
    assert parts.update("dw.part", pl.DataFrame({"id": [1], "size": [None]}), ["id"]) == 1
    assert ids(parts.read("dw.part", PART, keys=pl.DataFrame({"size": [None]}))) == [1, 2, 5, 6]


@pytest.mark.parametrize("padding", [0, 3000])
def test_text_keys_differ_by_case_accent_width_and_trailing_space(warehouse, padding):
    alike = [
        "a",
        "A",
        "a ",
        "a  ",
        "\N{FULLWIDTH LATIN SMALL LETTER A}",
        "á",
        "a\u200b",
        "",
        " ",
        "ss",
        "ß",
        "😀",
        "😁",
    ]
    rows = pl.DataFrame({"code": alike}).with_columns(id=pl.int_range(pl.len(), dtype=pl.Int32), size=0)
    warehouse.alter(CreateTable("dw.part", PART))
    warehouse.insert("dw.part", rows)
    warehouse.alter(SetPrimaryKey("dw.part", ("code",)))
    warehouse.alter(CreateIndex("dw.part", ("code",)))
    keys = pl.DataFrame({"code": [*alike[::2], *map(str, range(padding))]})
    assert ids(warehouse.read("dw.part", PART, keys=keys)) == list(range(0, len(alike), 2))
    assert ids(warehouse.read("dw.part", PART, [Condition("code", "in", ["a ", ""])])) == [2, 7]
    assert warehouse.count("dw.part", [Condition("code", "!=", "a")]) == len(alike) - 1
    assert warehouse.update("dw.part", keys.with_columns(size=1), ["code"]) == 7
    assert warehouse.delete("dw.part", keys=keys) == 7
    assert warehouse.read("dw.part", PART).sort("id").rows() == [(n, alike[n], 0) for n in range(1, len(alike), 2)]


def test_a_long_stream_comes_in_order_in_several_chunks(warehouse):
    warehouse.alter(CreateTable("dw.long", {"id": BIGINT}))
    warehouse.insert("dw.long", pl.select(id=pl.int_range(700_000, 0, -1)))
    chunks = list(warehouse.stream("dw.long", {"id": BIGINT}, order_by=["id"]))
    assert len(chunks) > 1
    assert_frame_equal(pl.concat(chunks), pl.select(id=pl.int_range(1, 700_001)))
    abandoned = warehouse.stream("dw.long", {"id": BIGINT})
    next(abandoned)
    abandoned.close()
    assert warehouse.count("dw.long") == 700_000


def test_a_large_blob(warehouse):
    blob = bytes(range(256)) * 80_000
    warehouse.alter(CreateTable("_mfd.blobs", {"data": BINARY}))
    warehouse.insert("_mfd.blobs", pl.DataFrame({"data": [blob]}))
    assert warehouse.read("_mfd.blobs", {"data": BINARY}).item() == blob


@pytest.mark.parametrize("table", ['o"d%d:x.a.b\'; drop %s :y "', "warehouse.part", "temp.select", "memory.T"])
def test_names_stay_text(warehouse, table):
    columns = dict.fromkeys(ODD_NAMES, TEXT)
    rows = pl.DataFrame([pl.Series(name, [name, None]) for name in ODD_NAMES])
    warehouse.alter(CreateTable(table, columns))
    warehouse.insert(table, rows)
    warehouse.alter(AddColumn(table, "%:flag", types.BOOLEAN, True))
    warehouse.alter(CreateView(f"{table}_current", table, {"%:flag": True}))
    warehouse.alter(CreateIndex(table, ("*", ":x", "100%")))
    warehouse.alter(Comment(table, "100%", "it's 5% :x \\"))
    assert warehouse.tables() == [table]
    assert [column.name for column in warehouse.describe(table)] == [*ODD_NAMES, "%:flag"]
    assert warehouse.update(table, rows, ["*", "%(x)s"]) == 2
    found = warehouse.read(table, columns, [Condition("^x$", "=", "^x$")], rows)
    assert (found.columns, found.rows()) == (ODD_NAMES, [tuple(ODD_NAMES)])
    assert next(iter(list(warehouse.stream(table, columns, order_by=[":x"])))).rows() == rows.rows()
    assert warehouse.maximum(table, "%s") == "%s"
    assert warehouse.delete(table, keys=rows) == 2


def test_a_nul_in_a_name_is_refused(warehouse):
    with pytest.raises(Held, match=r"a\\x00b"):
        warehouse.alter(CreateTable("dw.part", {"a\0b": TEXT}))


def test_a_missing_table_is_named(warehouse):
    assert warehouse.describe("dw.none") is None
    with pytest.raises(Unavailable, match=r"dw\.none"):
        warehouse.count("dw.none")


def test_many_rows_are_updated_and_found_before_and_after_they_are_committed(warehouse):
    size = 150_000
    warehouse.alter(CreateTable("dw.part", PART))
    rows = pl.select(id=pl.int_range(2 * size, dtype=pl.Int32), code=pl.lit("old"), size=7)
    warehouse.insert("dw.part", rows.head(size))
    with warehouse.transaction():
        warehouse.insert("dw.part", rows.tail(size))
        moves = rows.gather_every(2).select("id", new=pl.col("id") + 2, code=pl.col("id").cast(pl.String))
        assert warehouse.update("dw.part", moves, ["id"], {"new": "id", "code": "code"}) == size
        found = warehouse.read("dw.part", PART, keys=moves.select(id="new"))
        assert_frame_equal(found.sort("id"), moves.select(id="new", code="code", size=7))
    assert (warehouse.count("dw.part"), warehouse.count("dw.part", [Condition("code", "=", "old")])) == (2 * size, size)


def test_keys_with_every_pattern_of_nulls(warehouse):
    columns = dict.fromkeys("abcde", INT)
    rows = pl.DataFrame(list(product([None, 0, 1], repeat=5)), dict.fromkeys(columns, pl.Int32), orient="row")
    warehouse.alter(CreateTable("dw.t", columns))
    warehouse.insert("dw.t", rows)
    keys = rows.gather_every(2)
    assert_frame_equal(warehouse.read("dw.t", columns, keys=keys), keys, check_row_order=False)


@pytest.mark.parametrize("offset", [1, 3, 13])
def test_slices_of_frames_in_several_pieces_are_written_whole(warehouse, extremes, offset):
    columns = {kind.kind: kind for kind in EXTREMES}
    piece = pl.DataFrame([pl.Series(k.kind, [*values, None] * 60, dtype_of(k)) for k, values in extremes.items()])
    for rows in [piece.slice(offset, 250), pl.concat([piece, piece], rechunk=False).slice(offset, 400)]:
        with warehouse.transaction(commit=False):
            warehouse.alter(CreateTable("dw.every", columns))
            warehouse.insert("dw.every", rows)
            assert_frame_equal(warehouse.read("dw.every", columns), rows, check_exact=True)


def test_decimals_of_every_precision_and_scale(warehouse):
    shapes = [(p, s) for p in (1, 3, 4, 5, 18, 19, 37, 38) for s in {0, 1, p // 2, p - 1, p}]
    columns = {f"d{p}_{s}": ColumnType("decimal", precision=p, scale=s) for p, s in shapes}
    chance = Random(1)

    def values(kind):
        limit = 10**kind.precision - 1
        digits = [limit, -limit, 0, *(chance.randint(-limit, limit) // 10 ** (n % kind.precision) for n in range(300))]
        return [Decimal(f"{number}e-{kind.scale}") for number in digits]

    rows = pl.DataFrame([pl.Series(name, values(kind), dtype_of(kind)) for name, kind in columns.items()])
    warehouse.alter(CreateTable("dw.t", columns))
    warehouse.insert("dw.t", rows)
    assert_frame_equal(warehouse.read("dw.t", columns), rows, check_exact=True)


def test_text_sorts_by_code_point_and_a_lone_column_keeps_its_nulls(warehouse):
    ordered = ["", "\r", "B", "a", "é", "\ufeffx", None, None]
    warehouse.alter(CreateTable("dw.t", {"a": TEXT}))
    warehouse.insert("dw.t", pl.DataFrame({"a": ordered[::-1]}))
    assert pl.concat(warehouse.stream("dw.t", {"a": TEXT}, order_by=["a"]))["a"].to_list() == ordered
    assert warehouse.read("dw.t", {"a": TEXT}, [Condition("a", ">", "é")]).item() == "\ufeffx"
