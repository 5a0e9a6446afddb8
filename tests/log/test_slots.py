"""The replication slot: when it moves, what happens without it, and that none is left behind."""

import uuid
from unittest.mock import patch

import psycopg
import pytest

from metaflow_dagster.cli import main
from metaflow_dagster.errors import Refused, Unavailable
from tests.log.shop import TRACKED, current, history


def statements(text):
    """The SQL that a message names."""
    return [piece for piece in text.split("`")[1::2] if piece.endswith(";")]


@pytest.fixture
def both(home, shop):
    shop.run("create table site (id int primary key, town text)", "insert into site values (1, 'Ayr')")
    shop.followed_by(home, "part", "site")
    home.load()
    return home


def test_the_slot_moves_only_past_what_all_its_tables_have(both, shop):
    before = shop.lsn
    shop.run("update site set town = 'Rye'", "update part set town = 'Rye'", "update site set town = 'Hull'")
    after = shop.lsn
    for _ in range(2):
        assert both.run("dw.part").ok
    assert max(shop.slots.values()) <= before
    both.load()
    assert [town for _, town, _ in history(both, table="dw.site")] == ["Ayr", "Rye", "Hull"]
    both.load()
    (moved,) = shop.slots.values()
    assert moved >= after


def test_plan_makes_no_slot_and_takes_no_change(any_home, shop):
    shop.followed_by(any_home, "part")
    assert any_home.plan().tables[0].loads[0].counts.inserted == 2
    assert shop.slots == {}
    any_home.load()
    shop.run("update part set town = 'Rye' where id = 1")
    slots = shop.slots
    assert [any_home.plan().tables[0].loads[0].counts.updated for _ in range(2)] == [1, 1]
    assert shop.slots == slots
    assert any_home.load()[0].counts.updated == 1


def test_undone_changes_come_again_or_the_undo_is_refused(followed, shop):
    shop.run("update part set town = 'Rye'", "update part set town = 'Hull'", "delete from part where id = 2")
    followed.load()
    loaded = followed.rows("id, town, _valid_from, _valid_to")
    followed.undo("dw.part")
    assert history(followed) == [(1, "Ayr", False), (2, "Ely", False)]
    followed.load()
    assert followed.rows("id, town, _valid_from, _valid_to") == loaded
    followed.load()
    followed.undo("dw.part")
    with pytest.raises(Refused, match="no longer has the changes"):
        followed.undo("dw.part")


@pytest.mark.parametrize("remedy", ["accept", "reload", "skip"])
def test_a_lost_slot_holds_each_table_until_it_is_copied_again(both, shop, remedy):
    shop.run(
        "update part set town = 'Rye' where id = 1", "delete from part where id = 2", "update site set town = 'Rye'"
    )
    shop.run(f"select pg_drop_replication_slot('{min(shop.slots)}')")
    assert ["is gone" in table.hold.reason for table in both.run().tables] == [True, True]
    assert shop.slots == {} and "lost" in both.status().slots[0].trouble
    getattr(both, remedy)("dw.part")
    assert "moved past" in both.held()
    assert "lacks any versions" in both.accept("dw.site").tables[0].loads[0].notes[0]
    shop.run("update part set town = 'Hull'")
    both.load()
    assert history(both) == [(1, "Ayr", False), (1, "Rye", False), (1, "Hull", False), (2, "Ely", True)]
    assert current(both, table="dw.site") == [(1, "Rye")]


def test_a_bad_change_holds_its_table_and_keeps_the_log_for_it(home, shop):
    shop.followed_by(
        home, "part", columns=[*TRACKED, {"table": "dw.part", "column": "town", "required": "true", "scd": 2}]
    )
    home.load()
    shop.run("update part set town = null where id = 1", "update part set town = 'Rye' where id = 1")
    assert "logged change 1" in home.held() and home.held()
    assert home.accept("dw.part").tables[0].loads[0].counts.rejected == 1
    assert history(home)[:2] == [(1, "Ayr", False), (1, "Rye", False)]


def test_a_reload_takes_the_log_first_and_a_rebuild_starts_afresh(any_home, shop):
    shop.followed_by(any_home, "part")
    any_home.load()
    shop.run("update part set town = 'Rye' where id = 1", "update part set town = 'Hull' where id = 1")
    shop.followed_by(any_home, "part", where="id = 1")
    any_home.reload("dw.part")
    assert history(any_home) == [(1, "Ayr", False), (1, "Rye", False), (1, "Hull", False), (2, "Ely", True)]
    assert any_home.status().tables[0].state == "loaded"
    shop.run(f"select pg_drop_replication_slot('{min(shop.slots)}')")
    any_home.rebuild("dw.part", lose_history=True)
    shop.run("update part set town = 'York'")
    any_home.load()
    assert history(any_home) == [(1, "Hull", False), (1, "York", False)]


