import errno
import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from metaflow_dagster.datasets.stores import folder, listing, open_store
from metaflow_dagster.errors import Held, StillChanging, Unavailable
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec

not_on_windows = pytest.mark.skipif(os.name == "nt", reason="links and raw bytes in names need Unix")


def put(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("a\n")


def lister(root):
    connection = ConnectionSpec("share", "folder", str(root))
    store = open_store(connection)
    return store, lambda path, **parameters: store.files(DatasetSpec("feed", path, connection), parameters)


@pytest.fixture
def opened(monkeypatch):
    folders, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: folders.append(path) or scandir(path))
    return folders


def test_the_metadata_may_point_outside_the_connection(tmp_path):
    put(tmp_path, "home [1]/x", "data/a.csv")
    store, files = lister(tmp_path / "home [1]")
    for path in ("../data/a.csv", f"{tmp_path.as_posix()}/data/a.csv"):
        (file,) = files(path.replace("a.csv", "*.csv"))
        with store.local(file) as local:
            assert (file.path, local.read_text()) == (path, "a\n")


def test_a_folder_that_cannot_be_read_is_not_an_empty_one(tmp_path, monkeypatch):
    def denied(path):  # real permissions would not stop root
        raise PermissionError(errno.EACCES, "Permission denied", path)

    put(tmp_path, "in/a.csv")
    monkeypatch.setattr(os, "scandir", denied)
    with pytest.raises(Unavailable, match="'share': Permission denied"):
        lister(tmp_path)[1]("in/*.csv")


def test_a_file_in_the_way_of_a_target_is_reported(tmp_path):
    put(tmp_path, "out")
    with pytest.raises(Unavailable, match=r"write .*out/a\.csv"), lister(tmp_path)[0].stage("out/a.csv", ".a"):
        pytest.fail("there is nowhere to write")


def test_a_target_that_is_open_in_excel_is_written_once_it_is_closed(tmp_path, monkeypatch):
    def denied(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    put(tmp_path, "out/a.xlsx")
    store = lister(tmp_path)[0]
    with store.stage("out/a.xlsx", ".a") as staged:
        staged.write_text("new")
    with monkeypatch.context() as windows:
        windows.setattr(folder, "_WINDOWS", True)
        windows.setattr(Path, "replace", denied)
        with pytest.raises(Unavailable, match=r"out/a\.xlsx.*Excel.*Close it"):
            store.publish("out/a.xlsx", ".a")
    store.publish("out/a.xlsx", ".a")
    assert (tmp_path / "out/a.xlsx").read_text() == "new"


@not_on_windows
def test_on_windows_a_signature_follows_the_time_of_change_and_not_of_creation(tmp_path, monkeypatch):
    times = {"ChangeTime": datetime(2062, 3, 1, tzinfo=UTC)}
    win32file = SimpleNamespace(
        CreateFile=lambda *_: SimpleNamespace(Close=lambda: None),
        GetFileInformationByHandleEx=lambda *_: times,
        OPEN_EXISTING=3,
        FileBasicInfo=0,
    )
    monkeypatch.setitem(sys.modules, "win32file", win32file)
    monkeypatch.setitem(sys.modules, "pywintypes", SimpleNamespace(error=OSError))
    monkeypatch.setattr(folder, "_WINDOWS", True)
    put(tmp_path, "a.csv")
    store, files = lister(tmp_path)
    (file,) = files("*.csv")
    assert file.modified == times["ChangeTime"].timestamp()
    with pytest.raises(StillChanging), store.local(file):
        times["ChangeTime"] = datetime(2062, 3, 2, tzinfo=UTC)


@not_on_windows
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_rewritten_target_keeps_its_mode(tmp_path, mode):
    put(tmp_path, "out/a.csv")
    (tmp_path / "out/a.csv").chmod(mode)
    store = lister(tmp_path)[0]
    with store.stage("out/a.csv", ".a") as staged:
        staged.write_text("new")
        assert staged.stat().st_mode & 0o077 == 0
    store.publish("out/a.csv", ".a")
    assert (tmp_path / "out/a.csv").stat().st_mode & 0o777 == mode


def test_only_folders_that_can_hold_a_match_are_opened(tmp_path, opened):
    put(tmp_path, *(f"in/{table}/2026/a.csv" for table in "abc"), "in/a/old/a.csv")
    assert len(lister(tmp_path)[1]("in/{table}/{date:%Y}/*.csv", table="a")) == 1
    assert len(opened) == 2


def test_tables_share_a_listing_until_the_folder_changes(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(listing, "_SETTLED_SECONDS", 0.05)
    monkeypatch.setattr(listing, "_SHARED_SECONDS", 60)
    put(tmp_path, "a_1.csv", "b_1.csv")
    time.sleep(0.1)
    files = lister(tmp_path)[1]
    assert [len(files("{table}_*.csv", table=table)) for table in "abc"] == [1, 1, 0]
    assert len(opened) == 1
    put(tmp_path, "c_1.csv")
    assert len(files("{table}_*.csv", table="c")) == 1


def test_half_a_file_is_not_a_bad_file(tmp_path):
    put(tmp_path, "a.csv")
    store, files = lister(tmp_path)
    with pytest.raises(StillChanging), store.local(files("*.csv")[0]) as local:
        local.write_text("a\n1\n")
        raise Held("a quote is not closed")


@not_on_windows
def test_links_are_followed_but_not_in_circles(tmp_path):
    put(tmp_path, "in/a.csv", "far/b.csv")
    (tmp_path / "in/link").symlink_to(tmp_path / "far")
    (tmp_path / "far/back").symlink_to(tmp_path / "in")
    assert [file.path for file in lister(tmp_path)[1]("in/**/*.csv")] == ["in/a.csv", "in/link/b.csv"]


@not_on_windows
def test_a_link_to_nothing_is_reported(tmp_path):
    (tmp_path / "a.csv").symlink_to(tmp_path / "gone")
    with pytest.raises(Unavailable, match=r"a\.csv"):
        lister(tmp_path)[1]("*.csv")


@not_on_windows
def test_a_name_that_is_not_text_is_reported(tmp_path):
    put(tmp_path, os.fsdecode(b"caf\xe9.csv"))
    with pytest.raises(Held, match=r"caf\?\.csv"):
        lister(tmp_path)[1]("*.csv")
