"""A PostgreSQL server of the test's own crashes and comes back in the middle of a load."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from metaflow_dagster.errors import Unavailable
from tests.homes import ScratchHome
from tests.operations import story
from tests.operations.processes import unix_only
from tests.servers import server


class Server:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        self._owner = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}  # it refuses root
        if self._owner:
            shutil.chown(folder, **self._owner)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self._port}/postgres"
        self._call("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")

    def control(self, action):
        """Stops as a crash does, so that starting replays the log."""
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
        self._call("pg_ctl", action, "-w", "-m", "immediate", "-l", "log", "-o", options)

    def _call(self, program, *arguments):
        command = [self._programs / program, *arguments, "-D", "data"]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, **self._owner)


@pytest.fixture
def own_server():
    programs = Path(server("postgres_bin"))
    with tempfile.TemporaryDirectory() as folder:
        own = Server(programs, folder)
        own.control("start")
        yield own
        own.control("stop")


@unix_only
def test_restarts_in_mid_load_lose_nothing(own_server, tmp_path):
    calm, home = ScratchHome(tmp_path / "calm"), ScratchHome(tmp_path / "home", own_server.url)
    for each in (calm, home):
        story.first_days(each)
    for table, threads in (("dw.customer", 1), ("dw.sale", 2)):

        def restart(progress, table=table):
            if progress.table == table and progress.rows:
                own_server.control("restart")

        home.settings(f"parallel = {threads}")
        with pytest.raises(Unavailable, match=r"warehouse.*(failed|lost)"):
            home.run(progress=restart)
    assert calm.load() and home.load()
    assert story.differences(story.content(home), story.content(calm)) == []
