"""Python functions as sources: what they may give, their watermarks, and their errors."""

import json
import os
import sys
import textwrap
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from click.testing import CliRunner

from metaflow_dagster.cli.app import mfd
from metaflow_dagster.errors import MetadataError, UsageError
from tests.homes import dimension

FROM_FILE = """
    import json, pathlib

    def parts(since=None):
        here = pathlib.Path(__file__).parent
        (here / "since.txt").write_text(repr(since))
        return json.loads((here / "rows.json").read_text())
"""


def function(home, code, columns=None, path="api.py:parts", **table):
    home.put("api.py", textwrap.dedent(code).lstrip())
    home.one_table(columns or [{"table": "dw.part", "column": "*"}], path, **table)


def gives(home, *rows):
    """Loads these rows, and tells what `since` was."""
    home.put("rows.json", json.dumps(rows))
    home.load()
    return (home.path / "since.txt").read_text()


def failure(home, **options):
    (table,) = (table for table in home.run(**options).tables if not table.ok)
    return table.failure or table.hold.reason


@pytest.mark.parametrize(
    ("needs", "result"),
    [
        ("polars", "ROWS"),
        ("polars", "iter([ROWS[:1], ROWS[1]])"),
        ("polars", "FRAME"),
        ("polars", "FRAME.lazy()"),
        ("polars", "iter([FRAME.clear(), FRAME[:1], ROWS[1]])"),
        ("pyarrow", "FRAME.to_arrow()"),
        ("pyarrow", "FRAME.to_arrow().to_batches(1)"),
        ("pyarrow", "FRAME.to_arrow().to_reader(1)"),
        ("pandas", "__import__('pandas').DataFrame(ROWS).set_index('id')"),
    ],
)
def test_every_kind_of_result_gives_the_same_rows(home, needs, result):
    pytest.importorskip(needs)
    code = f"""
        import datetime, decimal, polars
        ROWS = [
            dict(id=1, price=decimal.Decimal("1.50"), day=datetime.date(2026, 3, 1), at=dict(town="Ayr"), tags=["é"]),
            dict(id=2**60 + 1, price=None, day=None, at=None, tags=[]),
        ]
        FRAME = polars.DataFrame(ROWS)
        def parts():
            return {result}
    """
    names = {"id": "id", "price": "price", "sold": "day", "town": "at.town", "tags": "tags"}
    function(home, code, [{"table": "dw.part", "column": c, "source": s} for c, s in names.items()], load="replace")
    home.load()
    assert home.rows(", ".join(names)) == [
        (1, Decimal("1.50"), date(2026, 3, 1), "Ayr", '["é"]'),
        (2**60 + 1, None, None, None, "[]"),
    ]


@pytest.mark.parametrize("at_once", [1, 100])
def test_no_value_is_rounded_or_lost_whatever_the_page_size(home, monkeypatch, at_once):
    monkeypatch.setattr("metaflow_dagster.datasets.python.results._RECORDS_AT_ONCE", at_once)
    code = """
        from datetime import *
        def parts():
            row = dict(n=1, mixed=7, part=1, huge=2**53 + 1, big=1, t=datetime(2026, 3, 1, 9, tzinfo=UTC))
            yield row
            east = datetime(2026, 3, 1, 9, tzinfo=timezone(timedelta(hours=2)))
            row.update(n=2, mixed="007", part=1.5, huge=0.5, big=2**70, t=east, late=True)
            yield row
    """
    function(home, code, load="replace")
    home.load()
    assert home.rows("n, mixed, part, huge, big, t, late") == [
        (1, "7", 1.0, str(2**53 + 1), 1, datetime(2026, 3, 1, 9), None),
        (2, "007", 1.5, "0.5", 2**70, datetime(2026, 3, 1, 7), True),
    ]


@pytest.mark.parametrize(
    ("result", "says"),
    [
        ("None", "gave None"),
        ("[(1, 2)]", "type int"),
        ("[{'a': object()}]", "'a' has the type object"),
        ("[{'a.b': 1, 'a': {'b': 2}}]", "same name"),
    ],
)
def test_what_is_no_row_holds_the_table(home, result, says):
    function(home, f"def parts(): return {result}", load="replace")
    assert says in home.held()


