"""The repository: what it records of the seeds and sources, its views, and racing writers."""

import subprocess
import sys
import uuid
from contextlib import contextmanager
from datetime import datetime

import pytest
import sqlalchemy as sa

from metaflow_dagster.errors import Refused, Unavailable
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.catalog import FoundTable, build_catalog
from metaflow_dagster.metadata.column_types import INT
from metaflow_dagster.metadata.seeds import read_seeds
from metaflow_dagster.repository import Repository, vault
from metaflow_dagster.repository.rows import HarvestedSource, SeenSchema
from tests.servers import server

SEEDS = {
    "datasets.csv": "dataset,path,connection,x_owner\nfeed,in/{table}.csv,,Sales\nerp_table,main.{table},erp\n",
    "tables.csv": "table,source,load,x_tier\ndw.shop,feed,,gold\ndw.part,feed\nstaging.*,erp_table,replace\n",
    "columns.csv": "table,column,type,key,references,x_pii\ndw.*,code,text,business,,no\n"
    "dw.part,shop,,,dw.shop\ndw.part,qty,int\n",
}
ERP = '[connections.erp]\nurl = "postgresql://u:hunter-22@127.0.0.1/erp"\noptions = { password = "other-33" }\n'


@contextmanager
def scratch_database():
    admin = sa.create_engine(server("postgres"), isolation_level="AUTOCOMMIT")
    name = f"repository_{uuid.uuid4().hex}"
    with admin.connect() as connection:
        connection.exec_driver_sql(f"create database {name}")
        yield admin.url.set(database=name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"drop database {name} with (force)")
    admin.dispose()


class Place:
    def __init__(self, path, url):
        self.path, self.url = path, url
        (path / "metadata_seeds").mkdir()
        for name, text in {**SEEDS, "settings.toml": f"repository = '{url}'\n{ERP}"}.items():
            self.put(name, text)

    def put(self, name, text):
        (self.path / "metadata_seeds" / name).write_text(text)

    @property
    def seeds(self):
        return read_seeds(self.path)

    def open(self):
        return Repository(self.seeds.settings)

    def record(self):
        with self.open() as repository:
            repository.record_seeds(self.seeds, build_catalog(self.seeds))

    def sql(self, query):
        with sa.create_engine(self.url, poolclass=sa.NullPool).begin() as connection:
            result = connection.execute(sa.text(query) if isinstance(query, str) else query)
            return [tuple(row) for row in result] if result.returns_rows else []

    def dump(self):
        return {(name, repr(row)) for name, table in vault.METADATA.tables.items() for row in self.sql(table.select())}


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    if request.param == "sqlite":
        yield Place(tmp_path, f"sqlite:///{(tmp_path / '.mfd/repository.sqlite').as_posix()}")
    else:
        with scratch_database() as url:
            yield Place(tmp_path, url)


def test_the_views_show_tables_columns_dependencies_and_extras(place):
    place.record()
    tables = place.sql("select table_name, cast(extras as text) from current_tables order by 1")
    assert tables[1] == ("dw.shop", '{"x_tier": "gold"}')
    columns = "select column_name, type, key_kind from current_columns where table_name = 'dw.part' order by 1"
    assert place.sql(columns) == [("code", "text", "business"), ("qty", "int", None), ("shop", "text", None)]
    needs = "select kind, upstream_name from current_dependencies where name = 'dw.part' order by 1"
    assert place.sql(needs) == [("reference", "dw.shop"), ("source", "feed")]
    datasets = place.sql("select dataset_name, connection_name from current_datasets order by 1")
    assert datasets == [("erp_table", "erp"), ("feed", "home")]


def test_unchanged_seeds_add_no_row_and_a_change_only_adds(place):
    place.record()
    before = place.dump()
    place.record()
    assert place.dump() == before
    place.put("columns.csv", SEEDS["columns.csv"].replace("qty,int", "qty,bigint"))
    place.record()
    assert before < place.dump()
    assert [name for name, _ in place.dump() - before] == ["sat_dataset_columns"]


