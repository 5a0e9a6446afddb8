"""`schema.*` rows."""

import re

import pytest

from metaflow_dagster.metadata.catalog import FoundTable
from metaflow_dagster.metadata.seeds import read_seeds
from tests.metadata.seed_homes import FEED, assert_one, catalog_of, column, keys, landed, problems_of, table, write

LAYERS = [landed("stage.*", source="raw.*"), landed("raw.*", target="lake")]


def found(*names, wildcard="raw.*"):
    return {wildcard: [FoundTable(name) for name in names]}


def test_only_wildcards_on_a_dataset_are_harvested(tmp_path):
    (wildcard,) = read_seeds(write(tmp_path, tables=LAYERS)).wildcards
    assert (wildcard.name, wildcard.parameters) == ("raw.*", {"schema": "raw"})
    assert catalog_of(tmp_path).tables == {}


def test_tables_pass_through_the_layers_and_a_named_row_overrides(tmp_path):
    tables = [*LAYERS, landed("raw.Shop", load="append")]
    catalog = catalog_of(tmp_path, found("order_lines", "shop", "order-lines"), tables=tables)
    assert set(catalog.tables) == {f"{s}.{n}" for s in ("raw", "stage") for n in ("order-lines", "order_lines", "Shop")}
    assert catalog.sources("stage.order-lines") == ("raw.order-lines",)
    assert catalog.table("raw.order-lines").target_parameters == {"schema": "raw", "table": "order-lines"}
    assert catalog.table("raw.shop").load == "append"
    assert catalog.fingerprint != catalog_of(tmp_path).fingerprint


def test_a_table_may_depend_on_one_that_is_not_found_yet(tmp_path):
    seeds = {"tables": [table(source="stage.part"), *LAYERS], "columns": keys()}
    assert list(catalog_of(tmp_path, **seeds).tables) == ["raw.part", "stage.part", "dw.part"]
    assert list(catalog_of(tmp_path, found("Part")).tables) == ["raw.Part", "stage.Part", "dw.part"]


def test_a_primary_key_becomes_the_business_key_that_a_reference_needs(tmp_path):
    columns = [
        *keys(),
        column("line", references="erp.line", source="o + n"),
        column("sk", "erp.*", key="surrogate"),
        column("number", "erp.line", source="no"),
    ]
    assert catalog_of(tmp_path, tables=[table(), table("erp.*", source="db")], columns=columns).parents("dw.part") == (
        "erp.line",
    )
    catalog = catalog_of(tmp_path, {"erp.*": [FoundTable("line", ("order", "No")), FoundTable("log")]})
    assert [part.name for part in catalog.key_parts("erp.line")] == ["order", "number"]
    assert catalog.key_parts("erp.log") == ()


def test_a_keyed_table_with_no_rows_still_takes_every_column(tmp_path):
    part = catalog_of(tmp_path, {"dw.*": [FoundTable("part", ("id",))]}, tables=[table("dw.*", source="db")]).table(
        "dw.part"
    )
    assert ([column.name for column in part.business_key], [rule.name for rule in part.rules]) == (["id"], ["*"])


def test_names_that_differ_in_case_clash_until_a_row_decides(tmp_path):
    assert catalog_of(tmp_path, found("Part", "part"), tables=LAYERS).table("raw.part").case_collisions == (
        "Part",
        "part",
    )
    assert (
        not catalog_of(tmp_path, found("Part", "part"), tables=[*LAYERS, landed("raw.part")])
        .table("raw.part")
        .case_collisions
    )


@pytest.mark.parametrize("name", ["a|b + #1", 'it\'s "x"', "{schema}", "(a.b[", "x') or ('1"])
def test_a_found_name_stays_text(tmp_path, name):
    columns = [column("{table}", "raw.*", source="{table}|/^{table}$/"), column("e", "raw.*", expression="'{table}'")]
    named, computed = (
        catalog_of(tmp_path, found(name), tables=[landed("raw.*")], columns=columns).table(f"raw.{name}").columns
    )
    ((by_name, by_pattern),) = named.source
    assert (named.name, by_name.kind, by_name.value) == (name, "name", name)
    assert re.fullmatch(by_pattern.value, name)
    assert computed.expression == "'{}'".format(name.replace("'", "''"))


def test_a_found_name_never_becomes_sql(tmp_path):
    seeds = {"tables": [landed("raw.*")], "columns": [column("e", "raw.*", expression="{table}_id")]}
    assert_one(problems_of(tmp_path, found("a + b"), **seeds), "columns.csv:2", "in quotes")


def test_rows_for_tables_not_found_yet_are_checked(tmp_path):
    columns = [column("{table}_id", "raw.later", type="intger")]
    assert_one(problems_of(tmp_path, tables=LAYERS, columns=columns), "columns.csv:2", "intger")


@pytest.mark.parametrize(
    ("seeds", "words"),
    [
        ({"datasets": [dict(FEED, path="in/*.csv")], "tables": [landed("raw.*")]}, "needs {table}"),
        ({"tables": [landed("stage.*", source="rae.*"), landed("raw.*")]}, "'raw.*'?"),
        ({"tables": [landed("a.*", source="b.*"), landed("b.*", source="a.*")]}, "a.* <- b.* <- a.*"),
    ],
)
def test_faults(tmp_path, seeds, words):
    assert_one(problems_of(tmp_path, **seeds), "tables.csv:2", words)
