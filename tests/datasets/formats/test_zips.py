import gzip
import hashlib
import io
import zipfile

import polars as pl
import pytest

from metaflow_dagster.errors import Held


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize("name", ["parts.csv", "out/", "parts.dat"])
def test_one_file_reads_as_if_it_were_the_zip(folder, name):
    content = zipped({name.rstrip("/"): "a,b\n1,x\n", "__MACOSX/._parts.csv": "\0", "README.txt": "Parts", "d/": ""})
    read = folder.one(content, "a.ZIP")
    assert (read.rows, read.places) == ([("1", "x")], ["a.ZIP:2"])
    assert read.digests == {"a.ZIP": hashlib.sha256(content).hexdigest()}


def test_several_files_are_one_delivery(folder):
    pl.DataFrame({"a": ["3"]}).write_parquet(parquet := io.BytesIO())
    files = {"p10.parquet": parquet.getvalue(), "p2.csv.gz": gzip.compress(b"a\n2\n"), "p1.jsonl": '{"a": 1}'}
    folder.put("north.zip", zipped(files))
    folder.put("south.zip", zipped({"x.csv": "a\n4\n"}))
    read = folder.read("{region}.zip")
    assert read.rows == [("1", "north"), ("2", "north"), ("3", "north"), ("4", "south")]
    assert read.places[1::2] == ["north.zip/p2.csv.gz:2", "south.zip:2"]


SOUND = zipped({"a.csv": "a\n" + "".join(f"{n}\n" for n in range(99))})
FLAGS = SOUND.index(b"PK\x01\x02") + 8


@pytest.mark.parametrize(
    "content, message",
    [
        (SOUND[:-30], "damaged or cut short"),
        (SOUND[:60] + b"xx" + SOUND[62:], "damaged or cut short"),
        (SOUND[:FLAGS] + b"\x01" + SOUND[FLAGS + 1 :], "password"),
        (zipped({}), "no data file"),
        (zipped({"a.csv": "a\n1\n", "b.dat": "a\n2\n"}), r"a\.zip/b\.dat: .*Set format"),
        (zipped({"a.csv": "a\n" + "1\n" * 2**20}), "200 times its size"),
    ],
    ids=["cut", "changed", "locked", "empty", "unknown format", "too large"],
)
def test_held(folder, monkeypatch, content, message):
    monkeypatch.setattr("metaflow_dagster.datasets.formats.content.FREE_EXPANSION_BYTES", 2**20)
    with pytest.raises(Held, match=message):
        folder.one(content, "a.zip")