def test_what_leaves_the_seeds_leaves_the_views_and_can_return(place):
    counts = "select (select count(*) from current_columns), (select count(*) from current_dependencies)"
    place.record()
    [(columns, dependencies)] = place.sql(counts)
    place.put("columns.csv", SEEDS["columns.csv"].replace("dw.part,shop,,,dw.shop\n", ""))
    place.record()
    assert place.sql(counts) == [(columns - 1, dependencies - 1)]
    place.put("columns.csv", SEEDS["columns.csv"])
    place.record()
    assert place.sql(counts) == [(columns, dependencies)]


def test_no_secret_is_stored(place):
    place.record()
    stored = repr(place.dump())
    assert "127.0.0.1/erp" in stored
    assert "hunter-22" not in stored
    assert "other-33" not in stored


def test_a_table_once_found_stays_until_the_wildcard_looks_elsewhere(place):
    [wildcard] = place.seeds.wildcards
    with place.open() as repository:
        assert repository.found([wildcard]) == {"staging.*": []}
        repository.record_found(wildcard, [FoundTable("a", ("id",)), FoundTable("b")])
        repository.record_found(wildcard, [FoundTable("B")])
        assert repository.found([wildcard]) == {"staging.*": [FoundTable("B"), FoundTable("a", ("id",))]}
        place.put("datasets.csv", SEEDS["datasets.csv"].replace("main.", "other."))
        assert repository.found(place.seeds.wildcards) == {"staging.*": []}


def test_a_noted_schema_is_kept_once_and_exactly(place):
    columns = (SourceColumn("a\0'b", INT), SourceColumn(""), SourceColumn("site", origin="parameter"))
    drift = ({"kind": "added", "column": "x", "detail": ""},)
    seen = SeenSchema("dw.part", "in/1.csv", datetime(2026, 3, 1, 1, 2, 3, 456), columns, drift, held=True)
    with place.open() as repository:
        repository.record_schemas([seen])
        repository.record_schemas([seen])
        repository.record_schemas([])
        assert repository.history() == [seen]


def test_only_a_complete_harvest_marks_a_source_as_gone(place):
    erp = place.seeds.settings.connections["erp"]
    source = HarvestedSource("erp:main.a", (SourceColumn("id\0", INT),), {"path": "main.a"})
    with place.open() as repository:
        assert [repository.record_sources(erp, [source]) for _ in range(2)] == [1, 0]
        repository.record_sources(erp, [], complete=False)
        assert [seen.columns for seen in repository.history()] == [source.columns]
        repository.record_sources(erp, [])
        assert [seen.columns for seen in repository.history()] == [source.columns, None]


def test_a_satellite_for_a_new_kind_is_added_and_changes_no_other_table(place):
    place.record()
    before = place.dump()
    place.sql("drop table sat_dataset_object_store")
    place.record()
    assert place.dump() == before


def test_a_newer_format_is_refused(place):
    place.record()
    place.sql(vault.FORMAT.insert().values(version=vault.FORMAT_VERSION + 1))
    with pytest.raises(Refused, match="Upgrade"):
        place.record()
    with place.open() as repository, pytest.raises(Refused, match="Upgrade"):
        repository.history()


RACER = """
import sys
from pathlib import Path
from metaflow_dagster.metadata.catalog import build_catalog
from metaflow_dagster.metadata.seeds import read_seeds
from metaflow_dagster.repository import Repository
seeds = read_seeds(Path(sys.argv[1]))
print(flush=True), input()
Repository(seeds.settings).record_seeds(seeds, build_catalog(seeds))
"""


def test_racing_processes_create_it_once_and_write_each_row_once(place):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, place.path], bufsize=0, **pipes) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
    for racer in racers:
        racer.communicate(timeout=60)
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert place.sql("select max(version), count(*) from sat_dataset_table") == [(1, 3)]


def test_a_file_that_is_no_database_is_named_with_the_remedy(tmp_path):
    (tmp_path / "broken.sqlite").write_text("not a database, but long enough to be read as one")
    with pytest.raises(Unavailable, match=r"broken\.sqlite.*settings\.toml"):
        Place(tmp_path, "sqlite:///broken.sqlite").record()


def test_reading_creates_no_file(tmp_path):
    with Place(tmp_path, "sqlite:///new/repository.sqlite").open() as repository:
        assert repository.history() == []
    assert not (tmp_path / "new").exists()
