"""The definitions as they are built: assets, names, prefixes and resources, before and beside any load."""

import re
import sys
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.remote_representation.external_data import RepositorySnap

from metaflow_dagster import build_definitions, orchestration
from metaflow_dagster.errors import MetadataError, UsageError
from metaflow_dagster.orchestration import merge_op
from metaflow_dagster.orchestration.build import code_location
from metaflow_dagster.orchestration.names import DagsterNames
from tests.orchestration.homes import PARTS, Scratch
from tests.orchestration.shown import key


def drawn(definitions):
    graph = definitions.resolve_asset_graph()
    return "".join(
        f"{node.key.to_user_string()} [{node.group_name}; {', '.join(sorted(node.kinds))}"
        f"{'; checked' if node.check_keys else ''}{'; external' if node.is_external else ''}]\n"
        + "".join(f"  <- {parent}\n" for parent in sorted(key.to_user_string() for key in node.parent_keys))
        for node in sorted(graph.asset_nodes, key=lambda node: node.key.path)
    )


def test_the_sample_graph_is_as_drawn(scratch):
    definitions = build_definitions(scratch.sample().path)
    dg.Definitions.validate_loadable(definitions)
    assert drawn(definitions) == Path(__file__).with_name("sample_graph.txt").read_text()
    tables = [node for node in definitions.resolve_asset_graph().asset_nodes if node.is_materializable]
    assert len({node.partitions_def.name for node in tables}) == len(tables)


def test_building_opens_no_warehouse(scratch):
    build_definitions(scratch.seeds(**PARTS).path)
    assert not (scratch.path / "warehouse.duckdb").exists()


def test_names_that_dagster_would_refuse_or_confuse_are_distinct_assets(scratch, instance):
    names = ["order-lines", "order_lines", "order lines", "Bücher", "Bécher", "注文", "a.b", "a__b"]
    tables = "table,source,load,project\n" + "\n".join(f"raw.{name},feed,replace,año 1" for name in names)
    scratch.seeds(datasets="dataset,path\nfeed,in/{table}.csv", tables=tables)
    for number, name in enumerate(names):
        scratch.put(f"in/{name}.csv", "n\n" + "7\n" * (number + 1))
    assert build_definitions(scratch.path).resolve_job_def("load").execute_in_process(instance=instance).success
    for number, name in enumerate(names):
        event = instance.get_latest_materialization_event(dg.AssetKey(["raw", name]))
        assert event.asset_materialization.metadata["dagster/row_count"].value == number + 1


def test_a_table_follows_the_nearest_earlier_stage_that_is_active(scratch):
    rows = ["a,1,true", "b,2,true", "c,3,false", "d,4,true"]
    tables = "table,stage,active,source,load\n" + "\n".join(f"s.{row},feed,append" for row in rows)
    graph = build_definitions(scratch.seeds(datasets=PARTS["datasets"], tables=tables).path).resolve_asset_graph()
    assert {key.to_user_string() for key in graph.get(dg.AssetKey(["s", "d"])).parent_keys} == {
        "s/b",
        "sources/feed (d)",
    }
    assert not graph.has(dg.AssetKey(["s", "c"]))


def test_descriptions_columns_and_extras_are_shown_before_any_load(scratch):
    scratch.seeds(
        datasets="dataset,path,description,x_vendor\nfeed,in/*.csv,From the plant.,Acme",
        tables="table,source,description,x_owner\ndw.part,feed,All parts.,Sam",
        columns="table,column,type,key,description\ndw.part,code,text,business,As stamped.",
    )
    specs = {spec.key.path[-1]: spec for spec in build_definitions(scratch.path).resolve_all_asset_specs()}
    assert (specs["feed"].description, specs["feed"].metadata["x_vendor"]) == ("From the plant.", "Acme")
    assert (specs["part"].description, specs["part"].metadata["x_owner"]) == ("All parts.", "Sam")
    [column] = specs["part"].metadata["dagster/column_schema"].columns
    assert (column.name, column.type, column.description) == ("code", "text", "As stamped. (business key)")


def test_nothing_that_dagster_is_told_holds_a_secret(scratch):
    settings = """
        warehouse = "postgresql://u:hunter2@127.0.0.1:1/w"
        repository = "postgresql://u:hunter2@127.0.0.1:1/r"
        executor = "celery"
        broker = "redis://:hunter2@127.0.0.1:1/0"
        dagster_storage = "postgresql://u:hunter2@127.0.0.1:1/d"
        schedule = "0 2 * * *"
        [connections.erp]
        url = "postgresql://u:hunter2@127.0.0.1:1/erp"
        """
    scratch.seeds(
        settings, datasets="dataset,path,connection\nerp,a.b,erp", tables="table,source,load\nraw.b,erp,replace"
    )
    snapshot = dg.serialize_value(RepositorySnap.from_def(build_definitions(scratch.path).get_repository_def()))
    assert "mfd_warehouse" in snapshot
    assert "hunter2" not in snapshot


def test_broken_seeds_raise_in_a_project_and_are_shown_in_a_location_of_their_own(scratch, monkeypatch):
    scratch.seeds(**PARTS | {"tables": "table,source\ndw.part,fed"})
    with pytest.raises(MetadataError, match=r"tables\.csv:2"):
        build_definitions(scratch.path)
    monkeypatch.setenv("MFD_HOME", str(scratch.path))
    [spec] = code_location().resolve_all_asset_specs()
    assert "Did you mean 'feed'?" in spec.description
    with pytest.raises(dg.Failure, match=r"tables\.csv:2"):
        code_location().resolve_job_def("load").execute_in_process()
    monkeypatch.setenv("DAGSTER_IS_DEFS_VALIDATION_CLI", "1")
    with pytest.raises(MetadataError):
        code_location()


