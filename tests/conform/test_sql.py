from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import INT
from tests.conform.deliveries import bound, column, dataset, load, text, typed

HEADER, ROW = "First Name;qty;price;day;a.b;s0", "Ann;5;1.50;01/03/2026;x;"


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("upper(first_name) || '-' || \"First Name\"", "ANN-Ann"),
        ("case when firstname like 'A%' then 'it''s' else 'no' end", "it's"),
        ("concat(coalesce(s0, 'none'), a.b, s0)", "nonex"),
        ("cast(qty as int) * price::decimal(9,2)", Decimal("7.50")),
        ("cast(cast(price as double) * 0.2 as decimal(9,2))", Decimal("0.30")),
        ("cast(round(cast(price as double)) as int)", 2),
        ("cast(strftime(strptime(day, '%d/%m/%Y'), '%Y%m%d') as int)", 20260301),
        ("extract(month from strptime(day, '%d/%m/%Y'))", 3),
        ("cast(timestamp '2026-03-01 10:00:00' as date) + 1", date(2026, 3, 2)),
        ("try_cast(first_name as int)", None),
        ("price > 1 and price <> 2 and qty in (4, 5) and qty between 1 and 10", True),
        ("array_to_string(list_transform([qty], lambda v: v || '!'), '')", "5!"),
        ("current_date > date '2020-01-01' -- a remark", True),
        ("interval 1 day", "1 day"),
        ("null", None),
        ("qty = price or [qty] = [price] or date '2026-03-01' = current_date or qty is distinct from s0", True),
        ("nullif(price, 2) || coalesce(NULLIF(qty, 5), '-')", "1.50-"),
        ("greatest(price::decimal(9,2), '1.750', 'é'.length())", Decimal("1.75")),
        ("coalesce(s0::decimal(9,2), 1.239)", Decimal("1.239")),
        ("'é' || price::decimal(38,10)::decimal(9,1)", "é1.5"),
        ("coalesce(s0::date, '2026-03-01 00:00:00')", date(2026, 3, 1)),
        ("date '2026-03-01' + interval (qty) day", datetime(2026, 3, 6)),
    ],
)
def test_an_expression(sql, expected):
    assert load(text(HEADER, ROW), column("e", expression=sql)) == ([(expected,)], [])


@pytest.mark.parametrize(
    ("sql", "good", "bad"),
    [
        ("cast(x as int)", "1.0", "1.7"),
        ("cast(x as int)", "1", "many"),
        ("try_cast(x as integer)", "many", "1.7"),
        ("cast(x as bigint)", "1234567890123456", "1234567890123456.7"),
        ("cast(trim(x) as decimal(9,2))", "0.30000000000000004", "1.239"),
        ("cast(x as decimal)", "1.234", "1.2345"),
        ("cast(x as real)", "0.1", "16777217"),
        ("cast(x as date)", "0026-03-01", "26-03-01"),
        ("cast(x as timestamp)", "2026-03-01 10:00:00", "2026-03-01 10:00:00+02:00"),
        ("cast(x as timestamp)", "2026-03-01 10:00:00.1234560", "2026-03-01 10:00:00.1234567"),
        ("strptime(x, '%d/%m/%Y')", "1/3/2026", "1/3/26"),
        ("strptime(x, '%d/%m/%Y')", "1/3/0001", "31/2/2026"),
        ("trim(x) = 5", "5.0", "5.4"),
        ("length(x) + 2 not in (1, trim(x))", "3.0", "5.4"),
        ("x::decimal(9,2)" + "::int::decimal(9,2)" * 5, "1.00", "1.25"),
        ("case 5 when trim(x) then 1 end", "5.0", "5.4"),
        ("nullif(date '2026-03-01', x)", "2026-03-01 00:00", "2026-03-01 00:30"),
        ("x = timestamp '2026-03-01 10:00:00'", "2026-03-01 10:00:00", "2026-03-01 10:00:00+02"),
        ("date '2026-03-01' + interval (x) day", "1.0", "1.5"),
        ("x::time", "00:24:00", "24:00:00"),
        ("x::time_ns", "23:59:59.999999", "24:00:00"),
        ("make_time(x::int, 0, 0)", "23", "24"),
        ("x::hugeint", "9" * 38, "1" + "0" * 38),
        ("10 // cast(x as int)", "5", "0"),
        ("cast(x as int) * 2000000000", "1", "2"),
    ],
)
def test_a_value_that_fails_or_would_be_rounded_is_a_bad_row(sql, good, bad):
    delivery = text("x", good, bad, "")
    conformed = bound(delivery, column("e", expression=sql)).conform(delivery.frame)
    assert conformed.rows["_record"].to_list() == [0, 2]
    assert conformed.bad["column"].to_list() == ["e"]
    assert f"'x' is '{bad}'" in conformed.bad["reason"][0]


