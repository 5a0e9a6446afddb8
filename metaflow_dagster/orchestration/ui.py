"""`mfd ui`: runs Dagster's web server and daemon for one home."""

import os
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress

import dagster as dg
from filelock import FileLock, Timeout

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home import Home
from metaflow_dagster.orchestration.instance import prepare_instance, run_program

HOST = "127.0.0.1"


def serve(home: Home, port: int) -> int:
    """Runs until it is interrupted or terminated, and gives the exit code."""
    os.environ.update(prepare_instance(home.catalog().settings))
    with _single_ui_lock(home):
        _refuse_if_taken(port)
        with dg.DagsterInstance.get():  # creates its tables, before several processes try to
            pass
        print(f"The tables will be at http://{HOST}:{port}/asset-groups in a moment. Ctrl-C stops.", file=sys.stderr)
        return _run(home, port)


def _run(home: Home, port: int) -> int:
    """Runs `dagster dev`, and gives the exit code.

    It ends its processes on an interrupt, on Windows too. Without one, it returns only if a process has failed.
    """
    options = ["-m", "metaflow_dagster.definitions", "--host", HOST, "--port", str(port), "--log-level", "warning"]
    with chdir(home.path), warnings.catch_warnings(action="ignore"), _interrupts() as interrupts:
        with suppress(SystemExit, KeyboardInterrupt):
            run_program("dagster", ["dev", *options])
        return 0 if interrupts else 1


@contextmanager
def _interrupts() -> Iterator[list[int]]:
    """Turns every request to stop into one interrupt. A second would cut the shutdown short."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            print("Stopping Dagster.", file=sys.stderr)
            raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _single_ui_lock(home: Home) -> Iterator[None]:
    """Refuses a second `mfd ui` on the home, since two daemons on one instance would each launch every run."""
    (home.path / ".mfd").mkdir(exist_ok=True)
    try:
        held = FileLock(home.path / ".mfd" / "ui.lock", timeout=0).acquire()
    except Timeout:
        raise UsageError(f"`mfd ui` is already running on {home.path}. Use that one, or stop it first.") from None
    with held:
        yield


def _refuse_if_taken(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise UsageError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Give another with --port."
        ) from None
