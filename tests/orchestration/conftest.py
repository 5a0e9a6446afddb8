import time
from types import SimpleNamespace

import dagster as dg
import pytest

from metaflow_dagster import build_definitions
from metaflow_dagster.orchestration.sensing import sensor as sensor_module
from tests.orchestration.homes import Scratch
from tests.orchestration.shown import Shown, key


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path / "home")


@pytest.fixture
def instance(tmp_path):
    """Without telemetry, and without the two processes that Dagster starts to capture each run's output."""
    logs = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
    (tmp_path / "instance").mkdir()
    overrides = {"telemetry": {"enabled": False}, "compute_logs": logs}
    with dg.DagsterInstance.local_temp(str(tmp_path / "instance"), overrides) as instance:
        yield instance


@pytest.fixture
def shown(instance):
    return Shown(instance)


@pytest.fixture
def launch(scratch, instance):
    """Runs one of the home's jobs in this process."""

    def run(job="load", **config):
        definition = build_definitions(scratch.path).resolve_job_def(job)
        return definition.execute_in_process(config, instance=instance, raise_on_error=False)

    return run


@pytest.fixture
def materialize(scratch, instance):
    """Does what the Materialize button does. With two keys it is a backfill of their range."""

    def run(table, first, last=None, **arguments):
        job = build_definitions(scratch.path).resolve_implicit_global_asset_job_def()
        backfill = {
            "dagster/backfill": "abc",
            "dagster/asset_partition_range_start": first,
            "dagster/asset_partition_range_end": last,
        }
        arguments |= {"tags": backfill} if last else {"partition_key": first}
        return job.execute_in_process(
            instance=instance, asset_selection=[key(table)], raise_on_error=False, **arguments
        )

    return run


class Daemon:
    """Does with a tick's result what Dagster's daemon does."""

    def __init__(self, scratch, instance):
        self.scratch, self.instance, self.cursor, self.ahead = scratch, instance, None, 0
        self.definitions = self.skipped = None

    def tick(self, after=5):
        self.ahead += after
        self.definitions = self.definitions or build_definitions(self.scratch.path)
        context = dg.build_sensor_context(self.instance, self.cursor, definitions=self.definitions)
        tick = self.definitions.resolve_sensor_def("mfd_sensor").evaluate_tick(context)
        self.cursor, self.skipped = tick.cursor, tick.skip_message
        return tick.run_requests[0] if tick.run_requests else None

    def launch(self, request):
        job = self.definitions.resolve_job_def(request.job_name)
        job.execute_in_process(request.run_config, self.instance, tags=request.tags, raise_on_error=False)
        return sorted(request.run_config.get("select", [])) or request.job_name

    def settle(self, ticks=4, after=5):
        """The tables of each run that the next ticks launch."""
        return [self.launch(request) for _ in range(ticks) if (request := self.tick(after))]


@pytest.fixture
def daemon(scratch, instance, monkeypatch):
    daemon = Daemon(scratch, instance)
    monkeypatch.setattr(sensor_module, "time", SimpleNamespace(time=lambda: time.time() + daemon.ahead))
    return daemon
