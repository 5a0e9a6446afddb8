"""Load order, lineage and selection."""

import random
import time

import pytest

from metaflow_dagster.errors import UsageError
from tests.metadata.seed_homes import FEED, assert_one, catalog_of, column, keys, landed, problems_of, table, write

QUERY = {"dataset": "joined", "connection": "warehouse", "path": "q.sql"}


def referring(names, references, **cells):
    columns = [column(f"to_{parent}", f"dw.{child}", references=f"dw.{parent}") for child, parent in references]
    return {"tables": [table(f"dw.{name}", **cells.get(name, {})) for name in names], "columns": keys("dw.*") + columns}


def test_tables_load_after_sources_and_parents_and_otherwise_as_listed(tmp_path):
    catalog = catalog_of(tmp_path, **referring("zabc", ["ab", "aa"], b={"source": "DW.C"}))
    assert list(catalog.tables) == ["dw.z", "dw.c", "dw.b", "dw.a"]
    assert (catalog.parents("dw.a"), catalog.upstream("dw.a")) == (("dw.b", "dw.a"), ("dw.b",))
    assert (catalog.sources("dw.b"), catalog.dependents("dw.c"), catalog.children("DW.B")) == (
        ("dw.c",),
        ("dw.b",),
        ("dw.a",),
    )


@pytest.mark.parametrize(
    ("references", "cells", "order"),
    [
        (["ab", "ba"], {}, "abc"),
        (["ab", "bc", "ca"], {}, "abc"),
        (["ba"], {"a": {"source": "dw.b"}}, "bac"),
        (["ab", "ba"], {"a": {"stage": "2"}, "b": {"stage": "1"}}, "bac"),
    ],
)
def test_tables_that_refer_to_each_other(tmp_path, references, cells, order):
    assert list(catalog_of(tmp_path, **referring("abc", references, **cells)).tables) == [
        f"dw.{name}" for name in order
    ]


@pytest.mark.parametrize("seed", range(20))
def test_only_references_within_a_cycle_are_not_waited_for(tmp_path, seed):
    pairs = [child + parent for child in "abcdefg" for parent in "abcdefg"]
    catalog = catalog_of(tmp_path, **referring("abcdefg", random.Random(seed).sample(pairs, 11)))
    order = list(catalog.tables)
    for name in order:
        assert all(order.index(needed) < order.index(name) for needed in catalog.upstream(name))
        for parent in set(catalog.parents(name)) - set(catalog.upstream(name)):
            assert catalog.table(name) in catalog.select([f"+{parent}"])


def test_a_cycle_of_sources_is_named(tmp_path):
    tables = [landed("dw.a", source="dw.b"), landed("dw.b", source="dw.c"), landed("dw.c", source="dw.a")]
    assert_one(problems_of(tmp_path, tables=tables), "tables.csv:2", "dw.a <- dw.b <- dw.c <- dw.a")


def test_stages_order_a_project_without_being_dependencies(tmp_path):
    stages = {"a": ("x", 10), "b": ("y", 1), "c": ("x", 2), "d": ("x", -1)}
    tables = [landed(f"dw.{name}", project=project, stage=stage) for name, (project, stage) in stages.items()]
    catalog = catalog_of(tmp_path, tables=tables)
    assert list(catalog.tables) == ["dw.b", "dw.d", "dw.c", "dw.a"]
    assert (catalog.earlier_stages("dw.a"), catalog.upstream("dw.a")) == (("dw.d", "dw.c"), ())


def test_a_stage_cannot_come_before_its_source(tmp_path):
    tables = [landed("dw.a", source="dw.b", stage="1"), landed("dw.b", stage="2")]
    (problem,) = problems_of(tmp_path, tables=tables)
    assert "dw.a needs dw.b" in problem and "stage 1" in problem


@pytest.mark.parametrize(
    ("query", "sources"),
    [
        (
            'with c as (from raw.a) select * from c join RAW."B" using (id) join other.x on true; -- raw.c',
            {"raw.a", "raw.b"},
        ),
        (
            "select * from warehouse.raw.{from} where day = {day} and x in (select x from raw.b_current)",
            {"raw.a", "raw.b"},
        ),
        ("select * from c, range(3)", {"main.c"}),
    ],
)
def test_a_warehouse_query_names_its_sources(tmp_path, query, sources):
    (tmp_path / "q.sql").write_text(query)
    tables = [landed("dw.x", source="joined", parameters="from=a"), *map(landed, ["raw.a", "raw.b", "raw.c", "main.c"])]
    assert set(catalog_of(tmp_path, datasets=[FEED, QUERY], tables=tables).sources("dw.x")) == sources


