"""What changes=log makes of each thing that can happen to a source table."""

from datetime import UTC
from unittest.mock import patch

import psycopg
import pytest

from metaflow_dagster.datasets.databases.log.server import LogServer
from metaflow_dagster.errors import MetadataError
from tests.homes import reference
from tests.log.shop import current, history, large


def in_parts():
    """Makes each line of the log a batch, and each transaction a delivery."""
    whole = LogServer.lines

    def line_by_line(*arguments):
        return ([series.slice(n, 1) for series in batch] for batch in whole(*arguments) for n in range(len(batch[0])))

    return patch.object(LogServer, "lines", line_by_line), patch(
        "metaflow_dagster.datasets.databases.log.backlog.PART_CHANGES", 1
    )


@pytest.fixture(params=["whole", "in parts"])
def either_way(request):
    if request.param == "whole":
        yield
    else:
        lines, parts = in_parts()
        with lines, parts:
            yield


def test_each_committed_change_is_a_version_from_its_commit_time(any_home, shop):
    shop.followed_by(any_home, "part")
    any_home.load()
    with psycopg.connect(shop.url) as slow:
        slow.execute("update part set town = 'Rye' where id = 1")
        ((before,),) = shop.rows("select clock_timestamp()")
    ((after,),) = shop.rows("select clock_timestamp()")
    shop.run(
        "begin; update part set town = 'never' where id = 1; rollback",
        "update part set town = 'unseen' where id = 1; update part set town = 'Hull' where id = 1",
        "delete from part where id = 2",
        "insert into part values (3, 'brief'); delete from part where id = 3",
        "update part set id = 4 where id = 1",
        "insert into part values (2, 'Ely')",
    )
    (load,) = any_home.load()
    assert history(any_home) == [
        *[(1, "Ayr", False), (1, "Rye", False), (1, "Hull", True)],
        *[(2, "Ely", True), (2, "Ely", False), (4, "Hull", False)],
    ]
    assert before < any_home.rows("_valid_from", where="town = 'Rye'")[0][0].replace(tzinfo=UTC) < after
    assert not load.drift
    assert [load.counts.read for load in any_home.load()] == [0]


def test_a_table_without_history_keeps_the_last_values(home, shop):
    shop.followed_by(home, "part", columns=[{"table": "dw.part", "column": "*"}])
    home.load()
    shop.run("update part set town = 'Rye'", "delete from part where id = 2", "update part set town = 'Hull'")
    home.load()
    assert current(home) == [(1, "Hull")]
    shop.run("insert into part values (2, null)")
    home.load()
    assert current(home) == [(1, "Hull"), (2, None)]


def test_a_copy_leaves_out_an_open_transaction_and_the_log_brings_it(followed, shop):
    shop.run("create table site (id int primary key, town text)", "insert into site values (1, 'Ayr')")
    with psycopg.connect(shop.url) as slow:
        slow.execute("insert into site values (2, 'Ely')")
        shop.run("update site set town = 'Rye'", "update site set town = 'Hull'")
        shop.followed_by(followed, "part", "site")
        followed.load()
        assert history(followed, table="dw.site") == [(1, "Hull", False)]
    followed.load()
    assert history(followed, table="dw.site") == [(1, "Hull", False), (2, "Ely", False)]
    assert len(shop.slots) == 1


def test_truncate_deletes_every_member_at_its_time(followed, shop, either_way):
    shop.run(
        "insert into part values (3, 'Rye')",
        "insert into part values (5, 'unseen'); truncate part; insert into part values (1, 'Ayr'), (6, 'brief');"
        "delete from part where id = 6",
        "insert into part values (4, 'Hull')",
    )
    followed.load()
    assert history(followed) == [(1, "Ayr", False), (2, "Ely", True), (3, "Rye", True), (4, "Hull", False)]
    ends = set(followed.rows("_valid_to", where="_is_deleted"))
    assert len(ends) == 1 and ends.pop() < followed.rows("_valid_from", where="id = 4")[0]
    shop.run("truncate part")
    followed.load()
    assert current(followed) == []


