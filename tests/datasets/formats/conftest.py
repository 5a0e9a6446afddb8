from dataclasses import dataclass

import polars as pl
import pytest

from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.frames.names import PROBLEM, RECORD, UNPARSED, source_field
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec


@dataclass
class Read:
    columns: tuple
    rows: list  # bad ones too
    places: list
    problems: dict  # by place
    unparsed: dict
    digests: dict

    @property
    def names(self):
        return [column.name for column in self.columns]


class Folder:
    def __init__(self, root):
        self.root = root

    def dataset(self, path="**/*", **options):
        return DatasetSpec("feed", path, ConnectionSpec("home", "folder", str(self.root)), **options)

    def put(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def open(self, path="**/*", expected=(), sensitive=False, **options):
        dataset = self.dataset(path, **options)
        store = open_store(dataset.connection)
        return read_files(store, store.files(dataset, {}), dataset, expected, sensitive)

    def read(self, path="**/*", **options):
        with self.open(path, **options) as reading:
            frame = pl.concat(reading.chunks(), how="diagonal")
            assert frame[RECORD].to_list() == list(range(frame.height))
            places = reading.locate(frame[RECORD].to_list())
            problems, unparsed = (
                {place: text for place, text in zip(places, frame.get_column(name, default=[]), strict=False) if text}
                for name in (PROBLEM, UNPARSED)
            )
            rows = frame.select(map(source_field, range(len(reading.columns)))).rows()
            return Read(reading.columns, rows, places, problems, unparsed, reading.digests())

    def one(self, content, name="a.csv", **options):
        self.put(name, content)
        return self.read(name, **options)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    """For property tests, whose examples all write the same file."""
    return Folder(tmp_path_factory.mktemp("files"))


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr("metaflow_dagster.datasets.formats.content.BLOCK_BYTES", 16)
    monkeypatch.setattr("metaflow_dagster.datasets.formats.csv.reader.SMALL_BYTES", 0)


@pytest.fixture(params=["whole", "in tiny blocks"])
def any_blocks(request):
    if request.param != "whole":
        request.getfixturevalue("tiny_blocks")
