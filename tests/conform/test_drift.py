import pytest

from metaflow_dagster.conform.drift import find_drift
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import BIGINT, INT


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("a,b,c", "a,b,c", []),
        ("a,b,c", "new,a,b,c", ["column 'new' was added"]),
        ("a,b,c", "b,c", ["column 'a' is missing"]),
        ("a,b,c,d", "d,a,b,c", ["column 'd' was moved from position 4 to 1"]),
        ("id,colour", "id,size,color", ["column 'size' was added", "column 'color' was renamed from 'colour'"]),
        ("id,town,zip", "id,city,zip", ["column 'city' was renamed from 'town'"]),
        ("id,town,zip", "id,zip,qty", ["column 'town' is missing", "column 'qty' was added"]),
        ("Unit Price", "unit_price", ["column 'unit_price' was renamed from 'Unit Price'"]),
        ("x,x,", "x,x,,", ["column '#4' was added"]),
    ],
)
def test_drift(before, after, expected):
    old, new = ([SourceColumn(name) for name in names.split(",")] for names in (before, after))
    assert list(map(str, find_drift(old, new))) == expected


def test_a_retyped_column():
    [drift] = find_drift([SourceColumn("n", INT)], [SourceColumn("n", BIGINT)])
    assert (drift.kind, drift.column, drift.detail) == ("retyped", "n", "from int to bigint")


def test_an_empty_file_and_the_paths_columns_are_no_drift():
    assert find_drift([SourceColumn("a")], []) == ()
    assert find_drift([SourceColumn("a")], [SourceColumn("a"), SourceColumn("shop", origin="parameter")]) == ()
