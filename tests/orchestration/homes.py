"""Scratch homes, and the processes that tests start on them."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager, suppress

import psutil

from metaflow_dagster import Home

WAIT_SECONDS = 300  # for a process or a page. It is long, since tests share two cores.

PARTS = {
    "datasets": "dataset,path\nfeed,in/{table}/*.csv",
    "tables": "table,source\ndw.part,feed\ndw.order,feed\ndw.other,feed",
    "columns": """
        table,column,type,key,references,source
        dw.part,part_key,bigint,surrogate,,
        dw.part,code,text,business,,
        dw.part,weight,int,,,
        dw.order,number,int,business,,
        dw.order,part_key,,,dw.part,part
        dw.other,code,text,business,,
        """,
}
STAGED = {
    "datasets": "dataset,path\ndays,in/{date}.csv",
    "tables": "table,source,load\nstg.part,days,replace\ndw.part,stg.part,merge",
    "columns": """
        table,column,type,key,scd
        dw.part,part_key,bigint,surrogate,
        dw.part,code,text,business,
        dw.part,colour,text,,2
        """,
}
ERP = '[connections.erp]\nurl = "sqlite:///erp.sqlite"'
_HOOK = """
    import json, pathlib, sys, time
    with open(pathlib.Path(__file__).with_name("hooks.log"), "a") as log:
        print(json.dumps([sys.argv[1], sys.stdin.read()]), file=log)
    while sys.argv[1] == "before" and pathlib.Path(__file__).with_name("pause").exists():
        time.sleep(0.1)
    """


class Scratch:
    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)

    def put(self, name, text):
        """Whole or not at all, since a daemon may be looking."""
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.tmp")
        draft.write_text(textwrap.dedent(text).strip() + "\n", encoding="utf-8")
        draft.replace(target)

    def read(self, name):
        return (self.path / name).read_text(encoding="utf-8")

    def seeds(self, settings=None, **files):
        for name, text in files.items():
            self.put(f"metadata_seeds/{name}.csv", text)
        if settings is not None:
            self.put("metadata_seeds/settings.toml", settings)
        return self

    def sample(self):
        Home.init(self.path)
        return self

    def with_hooks(self):
        """They log their calls, and `before` waits while the file `pause` exists."""
        self.put("hook.py", _HOOK)
        command = [sys.executable, str(self.path / "hook.py")]
        lines = [f"{name} = {json.dumps([*command, name])}" for name in ("before", "after", "on_failure")]
        return self.seeds(settings="\n".join(["[hooks]", *lines]))

    def hook_calls(self):
        log = self.path / "hooks.log"
        return [json.loads(line)[0] for line in log.read_text().splitlines()] if log.exists() else []

    def rows(self, sql):
        return Home(self.path).query(sql).rows()

    def states(self):
        return {table.table: table.state for table in Home(self.path).status().tables}

    def is_loaded(self):
        return set(self.states().values()) == {"loaded"}

    def contents(self, times=False):
        """Every warehouse table's rows. Without `times`, as they would be in any home with the same input."""
        varying = () if times else ("_inserted", "_last_updated", "_load_id")
        home, tables = Home(self.path), {}
        for table in home.catalog().select(()):
            if table.target is None:
                frame = home.query('select * from "{}"."{}"'.format(*table.name.split(".", 1)))
                tables[table.name] = sorted(map(repr, frame.drop(varying, strict=False).rows(named=True)))
        return tables

    def command(self, *arguments, **variables):
        return subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=self.path,
            env=environment(**variables),
            capture_output=True,
            text=True,
            timeout=WAIT_SECONDS,
        )

    @contextmanager
    def process(self, log, *arguments, **variables):
        with (self.path / log).open("w") as output:
            process = psutil.Popen(
                [sys.executable, "-m", *arguments],
                cwd=self.path,
                env=environment(**variables),
                stdout=output,
                stderr=output,
            )
        try:
            yield process
        finally:
            stop(process)
            print(f"--- {log}\n{self.read(log)[-6000:]}")


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("MFD_HOME", "DAGSTER_HOME")}
    return inherited | variables


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def living(processes):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if lives(process)]


def stop(process):
    if process.poll() is None:
        started = family(process)
        process.send_signal(signal.SIGINT)
        with suppress(psutil.TimeoutExpired):
            process.wait(20)
        kill(started)


def eventually(condition, what):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.5)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def erp(scratch, *statements):
    """Runs SQL in the SQLite database that `ERP` connects to."""
    with closing(sqlite3.connect(scratch.path / "erp.sqlite")) as database:
        database.executescript(";".join(statements))
