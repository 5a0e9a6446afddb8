"""`asset` in datasets.csv: tables downstream of the user's own assets."""

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.loader import LoadingContextForTest

from metaflow_dagster import Home, build_definitions
from metaflow_dagster.errors import MetadataError
from tests.orchestration.homes import ERP, erp
from tests.orchestration.shown import key

STOCK = {
    "datasets": "dataset,path,connection,asset\nerp,main.{table},erp,airbyte/{table}",
    "tables": "table,source,load\nraw.stock,erp,replace\nmart.stock,raw.stock,replace\nraw.price,erp,replace",
}
BOTH = ["mart.stock", "raw.stock"]


@pytest.fixture
def stock(scratch):
    erp(scratch.seeds(ERP, **STOCK), "create table stock (n integer)", "create table price (n integer)")
    return scratch


@pytest.fixture
def sync(scratch):
    @dg.asset(key=["airbyte", "stock"])
    def sync():
        erp(scratch, "insert into stock values (1)")

    return sync


def parents(definitions, table):
    return {each.to_user_string() for each in definitions.resolve_asset_graph().get(key(table)).parent_keys}


def test_the_users_asset_takes_the_place_of_the_source_and_gets_no_prefix(stock, sync):
    merged = dg.Definitions.merge(dg.Definitions([sync]), build_definitions(stock.path, prefix="erp"))
    dg.Definitions.validate_loadable(merged)
    assert [parents(merged, f"erp.raw.{name}") for name in ("stock", "price")] == [{"airbyte/stock"}, {"airbyte/price"}]
    assert not [each for each in merged.resolve_all_asset_keys() if "sources" in each.path]


def test_it_may_have_the_sources_own_key_and_daily_partitions(stock, instance, shown):
    stock.seeds(datasets="dataset,path,connection,asset\nerp,main.{table},erp,sources / erp|dbt/model")
    daily = dg.asset(key=["sources", "erp"], partitions_def=dg.DailyPartitionsDefinition("2026-03-01"))(lambda: None)
    merged = dg.Definitions.merge(dg.Definitions([daily]), build_definitions(stock.path))
    assert parents(merged, "raw.stock") == {"sources/erp", "dbt/model"}
    instance.add_dynamic_partitions("mfd_raw__stock", ["erp (erp)"])
    job = merged.resolve_implicit_global_asset_job_def()
    job.execute_in_process(instance=instance, partition_key="erp (erp)", asset_selection=[key("raw.stock")])
    assert (shown.materialized("raw.stock"), shown.materialized("sources.erp")) == (["erp (erp)"], [])


def test_each_materialization_has_its_own_tables_read_once(stock, sync, instance, daemon):
    assert daemon.settle(2) == []
    assert "waiting for a materialization of the source's asset: raw.price, raw.stock." in daemon.skipped
    for rows in (1, 2):
        dg.materialize([sync], instance=instance)
        assert daemon.settle(3) == [BOTH]
        assert stock.rows("select count(*) from mart.stock") == [(rows,)]
    daemon.cursor = None
    assert daemon.settle(3) == []
    instance.report_runless_asset_event(dg.AssetMaterialization(["airbyte", "price"]))
    assert daemon.settle(3) == [["raw.price"]]


def test_a_table_is_in_sync_with_the_materialization_that_it_loaded(stock, sync, instance, launch):
    dg.materialize([sync], instance=instance)
    launch()
    graph = dg.Definitions.merge(dg.Definitions([sync]), build_definitions(stock.path)).resolve_asset_graph()
    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    assert resolver.get_status(key("raw.stock"), "erp (erp)") == StaleStatus.FRESH


def test_a_source_that_was_read_in_the_same_run_or_by_mfd_run_is_not_read_again(stock, sync, instance, shown, daemon):
    daemon.settle(2)
    merged = dg.Definitions.merge(dg.Definitions([sync]), build_definitions(stock.path))
    job, selection = merged.resolve_implicit_global_asset_job_def(), [sync.key, key("raw.stock")]
    job.execute_in_process(instance=instance, partition_key="erp (erp)", asset_selection=selection)
    assert shown.rows("raw.stock") == 1
    assert daemon.settle(3) == [["mart.stock"]]
    dg.materialize([sync], instance=instance)
    Home(stock.path).run()
    assert daemon.settle(3) == []


def test_the_end_of_one_load_does_not_settle_a_later_materialization(stock, sync, instance, daemon):
    daemon.settle(2)
    dg.materialize([sync], instance=instance)
    daemon.launch(daemon.tick())
    dg.materialize([sync], instance=instance)  # before the sensor has seen the run end
    assert daemon.settle(3) == [BOTH]
    assert stock.rows("select count(*) from mart.stock") == [(2,)]


def test_a_source_is_read_once_the_parent_that_held_it_up_is_mended(scratch, sync, instance, daemon):
    erp(scratch, "create table stock (n integer)")
    scratch.seeds(
        ERP,
        datasets=f"{STOCK['datasets']}\nfeed,in/*.csv,,",
        tables="table,source,load\ndw.stock,erp,replace\ndw.part,feed,",
        columns="table,column,type,key,references\ndw.part,n,int,business,\ndw.stock,n,,,dw.part",
    )
    scratch.put("in/1.csv", "n\none")
    daemon.tick()
    dg.materialize([sync], instance=instance)
    assert daemon.settle() == [["dw.part", "dw.stock"]]
    assert scratch.states()["dw.stock"] != "loaded"
    scratch.put("in/1.csv", "n\n1")
    daemon.settle()
    assert scratch.rows("select n from dw.stock") == [(1,)]


def test_files_wait_while_their_asset_is_at_work_and_after_it_has_failed(scratch, instance, daemon):
    scratch.seeds(datasets="dataset,path,asset\nfeed,in/*.csv,export", tables="table,source,load\ns.a,feed,consolidate")
    seen = []

    @dg.asset
    def export():
        scratch.put("in/1.csv", "n\n1")
        seen.append((daemon.settle(3), daemon.skipped))
        if len(seen) == 1:
            raise ConnectionError
        scratch.put("in/2.csv", "n\n2")

    assert not dg.materialize([export], instance=instance, raise_on_error=False).success
    assert daemon.settle(2) == []
    assert daemon.skipped == "Waiting for a materialization of export, whose last run did not succeed: s.a."
    dg.materialize([export], instance=instance)
    assert seen == [([], "Waiting for a materialization of export, which a run has in hand: s.a.")] * 2
    assert daemon.settle(3) == [["s.a"]]
    assert scratch.rows("select n from s.a order by n") == [(1,), (2,)]


@pytest.mark.parametrize(
    ("asset", "message"),
    [
        ("airbyte//stock", r"datasets\.csv:2: asset: 'airbyte//stock' is no asset key"),
        ("airbyte/{tabel}", r"tables\.csv:2: the asset of 'erp' has \{tabel\}.*Did you mean 'table'\?"),
        ("mart/{table}", r"datasets\.csv:2: asset: 'mart/stock' is the key of the table mart\.stock"),
    ],
)
def test_a_key_that_cannot_work_is_refused(stock, asset, message):
    stock.seeds(datasets=STOCK["datasets"].replace("airbyte/{table}", asset))
    with pytest.raises(MetadataError, match=message):
        build_definitions(stock.path)
