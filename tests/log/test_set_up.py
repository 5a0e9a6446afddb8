"""A server that is not set up for changes=log, and the manual's example on one that is."""

import tempfile
from pathlib import Path

import psycopg

from tests.docs.test_examples import BLOCK, ROOT, follow
from tests.log.shop import Shop, current, open_shop
from tests.log.test_slots import statements
from tests.operations.processes import unix_only
from tests.operations.test_own_server import Server
from tests.servers import server


@unix_only
def test_the_statements_that_the_messages_name_set_a_new_server_up(home):
    def run(*statements):
        with psycopg.connect(own.url, autocommit=True) as connection:
            Shop(own.url, connection).run(*statements)

    with tempfile.TemporaryDirectory() as folder:
        own, named = Server(Path(server("postgres_bin")), folder), []
        own.control("start")
        try:
            run("create table part (id int primary key, town text)", "alter system set max_replication_slots = 0")
            Shop(own.url, None).followed_by(home, "part")
            while (hold := home.run().tables[0].hold) and len(named) < 5:
                run(*statements(hold.reason))
                named.append(statements(hold.reason)[0].split()[3])
                own.control("restart")
            # Servers before the releases that brought output_plugin_libraries allow any plugin.
            assert named[:2] == ["wal_level", "max_replication_slots"] and named[2:] in (
                [],
                ["output_plugin_libraries"],
            )
            run("insert into part values (1, 'Ayr')")
            home.load()
            assert current(home) == [(1, "Ayr")]
        finally:
            own.control("stop")


def test_the_manuals_example_works_as_written(tmp_path, monkeypatch):
    with open_shop() as shop:
        monkeypatch.setenv("SHOP_URL", shop.url)
        for language, name, text in BLOCK.findall((ROOT / "docs/postgresql-log.md").read_text(encoding="utf-8")):
            if name:
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).write_text(text)
            elif language == "sql":
                shop.run(*text.splitlines())
            elif language == "console":
                follow(text, tmp_path)
        assert shop.slots == {}