@pytest.mark.parametrize(
    ("sql", "value", "written"),
    [
        ("x::date", "infinity", "infinity"),
        ("x::timestamp_s", "-infinity", "-infinity"),
        ("x::date", "12026-03-01", "+12026-03-01"),
        ("x::date", "0001-03-01 (BC)", "0000-03-01"),
        ("x::timestamp", "0044-03-15 (BC) 10:00:00", "-0043-03-15 10:00:00"),
    ],
)
def test_a_date_outside_the_calendar_is_a_bad_row_or_exact_text(sql, value, written):
    assert load(text("x", value), column("e", "text", expression=sql)) == ([(written,)], [])
    rows, [reason] = load(text("x", value), column("e", expression=sql))
    assert rows == [] and f"'{written}'" in reason


@pytest.mark.parametrize(("kind", "value"), [("time", "24:00:00"), ("date", "infinity"), ("interval", "1 month")])
def test_a_list_keeps_what_polars_cannot_hold(kind, value):
    assert load(text("x", value), column("e", expression=f"[x::{kind}]")) == ([(f'["{value}"]',)], [])


def test_a_cast_reads_the_datasets_decimal_mark():
    delivery, cast = text("x", "1.234", "1,5", "1.5"), column("e", expression="cast(x as double)")
    rows, reasons = load(delivery, cast, dataset=dataset(decimal=","))
    assert rows == [(1234.0,), (1.5,)] and len(reasons) == 1


def test_a_result_is_converted_exactly_and_in_the_datasets_zone():
    rows, [reason] = load(text("x", "4", "5"), column("e", "int", expression="cast(x as int) / 2"))
    assert rows == [(2,)] and "'2.5'" in reason
    moments = [column(kind, expression=f"cast(x as {kind})") for kind in ("timestamp", "timestamptz")]
    rows, _ = load(text("x", "2026-03-01 09:00:00"), *moments, dataset=dataset(timezone="Asia/Tokyo"))
    assert rows == [(datetime(2026, 3, 1), datetime(2026, 3, 1))]


def test_typed_columns_keep_their_types():
    delivery = typed(n=[Decimal("1.5"), Decimal("9.5")], at=[datetime(2026, 3, 1, tzinfo=UTC)] * 2)
    assert load(delivery, column("e", expression='n + year("at")'), where="n < 2")[0] == [(Decimal("2027.5"),)]


def test_a_value_that_fails_where_is_a_bad_row_and_a_dropped_row_is_never_computed():
    delivery = text("n;m", "1;x", "x;1", "9;2")
    rows, [reason] = load(delivery, column("e", expression="cast(m as int)"), where="n > 5")
    assert rows == [(2,)] and reason.startswith("The `where` condition fails where 'n' is 'x'")


@pytest.mark.parametrize(
    ("sql", "says"),
    [
        ("upper(qty", "does not parse"),
        ("1), (2", "not one expression"),
        ("max(qty)", "aggregate"),
        ("row_number() over ()", "window"),
        ("(select 1)", "subquery"),
        ("qty * price", "so cast"),
        ("uper(qty)", "uper"),
        ("upper(prize)", "Is it now 'price'"),
    ],
)
def test_sql_that_cannot_be_right_holds(sql, says):
    with pytest.raises(Held, match=says):
        bound(text(HEADER, ROW), column("e", expression=sql))