def test_an_append_takes_each_row_once_across_empty_reads_undo_and_plan(any_home):
    home, a, b, c = any_home, *({"code": code, "rev": rev} for code, rev in zip("ABC", (1, 2, 2), strict=True))
    function(home, FROM_FILE, load="append", watermark="rev")
    assert [gives(home), gives(home, a, b), gives(home), gives(home, b, c)] == ["None", "None", "2", "2"]
    assert home.rows("code") == [("A",), ("B",), ("C",)]
    home.undo("dw.part")
    assert home.plan().ok and home.rows("code") == [("A",), ("B",)]
    gives(home, a, b, c)
    assert home.rows("code") == [("A",), ("B",), ("C",)]
    assert home.reload(["dw.part"]).ok and home.rows("code") == [("A",), ("B",), ("C",)]


def test_times_in_text_are_ordered_as_times_and_since_is_written_like_them(home):
    function(home, FROM_FILE, dimension(at={}), watermark="at", lookback="10m")
    gives(home, {"code": "A", "at": "2025-10-26T02:50:00.500+02:00"})
    assert gives(home, {"code": "B", "at": "2025-10-26T02:15:00.000+01:00"}) == "'2025-10-26T02:40:00.500+02:00'"
    assert gives(home) == gives(home) == "'2025-10-26T02:05:00.000+01:00'"
    assert home.rows('"at"') == [("2025-10-26T02:15:00.000+01:00",), ("2025-10-26T02:50:00.500+02:00",)]


def test_a_row_that_changed_while_the_pages_were_read_is_not_missed(home):
    earlier, later = (f"{datetime.now(UTC) - timedelta(seconds=n):%Y-%m-%dT%H:%M:%SZ}" for n in (5, 1))
    function(home, FROM_FILE, dimension(), watermark="at")
    gives(home, {"code": "B", "at": later})
    assert gives(home, {"code": "A", "at": earlier}, {"code": "B", "at": later}).strip("'") < earlier
    assert home.rows("code") == [("A",), ("B",)]


def test_deletes_and_where_with_a_watermark(home):
    code = (
        FROM_FILE.replace("return json", "rows = json") + "        return [r for r in rows if r['rev'] > (since or 0)]"
    )
    function(home, code, dimension(), watermark="rev", deletes="missing", where="code <> 'X'")
    rows = [{"code": code, "rev": rev} for rev, code in enumerate("ABXC", 1)]
    gives(home, *rows)
    gives(home, *rows[1:])
    assert home.rows("code", where="not _is_deleted") == [("B",), ("C",)]
    gives(home, *rows)
    assert home.rows("code", where="not _is_deleted") == [("A",), ("B",), ("C",)]


def test_an_object_that_is_null_in_every_row_keeps_its_fields(home):
    function(home, FROM_FILE, dimension(town={"source": "address.town"}))
    gives(home, {"code": "A", "address": {"town": "Ayr"}})
    gives(home, {"code": "B", "address": None})
    assert home.rows("code, town") == [("A", "Ayr"), ("B", None)]


def test_parameters_reach_the_function_and_each_has_its_own_mark(home):
    code = """
        def part(table, shop, region, since):
            return [dict(code=f"{table} {shop} {region} {since}", rev=5)]
    """
    function(home, code, dimension(), "api.py:{table}", parameters="shop=web", watermark="rev")
    assert "--param region=VALUE" in failure(home)
    assert all(home.run(params={"region": region}).ok for region in ("north", "south", "north"))
    assert home.rows("code") == [("part web north 5",), ("part web north None",), ("part web south None",)]
    function(home, code, dimension(), "api.py:part")
    with pytest.raises(UsageError, match="regoin"):
        home.run(params={"regoin": "north"})


def test_each_run_sees_edits_and_leaves_the_process_as_it_was(home):
    before = list(sys.path), dict(os.environ)
    function(
        home, "import os, shop_helper\ndef parts(): return {'code': shop_helper.CODE + os.environ['SHOP']}", dimension()
    )
    home.put(".env", "SHOP=1")
    for code in ("A", "BB"):
        home.put("shop_helper.py", f"CODE = '{code}'")
        home.load()
    assert home.rows("code") == [("A1",), ("BB1",)]
    assert (sys.path, dict(os.environ)) == before


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("def parts():\n    yield {'code': 'A'}\n    1 / 0", "api.py:3: api.py:parts raised ZeroDivisionError"),
        ("import json\ndef parts():\n    json.loads('')", "api.py:3: api.py:parts raised JSONDecodeError"),
        ("x = 1\ndef parts(:", "api.py:2: api.py:parts raised SyntaxError"),
        ("import no_such_library", "api.py:1: api.py:parts raised ModuleNotFoundError"),
        ("def parts(): raise SystemExit(0)", "api.py:1: api.py:parts raised SystemExit"),
        ("def part(): pass", "no function 'parts'. Did you mean 'part'?"),
    ],
)
def test_an_error_names_its_line_and_fails_only_its_own_table(home, code, says):
    home.put("api.py", code)
    home.deliver("other.csv", "a 1")
    home.seeds(
        datasets=[{"dataset": "api", "path": "api.py:parts"}, {"dataset": "other", "path": "other.csv"}],
        tables=[{"table": f"dw.{name}", "source": name, "load": "replace"} for name in ("api", "other")],
    )
    assert says in failure(home)
    assert home.rows("a", "dw.other") == [(1,)]
    home.put("api.py", "def parts(): return {'code': 'B'}")
    home.load()
    assert home.rows("code", "dw.api") == [("B",)]


