"""Each fault gives exactly one problem, at its line, with the value and a remedy."""

import pytest

from tests.metadata.seed_homes import (
    DATABASE,
    FEED,
    LAKE,
    assert_one,
    catalog_of,
    column,
    keys,
    landed,
    problems_of,
    table,
    write,
)

POSTGRESQL = 'warehouse = "postgresql://u@db/dw"\n'


def test_problems_of_every_file_and_kind_come_together(tmp_path):
    problems = problems_of(
        tmp_path,
        settings="paralel = 2\n",
        datasets=[dict(FEED, encoding="utf-88")],
        tables=[table(), table("dw.shop", source="fead")],
        columns=[*keys(), column("qty", type="intger"), column("shop", references="dw.shopp")],
    )
    places = ["columns.csv:4", "columns.csv:5", "datasets.csv:2", "settings.toml:1", "tables.csv:3"]
    assert [problem.split(": ")[0] for problem in problems] == places
    for problem, meant in zip(problems, ["integer", "dw.shop", "utf-8", "parallel", "feed"], strict=True):
        assert f"Did you mean '{meant}'?" in problem


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"format": "cvs"}, "'csv'?"),
        ({"delimiter": "tabs"}, "'tab'?"),
        ({"delimiter": '"'}, "both the delimiter and the quote"),
        ({"escape": '"'}, "needs no escape"),
        ({"footer_count": "ROWS (.*)"}, "between slashes"),
        ({"footer_count": "/ROWS .*/"}, "0 groups"),
        ({"footer_count": "/(.*)/", "skip_footer": "0"}, "there is none"),
        ({"records": "data", "format": "csv"}, "not for the format 'csv'"),
        ({"encoding": "hex"}, "unknown encoding"),
        ({"timezone": "Europe/Berln"}, "'Europe/Berlin'?"),
        ({"header": "flase"}, "'false'?"),
        ({"skip_rows": "-1"}, "negative"),
        ({"skip_rows": "1.5"}, "whole number"),
        ({"skip_rows": "1,000"}, "whole number"),
        ({"connection": "erpp"}, "'erp'?"),
        ({"connection": "erp", "path": "main.part", "sheet": "A"}, "is for files"),
        ({"connection": "erp", "path": "main.*"}, "'main.{table}'?"),
        ({"connection": "erp", "path": "gone.sql"}, "cannot be read"),
        ({"path": "query.sql"}, "needs a database"),
        ({"path": "in/{date:%m}.csv"}, "no year"),
        ({"ready": "done/_SUCCESS"}, "has a folder"),
    ],
)
def test_dataset_faults(tmp_path, cells, words):
    assert_one(problems_of(tmp_path, datasets=[FEED | cells]), "datasets.csv:2", words)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"table": "part"}, "'dw.part'?"),
        ({"table": "dw.a*"}, "whole name"),
        ({"table": "_MFD.part"}, "reserved"),
        ({"load": "apend"}, "'append'?"),
        ({"load": "merge"}, "no business key"),
        ({"source": "dw.gone"}, "unknown source table"),
        ({"source": "dw.part"}, "dw.part <- dw.part"),
        ({"source": "raw.*"}, "in both cells"),
        ({"deletes": "missing"}, "only with load=merge"),
        ({"deletes": "mising"}, "'missing'?"),
        ({"deletes": "TRUE"}, "says nothing of a row"),
        ({"changed_at": "ts"}, "only with load=merge"),
        ({"on_rewrite": "add"}, "only with load=append"),
        ({"load": "append", "max_deletes": "5"}, "limits nothing"),
        ({"max_rejects": "0.05"}, "neither a count nor a percentage"),
        ({"max_rejects": "150%"}, "more than all"),
        ({"max_age": "soon"}, "length of time"),
        ({"load": "append", "watermark": "seq"}, "for database sources"),
        ({"load": "append", "source": "db"}, "Set 'watermark'"),
        ({"source": "db", "watermark": "seq"}, "complete deliveries"),
        ({"source": "db", "lookback": "5"}, "from a watermark"),
        ({"source": "db", "load": "consolidate"}, "joins files"),
        ({"source": "db", "where": "a = (1"}, "brackets"),
        ({"where": "kind = "}, "not valid SQL"),
        ({"where": "kind = 'a"}, "quotes"),
        ({"where": "a = 1; drop table b"}, "more than one statement"),
        ({"load": "merge", "target": "lake"}, "cannot be merged"),
        ({"target": "lak"}, "'lake'?"),
        ({"target": "db"}, "in a database"),
        ({"target": "feed", "source": "db"}, "is a glob"),
        ({"target": "lake", "source": "lake"}, "its own source"),
        ({"parameters": "region"}, "name=value"),
        ({"target": "lake", "parameters": "target.tabel=x"}, "'table'?"),
    ],
)
def test_table_faults(tmp_path, cells, words):
    assert_one(problems_of(tmp_path, tables=[landed("dw.part") | cells]), "tables.csv:2", words)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"table": "dw.prat"}, "'dw.part'?"),
        ({"column": "x\0"}, "NUL"),
        ({"column": "CODE"}, "already declared at metadata_seeds/columns.csv:3"),
        ({"column": "_Row_Hash"}, "audit column"),
        ({"column": "{tabel}Key"}, "'table'?"),
        ({"type": "decimal"}, "precision and scale"),
        ({"key": "busines"}, "'business'?"),
        ({"key": "surrogate"}, "second surrogate key"),
        ({"key": "business", "scd": "2"}, "is a key"),
        ({"scd": "3"}, "keep history"),
        ({"source": "/(/"}, "not a regular expression"),
        ({"source": "/abc"}, "does not end with /"),
        ({"source": "#0"}, "#1"),
        ({"source": "a||b"}, "empty alternative"),
        ({"source": "a + b"}, "'expression'"),
        ({"source": "a", "expression": "b"}, "both"),
        ({"expression": "upper(a"}, "not valid SQL"),
        ({"expression": "unit price"}, "double quotes"),
        ({"type": "date", "format": "dd/MM/yyyy"}, "strftime"),
        ({"type": "date", "format": "%Y-%Q"}, "'%Q'"),
        ({"type": "date", "format": "%Y-%M-%d"}, "'%m'?"),
        ({"type": "time", "format": "%I:%M"}, "%p"),
        ({"type": "int", "format": "%Y"}, "dates and times"),
        ({"on_missing": "infer"}, "for a reference"),
        ({"renamed_from": "code"}, "another column claims"),
        ({"column": "*", "source": "abc"}, "/regex/"),
        ({"column": "*", "key": "business"}, "a row of its own"),
    ],
)
def test_column_faults(tmp_path, cells, words):
    assert_one(problems_of(tmp_path, columns=[*keys(), column("x") | cells]), "columns.csv:4", words)


