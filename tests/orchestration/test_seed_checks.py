"""Each row of checks.csv is an asset check."""

import dagster as dg

from metaflow_dagster import build_definitions
from metaflow_dagster.orchestration import dagster_internals
from tests.orchestration.homes import PARTS
from tests.orchestration.shown import key

CHECKS = """
    table,check,sql,severity
    dw.part,not_heavy,select code from {this} where weight > 100,hold
    dw.part,deliveries,select code from {this} where weight > 10,warn
    """


def verdicts(scratch, instance):
    """Those of the rows of checks.csv, in their order."""
    specs = build_definitions(scratch.path).resolve_assets_def(key("dw.part")).check_specs
    found = (dagster_internals.last_evaluation(instance, spec.key) for spec in specs if spec.name != "deliveries")
    return [each and (each.passed or f"{each.severity.value}: {each.description}") for each in found]


def test_each_check_shows_its_last_result(scratch, instance, launch):
    scratch.seeds(**PARTS, checks=CHECKS).put("in/part/1.csv", "code,weight\nA,50")
    assert launch().success
    assert verdicts(scratch, instance) == [True, "WARN: Failed"]
    scratch.put("in/part/2.csv", "code,weight\nA,500")
    launch()
    assert verdicts(scratch, instance) == ["ERROR: Failed", "WARN: Failed"]
    assert launch("accept", table="dw.part").success
    assert verdicts(scratch, instance) == ["WARN: Failed but accepted", "WARN: Failed"]


def test_executing_a_check_runs_it_on_what_is_stored(scratch, instance, launch, materialize):
    scratch.seeds(**PARTS).put("in/part/1.csv", "code,weight\nA,50")
    launch()
    scratch.seeds(checks=CHECKS)
    assert materialize("dw.part", "1.csv").success
    assert verdicts(scratch, instance) == ["WARN: Not run yet"] * 2
    checks = dg.define_asset_job("checks", dg.AssetSelection.checks_for_assets(key("dw.part")))
    job = dg.Definitions.merge(build_definitions(scratch.path), dg.Definitions(jobs=[checks])).resolve_job_def("checks")
    assert job.execute_in_process(instance=instance).success
    launch()
    assert verdicts(scratch, instance) == [True, "WARN: Failed"]
