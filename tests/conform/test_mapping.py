import json
from datetime import date, datetime

import polars as pl
import pytest

from metaflow_dagster.conform.mapping import source_position
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD
from tests.conform.deliveries import Delivery, bound, column, dataset, load, text, typed

CODE = column("code", "text", key="business")
PARAMETER, PATH_DATE = {"origin": "parameter"}, {"origin": "date"}


def held(delivery, *columns, **options):
    with pytest.raises(Held) as raised:
        bound(delivery, *columns, **options)
    return str(raised.value)


def bad(delivery, *columns, **options):
    return bound(delivery, *columns, **options).conform(delivery.frame).bad.drop("reason").rows()


@pytest.mark.parametrize(
    ("source", "expected"),
    [("unit_price", "a"), ("rate%", "c"), ("#2", "b"), ("/Pri/", "a"), ("cost|#9|/%/|#1", "c"), ("Shop", "d")],
)
def test_a_source_is_found(source, expected):
    delivery = text("Unit Price;rate#;rate%;shop", "a;b;c;d", shop=PARAMETER)
    assert load(delivery, column("x", source=source)) == ([(expected,)], [])


def test_a_position_counts_only_the_data():
    assert "'#2'" in held(text("a;shop", "1;2", shop=PARAMETER), column("x", source="#2"))


@pytest.mark.parametrize("source", ["rate", "/rate/"])
def test_two_matches_hold_naming_both(source):
    assert "'rate#' (#1) and 'rate%' (#2)" in held(text("rate#;rate%", "1;2"), column("x", source=source))


def test_a_column_that_another_row_names_is_no_look_alike():
    assert "no column 'rate%'" in held(text("rate#", "1"), column("rate#"), column("rate%"))


def test_names_in_any_script_stay_apart():
    assert load(text("कम;काम;%;#", "1;2;3;4"), column("a", source="काम"), column("b", source="%"))[0] == [("2", "3")]


def test_all_missing_columns_are_named_with_their_likeliest_new_names():
    message = held(text("code;color;zip_code;x", "1;2;3;4"), CODE, column("colour"), column("zip"))
    assert "'colour'" in message and "Is it now 'color'?" in message and "Is it now 'zip_code'?" in message


def test_the_datas_date_comes_before_the_paths():
    delivery = text("Date;date", "mine;path", date=PATH_DATE)
    assert load(delivery, column("date"))[0] == [("mine",)]
    assert source_position(delivery, "date") == 0


def test_an_optional_column_may_be_absent():
    columns = CODE, column("qty", "int", optional=True), column("e", expression="upper(gone)", optional=True)
    assert bound(text("code", "P1"), *columns).absent == {"qty", "e"}
    assert load(text("code", "P1"), *columns) == ([("P1", None, None)], [])


@pytest.mark.parametrize(
    ("spec", "kind", "holds"),
    [
        (column("qty"), "consolidate", True),
        (column("qty", optional=True), "consolidate", False),
        (column("qty", optional=True), "merge", True),
        (column("qty", optional=True, key="business"), "replace", True),
        (column("qty", source="qty|code", optional=True), "consolidate", True),
        (column("*"), "consolidate", False),
        (column("*"), "merge", True),
        (column("code"), "merge", False),
    ],
)
def test_a_column_that_one_file_lacks(spec, kind, holds):
    delivery = text("code;qty", "P1;1", qty={"missing_in": "in/b.csv"})
    if holds:
        assert held(delivery, spec, load=kind).startswith("in/b.csv: there is no column 'qty'")
    else:
        assert len(load(delivery, spec, load=kind)[0]) == 1


def test_a_rule_passes_on_its_traits_and_takes_parameters_but_not_the_date():
    delivery = text("code;a_pin;b;shop;date", "P;1;2;north;x", shop=PARAMETER, date=PATH_DATE)
    mapping = bound(delivery, CODE, column("*", "text", "/pin/", sensitive=True), column("*", scd=2))
    assert [(c.name, str(c.type), c.scd, c.sensitive, c.optional) for c in mapping.columns[1:]] == [
        ("a_pin", "text", 1, True, True),
        ("b", "int", 2, False, True),
        ("shop", "text", 2, False, True),
    ]
    assert mapping.sensitive_sources == {"a_pin"}


