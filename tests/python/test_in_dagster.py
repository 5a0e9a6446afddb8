"""A Python source in Dagster: an asset of its own, read by the job and never by loading the definitions."""

import dagster as dg

from metaflow_dagster import build_definitions
from tests.homes import dimension


def test_the_load_job_calls_the_function_and_the_definitions_do_not(home):
    home.put("api.py", "open(__file__ + '.ran', 'w').close()\ndef part(): return {'code': 'A'}")
    home.settings('schedule = "0 2 * * *"')
    home.one_table(dimension(), "api.py:{table}")
    definitions = build_definitions(home.path)
    assert definitions.resolve_asset_graph().get(dg.AssetKey(["sources", "feed (part)"])).kinds == {"python"}
    assert not (home.path / "api.py.ran").exists()
    schedule = definitions.resolve_schedule_def("mfd_databases")
    config = schedule(dg.build_schedule_context()).run_config
    assert definitions.resolve_job_def("load").execute_in_process(config).success
    assert home.rows("code") == [("A",)]
