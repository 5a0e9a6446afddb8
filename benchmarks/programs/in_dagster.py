"""Loads the home's definitions as Dagster's code server does. With the argument `tick`, the sensor then ticks once."""

import sys

import dagster as dg

from metaflow_dagster.definitions import defs

repository = defs.get_repository_def()
repository.load_all_definitions()
print(f"{len(repository.asset_graph.materializable_asset_keys)} assets")
if "tick" in sys.argv:
    (sensor,) = repository.sensor_defs
    tick = sensor.evaluate_tick(dg.build_sensor_context(instance=dg.DagsterInstance.get(), repository_def=repository))
    print(f"{len(tick.run_requests)} runs", tick.skip_message)
