import csv
import sqlite3
import uuid
from contextlib import closing

import pytest
import sqlalchemy as sa
import xlsxwriter

from metaflow_dagster.errors import Refused, UsageError
from metaflow_dagster.home import Home
from metaflow_dagster.home.discovery.discover import discover
from tests.servers import server

SHOP = """
create table Staff (StaffId integer primary key, Name nvarchar(20), ReportsTo integer references Staff);
create table "order head" (site text, no integer, total numeric(8,2), StaffId int references staff (staffid),
    primary key (site, no));
create table line (no integer, site text, n integer, primary key (no, site, n),
    foreign key (no, site) references "order head" (no, site));
create table log (message text, name text references Staff (Name));
insert into Staff values (1, 'Wren', 2), (2, 'Quill', null);
insert into "order head" values ('N', 7, 1.5, 2), ('S', 7, 2, 1);
insert into line values (7, 'S', 1);
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


def put(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text, encoding="utf-8")


def database(file, script):
    with closing(sqlite3.connect(file)) as source:
        source.executescript(script)


def shapes(drafted):
    return {table.table: (table.load, table.business_key, table.parents) for table in drafted.tables}


def loaded(home, sql):
    result = Home(home).run()
    assert result.ok, result
    return Home(home).query(sql).rows()


def seeds(home):
    return {file.name: file.read_bytes() for file in (home / "metadata_seeds").iterdir()}


def test_a_database_is_drafted_with_its_keys_and_loads_unedited(home):
    database(home / "shop.db", SHOP)
    drafted = discover(home, "shop.db")
    assert shapes(drafted) == {
        "dw.Staff": ("merge", ("StaffId",), ("dw.Staff",)),
        "dw.order_head": ("merge", ("site", "no"), ("dw.Staff",)),
        "dw.line": ("merge", ("no", "site", "n"), ("dw.order_head",)),
        "dw.log": ("replace", (), ()),
    }
    assert "main.log: no reference was drafted for name" in drafted.notes[0]
    boss = """select h.site, b.Name from dw.line join dw.order_head h using (order_head_key)
        join dw.Staff s using (StaffKey) join dw.Staff b on b.StaffKey = s.ReportsToKey"""
    assert loaded(home, boss) == [("S", "Quill")]


def test_a_table_with_an_awkward_name_loads_or_is_named_as_left_out(home):
    database(
        home / "odd.db", 'create table "a|b{x}" (n int); insert into "a|b{x}" values (1); create table " c" (n int)'
    )
    assert "'main. c'" in discover(home, "odd.db").notes[0]
    assert loaded(home, "select n from dw.a_b_x") == [(1,)]


def test_a_second_discovery_only_adds_what_is_new(home):
    database(home / "shop.db", SHOP)
    discover(home, "shop.db")
    before = seeds(home)
    assert not discover(home, "shop").tables
    assert seeds(home) == before
    database(home / "shop.db", "create table desk (id integer primary key, staff int references Staff)")
    assert shapes(discover(home, "sqlite:///shop.db")) == {"dw.desk": ("merge", ("id",), ("dw.Staff",))}
    assert all(seeds(home)[name].startswith(content) for name, content in before.items())


def test_a_folder_is_sorted_into_tables_with_keys_and_references(home):
    put(
        home,
        {
            "in/regions.csv": "code,name\n01,North\n02,South\n",
            "in/colours.csv": "code,name\nR,Red\n",
            "in/shop_20260301.csv": "shop_id,region,rent\n1,01,1.50\n2,01,3\n",
            "in/shop_20260302.csv": "shop_id,region,rent,floor\n1,02,1.75,2\n",
            "in/visits/2026/03/01/log.csv": "shop_id,minutes\n1,5\n1,5\n",
            "in/stock/north/part-1.csv": "sku,qty\nA,1\n",
            "in/stock/south/part-1.csv": "sku,qty\nA,2\n",
            "in/notes [old].csv": "qty\n1\n2\n",
            "in/README.md": "no data",
        },
    )
    assert shapes(discover(home, "in")) == {
        "dw.regions": ("merge", ("code",), ()),
        "dw.colours": ("merge", ("code",), ()),
        "dw.shop": ("merge", ("shop_id",), ("dw.regions",)),
        "dw.log": ("append", (), ("dw.shop",)),
        "dw.stock": ("merge", ("sku", "folder"), ()),
        "dw.notes_old": ("consolidate", (), ()),
    }
    shops = (
        "select shop_id, code, rent::text, floor from dw.shop join dw.regions on region_key = regions_key order by 1"
    )
    assert loaded(home, shops) == [(1, "02", "1.75", 2), (2, "01", "3.00", None)]
    assert not discover(home, ".").tables


def test_numbered_files_are_one_table_only_if_their_columns_agree(home):
    put(
        home, {"a/x1.csv": "id,v\n1,a\n", "a/x2.csv": "id,v\n2,b\n", "b/t1.csv": "p,q\n1,2\n", "b/t2.csv": "r,s\n1,2\n"}
    )
    assert set(shapes(discover(home, "."))) == {"dw.x", "dw.t1", "dw.t2"}


def test_dated_files_are_one_table_however_far_their_columns_drift(home):
    put(home, {"firm/2026-03-01.csv": "code,name\nA,x\n", "firm/2026-03-02.csv": "code,title,city\nB,y,z\n"})
    assert shapes(discover(home, "firm")) == {"dw.firm": ("merge", ("code",), ())}
    assert loaded(home, "select code, name, title from dw.firm order by 1") == [("A", "x", None), ("B", None, "y")]


def test_a_file_without_a_header_keeps_its_first_row_but_years_may_head_columns(home):
    put(home, {"bare.csv": "1,Nut,2026-03-01\n2,Bolt,2026-03-02\n", "years.csv": "town,2024,2025\nAshby,5,6\n"})
    discover(home, ".")
    assert loaded(home, 'select count(*), (select max("2025") from dw.years) from dw.bare') == [(2, 6)]


def test_each_sheet_of_a_workbook_is_a_table(home):
    with xlsxwriter.Workbook(home / "book.xlsx") as book:
        for name in ("shops", "towns"):
            book.add_worksheet(name).write_column(0, 0, ["code", name])
    discover(home, "book.xlsx")
    assert loaded(home, "select s.code, t.code from dw.book_shops s, dw.book_towns t") == [("shops", "towns")]


def test_types_and_keys_are_judged_on_the_last_row_too(home):
    put(home, {"part.csv": "id,size\n" + "".join(f"{n},{n}\n" for n in range(5000)) + "0,XL\n"})
    assert shapes(discover(home, "part.csv")) == {"dw.part": ("consolidate", (), ())}
    assert loaded(home, "select count(*), max(size) from dw.part") == [(5001, "XL")]


def test_no_header_becomes_a_formula_and_every_one_loads(home):
    headers = ["id", "=1+1", "@a", "-b", "+c", "*", "a|b", "{table}", "#1", "/x/", "", "same", "same", "_row_hash", "é"]
    values = [f"v{n}" for n in range(len(headers))]
    put(home, {"=in.csv": f"{','.join(headers)}\n{','.join(values)}\n"})
    discover(home, ".")
    for content in seeds(home).values():
        cells = [cell for row in csv.reader(content.decode("utf-8-sig").splitlines()) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    assert list(loaded(home, 'select * from dw."in"')[0][1 : len(values) + 1]) == values


def test_a_folder_outside_the_home_becomes_a_connection(home):
    put(home.parent, {"drop box/part.csv": "code\nP1\n"})
    discover(home, "../drop box")
    assert b"[connections.drop_box]" in seeds(home)["settings.toml"]
    assert loaded(home, "select code from dw.part") == [("P1",)]


def test_a_draft_keeps_clear_of_glob_rows(home):
    Home.init(home)
    put(home, {"new/Brand.csv": "code\nB1\n"})
    assert set(shapes(discover(home, "new"))) == {"draft.Brand"}


def test_a_draft_that_does_not_fit_leaves_the_seeds_as_they_were(home):
    put(home, {"a.csv": "id\n1\n", "b.csv": "id\n1\n"})
    discover(home, "a.csv")
    put(home, {"metadata_seeds/columns.csv": "table,column,type,key\n*,sk,bigint,surrogate\ndw.a,id,int,business\n"})
    before = seeds(home)
    with pytest.raises(Refused, match="surrogate"):
        discover(home, "b.csv")
    assert seeds(home) == before


@pytest.mark.parametrize("source", ["nowhere", ".", "ftp://host/folder"])
def test_a_source_with_nothing_in_it_is_bad_usage_and_writes_nothing(home, source):
    with pytest.raises(UsageError):
        discover(home, source)
    assert not list(home.iterdir())


def test_a_password_in_the_url_is_not_written_down(home, monkeypatch):
    admin = sa.create_engine(server("postgres"), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    url = admin.url.set(database=f"erp_{uuid.uuid4().hex[:8]}", password=admin.url.password or "hunter-22")
    with admin.connect() as connection:
        connection.exec_driver_sql(f"create database {url.database}")
        try:
            with sa.create_engine(url, poolclass=sa.NullPool).begin() as source:
                source.exec_driver_sql("create table part (id int primary key); insert into part values (4)")
            drafted = discover(home, url.render_as_string(hide_password=False))
            variable = f"{url.database.upper()}_PASSWORD"
            assert f":${{{variable}}}@" in seeds(home)["settings.toml"].decode()
            assert variable in drafted.notes[-1]
            monkeypatch.setenv(variable, url.password)
            assert loaded(home, "select id from dw.part") == [(4,)]
        finally:
            connection.exec_driver_sql(f"drop database {url.database} with (force)")
