"""What release 0.1.0 read from a database in another way must neither double rows nor leave them out."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from metaflow_dagster.datasets.databases.alchemy.sqlite import Sqlite
from tests.homes import ScratchHome, dimension
from tests.operations.test_formats import RELEASED, code_of
from tests.operations.test_respelt_keys import _LOAD, live
from tests.source_databases import Erp

PADDED = "('A  ', 'a', '1'), ('B  ', 'b', '2')"
APPEND = {"load": "append", "watermark": "mark"}
TEXTS = [{"table": "dw.part", "column": name, "type": "text"} for name in ("code", "name")]
HOMES = {  # the source's rows, tables.csv and columns.csv
    "declared key": (PADDED, [{"table": "dw.part", "source": "feed"}], dimension(name={})),
    "primary key": (PADDED, [{"table": "dw.part", "source": "feed"}], [dimension()[0], *TEXTS]),
    "watermarked": (PADDED, [{"table": "dw.part", "source": "feed", "watermark": "mark"}], dimension(name={})),
    "staged": (
        PADDED,
        [{"table": "stg.part", "source": "feed", "load": "replace"}, {"table": "dw.part", "source": "stg.part"}],
        dimension(name={}),
    ),
    "no key": (
        PADDED,
        [{"table": "stg.part", "source": "feed", "load": "replace"}, {"table": "dw.part", "source": "stg.part"}],
        dimension(key="name", code={}),
    ),
    "padded rows": (PADDED, [{"table": "dw.part", "source": "feed", **APPEND}], TEXTS),
    "past nine": ("('A', 'a', '9'), ('B', 'b', '10')", [{"table": "dw.part", "source": "feed", **APPEND}], TEXTS),
    "accepted": ("('A', 'a', '9')", [{"table": "dw.part", "source": "feed", **APPEND}], TEXTS),
    "one width": ("('A', 'a', '18'), ('B', 'b', '19')", [{"table": "dw.part", "source": "feed", **APPEND}], TEXTS),
}


def at_source(home, sql):
    Erp("sqlite", f"sqlite:///{home.path}/erp.sqlite", "main").run(sql)


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    """Homes that the release has run twice."""
    code, found = code_of(RELEASED[0], tmp_path_factory.mktemp("code")), {}
    for name, (rows, tables, columns) in HOMES.items():
        found[name] = home = ScratchHome(tmp_path_factory.mktemp("home"))
        home.settings('[connections.erp]\nurl = "sqlite:///erp.sqlite"')
        home.seeds(datasets=[{"dataset": "feed", "connection": "erp", "path": "part"}], tables=tables, columns=columns)
        at_source(
            home, f"create table part (code text primary key, name text, mark text); insert into part values {rows}"
        )
    paths, environment = [home.path for home in found.values()], {**os.environ, "PYTHONPATH": str(code)}
    subprocess.run([sys.executable, "-c", _LOAD, code, *paths, *paths], cwd=code, env=environment, check=True)
    return found


@pytest.fixture
def like_teradata(monkeypatch):
    """SQLite stands in for it, with `code` as a CHAR column."""
    column = Sqlite.result_column
    monkeypatch.setattr(
        Sqlite, "result_column", lambda self, name, kind: replace(column(self, name, kind), padded=name == "code")
    )


@pytest.mark.parametrize("name", ["declared key", "primary key", "watermarked", "staged"])
def test_a_key_that_had_trailing_spaces_holds_its_table_until_it_is_reloaded(homes, like_teradata, name):
    home = homes[name]
    assert home.rows("code", where="sk > 0") == [("A  ",), ("B  ",)]
    tables = ["stg.part"] * (name == "staged") + ["dw.part"]
    assert f"`mfd reload {' '.join(tables)}`" in home.held()
    home.reload(tables)
    home.load()
    assert live(home, "code, name") == [("A", "a"), ("B", "b")]


def test_that_reload_keeps_members_that_left_the_source_if_their_key_had_no_spaces(homes, like_teradata):
    home = homes["no key"]
    at_source(home, "delete from part where name = 'b'")
    home.held()
    home.reload(["stg.part", "dw.part"])
    assert live(home, "name") == [("a",), ("b",)]


def test_rows_that_had_trailing_spaces_are_not_appended_again(homes, like_teradata):
    home = homes["padded rows"]
    assert "mfd reload dw.part" in home.held()
    home.reload("dw.part")
    home.load()
    assert home.rows("code") == [("A",), ("B",)]


def test_a_text_watermark_past_nine_holds_its_table_until_it_is_reloaded(homes):
    home = homes["past nine"]
    at_source(home, "insert into part values ('C', 'c', '11')")
    assert "mfd reload dw.part" in home.held()
    home.reload("dw.part")
    home.load()
    assert home.rows("code") == [("A",), ("B",), ("C",)]


def test_one_accept_is_enough_where_nine_was_passed_only_now(homes):
    home = homes["accepted"]
    at_source(home, "insert into part values ('B', 'b', '10')")
    assert "mfd accept dw.part" in home.held()
    home.accept("dw.part")
    home.load()
    assert home.rows("code") == [("A",), ("B",)]


def test_a_text_watermark_of_one_width_goes_on(homes):
    home = homes["one width"]
    at_source(home, "insert into part values ('C', 'c', '20')")
    home.load()
    assert home.rows("code") == [("A",), ("B",), ("C",)]