def test_on_drift():
    delivery = text("code;new;kind;shop", "P;1;a;north", shop=PARAMETER)
    assert bound(delivery, CODE, where="kind = 'a'").unmapped == ("new",)
    assert [c.name for c in bound(delivery, CODE, where="kind = 'a'", on_drift="add").columns] == ["code", "new"]
    with pytest.raises(Held, match="'new', 'kind'") as raised:
        bound(delivery, CODE, on_drift="fail")
    assert raised.value.guard == "drift"
    assert bound(delivery, CODE, on_drift="fail", accepted=["drift"]).unmapped == ("new", "kind")


def test_a_rule_takes_what_only_conditions_use():
    delivery = text("a;b;c;d", "x;y;2026-03-01;1")
    mapping = bound(delivery, column("e", expression="a"), column("*"), where="b <> ''", changed_at="c", watermark="d")
    assert [c.name for c in mapping.columns] == ["e", "b", "c", "d"]


@pytest.mark.parametrize(
    ("header", "says"),
    [("code;x;X", "'x' (#2)"), ("code;x;", "no name"), ("code;x;_ROW_hash", "audit"), ("code;x;SK", "declared")],
)
def test_a_brought_column_never_replaces_another(header, says):
    assert says in held(text(header, "1;2;3"), column("sk", "bigint", key="surrogate"), CODE, column("*"))


def test_an_empty_nameless_column_is_nothing():
    assert load(text("code;;", "P;;"), column("*"))[0] == [("P",)]
    assert bound(text("code;;", "P;;1"), CODE).unmapped == ("#3",)


def test_brought_columns_are_spelt_as_stored_and_stay_when_absent():
    stored = {"sk": "bigint", "code": "text", "Unit Price": "text", "QTY": "bigint", "rate#": "date"}
    delivery, columns = text("code;unit_price;qty;rate%", "P;1;2;3"), (column("sk", "bigint", key="surrogate"), CODE)
    mapping = bound(delivery, *columns, column("*", scd=2), stored=stored)
    assert [(c.name, str(c.type), c.scd) for c in mapping.columns[1:]] == [
        ("Unit Price", "text", 2),
        ("QTY", "bigint", 2),
        ("rate%", "int", 2),
        ("rate#", "date", 2),
    ]
    assert mapping.absent == {"rate#"}
    assert [c.name for c in bound(delivery, *columns, stored=stored).columns] == ["code"]


def test_a_column_with_no_type_widens_from_its_former_name():
    mapping = bound(typed(n=[1]), column("n", renamed_from="Old"), column("*"), stored={"old": "decimal(5,2)"})
    assert [(c.name, str(c.type)) for c in mapping.columns] == [("n", "decimal(21,2)")]


def test_an_empty_file_has_no_rows_and_keeps_the_stored_types():
    delivery = Delivery((), pl.DataFrame(schema={RECORD: pl.Int64}))
    options = {"where": "a = 'b'", "deletes_where": "op = 'D'", "changed_at": "at", "stored": {"n": "int"}}
    rows = bound(delivery, CODE, column("n"), **options).conform(delivery.frame).rows
    assert rows.is_empty()
    assert rows.dtypes == [pl.Int64, pl.String, pl.Int32, pl.Datetime("us"), pl.Boolean]


def test_a_reference_gives_its_parents_key_parts():
    parts = {"seg": [column("co", "int"), column("day", "date", formats=("%d.%m.%Y",))]}
    delivery, reference = text("a;b", "007;01.03.2026"), column("seg", "bigint", "a + b", references="dw.seg")
    rows = bound(delivery, reference, key_parts=parts).conform(delivery.frame).rows
    assert rows.to_dicts() == [{RECORD: 0, "0.seg": 7, "1.seg": date(2026, 3, 1)}]


