"""Writes seeds from short texts, and builds their catalog."""

import csv
import io

import pytest

from metaflow_dagster.errors import MetadataError
from metaflow_dagster.metadata.catalog import build_catalog
from metaflow_dagster.metadata.seeds import read_seeds

ERP = '[connections.erp]\nurl = "sqlite:///erp.sqlite"\n'
FEED = {"dataset": "feed", "path": "in/{table}/*.csv"}
DATABASE = {"dataset": "db", "connection": "erp", "path": "main.{table}"}
LAKE = {"dataset": "lake", "path": "out/{table}.csv"}


def table(name="dw.part", **cells):
    return {"table": name, "source": "feed", **cells}


def landed(name, **cells):
    return table(name, **{"load": "replace", **cells})


def column(name, of="dw.part", **cells):
    return {"table": of, "column": name, **cells}


def keys(of="dw.part", business="code"):
    parts = [column(name, of, type="text", key="business") for name in business.split()]
    return [column("sk", of, key="surrogate"), *parts]


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def write(home, tables=None, columns=None, datasets=(FEED, DATABASE, LAKE), settings=ERP, **others):
    """Each seed is a list of rows, a text or bytes. By default, dw.part with its keys."""
    folder = home / "metadata_seeds"
    folder.mkdir(parents=True, exist_ok=True)
    columns = keys() if columns is None and tables is None else columns
    seeds = dict(datasets=datasets, tables=tables or [table()], columns=columns, **others)
    for name, rows in seeds.items():
        if rows:
            text = rows if isinstance(rows, str | bytes) else as_csv(rows)
            (folder / f"{name}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    (folder / "settings.toml").write_text(settings, encoding="utf-8")
    return home


def catalog_of(home, found=None, **seeds):
    return build_catalog(read_seeds(write(home, **seeds) if seeds else home), found or {})


def problems_of(home, found=None, **seeds):
    with pytest.raises(MetadataError) as raised:
        catalog_of(home, found, **seeds)
    return [str(problem).removeprefix("metadata_seeds/") for problem in raised.value.problems]


def assert_one(problems, place, *words):
    assert len(problems) == 1, problems
    assert problems[0].startswith(f"{place}: "), problems
    assert all(word in problems[0] for word in words), problems