TYPES = {
    "small": ("smallint", "-3"),
    "big": ("bigint", "9223372036854775807"),
    "exact": ("numeric(38, 10)", "1234567890123456789012345678.0123456789"),
    "unsized": ("numeric", "1.50"),
    "single": ("real", "1.1"),
    "dbl": ("float8", "0.1::float8 + 0.2"),
    "nan": ("float8", "'NaN'"),
    "endless": ("float8", "'-Infinity'"),
    "flag": ("boolean", "true"),
    "own_flag": ("yes_no", "false"),
    "nested_flag": ("consent", "true"),
    "day": ("date", "'2026-03-01'"),
    "clock": ("time", "'10:00:00.5'"),
    "naive": ("timestamp", "'2026-03-01 10:00:00.123456'"),
    "zoned": ("timestamptz", "'2026-03-01 10:00:00+05:30'"),
    "span": ("interval", "'1 day 2 hours'"),
    "bytes": ("bytea", r"'\x00ff5c'"),
    "value": ("text", """E'a","value":1}\\n\\\\ é null'"""),
    "blank": ("text", "''"),
    "padded": ("char(4)", "'a'"),
    "doc": ("jsonb", """'{"name": "a", "value": 1}'"""),
    "list": ("text[]", "array['a b', null]"),
    "cash": ("money", "1234.5"),
    "address": ("inet", "'192.0.2.1'"),
    "uid": ("uuid", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'"),
    "nothing": ("numeric(5, 2)", "null"),
}


def test_a_logged_row_has_the_values_of_a_copied_one(home, shop):
    columns, values = ", ".join(f"{n} {kind}" for n, (kind, _) in TYPES.items()), [v for _, v in TYPES.values()]
    name = shop.connection.info.dbname
    shop.run(f"alter database {name} set datestyle = 'German'", f"alter database {name} set timezone = 'Asia/Tokyo'")
    shop.run(f"alter database {name} set bytea_output = 'escape'", "create domain yes_no as boolean")
    shop.run("create domain consent as yes_no")
    shop.run(f'create table "All kinds, é" (id int primary key, {columns})')
    shop.run(f"""insert into "All kinds, é" values (1, {", ".join(values)})""")
    shop.followed_by(home, "part")
    home.seeds(datasets=[{"dataset": "shop", "path": "public.All kinds, é", "connection": "shop"}])
    home.load()
    shop.run(f"""insert into "All kinds, é" values (2, {", ".join(values)})""")
    home.load()
    copied, logged = home.query(f"select {', '.join(TYPES)} from dw.part order by id").rows()
    assert repr(logged) == repr(copied)
    assert [name for name, value in zip(TYPES, logged, strict=True) if value is None] == ["nothing"]


@pytest.fixture
def notes(shop):
    shop.run(f"alter table part add note text; update part set note = {large('a')}")
    return shop.rows(f"select {large('a')}, {large('b')}")[0]


@pytest.mark.parametrize("identity", ["default", "full"])
def test_a_large_value_that_did_not_change_stays(home, shop, notes, identity, either_way):
    shop.run(f"alter table part replica identity {identity}")
    shop.followed_by(home, "part")
    home.load()
    shop.run(
        "update part set town = 'Rye', id = id + 10",
        "update part set id = 21 where id = 11; update part set id = 11 where id = 12",
        f"update part set note = {large('b')} where id = 21",
        "update part set town = 'Hull'",
        "update part set note = null where id = 11",
        "update part set town = 'York' where id = 11",
    )
    home.load()
    a, b = notes
    assert [row[:3] for row in history(home, "id, town, note")] == [
        *[(1, "Ayr", a), (2, "Ely", a), (11, "Rye", a), (11, "Hull", a), (11, "Hull", None), (11, "York", None)],
        *[(12, "Rye", a), (21, "Rye", a), (21, "Rye", b), (21, "Hull", b)],
    ]


def mapped(**expressions):
    rows = [{"column": "id", "key": "business"}, {"column": "town", "scd": "2"}]
    return [
        {"table": "dw.part", **row} for row in rows + [{"column": n, "expression": e} for n, e in expressions.items()]
    ]


def test_what_is_made_from_a_large_value_alone_stays(home, shop, notes):
    shop.followed_by(home, "part", columns=mapped(size="length(note)"))
    home.load()
    shop.run("update part set town = 'Rye'")
    home.load()
    assert current(home, "town, size") == [("Rye", 4800)] * 2


@pytest.mark.parametrize(
    "seeds",
    [
        {"columns": mapped(size="length(note || town)")},
        {"columns": mapped(size="length(note) + 3"), "where": "note is not null"},
        {"columns": mapped(size="length(note) + 3"), "where": "town <> 'Ely'"},
    ],
    ids=["mixed", "in where", "enters where"],
)
def test_a_large_value_that_cannot_be_had_holds_and_the_remedy_works(home, shop, notes, seeds):
    shop.followed_by(home, "part", **seeds)
    home.load()
    shop.run("update part set town = 'Rye'")
    reason = home.held()
    shop.run(next(piece for piece in reason.split("`") if piece.startswith("ALTER TABLE")))
    assert home.status().tables[0].remedy == "mfd accept dw.part" and home.accept("dw.part").ok
    shop.run("update part set town = 'Ayr'")
    home.load()
    assert current(home, "id, town, size") == [(1, "Ayr", 4803), (2, "Ayr", 4803)]


def test_a_quarantined_change_to_a_large_value_is_not_papered_over(home, shop, notes):
    columns = [
        *mapped(size="length(note)"),
        {"table": "dw.part", "column": "kept", "source": "town", "required": "true"},
    ]
    shop.followed_by(home, "part", columns=columns, max_rejects="1")
    home.load()
    shop.run(f"update part set town = null, note = 'x' || {large('b')} where id = 1")
    home.load()
    shop.run("update part set town = 'Rye' where id = 1")
    assert "quarantine" in home.held()


def test_a_row_that_leaves_where_is_deleted(home, shop):
    shop.followed_by(home, "part", where="town ~ '^[A-H]'", deletes="town = 'Gone'")
    home.load()
    shop.run("update part set town = 'Rye' where id = 1", "insert into part values (3, 'York'), (4, 'Zeal')")
    shop.run("update part set town = 'Hull' where id = 3", "update part set town = 'Gone' where id = 2")
    home.load()
    assert history(home) == [(1, "Ayr", True), (2, "Ely", True), (3, "Hull", False)]


def test_where_may_use_the_whole_row(home, shop):
    shop.followed_by(home, "part", where="part is not null")
    home.load()
    shop.run("update part set town = null where id = 2")
    home.load()
    assert current(home) == [(1, "Ayr")]


@pytest.mark.parametrize("changes", ["log", ""])
def test_a_sensitive_value_that_fails_where_is_not_shown(home, shop, changes):
    shop.run("update part set town = id")
    columns = [{"table": "dw.part", "column": "*"}, {"table": "dw.part", "column": "town", "sensitive": "true"}]
    shop.followed_by(home, "part", columns=columns, where="town::int > 0", changes=changes)
    home.load()
    shop.run("insert into part values (3, 'Auchtermuchty')")
    results = [home.run(), *([home.accept("dw.part")] if changes else [])]
    assert "***" in results[-1].tables[0].failure
    assert "Auchtermuchty" not in repr([results, home.status()])
    shop.run("update part set town = '3' where id = 3")
    assert (home.accept("dw.part") if changes and home.run().tables[0].hold else home.run()).ok
    assert home.rows("id, town") == [(1, "1"), (2, "2"), (3, "3")]


def test_a_new_column_needs_a_copy_only_if_it_has_a_default(followed, shop, either_way):
    shop.run("update part set town = 'Rye' where id = 1", "alter table part add note text")
    shop.run(f"update part set note = {large('a')} where id = 1", "update part set town = 'Hull' where id = 1")
    assert not any(load.notes for load in followed.load())
    assert history(followed, "town, length(note)")[:4] == [
        *[("Ayr", None, False), ("Rye", None, False), ("Rye", 4800, False), ("Hull", 4800, False)]
    ]
    shop.run("update part set town = 'York' where id = 1", "alter table part add grade int default 7")
    shop.run("update part set town = 'Bath' where id = 1")
    assert "copied again" in followed.load()[-1].notes[0]
    assert history(followed, "town, grade")[4:] == [
        *[("York", None, False), ("Bath", 7, False), ("Ely", None, False), ("Ely", 7, False)]
    ]


@pytest.mark.parametrize(
    "unlogged",
    [
        "alter table part alter town type text using upper(town)",
        "drop table part; create table part as select 1 id, 'X'::text town; alter table part add primary key (id)",
        "alter table part set unlogged; update part set town = 'X'; alter table part set logged",
        "alter table part drop constraint part_pkey; update part set id = 3 where id = 1;"
        "alter table part add primary key (id)",
        "alter table part rename to other; update other set town = 'X'; alter table other rename to part",
        "alter table part replica identity nothing; update part set town = 'X';"
        "alter table part replica identity default",
        "alter schema public rename to other; update other.part set town = 'X'; alter schema other rename to public",
        "alter table part rename town to city; update part set city = 'X'; alter table part rename city to town",
    ],
)
def test_what_the_log_does_not_tell_is_found_by_a_new_copy(followed, shop, unlogged):
    shop.run(unlogged)
    followed.load()
    assert current(followed) == shop.rows("select * from part order by id")


@pytest.mark.parametrize("then", ["rename first to size", "drop size, add size int"])
def test_a_new_column_gets_its_own_values_whatever_name_they_were_logged_under(followed, shop, then):
    name = then.split()[1].strip(",")
    shop.run(f"alter table part add {name} int", f"update part set {name} = 5", f"alter table part {then}")
    followed.load()
    assert current(followed, "id, size") == shop.rows("select id, size from part order by id")


def test_a_renamed_label_of_an_enum_reaches_the_rows(home, shop):
    shop.run("create type place as enum ('Ayr', 'Ely')", "alter table part alter town type place using town::place")
    shop.followed_by(home, "part")
    home.load()
    shop.run("alter type place rename value 'Ayr' to 'Rye'")
    home.load()
    assert current(home) == [(1, "Rye"), (2, "Ely")]


def test_a_renamed_column_is_followed_through_the_changes_before_it(home, shop):
    columns = [
        {"table": "dw.part", "column": "id"},
        {"table": "dw.part", "column": "town", "source": "town|city", "scd": 2},
    ]
    shop.followed_by(home, "part", columns=columns)
    home.load()
    shop.run("update part set town = 'Rye' where id = 1", "alter table part rename town to city")
    shop.run("update part set city = 'Hull' where id = 1")
    home.load()
    assert [town for _, town, _ in history(home)] == ["Ayr", "Rye", "Hull", "Ely"]


def test_partitions_are_one_table(home, shop):
    shop.run(
        "create table sale (id int primary key, town text) partition by range (id)",
        "create table low partition of sale for values from (0) to (10)",
        "create table high partition of sale for values from (10) to (20)",
        "insert into sale values (1, 'Ayr'), (2, 'Ely')",
    )
    shop.followed_by(home, "sale")
    home.load()
    shop.run("update sale set id = 11 where id = 1", "update sale set town = 'Rye'", "truncate low")
    home.load()
    assert history(home, table="dw.sale") == [
        *[(1, "Ayr", True), (2, "Ely", False), (2, "Rye", True), (11, "Ayr", False), (11, "Rye", False)]
    ]


def test_another_business_key_must_be_unique_and_logged(home, shop):
    columns = [{"table": "dw.part", "column": "town", "key": "business"}, {"table": "dw.part", "column": "id"}]
    shop.followed_by(home, "part", columns=columns)
    for statement in ("CREATE UNIQUE INDEX", "ALTER TABLE"):
        shop.run(next(piece for piece in home.held().split("`") if piece.startswith(statement)))
    home.load()
    shop.run("update part set town = 'Rye' where id = 1", "delete from part where id = 2")
    home.load()
    assert current(home) == [(1, "Rye")]


def test_a_child_waits_for_all_parts_of_its_parents_backlog(home, shop, either_way):
    shop.run("create table sale (id int primary key, part int, sold timestamp default clock_timestamp())")
    columns = [{"table": "dw.part", "column": "sk", "type": "bigint", "key": "surrogate"}, *mapped()]
    columns += [{"table": "dw.sale", "column": "id"}, {"table": "dw.sale", "column": "sold", "type": "timestamp"}]
    columns += [
        {"table": "dw.sale", "column": "part_sk", **reference("dw.part", "part", as_of="sold", on_missing="reject")}
    ]
    shop.followed_by(home, "part", "sale", columns=columns)
    home.load()
    shop.run("insert into sale values (1, 1)", "update part set town = 'Rye'", "insert into part values (3, 'Hull')")
    shop.run("insert into sale values (2, 1), (3, 3), (4, 2)", "delete from sale where id = 4")
    home.load()
    sql = "select s.id, p.town from dw.sale_current s join dw.part p on p.sk = s.part_sk order by 1"
    assert home.query(sql).rows() == [(1, "Ayr"), (2, "Rye"), (3, "Hull")]


@pytest.mark.parametrize(
    ("cells", "path", "url", "fault"),
    [
        ({"load": "replace"}, "part", "postgresql://127.0.0.1/shop", "only with load=merge"),
        ({"watermark": "id"}, "part", "postgresql://127.0.0.1/shop", "Empty 'watermark'"),
        ({}, "part.sql", "postgresql://127.0.0.1/shop", "is a query"),
        ({}, "part", "sqlite:///shop.sqlite", "no PostgreSQL connection"),
    ],
)
def test_seeds_that_cannot_follow_a_log_are_refused(home, cells, path, url, fault):
    home.settings(f'[connections.shop]\nurl = "{url}"')
    home.put("part.sql", "select 1 as id")
    home.one_table(mapped(), path, {"connection": "shop"}, changes="log", **cells)
    with pytest.raises(MetadataError, match=fault):
        home.validate()
