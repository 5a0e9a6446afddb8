"""What is particular to SFTP, against OpenSSH: logins, host keys, links and lost connections."""

import json
import os
import re
import shutil
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.errors import MetadataError, Unavailable
from metaflow_dagster.metadata.specs import DatasetSpec
from tests.servers import server
from tests.sftp_server import fingerprint, new_sftp_folder, server_file

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs OpenSSH's server")


@pytest.fixture
def drop(home):
    """The server's folder with one file, as this machine sees it. The home has a table that reads it."""
    folder = server_file("files") / uuid.uuid4().hex
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "a.csv").write_text("code\nA\n")
    os.utime(folder / "a.csv", (1e9, 1e9))
    home.one_table([{"table": "dw.part", "column": "code"}], "**/*.csv", {"connection": "drop"}, load="append")
    yield folder
    shutil.rmtree(folder)


def connect(home, folder, url=None, **options):
    cells = ", ".join(f"{name} = {json.dumps(str(value))}" for name, value in options.items())
    home.settings(f'[connections.drop]\nurl = "{url or server("sftp")}{folder}"\noptions = {{ {cells} }}')


def failure(home):
    (table,) = home.run().tables
    return table.failure


def password():
    return server_file("password").read_text().strip()


def new_key(path, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return Path(f"{path}.pub")


def test_the_manuals_example_loads_each_file_once(home, drop):
    manual = (Path(__file__).parents[3] / "docs/connections.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```toml\n(\[connections\.drop\].*?)```", manual, re.DOTALL)
    example = example.replace("sftp://loader@files.example.com/outbox", f"{server('sftp')}{drop}")
    home.settings(re.sub(r'SHA256:[^"]+', fingerprint(), example))
    home.put("keys/loader", server_file("user_key").read_bytes())
    home.load()
    (drop / "b.csv").write_text("code\nB\n")
    assert [load.delivery for load in home.load()] == ["b.csv"]
    assert (home.load(), home.rows("code")) == ([], [("A",), ("B",)])
    assert home.harvest().ok


def test_a_password_works_in_the_url_or_the_options_and_a_wrong_one_is_not_shown(home, drop):
    connect(home, drop, password="not-the-password", fingerprint=fingerprint())
    assert "refused the login" in (reason := failure(home)) and "not-the-password" not in reason
    connect(home, drop, password=password(), fingerprint=fingerprint())
    assert len(home.load()) == 1
    connect(home, "/~/nowhere", server("sftp").replace("@", f":{password()}@"), fingerprint=fingerprint())
    assert "/~/nowhere/ of connection 'drop' is not there" in (reason := failure(home)) and password() not in reason
    connect(home, f"/~/{drop.name}", server("sftp").replace("@", f":{password()}@"), fingerprint=fingerprint())
    assert (home.load(), home.rows("code")) == ([], [("A",)])


def test_a_key_with_a_passphrase(home, drop):
    key = shutil.copy(server_file("user_key"), home.path / "key")
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-N", "open sesame", "-f", key], check=True)
    for wrong in ({}, {"passphrase": "shut sesame"}):
        connect(home, drop, identity_file="key", fingerprint=fingerprint(), **wrong)
        assert "passphrase" in (reason := failure(home)) and "sesame" not in reason
    connect(home, drop, identity_file="key", passphrase="open sesame", fingerprint=fingerprint())
    assert len(home.load()) == 1


def test_an_unknown_host_is_refused_and_the_remedy_works(home, drop):
    home.put("known_hosts", "")
    connect(home, drop, password=password(), known_hosts="known_hosts")
    (shown,) = re.findall(r'is not known.*fingerprint = "(.+)"', failure(home))
    assert shown == fingerprint()
    connect(home, drop, password=password(), fingerprint=shown)
    assert len(home.load()) == 1


def test_a_host_with_another_key_is_refused(home, drop):
    other, host = new_key(home.path / "other"), f"[127.0.0.1]:{server('sftp').rpartition(':')[2]}"
    connect(home, drop, password=password(), fingerprint=fingerprint(other))
    assert f"{fingerprint()}, which is not the fingerprint" in failure(home)
    connect(home, drop, password=password(), known_hosts="known_hosts")
    home.put("known_hosts", f"{host} {other.read_text()}")
    assert "not the one in known_hosts" in failure(home)
    home.put("known_hosts", f"{host} {server_file('host_key.pub').read_text()}")
    assert len(home.load()) == 1


def test_a_server_that_is_down_is_a_failure(home, drop):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        connect(home, drop, f"sftp://me@127.0.0.1:{unused.getsockname()[1]}", password="word", fingerprint="SHA256:x")
        assert failure(home).startswith("Cannot open connection 'drop'")


def test_links_are_followed_once_and_a_folder_that_cannot_be_read_is_a_failure(home, drop):
    connect(home, drop, password=password(), fingerprint=fingerprint())
    (drop / "loop").symlink_to(drop)
    (drop / "shut").mkdir(0)
    try:
        assert "Permission denied" in failure(home)
    finally:
        (drop / "shut").rmdir()
    (drop / "b.csv").symlink_to(drop / "b.txt")
    assert "b.csv is a link to nothing" in failure(home)
    (drop / "b.txt").write_text("code\nB\n")
    home.load()
    assert home.rows("code") == [("A",), ("B",)]


def test_a_rewritten_target_keeps_its_mode(home, drop):
    connect(home, drop, password=password(), fingerprint=fingerprint())
    home.seeds(
        datasets=[{"dataset": "feed", "path": "in.csv"}, {"dataset": "out", "path": "x/out.csv", "connection": "drop"}],
        tables=[{"table": "dw.part", "source": "feed", "load": "replace", "target": "out"}],
    )
    home.load("in.csv", "code A")
    (drop / "x/out.csv").chmod(0o640)
    home.load("in.csv", "code B")
    assert [(file.read_text(), file.stat().st_mode & 0o777) for file in (drop / "x").iterdir()] == [
        ("code\nB\n", 0o640)
    ]


def test_a_connection_that_was_dropped_is_opened_again():
    connection = new_sftp_folder()
    store = open_store(connection)
    with pytest.raises(Unavailable, match="Cannot read"):
        store._client.call("read", "", lambda sftp: (sftp.get_channel().get_transport().close(), sftp.stat(".")))
    assert store.files(DatasetSpec("feed", "*.csv", connection), {}) == []


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ('url = "sftp://host/folder"', "sftp://user@host/folder"),
        ('url = "sftp://me:se/cret@host/folder"', "%2F"),
        ('url = "sftp://me@host"\noptions = { fingerprnt = "x" }', "Did you mean 'fingerprint'"),
    ],
)
def test_faults_in_the_settings(home, settings, says):
    home.one_table([{"table": "dw.part", "column": "code"}], load="append")
    home.settings(f"[connections.drop]\n{settings}")
    with pytest.raises(MetadataError, match=says) as raised:
        home.validate()
    assert "cret" not in str(raised.value)
