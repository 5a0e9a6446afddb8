"""Seeds give the specs that they describe, however they were saved."""

import subprocess
import sys
from datetime import timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaflow_dagster.metadata.column_types import BIGINT, TYPE_NAMES, ColumnType, parse_type
from metaflow_dagster.metadata.source_cells import format_source, parse_source, source_cell
from metaflow_dagster.metadata.specs import Limit, Selector
from tests.metadata.seed_homes import ERP, FEED, assert_one, catalog_of, column, keys, landed, problems_of, table, write

TABLES = "table,source,active,stage,max_rejects,description\ndw.part,feed,true,2,2.5%,Pièces\n"


def test_defaults(tmp_path):
    catalog = catalog_of(tmp_path, tables=[table(), landed("raw.shop")], columns=keys())
    part, shop = catalog.tables.values()
    assert (part.load, part.parameters, part.rules) == ("merge", {"schema": "dw", "table": "part"}, ())
    assert (part.surrogate_key.type, part.surrogate_key.source) == (BIGINT, ())
    assert part.business_key[0].source == ((Selector("name", "code"),),)
    assert (shop.columns, [rule.name for rule in shop.rules]) == ((), ["*"])
    assert (part.dataset.connection.name, part.dataset.connection.url) == ("home", str(tmp_path))


def test_dataset_cells(tmp_path):
    cells = {
        "delimiter": "TAB",
        "quote": "none",
        "header": "no",
        "null_values": "'-| n/a",
        "timezone": "asia/tokyo",
        "x_Owner": "Ops",
    }
    feed = catalog_of(tmp_path, datasets=[FEED | cells]).datasets["feed"]
    assert (feed.delimiter, feed.quote, feed.header, feed.null_values) == ("\t", "", False, ("-", "n/a"))
    assert (feed.timezone, feed.extras) == ("Asia/Tokyo", {"x_Owner": "Ops"})


def test_table_cells(tmp_path):
    tables = [
        table(
            source="DB", watermark="seq", lookback="90s", deletes="op = 'D' or a || b = 'x'", where="[Unit Price] > 0"
        ),
        landed("out.shop", target="lake", parameters="table=shops | target.table=Shop", max_age="1.5d"),
    ]
    part, shop = catalog_of(tmp_path, tables=tables).tables.values()
    assert (part.lookback, part.deletes_where) == (timedelta(seconds=90), "op = 'D' or a || b = 'x'")
    assert (shop.parameters["table"], shop.target_parameters["table"]) == ("shops", "Shop")
    assert shop.max_age == timedelta(hours=36)


def test_an_inactive_connection_makes_its_tables_inactive(tmp_path):
    catalog = catalog_of(tmp_path, settings=ERP + "active = false", tables=[landed("a.x", source="db"), landed("a.y")])
    assert [table.name for table in catalog.select([])] == ["a.y"]


@pytest.mark.parametrize(
    "saved",
    [
        TABLES.encode("utf-8-sig"),
        TABLES.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "Tables;;;;;\r\n;;;;;\r\nTable;Source;Active;Stage;Max Rejects;Description\r\n"
        "dw.part;feed;WAHR;2,0;2,50 %;Pièces\r\n;;;;;\r\n".encode("cp1252"),
        "description,MAX_REJECTS,stage,active,source,table,\nPièces,2.5\xa0%,2.0,TRUE,FEED, dw.part ,\n".encode(),
    ],
)
def test_seeds_as_spreadsheets_save_them(tmp_path, saved):
    part = catalog_of(tmp_path / "saved", tables=saved, columns=keys()).table("dw.part")
    assert (part.active, part.stage, part.description) == (True, 2, "Pièces")
    assert part.max_rejects == Limit(Decimal("2.5"), percent=True)


@pytest.mark.parametrize(("cell", "sql"), [("'-qty", "-qty"), ("'-' || a", "'-' || a"), ("'-a || 'b'", "-a || 'b'")])
def test_an_apostrophe_guards_a_formula_unless_it_opens_a_string(tmp_path, cell, sql):
    part = catalog_of(tmp_path, columns=[*keys(), column("'=x", expression=cell)]).table("dw.part")
    assert (part.columns[-1].name, part.columns[-1].expression) == ("=x", sql)


