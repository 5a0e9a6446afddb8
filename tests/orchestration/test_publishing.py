"""Published copies and Delta sources in Dagster."""

import dagster as dg
import polars as pl
from deltalake import write_deltalake

from metaflow_dagster import build_definitions

COLUMNS = "table,column,type,key\ndw.part,code,text,business"


def test_a_copy_that_fails_is_a_failed_check_and_the_sensor_tries_again(scratch, daemon, shown):
    scratch.seeds(
        datasets="dataset,path,format\nfeed,in/*.csv,\nlake,lake/{table},delta",
        tables="table,source,publish\ndw.part,feed,lake",
        columns=COLUMNS,
    )
    scratch.put("lake/part/notes.txt", "in the way")
    scratch.put("in/1.csv", "code\nA")
    assert daemon.settle(2) == [["dw.part"]]
    assert (shown.rows("dw.part"), shown.verdict("dw.part")) == (1, "ERROR: Failed")
    assert "published copy is not up to date" in shown.findings("dw.part")
    (scratch.path / "lake/part/notes.txt").unlink()
    assert daemon.settle(2) == [["dw.part"]]
    assert shown.verdict("dw.part") == "passed"
    assert pl.read_delta(scratch.path / "lake/part")["code"].to_list() == ["A"]


def test_the_schedule_loads_a_new_version_of_a_delta_source(scratch, launch, shown):
    scratch.seeds(
        'schedule = "0 2 * * *"',
        datasets="dataset,path,format\nlake,lake/part,delta",
        tables="table,source\ndw.part,lake",
        columns=COLUMNS,
    )
    definitions = build_definitions(scratch.path)
    assert definitions.resolve_asset_graph().get(dg.AssetKey(["sources", "lake"])).kinds == {"deltalake"}
    write_deltalake(scratch.path / "lake/part", pl.DataFrame({"code": ["A"]}))
    config = definitions.resolve_schedule_def("mfd_databases")(dg.build_schedule_context()).run_config
    assert launch(**config).success and launch(**config).success
    assert list(shown.partitions("dw.part").values()) == ["MATERIALIZED"]
