"""Mappings to and from Azure Data Factory."""

import json
from datetime import datetime

import pytest

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home.adf.conversions import to_strftime
from metaflow_dagster.home.adf.exporting import export_mapping
from metaflow_dagster.home.adf.importing import import_mapping
from metaflow_dagster.metadata.catalog import FoundTable
from metaflow_dagster.metadata.source_cells import format_source
from tests.conform import deliveries
from tests.metadata.seed_homes import FEED, catalog_of, column, keys, landed, table, write

TYPES = [
    "text",
    "text(9)",
    "int",
    "bigint",
    "decimal(9,2)",
    "double",
    "boolean",
    "date",
    "time",
    "timestamp",
    "binary",
    "binary(4)",
    "uuid",
]
PLAIN = [
    *(column(f"c{number}", type=type_) for number, type_ in enumerate(TYPES)),
    column("third", source="#3"),
    column("'@odd {{name}}", source='"a|b\'s"'),
    column("city", source="address.city"),
    column("seen", type="timestamp", format="%d/%m/%YT%I:%M:%S%.f %p"),
]


def pair(source, sink, **sink_properties):
    return {
        "source": source if isinstance(source, dict) else {"name": source},
        "sink": {"name": sink, **sink_properties},
    }


def take(home, document, found=None):
    (home / "adf.json").write_text(json.dumps(document), encoding="utf-8-sig")
    return import_mapping(home, catalog_of(home, found), "DW.part", home / "adf.json")


def mapping(home, found=None):
    columns = catalog_of(home, found).table("dw.part").columns
    return {c.name: (format_source(c.source), c.type and str(c.type), *c.formats) for c in columns}


@pytest.fixture
def home(tmp_path):
    return write(tmp_path, tables=[landed("dw.part")])


def test_the_exported_form(tmp_path):
    columns = [column("id", type="int", source="#1"), column("born", type="date", source="Born", format="%d.%m.%Y")]
    exported = export_mapping(catalog_of(tmp_path, tables=[landed("dw.part")], columns=columns), "dw.part")
    assert (exported.translator["type"], exported.notes) == ("TabularTranslator", ())
    assert exported.translator["mappings"] == [
        pair({"ordinal": 1}, "id", type="Int32"),
        pair(
            {"name": "Born", "type": "DateTime", "format": "dd.MM.yyyy"}, "born", type="DateTime", physicalType="date"
        ),
    ]


@pytest.mark.parametrize("path", ["in/*.json", "in/*.jsonl.gz", "in/*.ndjson", "in/*.json.zip"])
def test_every_json_source_is_exported_by_path(tmp_path, path):
    seeds = {"datasets": [dict(FEED, path=path)], "tables": [landed("dw.part")]}
    catalog = catalog_of(tmp_path, columns=[column("city", source="address.city")], **seeds)
    (exported,) = export_mapping(catalog, "dw.part").translator["mappings"]
    assert exported["source"] == {"path": "$['address']['city']"}


@pytest.mark.parametrize("path", ["in/*.csv", "in/*.jsonl"])
def test_export_then_import_into_an_empty_table_gives_the_same_mapping(tmp_path, path):
    seeds = {"datasets": [dict(FEED, path=path)], "tables": [landed("dw.part")]}
    exported = export_mapping(catalog_of(tmp_path / "a", columns=PLAIN, **seeds), "dw.part")
    imported = take(write(tmp_path / "b", **seeds), exported.translator)
    assert exported.notes == imported.notes == ()
    assert catalog_of(tmp_path / "b").table("dw.part").columns == catalog_of(tmp_path / "a").table("dw.part").columns