def test_each_table_may_have_its_own_query_in_any_usual_encoding(tmp_path):
    (tmp_path / "a.sql").write_text("select 'é' from raw.x", encoding="utf-16")
    (tmp_path / "b.sql").write_text("select 'é' from dw.a", encoding="cp1252")
    tables = [landed("dw.b", source="joined"), landed("dw.a", source="joined")]
    catalog = catalog_of(tmp_path, datasets=[dict(QUERY, path="{table}.sql")], tables=tables)
    assert [t.dataset.query for t in catalog.tables.values()] == ["select 'é' from raw.x", "select 'é' from dw.a"]
    (tmp_path / "b.sql").write_text("select 1")
    assert catalog_of(tmp_path).fingerprint != catalog.fingerprint
    (tmp_path / "b.sql").unlink()
    assert_one(problems_of(tmp_path), "tables.csv:2", "'b.sql'")


def test_a_warehouse_path_names_its_source(tmp_path):
    seeds = {
        "datasets": [FEED, dict(QUERY, path="raw.{table}")],
        "tables": [landed("dw.a", source="joined"), landed("raw.a")],
    }
    assert catalog_of(tmp_path, **seeds).sources("dw.a") == ("raw.a",)


@pytest.mark.parametrize("query", ["select * form raw.a", "delete from raw.a", "select 1; select 2", "-- to do"])
def test_a_warehouse_query_that_is_none(tmp_path, query):
    (tmp_path / "q.sql").write_text(query)
    assert_one(
        problems_of(tmp_path, datasets=[QUERY], tables=[landed("dw.x", source="joined")]), "datasets.csv:2", "q.sql"
    )


@pytest.fixture
def chain(tmp_path):
    cells = {
        "a": {"project": "Sales", "stage": "1"},
        "b": {"source": "dw.a", "project": "Sales", "stage": "2"},
        "e": {"active": "no"},
    }
    return catalog_of(tmp_path, **referring("abcde", ["cb", "ec"], **cells))


@pytest.mark.parametrize(
    ("selectors", "names"),
    [
        ("", "abcd"),
        ("DW.B", "b"),
        ("dw.d dw.a", "ad"),
        ("dw.*", "abcd"),
        ("+dw.c", "abc"),
        ("1+dw.c", "bc"),
        ("dw.a+", "abc"),
        ("dw.a+1", "ab"),
        ("+dw.b+", "abc"),
        ("project:sales", "ab"),
        ("stage:2+", "bc"),
        ("project:sales,stage:1", "a"),
        ("dw.e", ""),
    ],
)
def test_selection(chain, selectors, names):
    assert [table.name for table in chain.select(selectors.split())] == [f"dw.{name}" for name in names]


@pytest.mark.parametrize(("selector", "meant"), [("+dw.aa", "dw.a"), ("project:sails", "project:Sales"), ("b", "dw.b")])
def test_a_selector_that_selects_nothing(chain, selector, meant):
    with pytest.raises(UsageError, match=f"Did you mean '{meant}'"):
        chain.select([selector])


@pytest.mark.parametrize("name", ["dw.bb", "b"])
def test_an_unknown_table(chain, name):
    with pytest.raises(UsageError, match=r"Did you mean 'dw\.b'"):
        chain.table(name)


def test_a_chain_of_a_thousand_tables_builds_quickly(tmp_path):
    tables = [table(f"dw.t{n}", stage=1000 - n) for n in range(1000)]
    columns = [column("{table}_key", "dw.*", key="surrogate"), column("code", "dw.*", key="business")]
    columns += [column("next", f"dw.t{n}", references=f"dw.t{n + 1}") for n in range(999)]
    write(tmp_path, tables=tables, columns=columns)
    started = time.process_time()
    assert next(iter(catalog_of(tmp_path).tables)) == "dw.t999"
    assert time.process_time() - started < 2
