"""What takes a PostgreSQL server of the test's own: crashing it, and looking into its files."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from metaflow_dagster.errors import Unavailable
from tests.homes import DATED, ScratchHome, dimension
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

    def has_in_its_tables_files(self, text):
        files = Path(self._folder, "data/base").glob("*/*")
        return any(text.encode() in file.read_bytes() for file in files if file.is_file())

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


@unix_only
def test_erase_clears_the_servers_files_of_rows_that_were_deleted_earlier(own_server, tmp_path):
    home = ScratchHome(tmp_path, own_server.url)
    home.one_table(dimension(email={"scd": "2", "sensitive": "true"}, qty={"type": "int"}), path=DATED, max_rejects="1")
    for day, qty in ((1, 1), (2, 2), (3, "many")):
        home.load(f"in/2026-03-0{day}.csv", f"code,email,qty A,hush{day}@example.org,{qty}")
    home.undo("dw.part")
    home.execute("checkpoint")
    assert own_server.has_in_its_tables_files("hush3@")
    home.erase("dw.part", "A")
    home.execute("checkpoint")
    assert not own_server.has_in_its_tables_files("@example.org")