def test_two_homes_merge_with_a_project_whose_asset_reads_a_table(tmp_path, instance):
    east, west = (Scratch(tmp_path / name).seeds(**PARTS).with_hooks() for name in ("east", "west"))
    east.put("in/part/1.csv", "code,weight\nA,1")
    west.put("in/part/1.csv", "code,weight\nB,2\nC,3")

    @dg.asset(deps=[dg.AssetKey(["west", "dw", "part"])], required_resource_keys={"mfd_west_warehouse", "warehouse"})
    def report(context):
        return context.resources.mfd_west_warehouse.query("select sum(weight) from dw.part").item()

    theirs = dg.Definitions([report], resources={"warehouse": "their own"}, executor=dg.in_process_executor)
    merged = dg.Definitions.merge(theirs, build_definitions(east.path), build_definitions(west.path, prefix="west"))
    dg.Definitions.validate_loadable(merged)
    instance.add_dynamic_partitions("mfd_west_dw__part", ["1.csv"])
    job = merged.resolve_implicit_global_asset_job_def()
    selection = [report.key, dg.AssetKey(["west", "dw", "part"])]
    done = job.execute_in_process(instance=instance, partition_key="1.csv", asset_selection=selection)
    assert done.output_for_node("report") == 5
    assert (west.hook_calls(), east.hook_calls()) == (["before", "after"], [])
    assert (
        instance.get_latest_materialization_event(selection[1]).asset_materialization.metadata["rows read"].value == 2
    )
    assert merged.resolve_job_def("load").execute_in_process(instance=instance).success
    assert east.rows("select code from dw.part") == [("A",)]


def test_a_run_with_a_users_asset_leaves_the_last_load_on_show_whichever_key_is_picked(
    scratch, instance, shown, launch
):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1")
    launch()
    scratch.put("in/part/2.csv", "code,weight\nB,1")
    report = dg.asset(name="report", deps=[key("dw.part")])(lambda: None)
    merged = dg.Definitions.merge(dg.Definitions([report]), build_definitions(scratch.path))
    job, selection = merged.resolve_implicit_global_asset_job_def(), [report.key, key("dw.part")]
    assert job.execute_in_process(instance=instance, partition_key="1.csv", asset_selection=selection).success
    assert (shown.materialized("report"), shown.verdict("dw.part")) == ([None], "passed")
    assert (shown.latest("dw.part")["delivery"], shown.rows("dw.part")) == ("in/part/2.csv", 2)
    assert "changed rows" in shown.latest("dw.part")


def test_a_table_may_have_the_key_that_its_source_would_have(scratch, shown, launch):
    scratch.seeds(datasets="dataset,path\ncrm,in/*.csv", tables="table,source,load\nsources.crm,crm,append")
    scratch.put("in/1.csv", "n\n1")
    assert launch().success
    assert (shown.rows("sources.crm"), shown.latest("sources.crm (dataset)")["files"]) == (1, 1)


def test_a_prefix_that_cannot_be_a_name_is_refused(scratch):
    with pytest.raises(UsageError, match="north-east"):
        build_definitions(scratch.seeds(**PARTS).path, prefix="north-east")


def test_the_merge_is_an_op_for_any_job(scratch, instance):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,1")
    scratch.put("in/order/1.csv", "number,part\n7,A")

    @dg.job(resource_defs=build_definitions(scratch.path).resources)
    def nightly():
        merge_op("dw.order")(after=merge_op("dw.part")())

    assert nightly.execute_in_process(instance=instance).success
    assert scratch.rows('select number, weight from dw."order" join dw.part using (part_key)') == [(7, 1)]


def test_the_home_is_a_component_of_a_dg_project(tmp_path, monkeypatch):
    project = Scratch(tmp_path)
    Scratch(tmp_path / "warehouse").seeds(**PARTS)
    project.put("pyproject.toml", '[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "shop"')
    project.put("shop/__init__.py", "")
    project.put("shop/defs/__init__.py", "")
    component = "type: metaflow_dagster.orchestration.HomeComponent\nattributes:\n  home: warehouse\n  prefix: erp"
    project.put("shop/defs/tables/defs.yaml", component)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        definitions = dg.load_from_defs_folder(path_within_project=tmp_path / "shop")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
            del sys.modules[name]
    assert dg.AssetKey(["erp", "dw", "part"]) in definitions.resolve_all_asset_keys()
    assert definitions.resolve_job_def("erp_load")


@pytest.mark.parametrize(
    ("prefix", "written", "meant"),
    [
        ("", "dw/region", "dw.region"),
        ("", "2+dw/sale+, project:star", "2+dw.sale+, project:star"),
        ("", "raw.in/out", "raw.in/out"),
        ("erp", "+erp/dw/*,dw/sale", "+dw.*,dw.sale"),
    ],
)
def test_a_selector_may_name_asset_keys(prefix, written, meant):
    assert DagsterNames(prefix).selector(written) == meant


def test_no_private_module_of_dagster_is_imported():
    files = Path(orchestration.__file__).parent.rglob("*.py")
    assert [file.name for file in files if re.search(r"dagster\w*\._|\bdg\._", file.read_text(encoding="utf-8"))] == []
