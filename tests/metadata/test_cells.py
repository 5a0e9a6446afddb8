import pytest

from metaflow_dagster.metadata.cells import duration, duration_text


@pytest.mark.parametrize(("typed", "shown"), [("26h", "26h"), ("48h", "2d"), ("1.5h", "90m"), ("0.5s", "0.5s")])
def test_a_length_of_time_is_shown_as_the_seeds_write_it(typed, shown):
    assert duration_text(duration(typed)) == shown
