import pytest

from metaflow_dagster.metadata.query_lineage import query_origins


def origins(query, column):
    return {f"{origin.table}.{origin.column}" for origin in query_origins(query, "duckdb", "main").origins(column)}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("select Email as x, city from dw.c", "dw.c.email"),
        ("select * from c", "main.c.x"),
        ("select lower(c.email) || s.note as x from dw.c join dw.s using (id)", "dw.c.email dw.s.note"),
        ("select p.name as x from dw.c join dw.p on c.name = p.name where c.email > ''", "dw.p.name"),
        ("with a as (select email as m from dw.c), b(x) as (select m from a) select * from b", "dw.c.email"),
        ("select y as x from (select email as y, city from dw.c)", "dw.c.email"),
        ("select id, city as x from dw.c union all select id, email from dw.d", "dw.c.city dw.d.email"),
        ("select city as x from dw.c union all select lower(email) from dw.d", "dw.c.city dw.d.email"),
        ("select * from dw.c union all select * from dw.d", "dw.c.x dw.d.x"),
        ("select (select max(email) from dw.c) as x", "dw.c.email"),
        ("select email as y, upper(y) as x from dw.c", "dw.c.email dw.c.y"),
        ("select * replace (email as x) from dw.c", "dw.c.email"),
        ("select * rename (email as x) from dw.c", "dw.c.email"),
        ("select lower(email), id from dw.c", "dw.c.email"),
        ("select to_json(c) as x from dw.c", "dw.c.* dw.c.c"),
        ("select c as x from dw.c", "dw.c.* dw.c.c"),
        ("select c['email'] as x from dw.c", "dw.c.* dw.c.c"),
        ("select dw.c::text as x from dw.c", "dw.c.* dw.c.dw"),
        ("select q as x from (select email from dw.c) q", "dw.c.email"),
        ("select #2 as x from dw.c", "dw.c.*"),
        ("select email.upper() as x from dw.c", "dw.c.email"),
        ("select c.email.trim().replace(city, '') as x from dw.c", "dw.c.email dw.c.city"),
        ("select c.address.street.name as x from dw.c", "dw.c.address"),
        ("select columns('mail') from dw.c", "dw.c.*"),
        ("select count(*) as x from dw.c", ""),
        ("select u.x from dw.c, unnest(string_split(c.email, '@')) u(x)", "dw.c.email"),
        ("unpivot dw.c on email, city into name k value x", "dw.c.*"),
        ("from dw.c", "dw.c.x"),
    ],
)
def test_what_a_column_is_made_from(query, expected):
    assert origins(query, "X") == set(expected.split())


def test_a_join_gives_a_key_to_the_right_side_of_a_self_join():
    result = query_origins(
        "select e.id, e.boss, m.email from dw.e e left join dw.e m on e.boss = m.id and e.site = 1", "duckdb", "main"
    )
    [email] = result.origins("email")
    keyed = {name for name in ("id", "boss") if any(o.alias_path == email.alias_path for o in result.equals(name))}
    assert keyed == {"boss"}


def test_a_repeated_name_is_followed_to_both_tables():
    assert {"dw.c.name", "dw.p.name"} <= origins("select * from dw.c, dw.p", "name_1")
    assert origins("select * from dw.c", "name_1") == {"dw.c.name_1"}
