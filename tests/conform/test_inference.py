import duckdb
import pytest

from tests.conform.deliveries import bound, column, dataset, text, typed


def inferred(values, stored=None, size=1_000_000, **options):
    delivery = text("x", *values.split("|"), size=size)
    mapping = bound(delivery, column("*"), stored={"x": stored} if stored else {}, **options)
    assert mapping.conform(delivery.frame).bad.is_empty()
    return str(mapping.columns[0].type)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("values", "stored", "expected"),
    [
        ("1||-5", None, "int"),
        ("1|3000000000", None, "bigint"),
        ("1|2.5", None, "decimal(11,1)"),
        ("9" * 25, None, "decimal(25,0)"),
        ("9" * 39, None, "text"),
        ("1|007", None, "text"),
        ("+44", None, "text"),
        ("1E5", None, "text"),
        ("-0", None, "text"),
        ("1,234", None, "text"),
        ("1|NaN", None, "text"),
        ("0.30000000000000004|1e-07", None, "double"),
        ("9007199254740993|1e-07", None, "text"),
        ("true|false", None, "boolean"),
        ("Y|N", None, "text"),
        ("true|1", None, "text"),
        ("2026-03-01", None, "date"),
        ("2026-03-01|2026-02-30", None, "text"),
        ("31/12/2026", None, "text"),
        ("2026-03-01|2026-03-01 10:00:00", None, "timestamp"),
        ("2026-03-01 10:00:00+02:00", None, "text"),
        ("10:00:00", None, "time"),
        ("5|2.5", "int", "decimal(11,1)"),
        ("2.5", "bigint", "decimal(20,1)"),
        ("1", "decimal(5,2)", "decimal(5,2)"),
        ("1.234", "decimal(12,2)", "decimal(13,3)"),
        ("5.0", "int", "int"),
        ("007", "int", "text"),
        ("1", "text", "text"),
        ("0.1", "double", "double"),
        ("007", "double", "text"),
        ("TRUE", "boolean", "boolean"),
        ("1", "boolean", "text"),
        ("31/12/2026", "date", "date"),
        ("2026-03-01 10:00:00", "date", "timestamp"),
        ("5", "date", "text"),
        ("abcd", "varchar(3)", "text"),
        ("|", "date", "date"),
    ],
)
def test_the_narrowest_type_that_loses_nothing(values, stored, expected, size):
    assert inferred(values, stored, size) == expected


@pytest.mark.parametrize(("values", "expected"), [("7", "int"), ("2.5", "decimal(11,1)"), ("red", "text")])
def test_a_column_that_began_empty_follows_its_first_values(values, expected):
    assert inferred(values, stored=inferred("|")) == expected


def test_the_datasets_marks_and_zone_count():
    assert inferred("1.428,50|3", dataset=dataset(decimal=",")) == "decimal(12,2)"
    assert inferred("1.5", dataset=dataset(decimal=",")) == "text"
    assert inferred("2026-03-29 02:30:00", dataset=dataset(timezone="Europe/Berlin")) == "text"


def test_a_delimited_target_keeps_the_text():
    assert inferred("5|2.5", target=dataset(path="out/x.csv")) == "text"
    assert inferred("5", target=dataset(path="out/x.parquet")) == "int"


def test_a_ragged_row_is_no_evidence():
    assert str(bound(text("a;b", "1;2", "x;y;z"), column("*")).columns[0].type) == "int"


def test_the_delivery_is_read_only_where_a_type_depends_on_it():
    for delivery, spec in [(text("a", "1"), column("a")), (typed(a=["1"]), column("*"))]:
        assert (str(bound(delivery, spec).columns[0].type), delivery.passes) == ("text", 0)


@pytest.mark.parametrize("value", ["-5", "12.50", "0.5", "true", "0001-01-01", "2026-03-01 10:00:00.25", "10:00:00"])
def test_widening_to_text_gives_back_what_was_written(value):
    kind = inferred(value)
    assert kind != "text"
    assert duckdb.connect().execute(f"select cast(cast(? as {kind}) as text)", [value]).fetchall() == [(value,)]