def test_status_shows_the_slot_and_drop_releases_it_with_its_last_table(both, shop, capsys):
    shop.followed_by(both, "part")
    shop.run("insert into part select n, 'x' from generate_series(10, 9000) n")
    (slot,) = both.status().slots
    assert [slot.name] == list(shop.slots) and slot.retained_bytes > 500_000 and "mfd drop dw.site" in slot.trouble
    assert "mfd drop dw.site" in both.load()[0].notes[0]
    main(["status", "--home", str(both.path)])
    assert f"{slot.name} retains" in capsys.readouterr().out
    assert both.drop("dw.site").note is None and shop.slots
    both.put("metadata_seeds/tables.csv", "table,source\n")
    both.put("metadata_seeds/columns.csv", "table,column\n")
    assert "released" in both.drop("dw.part").note
    assert shop.slots == {} and both.status().slots == ()


def test_the_slot_of_a_table_that_never_loaded_is_known(home, shop):
    shop.followed_by(home, "part", columns=[{"table": "dw.part", "column": "nowhere"}])
    assert home.held() and [slot.name for slot in home.status().slots] == list(shop.slots) != []
    home.put("metadata_seeds/tables.csv", "table,source\n")
    home.put("metadata_seeds/columns.csv", "table,column\n")
    home.drop("dw.part")
    assert shop.slots == {}


def test_a_table_may_change_between_polling_and_the_log(home, shop):
    for town, changes in [("Rye", ""), ("Hull", "log"), ("York", "log"), ("Bath", ""), ("Ely", "log")]:
        shop.run(f"update part set town = '{town}' where id = 1")
        shop.followed_by(home, "part", changes=changes)
        home.load()
        assert len(shop.slots) == len(home.status().slots) == bool(changes)
    assert [town for _, town, _ in history(home)] == ["Rye", "Hull", "York", "Bath", "Ely", "Ely"]


def test_a_renamed_table_goes_on_where_it_was(followed, shop):
    shop.run("update part set town = 'Rye' where id = 1", "update part set town = 'Hull' where id = 1")
    shop.followed_by(followed, "item", renamed_from="dw.part", parameters="table=part")
    followed.load()
    assert [town for _, town, _ in history(followed, table="dw.item")] == ["Ayr", "Rye", "Hull", "Ely"]
    assert followed.status().slots[0].tables == ("dw.item",)


def test_a_warehouse_that_is_loaded_anew_takes_its_slot_over(followed, shop):
    (followed.path / "warehouse.duckdb").unlink()
    shop.run("update part set town = 'Rye' where id = 1", "update part set town = 'Hull' where id = 1")
    followed.load()
    followed.load()
    assert len(shop.slots) == 1 and history(followed) == [(1, "Hull", False), (2, "Ely", False)]


def test_drop_says_so_if_it_cannot_release_the_slot(followed, shop):
    gone = f'[connections.shop]\nurl = "{shop.url}_gone"\n'
    followed.settings(gone)
    followed.put("metadata_seeds/tables.csv", "table,source\n")
    followed.put("metadata_seeds/columns.csv", "table,column\n")
    with pytest.raises(Unavailable, match="active = false"):
        followed.drop("dw.part")
    followed.settings(gone + "active = false")
    shop.run(*statements(followed.drop("dw.part").note))
    assert shop.slots == {}


def test_a_role_is_told_each_grant_that_it_lacks(home, shop):
    role = f"loader_{uuid.uuid4().hex}"
    shop.run(f"create role {role} login")
    try:
        shop.followed_by(home, "part", url=shop.url.replace("//postgres@", f"//{role}@"))
        for grant in ("GRANT SELECT", "ALTER ROLE"):
            shop.run(sql := statements(home.held())[0])
            assert sql.startswith(grant)
        home.load()
        shop.run("delete from part where id = 1")
        home.load()
        assert current(home) == [(2, "Ely")]
    finally:
        shop.run(f"drop owned by {role}", f"drop role {role}")


def test_an_open_transaction_that_keeps_the_slot_from_starting_is_named(home, shop):
    shop.followed_by(home, "part")
    with (
        psycopg.connect(shop.url) as slow,
        patch("metaflow_dagster.datasets.databases.log.server.SLOT_WAIT_SECONDS", 0.2),
    ):
        slow.execute("update part set town = 'Rye'")
        assert str(slow.info.backend_pid) in home.run().tables[0].failure
    home.load()
    assert current(home) == [(1, "Rye"), (2, "Rye")]


def test_a_new_copy_is_compared_with_what_the_log_has_brought(followed, shop):
    shop.run("update part set town = 'Rye' where id = 1", "delete from part where id = 2")
    followed.load()
    shop.run("update part set town = 'Ayr'", "insert into part values (2, 'Ely')")
    shop.run(f"select pg_drop_replication_slot('{min(shop.slots)}')")
    followed.reload("dw.part")
    assert current(followed) == [(1, "Ayr"), (2, "Ely")]