def test_a_misspelt_key_is_not_also_a_missing_key(tmp_path):
    columns = [column("code", key="busness"), column("boss", references="dw.part")]
    assert_one(problems_of(tmp_path, columns=columns), "columns.csv:2", "'business'?")


def test_a_misspelt_header_is_located_under_a_title(tmp_path):
    tables = "Our tables\n\ntable,source,laod\ndw.part,feed,merge\n"
    assert_one(problems_of(tmp_path, tables=tables, columns=keys()), "tables.csv:3", "'load'?")


def test_a_missing_header_causes_no_further_problems(tmp_path):
    assert_one(problems_of(tmp_path, datasets="dataset,format\nfeed,csv\n"), "datasets.csv:1", "'path' is missing")


def test_an_unquoted_comma_is_explained(tmp_path):
    problems = problems_of(tmp_path, tables=[landed("dw.part")], columns="table,column,type\ndw.part,p,decimal(9,2)\n")
    assert problems and all(p.startswith("columns.csv:2") and "double quotes" in p for p in problems)


def test_a_seed_saved_as_a_workbook_is_not_passed_over(tmp_path):
    write(tmp_path, tables=[landed("dw.part")])
    (tmp_path / "metadata_seeds/columns.xlsx").write_bytes(b"PK")
    assert_one(problems_of(tmp_path), "columns.csv", "columns.xlsx")


def test_a_folder_that_is_no_home(tmp_path):
    assert "mfd init" in problems_of(tmp_path)[0]


def test_history_and_generated_keys_need_the_warehouse(tmp_path):
    columns = [column("sk", key="surrogate"), column("colour", scd="2")]
    first, second = problems_of(tmp_path, tables=[landed("dw.part", target="lake")], columns=columns)
    assert "written to a file" in first and "only with load=merge" in second


def test_names_that_clash(tmp_path):
    tables = [table(deletes="missing"), landed("dw.part_current"), landed("DW.PART"), landed("Dw.shop")]
    view, twice, schema = problems_of(tmp_path, tables=tables, columns=keys())
    assert "view of dw.part" in view and "already declared" in twice and "differ only in case" in schema


def test_postgresql_names_are_measured_in_bytes(tmp_path):
    seeds = {"datasets": [FEED], "columns": [*keys(), column("é" * 32), column("e" * 63)]}
    assert catalog_of(tmp_path, **seeds).tables
    assert_one(problems_of(tmp_path, settings=POSTGRESQL, **seeds), "columns.csv:4", "64 bytes")


def test_two_tables_cannot_write_one_file(tmp_path):
    tables = [landed("a.part", target="lake"), landed("b.Part", target="lake"), landed("b.shop", target="lake")]
    assert_one(problems_of(tmp_path, tables=tables), "tables.csv:3", "a.part and b.Part", "out/Part.csv")


def test_a_misspelt_parameter(tmp_path):
    datasets = [dict(FEED, path="in/{division}/*.csv"), DATABASE, LAKE]
    tables = [landed("dw.part", parameters="divison=north")]
    assert_one(problems_of(tmp_path, datasets=datasets, tables=tables), "tables.csv:2", "'division'?")


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"format": "xls"}, "xls files can be read but not written"),
        ({"path": "out/part.ods"}, "ods files can be read but not written"),
        ({"path": "out/part.xlsm"}, "xlsm files can be read but not written"),
        ({"escape": "\\"}, "'escape' is for reading"),
    ],
)
def test_a_target_with_what_can_only_be_read(tmp_path, cells, words):
    datasets = [FEED, {"dataset": "out", "path": "out/part.csv", **cells}]
    problems = problems_of(tmp_path, datasets=datasets, tables=[table(load="replace", target="out")], columns=[])
    assert_one(problems, "tables.csv:2", words)


def test_a_range_of_characters_that_runs_backwards(tmp_path):
    columns = [column("code", key="business", source="@5-1")]
    assert_one(problems_of(tmp_path, datasets=[FEED | {"format": "fixed"}], columns=columns), "columns.csv:2", "@1-5")
