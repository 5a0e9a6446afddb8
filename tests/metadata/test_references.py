"""References are checked against their parents, and take their defaults from them."""

import pytest

from metaflow_dagster.metadata.source_cells import format_source
from tests.metadata.seed_homes import assert_one, catalog_of, column, keys, landed, problems_of, table

SHOP = "dw.shop"
VERSIONED = [*keys(SHOP), column("city", SHOP, scd="2")]


def star(shop, shop_row=None, **reference):
    """dw.part refers to dw.shop at line 2 of columns.csv."""
    columns = [column("shop", references="DW.Shop", **reference), *keys(), column("Sold", type="date"), *shop]
    return {"tables": [table(), shop_row or table(SHOP)], "columns": columns}


@pytest.mark.parametrize(
    ("shop", "given", "type_", "source"),
    [
        (keys(SHOP), {}, "bigint", "shop"),
        (keys(SHOP, "land town"), {}, "bigint", "land + town"),
        (keys(SHOP), {"type": "int", "source": "a|b"}, "int", "a|b"),
        ([column("day", SHOP, type="int", key="business")], {"on_missing": "unknown"}, "int", "shop"),
        ([column("code", SHOP, key="business")], {}, "text", "shop"),
    ],
)
def test_defaults_come_from_the_parent(tmp_path, shop, given, type_, source):
    (reference,) = catalog_of(tmp_path, **star(shop, **given)).table("dw.part").references
    assert (reference.references, str(reference.type), format_source(reference.source)) == (SHOP, type_, source)


@pytest.mark.parametrize(
    ("shop", "given", "as_of"),
    [
        (VERSIONED, "CURRENT", "current"),
        (VERSIONED, "sold", "Sold"),
        (keys(SHOP), "sold", "Sold"),
    ],
)
def test_as_of(tmp_path, shop, given, as_of):
    assert catalog_of(tmp_path, **star(shop, as_of=given)).table("dw.part").references[0].as_of == as_of


@pytest.mark.parametrize(
    ("seeds", "words"),
    [
        (star(keys(SHOP), landed(SHOP)), ["'merge'"]),
        (star(keys(SHOP, "land town"), source="town"), ["gives 1", "land + town"]),
        (star(keys(SHOP, "land town"), expression="a || b"), ["gives 1"]),
        (star(keys(SHOP), source="a + b"), ["gives 2"]),
        (star(keys(SHOP), type="text"), ["which is bigint"]),
        (star(VERSIONED), ["as_of", "current"]),
        (star(VERSIONED, as_of="code"), ["date or timestamp"]),
        (star(VERSIONED, as_of="curent"), ["'current'?"]),
        (star(keys(SHOP)[1:], on_missing="unknown"), ["integer key"]),
        (star(keys(SHOP, "land town")[1:]), ["surrogate key"]),
        (star(keys(SHOP)[:1], table(SHOP, source="db")), ["business key must be known"]),
        (star([column("id", SHOP, key="business")], table(SHOP, source="db")), ["no declared type"]),
    ],
)
def test_faults(tmp_path, seeds, words):
    assert_one(problems_of(tmp_path, **seeds), "columns.csv:2", *words)


def test_key_parts_go_through_references(tmp_path):
    shop = [column("firm", SHOP, references="dw.firm", key="business"), *keys(SHOP), *keys("dw.firm", "land number")]
    seeds = star(shop)
    catalog = catalog_of(tmp_path, tables=[*seeds["tables"], table("dw.firm")], columns=seeds["columns"])
    assert [part.name for part in catalog.key_parts(SHOP)] == ["land", "number", "code"]
    assert format_source(catalog.table("dw.part").references[0].source) == "land + number + code"


def test_business_keys_cannot_hold_each_other(tmp_path):
    problems = problems_of(
        tmp_path, **star([column("part", SHOP, references="dw.part", key="business")], key="business")
    )
    assert len(problems) == 2 and "dw.shop -> dw.part -> dw.shop" in problems[0]


def test_a_parent_held_by_a_key_that_can_move(tmp_path):
    firm = [*keys("dw.firm"), column("name", "dw.firm", scd="2")]
    seeds = star([column("firm", SHOP, references="dw.firm", key="business", as_of="current"), *firm])
    problems = problems_of(tmp_path, tables=[*seeds["tables"], table("dw.firm")], columns=seeds["columns"])
    assert_one(problems, "columns.csv:2", "versioned dw.firm")
