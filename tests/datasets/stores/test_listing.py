from hypothesis import given, settings
from hypothesis import strategies as st
from natsort import natsorted

from metaflow_dagster.datasets.stores.listing import natural_key


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.text("0129\u0663-./_ aBeéf", max_size=6)))
def test_names_are_ordered_as_natsort_orders_them(names):
    assert sorted(names, key=natural_key) == natsorted(names)
