"""Keys that release 0.1.0 read in another way must not double the rows that it loaded."""

import os
import subprocess
import sys

import pytest

from tests.homes import DATED, ScratchHome, dimension, reference
from tests.operations.test_formats import RELEASED, code_of

_LOAD = """
import sys, metaflow_dagster
assert metaflow_dagster.__file__.startswith(sys.argv[1])
assert all(metaflow_dagster.Home(home).run().ok for home in sys.argv[2:])
"""
FIRST, SECOND = 'code,name ="012",a ="013",b', 'code,name ="012",c ="013",b'
MEMBERS = [("012", "c"), ("013", "b")]


def changes(home):
    home.one_table(dimension(name={}))


def snapshots(home):
    home.one_table(dimension(name={}), DATED, deletes="missing")


def staged(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}],
        tables=[
            {"table": "stage.part", "source": "feed", "load": "replace"},
            {"table": "dw.part", "source": "stage.part"},
        ],
        columns=dimension(name={}),
    )


def only_an_attribute(home):
    home.one_table(dimension(key="name", code={}))


def referred_to(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": DATED}, {"dataset": "sales", "path": "sales/*.csv"}],
        tables=[{"table": "dw.part", "source": "feed"}, {"table": "dw.sale", "source": "sales", "load": "append"}],
        columns=[*dimension(name={}), {"table": "dw.sale", "column": "part", **reference("dw.part", "code")}],
    )
    home.deliver("sales/1.csv", 'code ="013"')


def hive(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "by/town={town}/*.csv"}],
        tables=[
            {"table": name, "source": source, "load": "replace"}
            for name, source in (("stage.part", "feed"), ("dw.part", "stage.part"))
        ],
    )
    home.deliver("by/town=A%2FB/0.csv", "n 0")
    home.deliver("by/town=A%2FB/1.csv", "n 1")


def hive_key(home):
    home.one_table(dimension(key="town code", name={}), "by/town={town}/{date}.csv", deletes="missing")
    home.deliver("by/town=A%2FB/2026-03-01.csv", "code,name P,a Q,b")


def cast(home):
    columns = dimension(name={})
    columns[1] |= {"type": "int", "expression": "cast(trim(code) as int)"}
    home.one_table(columns, "by/*.csv", {"decimal": ","})
    home.deliver("by/1.csv", "code;name 2.000;a")


def accepted(home):
    changes(home)
    home.deliver("in/2026-03-01.csv", "code,name 012,a")


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    """Homes that the release has loaded, by the function that wrote their seeds."""
    code, found = code_of(RELEASED[0], tmp_path_factory.mktemp("code")), {}
    for write in (changes, snapshots, staged, only_an_attribute, referred_to, hive, hive_key, cast, accepted):
        found[write] = ScratchHome(tmp_path_factory.mktemp("home"))
        found[write].deliver("in/2026-03-01.csv", FIRST)
        write(found[write])
    paths, environment = [home.path for home in found.values()], {**os.environ, "PYTHONPATH": str(code)}
    subprocess.run([sys.executable, "-c", _LOAD, code, *paths], cwd=code, env=environment, check=True)
    return found


def live(home, columns):
    deleted = "_is_deleted" in home.query("select * from dw.part").columns
    return home.rows(columns, where="sk > 0" + " and not _is_deleted" * deleted)


@pytest.mark.parametrize("seeds", [changes, snapshots, staged])
def test_the_table_is_held_until_it_is_reloaded(homes, seeds):
    home = homes[seeds]
    assert "mfd reload dw.part" in home.held("in/2026-03-02.csv", SECOND)
    home.reload("dw.part")
    home.load()
    assert live(home, "code, name") == MEMBERS


def test_a_value_that_is_no_key_holds_nothing(homes):
    homes[only_an_attribute].load("in/2026-03-02.csv", SECOND)


def test_a_reference_does_not_infer_its_parent_again(homes):
    home = homes[referred_to]
    assert "mfd reload dw.part" in home.held("sales/2.csv", 'code ="012"')
    home.reload("dw.part")
    home.load()
    assert live(home, "code, name") == [("012", "a"), ("013", "b")]
    assert home.rows("name", "dw.sale join dw.part on part = sk") == [("a",), ("b",)]


def test_a_hive_folder_replaces_its_own_rows(homes):
    home = homes[hive]
    home.load("by/town=A%2FB/2.csv", "n 2")
    assert home.rows("town, n") == home.rows("town, n", "stage.part") == [("A/B", 2)]
    home.reload("dw.part")
    assert home.rows("town, n") == [("A/B", 2)]


def test_a_hive_folder_that_gives_part_of_the_key(homes):
    home = homes[hive_key]
    assert "mfd reload dw.part" in home.held("by/town=A%2FB/2026-03-02.csv", "code,name P,c Q,b")
    home.reload("dw.part")
    home.load()
    assert live(home, "town, code, name") == [("A/B", "P", "c"), ("A/B", "Q", "b")]


def test_a_key_that_is_cast(homes):
    home = homes[cast]
    assert "mfd reload dw.part" in home.held("by/2.csv", "code;name 2.000;b")
    home.reload("dw.part")
    home.load()
    assert live(home, "code, name") == [(2000, "b")]


def test_one_accept_is_enough_for_a_table_that_never_had_such_keys(homes):
    home = homes[accepted]
    assert "mfd accept dw.part" in home.held("in/2026-03-02.csv", FIRST)
    home.accept("dw.part")
    home.load("in/2026-03-03.csv", SECOND)
    assert live(home, "code, name") == MEMBERS