@pytest.mark.parametrize(
    ("cell", "value"),
    [("normalize", "trim|upper"), ("required", "true"), ("allowed", "a|b"), ("check", "town <> 'x'"), ("from", "crm")],
)
def test_an_export_names_each_rule_that_it_drops(tmp_path, cell, value):
    catalog = catalog_of(
        tmp_path,
        datasets=[FEED, {"dataset": "crm", "path": "crm/*.csv"}],
        tables=[table(source=f"{FEED['dataset']}|crm")],
        columns=[column("code", type="text", key="business"), column("town", type="text", **{cell: value})],
    )
    (note,) = (note for note in export_mapping(catalog, "dw.part").notes if note.startswith("'town'"))
    assert f"mapped without its {cell}" in note


def test_what_an_export_leaves_out_is_named_and_survives_its_import(tmp_path):
    columns = [
        *keys(),
        column("boss", references="dw.part"),
        column("loud", expression="upper(a)"),
        column("found", source="/Nr/"),
        column("colour", source="colour|color", scd="2", sensitive="true"),
        column("day", type="date", format="%F|%d.%m.%Y"),
        column("week", type="date", format="%G-%V-%u"),
        column("*", source="/x/"),
    ]
    columns[2]["as_of"] = "current"
    exported = export_mapping(catalog_of(tmp_path, tables=[table(where="a > 1")], columns=columns), "dw.part")
    for words in [
        "'sk'",
        "business",
        "'boss'",
        "upper(a)",
        "/Nr/",
        "color",
        "scd=2",
        "sensitive",
        "%d.%m",
        "%G",
        "* row",
        "a > 1",
    ]:
        assert any(words in note for note in exported.notes), words
    before = (tmp_path / "metadata_seeds/columns.csv").read_bytes()
    assert take(tmp_path, exported.translator).columns == ()
    assert (tmp_path / "metadata_seeds/columns.csv").read_bytes() == before


@pytest.mark.parametrize(
    "document",
    [
        [pair("Id", "code"), pair("Name", "name")],
        {"type": "TabularTranslator", "columnMappings": "Id: code, Name: name"},
        {"type": "TabularTranslator", "columnMappings": {"Id": "code", "Name": "name"}},
        {"type": "TabularTranslator", "schemaMapping": {"$.Id": "code", "$['Name']": "name"}},
        {
            "properties": {
                "activities": [
                    {"typeProperties": {"translator": {"mappings": [pair("Id", "code"), pair("Name", "name")]}}}
                ]
            }
        },
    ],
)
def test_every_form_of_a_translator(home, document):
    assert take(home, document).notes == ()
    assert mapping(home) == {"code": ("Id", None), "name": ("Name", None)}


def test_types_and_formats(home):
    mappings = [
        pair({"ordinal": "2", "type": "Int16"}, "a"),
        pair("b", "b", type="Decimal", physicalType="money"),
        pair({"name": "c", "type": "Decimal", "precision": 7, "scale": 1}, "c", type="Decimal"),
        pair("d", "d", type="DateTime", physicalType="DATE"),
        pair("e", "e", physicalType="uniqueidentifier"),
    ]
    assert (
        take(home, {"mappings": mappings, "typeConversionSettings": {"dateTimeFormat": "M/d/yy 'at' HH\\:mm"}}).notes
        == ()
    )
    assert mapping(home) == {
        "a": ("#2", "int"),
        "b": ("b", "decimal(19,4)"),
        "c": ("c", "decimal(7,1)"),
        "d": ("d", "timestamp", "%-m/%-d/%y at %H:%M"),
        "e": ("e", "uuid"),
    }


@pytest.mark.parametrize(
    ("dotnet", "value"),
    [
        ("yyyy-MM-ddTHH:mm:ssZ", "2026-03-01T12:00:00Z"),
        ("yyyy-MM-dd'T'HH:mm:ss.fff'Z'", "2026-03-01T12:00:00.000Z"),
        ("dd/MM/yyyy HH:mm 'GMT'", "01/03/2026 12:00 GMT"),
        ("yyyy-MM-ddTHH:mm:ssK", "2026-03-01T13:00:00+01:00"),
    ],
)
def test_a_format_that_names_its_zone_is_not_read_as_local_time(dotnet, value):
    seen = deliveries.column("seen", "timestamp", formats=(to_strftime(dotnet),))
    rows, _ = deliveries.load(deliveries.text("seen", value), seen, dataset=deliveries.dataset(timezone="Asia/Tokyo"))
    assert rows == [(datetime(2026, 3, 1, 12),)]


