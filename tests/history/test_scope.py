"""A path parameter scopes deletes exactly where the mapping would find it for a business key."""

import pytest

from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.files import scoping_parameters
from tests.conform.deliveries import column, dataset

COMPOSED, COMBINING = "r\u00e9gion", "re\u0301gion"


@pytest.mark.parametrize(
    ("parameter", "cells", "scopes"),
    [
        (COMPOSED, {"source": COMBINING}, True),
        ("region", {"source": COMBINING}, False),
        (COMPOSED, {"expression": f"upper({COMBINING})"}, True),
        ("sales_area", {"expression": 'upper("Sales Area")'}, True),
        ("area", {"expression": """"Sales Area" || 'area' """}, False),
    ],
)
def test_names_are_compared_as_the_mapping_compares_them(parameter, cells, scopes):
    key = column("k", key="business", **cells)
    table = TableSpec("dw.part", dataset(path=f"in/{{{parameter}}}.csv"), columns=(key,))
    assert scoping_parameters(table) == ([parameter] if scopes else [])
