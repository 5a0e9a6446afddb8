"""Tells the sensor, which never opens the warehouse, that an operator has settled a hold."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from metaflow_dagster.metadata.state_folder import private_state_folder


def last_settling(home: Path) -> str:
    with suppress(OSError):
        return _marker(home).read_text()
    return ""


@contextmanager
def settling(home: Path) -> Iterator[None]:
    yield
    with suppress(OSError):  # the hold is settled all the same, and the next run goes on from there
        private_state_folder(home)
        _marker(home).write_text(uuid4().hex)


def _marker(home: Path) -> Path:
    return home / ".mfd" / "settled"
