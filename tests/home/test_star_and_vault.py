"""`discover --star` and `--vault`: the drafts load unedited, and answer as their source does."""

import hashlib
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home.query_warnings import query_warnings
from tests.homes import ScratchHome, scratch_postgres

CHINOOK = Path(__file__).parents[3] / "shared/data/chinook/Chinook_Sqlite.sqlite"
SHOP = """
create table Country (Code text collate nocase primary key, Name text not null);
create table Address (AddressID integer primary key, CountryCode text references Country, created_at datetime);
create table Store (StoreID integer primary key, AddressID int references Address, ManagerID int references "User");
create table "User" (UserID integer primary key, FirstName text, Email text, PasswordHash text, Photo blob,
    AddressID int references Address, StoreID int references Store, JoinedOn date, last_update datetime not null);
create table Vip (UserID integer primary key references "User", "group" text);
create table Product (Brand text, No int, Title text, primary key (Brand, No));
create table Tag (TagID integer primary key, Name text);
create table ProductTag (No int, Brand text, TagID int references Tag, primary key (TagID, Brand, No),
    foreign key (No, Brand) references Product (No, Brand));
create table "Order" (OrderID integer primary key, UserID int references "User", Ordered datetime not null,
    Shipped date, Postage decimal(5,2));
create table "Order Line" (OrderID int references "Order", Line int, Brand text, No int, Amount decimal(9,2) not null,
    primary key (OrderID, Line), foreign key (Brand, No) references Product);
create table Log (Message text);
insert into Country values ('NO', 'Norway'), ('PE', 'Peru');
insert into Address values (1, 'no', null), (2, 'PE', null);
insert into Store values (1, 2, 1);
insert into "User" values (1, 'Wren', 'w@example.org', 'x', x'00', 1, 1, '2020-01-01', '2026-01-01 00:00:00'),
    (2, 'Quill', null, 'y', null, 2, null, null, '2026-01-01 00:00:00');
insert into Vip values (2, 'gold');
insert into Product values ('a', 1, 'Rope'), ('b', 1, 'Tent');
insert into Tag values (1, 'outdoor');
insert into ProductTag values (1, 'b', 1);
insert into "Order" values (1, 1, '2026-03-02 10:00:00', '2026-03-04', 5), (2, 2, '2026-04-01 09:00:00', null, 0),
    (3, null, '2026-04-02 09:00:00', null, 0), (4, 1, '2026-04-03 09:00:00', null, 0);
insert into "Order Line" values (1, 1, 'a', 1, 20), (1, 2, 'b', 1, 300), (2, 1, 'a', 1, 7), (3, 1, 'a', 1, 1),
    (4, 1, 'b', 1, 50);
"""
CHANGES = """
update "User" set AddressID = 2, last_update = '2026-05-01 00:00:00' where UserID = 1;
update "Order" set UserID = 1, Ordered = '2026-05-01 09:00:00' where OrderID = 2;
update "Order Line" set Amount = 25 where OrderID = 1 and Line = 1;
delete from "Order Line" where OrderID = 1 and Line = 2;
delete from "Order" where OrderID = 4;
delete from Vip;
"""
AT_THE_SOURCE = """
select c.Name, strftime('%Y-%m', Ordered), sum(Amount) from "Order Line" join "Order" using (OrderID)
join "User" using (UserID) join Address a using (AddressID) join Country c on c.Code = a.CountryCode group by 1, 2
"""
IN_THE_STAR = """
select address_country_name, year_month, sum(amount) from dw.fact_order_line_current
join dw.dim_user_current using (user_id) join dw.dim_date on date_key = ordered_key group by 1, 2
"""
IN_THE_VAULT = """
select c.name, substring(cast(ordered as text), 1, 7), sum(amount) from vault.sat_order_line_current
join vault.eff_order_line_order_current using (order_line_hk) join vault.sat_order_current using (order_hk)
join vault.eff_order_user_current using (order_hk) join vault.eff_user_address_current using (user_hk)
join vault.eff_address_country_current using (address_hk) join vault.sat_country_current c using (country_hk)
group by 1, 2
"""


def at_source(home, script):
    with closing(sqlite3.connect(home.path / "shop.db")) as source:
        source.executescript(script)


def drafted(home, script=SHOP, **model):
    at_source(home, script)
    return home.discover(str(home.path / "shop.db"), **model)


def assert_same_answer(home, ours, theirs=AT_THE_SOURCE):
    with closing(sqlite3.connect(home.path / "shop.db")) as source:
        expected = sorted((*row[:-1], round(row[-1], 2)) for row in source.execute(theirs))
    assert expected and sorted((*row[:-1], float(row[-1])) for row in home.query(ours).rows()) == expected


def columns(home, table):
    return {column.name: column for column in home.catalog().table(table).columns}