def test_glob_rows_parameters_and_overrides(tmp_path):
    columns = [
        column("{thing}Key", "DW.dim*", key="surrogate"),
        column("code", "dw.Dim*", key="business", source=r"/^{thing}\d{3}|Nr/|{thing} id"),
        column("name", "dw.Dim*", type="label", description="The {thing}'s {name}"),
        column("CODE", "dw.DimShop", key="business", type="int"),
    ]
    tables = [table("dw.DimPart", parameters="thing=Part"), table("dw.DimShop", parameters="thing=Shop")]
    house = [{"name": "Label", "type": "nvarchar(40)"}]
    part, shop = catalog_of(tmp_path, tables=tables, columns=columns, data_types=house).tables.values()
    assert [column.name for column in shop.columns] == ["ShopKey", "CODE", "name"]
    assert part.columns[1].source == ((Selector("pattern", r"^Part\d{3}|Nr"), Selector("name", "Part id")),)
    assert (part.columns[2].type, part.columns[2].description) == (ColumnType("text", 40), "The Part's {name}")


def test_two_globs_that_disagree_need_the_table_to_decide(tmp_path):
    columns = [*keys(), column("x", "dw.*", type="int"), column("x", "*.part", type="text")]
    assert_one(problems_of(tmp_path, columns=columns), "columns.csv:5", "columns.csv:4")
    assert (
        catalog_of(tmp_path, columns=[*columns, column("x", type="date")]).table("dw.part").columns[2].type.kind
        == "date"
    )


def test_a_misspelt_house_type_is_suggested(tmp_path):
    seeds = {"columns": [*keys(), column("x", type="amuont")], "data_types": [{"name": "amount", "type": "money"}]}
    assert_one(problems_of(tmp_path, **seeds), "columns.csv:4", "'amount'?")


@pytest.mark.parametrize(
    ("spelt", "meant"),
    [
        ("NVARCHAR (50)", "text(50)"),
        ("varchar(max)", "text"),
        ("bit", "boolean"),
        ("money", "decimal(19,4)"),
        ("datetime2(7)", "timestamp"),
        ("Numeric(9, 2)", "decimal(9,2)"),
        ("number(10)", "decimal(10,0)"),
        ("timestamp(6) with time zone", "timestamp"),
        ("varbinary(16)", "binary(16)"),
        ("double  precision", "double"),
    ],
)
def test_type_spellings(spelt, meant):
    assert str(parse_type(spelt)) == meant
    assert parse_type(meant) == parse_type(spelt)


@pytest.mark.parametrize(
    "text", ["decimal(39,0)", "decimal(2,3)", "text(0)", "date(3)", "bit(8)", "text(x)", "", "int[]"]
)
def test_types_that_are_refused(text):
    with pytest.raises(ValueError, match=r"type|size|precision"):
        parse_type(text)


def test_every_type_reads_back_from_its_own_name():
    assert all(parse_type(str(type_)) == type_ for type_ in TYPE_NAMES.values() if type_ != ColumnType("decimal"))


def test_source_cells():
    parts = parse_source(r'a+b | #2 + /x|y + z/|/km\/h/ + "c | d"|# of items', {})
    assert [[(selector.kind, selector.value) for selector in part] for part in parts] == [
        [("name", "a+b"), ("position", "2")],
        [("pattern", "x|y + z"), ("pattern", r"km\/h")],
        [("name", "c | d"), ("name", "# of items")],
    ]
    assert parse_source(format_source(parts), {}) == parts


@settings(derandomize=True, max_examples=500)
@given(st.lists(st.sampled_from([*'a1|#/+ "{}\\\n', " + ", "{table}", "{{a}}"]), min_size=1, max_size=8).map("".join))
def test_any_header_has_a_cell_that_finds_exactly_it(header):
    assert parse_source(source_cell(header).strip(), {"table": "t"}) == ((Selector("name", header),),)


def test_the_fingerprint_follows_the_meaning_and_no_password(tmp_path):
    def fingerprint(password="a", **seeds):
        url = f'[connections.erp]\nurl = "postgresql://u:{password}@db/erp"'
        return catalog_of(tmp_path, settings=url, **seeds).fingerprint

    first = fingerprint()
    assert first == fingerprint(password="b") == fingerprint(tables="Source;Table\n\nfeed;dw.part\n", columns=keys())
    assert first != fingerprint(columns=[*keys(), column("x")])


def test_plain_seeds_import_nothing_heavy(tmp_path):
    script = (
        "import sys, pathlib; from metaflow_dagster.metadata import catalog, seeds;"
        "catalog.build_catalog(seeds.read_seeds(pathlib.Path(sys.argv[1])));"
        "print({'polars', 'sqlglot', 'sqlalchemy', 'pydantic', 'dagster', 'croniter', 'dotenv'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, write(tmp_path)], text=True).strip() == "set()"
