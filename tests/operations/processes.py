"""Real processes that start in milliseconds, so that a signal lands in the work and not in start-up."""

import importlib.util
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

import metaflow_dagster

PATIENCE = 120
unix_only = pytest.mark.skipif(os.name == "nt", reason="needs Unix signals, limits or permissions")


def _context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    ours = [
        module.name
        for package in ("cli", "conform", "datasets", "home", "loading", "warehouse")
        for module in pkgutil.walk_packages(
            [str(Path(metaflow_dagster.__path__[0], package))], f"metaflow_dagster.{package}.", onerror=lambda _: None
        )
        if not any(part in module.name for part in ("alchemy", ".object"))
    ]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "natsort", *filter(importlib.util.find_spec, ["pyarrow"]), *ours])
    return context


CONTEXT = _context()


class Child:
    """Calls a function of an importable module. What it returns is the exit code."""

    def __init__(self, function, *arguments):
        self._output = tempfile.NamedTemporaryFile(delete=False)  # noqa: SIM115 - the child opens it by name
        started, self._starting = CONTEXT.Pipe(duplex=False)
        self.process = CONTEXT.Process(target=_call, args=(function, arguments, self._starting, self._output.name))
        self.process.daemon = True
        self.process.start()
        assert started.poll(PATIENCE)
        self.began = time.monotonic()

    @property
    def printed(self):
        return Path(self._output.name).read_text()

    def finish(self):
        """Gives the exit code, and all that it printed."""
        self.process.join(PATIENCE)
        if hung := self.process.is_alive():
            self.process.kill()
        with self._output as output:
            text = output.read().decode()
        Path(output.name).unlink()
        assert not hung, text
        return self.process.exitcode, text

    def succeed(self):
        code, text = self.finish()
        assert code == 0, text
        return text

    def kill_after(self, seconds):
        """Whether it was still at work."""
        self.process.join(seconds)
        self.process.kill()
        code, text = self.finish()
        assert code <= 0, text
        return code < 0

    def interrupt(self):
        os.kill(self.process.pid, signal.SIGINT)


def _call(function, arguments, starting, output):
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    starting.send(None)
    sys.exit(function(*arguments) or 0)


def mfd(home, *arguments):
    from metaflow_dagster.cli import main

    return main([*arguments, "--home", str(home)])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