@pytest.mark.parametrize(
    ("sql", "says"),
    [
        ("coalesce(d, '1.239')", r"'1.239' as decimal\(38,2\)"),
        ("case when n > 1 then d else '1.239' end", "'1.239'"),
        ("if(n > 1, n, '1.5')", "'1.5' as bigint"),
        ("greatest(d, '1.249')", "'1.249'"),
        ("nullif(d, '1.239')", "'1.239'"),
        ("d >= '1.241'", "'1.241'"),
        ("list_contains([d], '1.239')", "'1.239'"),
        ("list_transform([d], lambda v: least(v, '1.239'))[1]", "'1.239'"),
        ("substr(x, '1.5')", "'1.5'"),
        ("coalesce(n::real, '16777217')", "'16777217'"),
        ("coalesce(day, '26-03-01')", "'26-03-01' as date"),
        ("day < '2026-03-01 10:00'", "10:00' as date"),
        ("coalesce(day::timestamp, '2026-03-01 10:00:00+02')", "as timestamp"),
        ("coalesce(d, n::decimal(38,0))", r"round decimal\(38,2\) to decimal\(38,0\)"),
        ("coalesce(x::decimal(38,9), d)", r"round decimal\(38,9\)"),
        ("(string_split(x, ',')::int[])[1]", "inside a list"),
        ("coalesce([n], '[1.5]')[1]", "inside a list"),
        ("cast_to_type(x, n)", "cast_to_type"),
    ],
)
def test_a_cast_that_the_sql_only_implies_may_not_round(sql, says):
    delivery = typed(d=[Decimal("1.24")], n=[1], x=["1.5"], day=[date(2026, 3, 1)])
    with pytest.raises(Held, match=says):
        bound(delivery, column("e", expression=sql))
    with pytest.raises(Held, match=says):
        bound(delivery, column("n"), where=f"({sql}) is null")


def test_a_condition_must_be_true_or_false():
    with pytest.raises(Held, match="not true or false"):
        bound(text(HEADER, ROW), column("qty"), where="qty")


def test_rows_keep_their_order_in_large_chunks_and_parallel_tables():
    numbers = list(range(300_000))
    delivery = typed(n=numbers)

    def shifted(by):
        return bound(delivery, column("e", expression=f"n + {by}")).conform(delivery.frame).rows[".e"] - by

    with ThreadPoolExecutor(3) as pool:
        assert all(values.to_list() == numbers for values in pool.map(shifted, range(3)))


def test_a_failure_far_into_a_chunk_is_found():
    delivery = typed(n=["x" if n == 1_199_000 else str(n) for n in range(1_200_000)])
    conformed = bound(delivery, column("e", expression="cast(n as int)")).conform(delivery.frame)
    assert conformed.bad["_record"].to_list() == [1_199_000]
    assert (conformed.rows[".e"] == conformed.rows["_record"]).sum() == 1_199_999


def test_a_typed_column_that_comes_as_text():
    delivery = typed(n=["1", "many"])
    delivery.columns = (SourceColumn("n", INT),)
    rows, [reason] = load(delivery, column("e", expression="n + 1"))
    assert rows == [(2,)] and "'many'" in reason


def test_a_failure_that_cannot_be_located_holds():
    with pytest.raises(Held, match="expression of 'e' fails"):
        load(text("x", "1"), column("e", "text", expression="case when x = '1' then error('no') else x end"))


@pytest.mark.parametrize(
    ("sql", "mark", "value", "expected"),
    [
        ("cast(coalesce(x, '0') as decimal(12,3))", ",", "1.250", "1250"),
        ("cast(coalesce(x, '0.5') as decimal(12,3))", ",", "", "0.5"),
        ("cast(trim(x, '*') as double)", ",", "*1.100,25", "1100.25"),
        ("cast(trim(x) as decimal(12,3))", ",", "3.50", None),
        ("cast(split_part(x, ' ', 1) as int)", ",", "12.000 kg", "12000"),
        ("cast(case when x <> '-' then x end as decimal(9,2))", ".", "($1,234.50)", "-1234.5"),
        ("cast(x as decimal(9,2))", ",", "12,50- €", "-12.5"),
        ("cast(replace(replace(x, '.', ''), ',', '.') as decimal(12,3))", ",", "1.001,250", "1001.25"),
        ("cast(replace(x, ',', '.') as decimal(12,3))", ",", "1,250", "1.25"),
        ("cast(replace(x, ',', '.') as decimal(12,3))", ",", "1.250", "1250"),
        ("cast(length(x) / 4 as decimal(12,3))", ",", "1.250", "1.25"),
        ("cast(trim(x) = 1000 and not trim(x) = 1 and length(x) > 4 as int)", ",", "1.000", "1"),
    ],
)
def test_a_cast_follows_the_decimal_mark_however_the_column_is_wrapped(sql, mark, value, expected):
    rows, reasons = load(text("x;y", f"{value};"), column("e", expression=sql), dataset=dataset(decimal=mark))
    assert (rows, len(reasons)) == (([], 1) if expected is None else ([(Decimal(expected),)], 0))