def test_a_star_answers_as_its_source_before_and_after_changes(any_home):
    home = any_home
    drafted(home, star=True)
    assert query_warnings(home.catalog()) == []
    home.load()
    assert_same_answer(home, IN_THE_STAR)
    at_source(home, CHANGES)
    read = {load.table: load.counts.read for load in home.load()}
    assert_same_answer(home, IN_THE_STAR)
    assert read["dw.fact_order_line"] == 3  # the changed line, that of the changed order, and that of the deleted one
    as_it_was = "dw.fact_order_line_current join dw.dim_user using (user_key)"
    assert home.rows("order_id, address_country_name", as_it_was) == [(1, "Norway"), (2, "Norway")]
    assert home.rows("brand, no, tag_id", "dw.bridge_product_tag") == [("b", 1, 1)]
    assert [load.table for load in home.load() if load.table.startswith("dw.fact")] == []


def test_a_star_says_what_it_chose_and_keeps_secrets_in_staging(home):
    result = drafted(home, star=True)
    assert {table.table for table in result.tables if table.table.startswith("dw.")} == {
        *("dw.fact_order", "dw.fact_order_line", "dw.bridge_product_tag"),
        *("dw.dim_user", "dw.dim_product", "dw.dim_tag", "dw.dim_date"),
    }
    notes = "\n".join(result.notes)
    assert "lines of order" in notes and "User.last_update" in notes and "Left out: main.Log, main.Vip" in notes
    user, line = columns(home, "dw.dim_user"), columns(home, "dw.fact_order_line")
    assert not {"password_hash", "photo", "last_update"} & user.keys()
    assert (user["email"].scd, user["address_country_name"].scd, user["store_country_name"].scd) == (1, 2, 2)
    assert "postage" not in line and line["user_key"].as_of == "ordered"
    assert line["ordered_key"].references == line["shipped_key"].references == "dw.dim_date"


def test_binary_foreign_keys_lead_to_dimensions(any_home):
    script = """
    create table land (id blob primary key, name text);
    create table shop (id blob primary key, name text, land_id blob references land);
    create table sale (id blob primary key, sold date, shop_id blob references shop, amount int);
    insert into land values (x'01', 'Peru');
    insert into shop values (x'02', 'Lima', x'01');
    insert into sale values (x'03', '2026-03-01', x'02', 5);
    """
    drafted(any_home, script, star=True)
    any_home.load()
    assert any_home.rows("land_name, amount", "dw.fact_sale join dw.dim_shop using (shop_key)") == [("Peru", 5)]


def test_a_number_of_no_declared_size_stays_one_from_an_empty_start(home):
    with scratch_postgres() as url:
        source = ScratchHome(home.path / "source", url)
        source.execute("create table sale (id integer primary key, amount numeric)")
        home.discover(url, star="sale")
        for number, amount in enumerate(["null", "9", "10.5"]):
            source.execute(f"insert into sale values ({number}, {amount})")
            home.load()
    assert home.rows("max(amount), sum(amount)", "dw.fact_sale") == [(10.5, 19.5)]


def test_an_erasure_in_a_drafted_dimension_reaches_staging(home):
    drafted(home, star="Order")
    home.load()
    home.erase("dw.dim_user", "1")
    home.load()
    assert (
        home.rows("email", "dw.dim_user", "user_id = 1")
        == home.rows("email", "staging.user", "user_id = 1")
        == [(None,)]
    )


def test_a_second_draft_adds_only_what_is_missing(home):
    assert "dw.fact_order" not in [table.table for table in drafted(home, star="order line").tables]
    query = home.path / "sql/dw/dim_user.sql"
    query.write_text(query.read_text() + "-- mine\n")
    assert [table.table for table in home.discover("shop", star=True).tables] == ["dw.fact_order"]
    assert query.read_text().endswith("-- mine\n")
    assert home.discover("shop", star=True).tables == ()


def test_a_new_source_column_is_named_and_makes_no_second_star(home):
    drafted(home, star=True)
    with closing(sqlite3.connect(home.path / "shop.db")) as source:
        source.execute("alter table user add column chip text")
    again = home.discover("shop", star=True)
    assert again.tables == () and "staging.user lacks the source's chip" in str(again.notes)


def test_another_source_with_the_same_names_gets_its_own_schemas(home):
    drafted(home, star="Order")
    shutil.copy(home.path / "shop.db", home.path / "north.db")
    tables = home.discover(str(home.path / "north.db"), star="Order").tables
    assert {table.table.partition(".")[0] for table in tables} == {"staging_north", "dw_north"}


@pytest.mark.parametrize(
    ("script", "model", "fault"),
    [
        (SHOP, {"star": "Ordr"}, "Did you mean 'Order'"),
        (SHOP, {"star": True, "vault": True}, "--star or --vault"),
        ("create table a (id int primary key)", {"star": True}, "Name the tables"),
        ("create table a (id int)", {"vault": True}, "no hub"),
    ],
)
def test_what_cannot_be_drafted_changes_nothing(home, script, model, fault):
    with pytest.raises(UsageError, match=fault):
        drafted(home, script, **model)
    assert not (home.path / "sql").exists() and not (home.path / "metadata_seeds/tables.csv").exists()


