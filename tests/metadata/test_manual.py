"""docs/seeds.md is current, and its examples are valid."""

import re
from pathlib import Path

from metaflow_dagster.metadata.manual import refreshed, sections
from tests.metadata.seed_homes import catalog_of

PAGE = (Path(__file__).parents[2] / "docs/seeds.md").read_text(encoding="utf-8")


def test_the_page_is_current():
    assert refreshed(PAGE) == PAGE, "run: python -m metaflow_dagster.metadata.manual docs/seeds.md"
    assert all(section in PAGE for section in sections().values())


def test_its_examples_make_a_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ERP_PASSWORD", "word")
    seeds = dict(re.findall(r"```(?:csv|toml) (\w+)\.\w+\n(.*?)```", PAGE, re.DOTALL))
    catalog = catalog_of(tmp_path, **seeds)
    assert catalog.table("dw.part").versioned and set(catalog.settings.connections) == {"erp", "lake"}