def test_an_error_shows_and_stores_no_secret(home, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "hush-environment")
    home.put(".env", "SHOP=hush-dotenv")
    home.put(".dlt/secrets.toml", "[sources.shop]\nlogin = 'hush-dlt'")
    home.settings('[connections.erp]\nurl = "postgresql://me:hush-settings@127.0.0.1/erp"\nactive = false')
    code = """
        API_KEY = "hush-global"
        def parts():
            headers = {"Authorization": "hush-header"}
            raise OSError(
                f"refused {API_KEY} {headers} hush-environment hush-dotenv hush-dlt hush-settings "
                "https://me:hush-url@shop.example/orders?k=hush-query"
            )
    """
    function(home, code, dimension())
    reason = failure(home)
    assert "refused" in reason and "shop.example/orders" in reason and "hush" not in reason
    assert b"hush" not in (home.path / "warehouse.duckdb").read_bytes()


def test_an_error_quotes_no_sensitive_value(home):
    function(home, "def parts(): int('ann@example.com')", dimension(mail={"sensitive": "true"}))
    assert "api.py:1: api.py:parts raised ValueError" in (reason := failure(home)) and "ann@" not in reason


def test_only_a_load_runs_the_code_and_what_it_prints_stays_out_of_the_report(home):
    def command(*words):
        result = CliRunner().invoke(mfd, ["--home", str(home.path), "--json", *words])
        return json.loads(result.stdout), result.stderr

    function(home, "print('imported')\ndef part(): return {'code': 'A'}", dimension())
    assert "Did you mean 'part'?" in command("validate")[0]["warnings"][0]
    home.one_table(dimension(), "api.py:part")
    assert [command(name)[1] for name in ("validate", "status", "harvest", "run")] == ["", "", "", "imported\n"]


@pytest.mark.parametrize(
    ("path", "dataset", "table", "says"),
    [
        ("apy.py:parts", {}, {}, "there is no file 'apy.py'"),
        ("api.py", {}, {}, "Name one function"),
        ("api.py:parts()", {}, {}, "with no brackets"),
        ("api.py:parts", {"format": "csv"}, {}, "'format' is for files"),
        ("api.py:parts", {"connection": "warehouse"}, {}, "has no connection"),
        ("api.py:parts", {}, {"load": "append"}, "again on every run"),
        ("api.py:{table}", {}, {"table": "dw.*"}, "lists no tables"),
    ],
)
def test_faults_in_the_seeds(home, path, dataset, table, says):
    function(home, "", dimension(), path, dataset=dataset, **table)
    with pytest.raises(MetadataError, match=says):
        home.validate()


def test_another_function_under_a_watermark_needs_a_reload(home):
    function(home, FROM_FILE + "    others = parts", load="append", watermark="rev")
    gives(home, {"rev": 1})
    function(home, FROM_FILE + "    others = parts", path="api.py:others", load="append", watermark="rev")
    assert "could double or miss rows" in home.held()


@pytest.mark.parametrize("column", ["*", "qty"])
@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        (5, 5.5, [Decimal(5), Decimal("5.5")]),
        (5, 6.0, [5, 6]),
        (2**60 + 1, 1e-7, [Decimal(2**60 + 1), Decimal("0.0000001")]),
        (5.5, 5, [5.5, 5.0]),
        (5.5, 2**60 + 1, ["5.5", str(2**60 + 1)]),
        (5, float("inf"), ["5", "inf"]),
    ],
)
def test_a_column_stays_a_number_while_a_type_holds_all_its_reads(home, column, first, second, stored):
    function(
        home,
        FROM_FILE,
        [{"table": "dw.part", "column": "id", "key": "business"}, {"table": "dw.part", "column": column}],
    )
    gives(home, {"id": 1, "qty": first})
    gives(home, {"id": 2, "qty": second})
    found = [qty for _, qty in home.rows("id, qty")]
    assert found == stored and type(found[0]) is type(stored[0])