def test_an_optional_reference_comes_whole_or_not_at_all():
    parts = {"seg": [column("co", "int"), column("no", "int")]}
    reference = column("seg", "bigint", "a + b", references="dw.seg", optional=True)
    assert bound(text("z", "1"), reference, key_parts=parts).absent == {"seg"}
    assert "no column 'b'" in held(text("a", "1"), reference, key_parts=parts)


def test_a_column_knows_its_sources():
    delivery = text("code;div;shop", "P;n;s", div=PARAMETER, shop=PARAMETER)
    assert bound(delivery, CODE, column("part", source="div", key="business")).sources_of("Part") == ["div"]


def test_bad_rows_give_their_keys_where_they_can():
    key = column("a", "int", key="business"), column("b", "int", key="business")
    delivery = text("a;b;n", "1;;1", "2;2;x", ";;1", "x;4;x", "5;5", "6", "7;7;7;7")
    assert bad(delivery, *key, column("n", "int")) == [
        (1, "n", 2, 2, True),
        (2, "a", None, None, False),
        (3, "a", None, 4, False),
        (4, None, 5, 5, True),
        (5, None, 6, None, False),
        (6, None, 7, 7, True),
    ]


def test_where_excuses_bad_values_but_not_ragged_rows():
    delivery = text("code;n;kind", "P1;x;gone", "P2;1;gone;more", "P3;1;here", "P4;x;")
    assert bad(delivery, CODE, column("n", "int"), where="kind <> 'gone'") == [(1, None, "P2", True)]


def test_a_database_applies_its_own_where():
    mapping = bound(typed(a=[1], b=[2]), column("a"), dataset=dataset("database"), where="[B] > dbo.f(hidden)")
    assert (mapping.conform(typed(a=[1], b=[2]).frame).rows.height, mapping.unmapped) == (1, ())


def test_a_delete_needs_only_its_key_and_time():
    delivery = text("code;n;op;at", "P1;x;D;1.3.2026", "P2;x;U;1.3.2026", ";1;D;1.3.2026", "P4;1;D;", "P5;5;;2.3.2026")
    columns = CODE, column("n", "int"), column("at", "date", formats=("%d.%m.%Y",))
    rows, reasons = load(delivery, *columns, deletes_where="op = 'D'", changed_at="at")
    assert {row[0]: (row[1], *row[3:]) for row in rows} == {
        "P1": (None, datetime(2026, 3, 1), True),
        "P5": (5, datetime(2026, 3, 2), False),
    }
    assert [reason[:12] for reason in reasons] == ["'n' is 'x', ", "The business", "'at' is empt"]


@pytest.mark.parametrize(
    "columns",
    [
        [column("born", "date", sensitive=True)],
        [column("copy", "date", "born"), column("born", sensitive=True)],
        [column("year", expression="cast(born as int)", sensitive=True)],
        [column("*", "date", sensitive=True)],
    ],
)
def test_a_sensitive_value_is_masked(columns):
    _, [reason] = load(text("born", "03/04/1990"), *columns)
    assert "***" in reason and "1990" not in reason and "March" not in reason


def test_raw_keeps_every_value_under_any_name():
    delivery = text('*;^a$;"q";;x;x', "1;2;3;4;5;", "short")
    records = bound(delivery, column("a", source="#1")).raw(delivery.frame)["raw"]
    assert list(map(json.loads, records)) == [
        {"*": "1", "^a$": "2", '"q"': "3", "#4": "4", "x #5": "5", "x #6": None},
        {"_unparsed": "short"},
    ]


def test_names_that_polars_or_a_format_would_read_stay_text():
    rows, [reason] = load(text("*;^.*$;{};_record", "1;2;3;4", "1;2;x;4"), column("*", "int"))
    assert rows == [(1, 2, 3, 4)] and reason.startswith("'{}' is 'x'")
