"""A checkpoint vacuums a large file when that is worth it, and not after every load."""

from uuid import uuid4

import duckdb
import pytest

from metaflow_dagster.warehouse.duck import checkpoints
from tests.homes import dimension


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(checkpoints, "_SMALL_FILE_BYTES", 0)


def ask(home, query):
    with duckdb.connect(home.path / "warehouse.duckdb", read_only=True) as connection:
        return connection.execute(query).fetchall()[0][0]


def test_small_loads_are_gathered_now_and_then(home, monkeypatch):
    monkeypatch.setattr(checkpoints, "_LOADS_BETWEEN_VACUUMS", 4)
    home.one_table(dimension(), load="append")
    groups = []
    for number in range(4):
        home.load(f"in/{number}.csv", f"code M{number}")
        groups.append(ask(home, "select count(distinct row_group_id) from pragma_storage_info('_mfd.blobs')"))
    assert groups == [1, 2, 3, 1]


@pytest.mark.parametrize(("changed", "vacuumed"), [(125_000, False), (250_000, True)])
def test_replaced_rows_go_once_they_are_many(home, changed, vacuumed):
    home.one_table(dimension(town={}))
    for number, members in enumerate([range(600_000), range(0, 2 * changed, 2), range(10_000)]):
        home.load(f"in/{number}.csv", "code,town " + " ".join(f"M{n},T{number}" for n in members))
    stored = ask(home, "select estimated_size from duckdb_tables() where table_name = 'part'")
    assert (stored < 600_000 + changed) == vacuumed


def test_expired_undo_data_frees_its_space_with_no_vacuum(home):
    home.one_table(dimension(note={"scd": "2"}))
    for number in range(16):
        home.load(f"in/{number:02}.csv", "code,note " + " ".join(f"M{n},{uuid4().hex}" for n in range(2000)))
    stored = ask(home, "select estimated_size from duckdb_tables() where table_name = 'undo_data'")
    assert stored == ask(home, "select count(*) from _mfd.undo_data") > 10
