"""`mfd export dbt`, tried with dbt itself, and `mfd export docs`."""

import json
import os
import subprocess

import pytest
import yaml

from metaflow_dagster.errors import Refused
from metaflow_dagster.orchestration.names import DagsterNames
from tests.homes import DATED, dimension, reference
from tests.servers import server

TRICKY = "{{ env_var('NONE') }} {% if %} <b>|</b> [a](b)"
UPSTREAM_OF_THE_MODEL = """
import json, dagster_dbt
settings = dagster_dbt.DagsterDbtTranslatorSettings(enable_duplicate_source_asset_keys=True)
translator = dagster_dbt.DagsterDbtTranslator(settings)
@dagster_dbt.dbt_assets(manifest="target/manifest.json", dagster_dbt_translator=translator)
def models(): ...
print(json.dumps(sorted({tuple(dep.asset_key.path) for spec in models.specs for dep in spec.deps})))
"""


@pytest.fixture
def star(home):
    town = {"scd": 2, "description": TRICKY, "allowed": "Leeds|Hull"}
    home.seeds(
        datasets=[{"dataset": "parts", "path": DATED}, {"dataset": "sales", "path": "sales.csv"}],
        tables=[
            {"table": "dw.part", "source": "parts", "max_age": "26h", "description": TRICKY},
            {"table": "dw.Order", "source": "sales"},
        ],
        columns=dimension(town=town, email={"sensitive": "true"})
        + dimension("dw.Order", "site no", group=reference("dw.part", "code", as_of="current")),
        checks=[{"table": "dw.part", "check": "has_a_town", "sql": "select * from {this} where town is null"}],
    )
    home.deliver("in/2026-03-01.csv", "code,town,email A,Leeds,wren@example.org")
    home.deliver("in/2026-03-02.csv", "code,town,email A,Hull,wren@example.org")
    home.load("sales.csv", "site,no,code N,1,A N,2,A")
    return home


def test_dbt_runs_on_the_sources_and_its_tests_catch_damage(star):
    programs, project = server("dbt"), star.path / "analytics"
    output = {"type": "duckdb", "path": str(star.path / "warehouse.duckdb")}
    star.put("analytics/profiles.yml", yaml.safe_dump({"shop": {"target": "dev", "outputs": {"dev": output}}}))
    star.put("analytics/dbt_project.yml", "name: shop\nprofile: shop\nflags: {send_anonymous_usage_stats: false}\n")
    star.put(
        "analytics/models/towns.sql",
        "select town from {{ source('dw', 'Order') }} join {{ source('dw', 'part_current') }} p on p.sk = \"group\"",
    )
    star.export_dbt(to=project / "models/sources.yml", prefix="shop")

    def run(program, *arguments):
        environment = {**os.environ, "DO_NOT_TRACK": "1", "PYTHONPATH": ""}
        command = [f"{programs}/{program}", *arguments]
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, check=False)

    def outcomes(file):
        return sorted(result["status"] for result in json.loads((project / "target" / file).read_text())["results"])

    assert (done := run("dbt", "build")).returncode == 0 and "deprecat" not in done.stdout.lower(), done.stdout
    assert star.rows("town", "main.towns") == [("Hull",), ("Hull",)]
    manifest = json.loads((project / "target/manifest.json").read_text())
    assert manifest["sources"]["source.shop.dw.part"]["description"] == TRICKY
    keys = run("python", "-c", UPSTREAM_OF_THE_MODEL)
    assert json.loads(keys.stdout) == [
        list(DagsterNames("shop").table_key(name).path) for name in ("dw.Order", "dw.part")
    ]
    assert run("dbt", "source", "freshness").returncode == 0 and outcomes("sources.json") == ["pass"]
    star.execute("""update dw."Order" set no = '1', "group" = 99; update dw.part set _is_current = true""")
    run("dbt", "test")
    assert outcomes("run_results.json") == ["fail"] * 3 + ["pass"] * 4


def test_the_dictionary_has_grain_rules_lineage_and_profile_but_no_sensitive_value(star):
    text = star.export_docs().path.read_text()
    assert "wren@" not in text and "<b>" not in text
    assert "```mermaid\nflowchart LR" in text and "**Grain:** One row for each version of each code." in text
    assert "**Referred to by:** ` dw.Order `" in text and "` has_a_town `" in text
    (town,) = (line for line in text.splitlines() if line.startswith("| ` town `"))
    assert town.endswith("| keeps history; one of ` Leeds `, ` Hull ` | ` town ` | 0% | 2 | ` Hull ` | ` Leeds ` |")
    (email,) = (line for line in text.splitlines() if line.startswith("| ` email `"))
    assert email.endswith("| sensitive | ` email ` | 0% | 1 | ` *** ` | ` *** ` |")


def test_the_dictionary_never_rounds_a_share_of_nulls_to_none_or_all(home):
    home.one_table(dimension(rare={}, usual={}))
    home.put("in/1.csv", "code,rare,usual\nfirst,x,\n" + "".join(f"{n},,x\n" for n in range(999)))
    assert home.run().ok
    rows = {
        line.split("`")[1].strip(): line for line in home.export_docs().path.read_text().splitlines() if "%" in line
    }
    assert "| >99% |" in rows["rare"] and "| <1% |" in rows["usual"] and "| 0% |" in rows["code"]


def test_a_home_that_has_not_loaded_has_a_dictionary_too(home):
    home.one_table(dimension())
    assert "**Loaded:** not yet" in home.export_docs().path.read_text()
    assert not (home.path / "warehouse.duckdb").exists()


@pytest.mark.parametrize("export", ["export_dbt", "export_docs"])
def test_an_export_overwrites_only_its_own_file(home, export):
    home.one_table(dimension())
    path = getattr(home, export)().path
    getattr(home, export)()
    path.write_text("mine")
    with pytest.raises(Refused, match="--to"):
        getattr(home, export)()
    assert path.read_text() == "mine"