def test_what_an_import_leaves_out_is_named(home):
    mappings = [
        pair({"path": "$.tags[0]"}, "tag"),
        pair({"path": "['qty']"}, "qty"),
        pair({"path": "$.a", "culture": "fr-fr", "format": "yyyy gg"}, "a", type="DateTime"),
        pair({"path": "$.b"}, "b", type="Geography"),
        pair({"path": "$.c"}, "c", type="Decimal"),
        pair({"path": "$.d"}, "C"),
        pair({"path": "$.e"}, "_inserted"),
        pair({"path": "$.f"}, "@pipeline().parameters.sink"),
    ]
    translator = {
        "mappings": mappings,
        "collectionReference": "$.lines",
        "typeConversionSettings": {"allowDataTruncation": True},
    }
    notes = " ".join(take(home, translator).notes)
    for words in [
        "tags[0]",
        "['qty']",
        "fr-fr",
        "'gg'",
        "Geography",
        "38,18",
        "same sink",
        "_inserted",
        "dynamic",
        "$.lines",
        "Truncation",
    ]:
        assert words in notes
    assert list(mapping(home)) == ["a", "b", "c"]


def test_an_import_keeps_keys_and_leaves_a_glob_row_to_the_other_tables(tmp_path):
    columns = [*keys("dw.*"), column("colour", type="text(9)", scd="2", x_owner="Ops")]
    write(tmp_path, tables=[table(), table("dw.shop")], columns=columns)
    imported = take(tmp_path, [pair("Nr", "code"), pair("Farbe", "Colour", type="String"), pair("Id", "sk")])
    catalog = catalog_of(tmp_path)
    _, code, colour = catalog.table("dw.part").columns
    assert imported.columns == ("code", "Colour")
    assert mapping(tmp_path) == {"sk": ("", "bigint"), "code": ("Nr", "text"), "colour": ("Farbe", "text(9)")}
    assert (code.key, colour.scd, colour.extras) == ("business", 2, {"x_owner": "Ops"})
    assert format_source(catalog.table("dw.shop").business_key[0].source) == "code"


def test_an_import_into_a_table_of_a_wildcard(tmp_path):
    found = {"dw.*": [FoundTable("part", ("id",))]}
    take(write(tmp_path, tables=[table("dw.*", source="db")]), [pair("id", "code"), pair("n", "name")], found)
    assert [part.name for part in catalog_of(tmp_path, found).key_parts("dw.part")] == ["code"]


def test_an_import_that_would_break_the_seeds_changes_nothing(tmp_path):
    write(tmp_path, columns=[*keys(), column("shade", renamed_from="colour")])
    before = (tmp_path / "metadata_seeds/columns.csv").read_bytes()
    with pytest.raises(UsageError, match="Nothing was imported"):
        take(tmp_path, [pair("c", "colour")])
    assert (tmp_path / "metadata_seeds/columns.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"mappings": [,]}', r"adf\.json:2"),
        ('{"translator": {"value": "@pipeline().parameters.m", "type": "Expression"}}', "dynamic content"),
        ('{"mappings": {"value": "@item().m", "type": "Expression"}}', "dynamic content"),
        ('[{"type": "TabularTranslator"}, {"type": "TabularTranslator"}]', "holds 2"),
        ('{"mappings": [{"source": "a", "sink": "b"}]}', "number 1"),
        ('{"columnMappings": "a, b"}', "must pair"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_a_file_that_holds_no_usable_translator(home, text, words):
    (home / "adf.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        import_mapping(home, catalog_of(home), "dw.part", home / "adf.json")
