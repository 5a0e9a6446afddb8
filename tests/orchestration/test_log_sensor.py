"""The sensor, for a table with changes=log."""

from metaflow_dagster import Home
from tests.log.shop import open_shop

SEEDS = {
    "datasets": "dataset,path,connection\nshop,public.part,shop",
    "tables": "table,source,changes\ndw.part,shop,log",
}


def test_it_loads_when_the_source_table_has_changed_and_only_then(scratch, daemon, monkeypatch):
    monkeypatch.setattr("metaflow_dagster.orchestration.source_polling._LOG_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr("metaflow_dagster.datasets.databases.log.logged_table._LOG_BYTES_BETWEEN_RUNS", 2**62)
    with open_shop() as shop:
        shop.run("create table part (id int primary key)", "create table other (id int)")
        scratch.seeds(**SEEDS).put("metadata_seeds/settings.toml", f'[connections.shop]\nurl = "{shop.url}"')
        assert daemon.settle(3) == [["dw.part"]]
        shop.run("insert into other values (1); select pg_stat_force_next_flush()", "select")
        assert daemon.settle(2) == []
        shop.run("insert into part values (1); select pg_stat_force_next_flush()", "select")
        assert daemon.settle(3) == [["dw.part"]]
        assert Home(scratch.path).query("select id from dw.part").rows() == [(1,)]