def test_a_vault_answers_as_its_source_and_keeps_every_change(any_home):
    home = any_home
    drafted(home, vault=True)
    home.load()
    assert_same_answer(home, IN_THE_VAULT)
    before = home.rows("*", "vault.sat_order_line_insert_only")
    at_source(home, CHANGES)
    assert "would delete" in home.held() and home.accept("staging.vip").ok
    home.load()
    assert_same_answer(home, IN_THE_VAULT)
    after = home.rows("*", "vault.sat_order_line_insert_only")
    assert set(before) < set(after)
    assert sorted((row[2], int(row[-1])) for row in set(after) - set(before)) == [(False, 25), (True, 300)]
    assert home.rows("user_id, record_source", "vault.hub_user")[0] == (1, "shop.main.User")
    md5 = hashlib.md5(b"B||1||1").hexdigest().upper()
    assert home.rows("product_tag_hk", "vault.link_product_tag") == [(md5,)]
    quill = "vault.pit_user join vault.hub_user using (user_hk)"
    assert home.rows(
        "sat_user_load_date is null, sat_vip_load_date is null", quill, "user_id = 2 and as_of_end is null"
    ) == [(False, True)]
    hubs = [table for table in home.catalog().tables if table.startswith(("vault.hub", "vault.link"))]
    assert [table for table in hubs if home.rows("1", table, "_is_inferred")] == []


@pytest.mark.parametrize(
    ("model", "table"), [("star", "dw.fact_line_current"), ("vault", "vault.sat_line_current")], ids=["star", "vault"]
)
def test_a_draft_goes_on_loading_after_a_migration_to_postgresql(home, model, table):
    script = """
    create table sale (id integer primary key, sold date);
    create table line (id integer primary key, sale_id int references sale, amount int);
    insert into sale values (1, '2026-03-01');
    insert into line values (1, 1, 5), (2, 1, 6), (3, 1, 7);
    """
    drafted(home, script, **({"star": ["sale", "line"]} if model == "star" else {"vault": True}))
    home.load()
    with scratch_postgres() as url:
        assert home.migrate(url).queries == {}
        settings = home.path / "metadata_seeds/settings.toml"
        settings.write_text(f'warehouse = "{url}"\nquery_dialect = "duckdb"\n{settings.read_text()}')
        at_source(home, "update line set amount = 9 where id = 2; delete from line where id = 3")
        home.load()
        assert home.rows("amount", table) == [(5,), (9,)]


def test_plain_discover_drafts_deletes_watermarks_and_rules(home):
    drafted(home)
    user = home.catalog().table("dw.User")
    assert user.deletes_missing and user.watermark == "last_update"
    assert [column.name for column in user.columns if column.sensitive] == ["Email", "PasswordHash"]
    assert [column.name for column in user.columns if column.required] == ["last_update"]
    assert home.catalog().table("dw.Address").watermark is None


@pytest.mark.skipif(not CHINOOK.exists(), reason="The Chinook database is not beside the project.")
def test_revenue_by_country_and_month_in_chinook(home):
    (home.path / "shop.db").write_bytes(CHINOOK.read_bytes())
    drafted(home, "", star=True)
    drafted(home, "", vault=True)
    changes = """
        update Customer set Country = 'Chile' where CustomerId in (2, 4);
        update Invoice set CustomerId = 1, InvoiceDate = '2026-01-31 23:00:00' where InvoiceId = 5;
        update InvoiceLine set Quantity = 3 where InvoiceLineId % 50 = 0;
        delete from InvoiceLine where InvoiceId = 9 or InvoiceLineId = 100;
        delete from Invoice where InvoiceId = 9;
    """
    theirs = """select Country, strftime('%Y-%m', InvoiceDate), sum(UnitPrice * Quantity)
        from InvoiceLine join Invoice using (InvoiceId) join Customer using (CustomerId) group by 1, 2"""
    star = """select country, year_month, sum(unit_price * quantity) from dw.fact_invoice_line_current
        join dw.dim_customer_current using (customer_id) join dw.dim_date on date_key = invoice_date_key
        group by 1, 2"""
    vault = """select country, strftime(invoice_date, '%Y-%m'), sum(unit_price * quantity)
        from vault.sat_invoice_line_current join vault.eff_invoice_line_invoice_current using (invoice_line_hk)
        join vault.sat_invoice_current using (invoice_hk) join vault.eff_invoice_customer_current using (invoice_hk)
        join vault.sat_customer_current using (customer_hk) group by 1, 2"""
    for script in ("", changes):
        at_source(home, script)
        home.load()
        assert_same_answer(home, star, theirs)
        assert_same_answer(home, vault, theirs)
