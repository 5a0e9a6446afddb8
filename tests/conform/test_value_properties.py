"""Conversion against Python's own decimal and datetime, and the vectorized attempts against the scalar rules."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from random import Random
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from metaflow_dagster.conform.conversion import Conversion, ConversionError
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.scalar import convert_value
from metaflow_dagster.conform.vectorized import TEXT_FIELD, text_attempts
from metaflow_dagster.metadata.column_types import DOUBLE, TIMESTAMP, ColumnType, parse_type

seeded = settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
some = lambda values: st.lists(values, min_size=1, max_size=12)  # noqa: E731
FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y %I:%M %p", "%Y%m%d", "%d %B %Y", "%d-%b-%y", "%Y-%m-%d %H:%M:%S.%f%z")


def converted(values, conversion, dtype=pl.String):
    return convert(pl.Series(values, dtype=dtype), conversion).values.to_list()


@seeded
@given(
    some(st.tuples(st.integers(-(10**14), 10**14), st.integers(-8, 8))),
    st.integers(1, 30),
    st.integers(0, 8),
    st.sampled_from([("f", None), ("e", None), (",f", "."), (",f", ","), ("f", ",")]),
)
def test_a_decimal_loads_if_and_only_if_it_fits(parts, whole, scale, spelling):
    numbers, (layout, mark) = [Decimal(f"{digits}e{power}") for digits, power in parts], spelling
    texts = [format(n, layout).translate(str.maketrans(".,", ",.") if mark == "," else {}) for n in numbers]
    expected = [n if (Fraction(n) * 10**scale).denominator == 1 and abs(n) < 10**whole else None for n in numbers]
    target = ColumnType("decimal", precision=whole + scale, scale=scale)
    assert converted(texts, Conversion(target, decimal=mark)) == expected
    assert converted(numbers, Conversion(target, decimal=mark), pl.Decimal(38, 8)) == expected


@seeded
@given(some(st.tuples(st.integers(0, 10**8), st.integers(0, 10**8))))
def test_sums_of_cents_in_doubles_load_as_cents(pairs):
    sums = [one / 100 + other / 100 for one, other in pairs]
    expected = [Decimal(one + other) / 100 for one, other in pairs]
    assert converted(sums, Conversion(parse_type("decimal(12,2)")), pl.Float64) == expected


@seeded
@given(some(st.floats(allow_nan=False)), st.sampled_from(["{!r}", "{:.17g}", "{:.20e}"]))
def test_every_double_reads_back(doubles, layout):
    assert converted([layout.format(double) for double in doubles], Conversion(DOUBLE)) == doubles


@seeded
@given(some(st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1))), st.integers(-1439, 1439), st.sampled_from("T "))
def test_an_offset_gives_the_instant(moments, minutes, separator):
    zoned = [moment.replace(tzinfo=timezone(timedelta(minutes=minutes))) for moment in moments]
    expected = [moment.astimezone(UTC).replace(tzinfo=None) for moment in zoned]
    assert converted([moment.isoformat(separator) for moment in zoned], Conversion(TIMESTAMP)) == expected


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe"])
@pytest.mark.parametrize("year", [1968, 2026, 2150])
def test_a_local_time_loads_if_and_only_if_it_is_one_instant(zone, year):
    instants = {}
    for step in range(-200, 366 * 48 + 200):
        instant = datetime(year, 1, 1, tzinfo=UTC) + timedelta(minutes=30 * step)
        local = instant.astimezone(ZoneInfo(zone)).replace(tzinfo=None)
        instants[local] = None if local in instants else instant.replace(tzinfo=None)
    clock = [datetime(year, 1, 1, 1) + timedelta(days=day, minutes=30 * n) for day in range(365) for n in range(4)]
    assert converted(list(map(str, clock)), Conversion(TIMESTAMP, timezone=zone)) == list(map(instants.get, clock))


def assert_attempts_agree(texts, conversion):
    frame = pl.DataFrame({TEXT_FIELD: texts})
    for attempt in text_attempts(conversion):
        for value, attempted in zip(texts, frame.select(attempt).to_series().to_list(), strict=True):
            if attempted is not None and attempted == attempted:
                try:
                    assert convert_value(value, conversion) == attempted, value
                except ConversionError as unfit:
                    pytest.fail(f"{value!r} gave {attempted!r}, but {unfit.why}")


def damaged(texts, random, letters):
    """Each text, and many that are a keystroke or two away from it."""
    for text in texts:
        yield text
        for _ in range(40):
            worse = text
            for _ in range(random.randint(1, 2)):
                at = random.randint(0, len(worse))
                worse = worse[:at] + random.choice(["", *letters]) + worse[at + random.randint(0, 1) :]
            yield worse


@seeded
@given(
    some(st.floats(-1e18, 1e18).map(repr) | st.integers().map("{:,}".format) | st.decimals(-99, 99, places=2).map(str)),
    st.sampled_from(["int", "bigint", "decimal(9,2)", "decimal(38,10)", "decimal(2,2)", "double"]),
    st.sampled_from([None, ".", ","]),
    st.booleans(),
    st.integers().map(Random),
)
def test_vectorized_numbers_agree_with_the_rules(texts, kind, mark, canonical, random):
    texts = list(damaged([*texts, "0.30000000000000004", "1.234,50", "5"], random, "0019.,-+e "))
    assert_attempts_agree(texts, Conversion(parse_type(kind), decimal=mark, canonical=canonical))


def test_the_point_of_a_typed_cell_never_groups_thousands():
    assert_attempts_agree(["1.001", "(1.001)"], Conversion(parse_type("int"), decimal=",", canonical=True))


@seeded
@given(
    some(st.datetimes()),
    st.sampled_from(["date", "timestamp", "time"]),
    st.lists(st.sampled_from(FORMATS), max_size=3),
    st.sampled_from(["UTC", "Europe/Berlin"]),
    st.booleans(),
    st.integers().map(Random),
)
def test_vectorized_times_agree_with_the_rules(moments, kind, formats, zone, canonical, random):
    layouts = [*formats, "%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%f%z", "%H:%M:%S.%f", "%Y-%m-%d %H:%M"]
    texts = [moment.replace(tzinfo=UTC).strftime(layout) for moment in moments[:3] for layout in layouts]
    conversion = Conversion(parse_type(kind), tuple(formats), timezone=zone, canonical=canonical)
    assert_attempts_agree(list(damaged(texts, random, "012369-+:/. TZ")), conversion)
