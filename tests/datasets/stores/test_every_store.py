"""One behaviour for folders, Azure, S3 and SFTP."""

import hashlib
import time
from dataclasses import replace
from datetime import datetime

import pytest

from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.errors import Held, StillChanging
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec
from tests.object_stores import new_bucket, new_container
from tests.sftp_server import new_sftp_folder


class Lake:
    def __init__(self, connection):
        self.connection, self.store = connection, open_store(connection)

    def put(self, *paths, content=b"a\n1\n"):
        writer = open_store(self.connection)
        for path in paths:
            with writer.stage(path, ".staged") as local:
                local.write_bytes(content)
            writer.publish(path, ".staged")

    def files(self, path, ready=None, **parameters):
        return self.store.files(DatasetSpec("feed", path, self.connection, ready=ready), parameters)

    def paths(self, path, **options):
        return [file.path for file in self.files(path, **options)]

    def read(self, path):
        with self.store.local(self.files(path)[0]) as local:
            return local.read_bytes()


@pytest.fixture(params=["folder", "azure", "s3", "sftp"])
def lake(request, tmp_path):
    if request.param == "folder":
        return Lake(ConnectionSpec("lake", "folder", str(tmp_path / "lake")))
    connection = {"azure": new_container, "s3": new_bucket, "sftp": new_sftp_folder}[request.param]()
    return Lake(replace(connection, url=f"{connection.url}/zone"))


def test_a_folder_that_is_not_there_yet_has_no_files(lake):
    assert lake.paths("in/*.csv") == lake.paths("in/**/{table}/*.csv") == []


def test_files_come_by_date_and_then_with_numbers_in_order(lake):
    ordered = ["in/b/2026-03-01.csv", "in/a2/20260302.CSV", "in/a10/2026-03-02.csv"]
    lake.put(*ordered, "in/b/notes.csv")
    files = lake.files("in/{division}/{date}.csv")
    assert [file.path for file in files] == ordered
    assert (files[1].parameters, files[1].date, files[1].size) == ({"division": "a2"}, datetime(2026, 3, 2), 4)
    assert abs(files[1].modified - time.time()) < 60
    assert lake.paths("in/{division}/{date}.csv", division="b") == ordered[:1]


def test_any_depth_leaves_out_what_is_hidden_or_unfinished(lake):
    lake.put(
        "in/a.csv", "in/x/y/b.csv", "in/.x/c.csv", "in/.d.csv", "in/~$e.xlsx", "in/f.tmp", "in/g.part", "in2/h.csv"
    )
    assert lake.paths("in/**/*") == ["in/a.csv", "in/x/y/b.csv"]
    assert lake.paths("**/*") == ["in2/h.csv", "in/a.csv", "in/x/y/b.csv"]


def test_files_wait_for_the_marker_beside_them(lake):
    lake.put("in/1/a.csv", "in/2/a.csv", "in/_READY.txt", "in/2/_READY.txt")
    assert lake.paths("in/*/*", ready="_READY.txt") == ["in/2/a.csv"]
    lake.put("in/1/_READY.txt")
    assert lake.paths("in/1/*", ready="_READY.txt") == ["in/1/a.csv"]


def test_an_impossible_date_is_not_passed_over(lake):
    lake.put("in/2026-02-28.csv", "in/2026-02-30.csv")
    with pytest.raises(Held, match=r"in/2026-02-30\.csv.*Rename"):
        lake.files("in/{date}.csv")


@pytest.mark.parametrize("name", ["a b", "[ab]", "50%25 #1", "é{x}", "a+b&c='d'"])
def test_marks_in_names_stay_text(lake, name):
    lake.put(f"in/{name}/{name}.csv", "in/a/a.csv")
    (file,) = lake.files("in/{table}/{table}.csv", table=name)
    assert lake.store.digest(file) == hashlib.sha256(b"a\n1\n").hexdigest()
    assert {file.parameters["table"] for file in lake.files("in/{table}/*.csv")} == {"a", name}


def test_a_file_that_changed_since_it_was_listed_is_not_read(lake):
    lake.put("a.csv")
    (file,) = lake.files("*.csv")
    assert lake.files("*.csv")[0].signature == file.signature
    with pytest.raises(StillChanging, match=r"a\.csv"), lake.store.local(file):
        lake.put("a.csv", content=b"a\n2\n")
    with pytest.raises(StillChanging):
        lake.store.digest(file)
    assert lake.read("*.csv") == b"a\n2\n"


def test_a_file_that_went_away_is_not_read(lake):
    lake.put("a.csv")
    (file,) = lake.files("*.csv")
    lake.store.discard("a.csv", "a.csv")
    with pytest.raises(StillChanging), lake.store.local(file):
        pytest.fail("there is nothing to read")


def test_a_staged_file_shows_only_when_it_is_published(lake):
    lake.put("out/a.csv", content=b"old")
    with lake.store.stage("out/a.csv", ".a.1") as local:
        local.write_bytes(b"new")
    assert (lake.paths("out/*"), lake.read("out/*")) == (["out/a.csv"], b"old")
    for _ in range(2):
        lake.store.publish("out/a.csv", ".a.1")
    assert lake.read("out/*") == b"new"
    assert not lake.store.exists("out/.a.1")


def test_a_failed_or_discarded_write_leaves_nothing(lake):
    with pytest.raises(Held), lake.store.stage("out/a.csv", ".a.1") as local:
        local.write_bytes(b"half")
        raise Held("a bad row")
    with lake.store.stage("out/a.csv", ".a.2") as local:
        local.write_bytes(b"whole")
    assert lake.store.exists("out/.a.2")
    for _ in range(2):
        lake.store.discard("out/a.csv", ".a.2")
    assert not any(map(lake.store.exists, ["out/a.csv", "out/.a.1", "out/.a.2"]))


@pytest.mark.parametrize("size", [0, 17 * 2**20])
def test_an_empty_file_and_one_of_several_parts(lake, size):
    content = bytes(range(256)) * (size // 256)
    lake.put("a.csv", content=content)
    assert lake.read("a.csv") == content
