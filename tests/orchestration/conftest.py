import dagster as dg
import pytest

from tests.orchestration.homes import Scratch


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
