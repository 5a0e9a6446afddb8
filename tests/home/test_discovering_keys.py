"""`discover` drafts `normalize` where a database's foreign keys accept other spellings."""

import csv

import pytest

from metaflow_dagster.home import Home
from metaflow_dagster.home.discovery.discover import discover
from tests.source_databases import scratch_database

IGNORES_CASE = "create collation loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);"


@pytest.mark.parametrize(
    "kind, key, reference, spelling, steps",
    [
        ("sqlite", "text collate nocase", "text", "ab1", "upper"),
        ("sqlite", "text collate rtrim", "text", "AB1  ", "trim"),
        ("postgres", "char(6)", "varchar(6)", "AB1", "trim"),
        ("postgres", "text collate loose", "text collate loose", "ab1", "upper"),
        ("postgres", "varchar(6)", "varchar(6)", "AB1", ""),
        ("mariadb", "varchar(6)", "varchar(6)", "ab1 ", "trim|upper"),
        ("mariadb", "varchar(6) collate utf8mb4_nopad_bin", "varchar(6) collate utf8mb4_nopad_bin", "AB1", ""),
    ],
)
def test_the_draft_finds_the_parent_that_the_database_does(tmp_path, kind, key, reference, spelling, steps):
    with scratch_database(kind, tmp_path) as erp:
        erp.run(IGNORES_CASE if "loose" in key else "select 1")
        erp.run(f"create table part (code {key} primary key, name char(9))")
        erp.run(f"create table sale (id int primary key, code {reference}, foreign key (code) references part (code))")
        erp.run("insert into part values ('AB1', 'bolt')")
        erp.run(f"insert into sale values (1, '{spelling}')")
        home = tmp_path / "home"
        (home / "metadata_seeds").mkdir(parents=True)
        (home / "metadata_seeds/settings.toml").write_text(f'[connections.erp]\nurl = "{erp.url}"\n')
        discover(home, "erp")
        with (home / "metadata_seeds/columns.csv").open(encoding="utf-8-sig") as file:
            drafted = [
                (row["table"], row["column"], row["normalize"]) for row in csv.DictReader(file) if row.get("normalize")
            ]
        assert drafted == [("dw.part", "code", steps)] * bool(steps)
        assert Home(home).run().ok
        assert Home(home).query("select code, _is_inferred from dw.part").rows() == [("AB1", False)]
