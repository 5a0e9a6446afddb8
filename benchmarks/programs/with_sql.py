"""The reference: DuckDB SQL written by hand, with surrogate keys but no row checks, no ledger and no undo."""

import duckdb
from task import ATTRIBUTES, LOAD, STEP, TABLES, differs, pattern, read_files


def create(table: str) -> str:
    validity = ", localtimestamp as valid_from, null::timestamp as valid_to" if LOAD == "type2" else ""
    key = "" if LOAD == "copy" else "row_number() over () as sk,"
    return f"create table dw.{table} as select {key} * {validity} from {read_files(pattern(table))}"


def changes(table: str, current: str = "true") -> str:
    return f"""
        create or replace temp table changes as
        select o.sk as old_sk, n.* from {read_files(pattern(table))} n
        left join (from dw.{table} where {current}) o on n.code = o.code
        where o.sk is null or {differs("n", "o")};"""


def new_key(table: str) -> str:
    return f"(select max(sk) from dw.{table}) + row_number() over ()"


def overwrite(table: str) -> str:
    return f"""{changes(table)}
        create or replace temp table keyed as select coalesce(old_sk, {new_key(table)}) as sk, * from changes;
        delete from dw.{table} where sk in (select old_sk from changes);
        insert into dw.{table} select sk, code, {", ".join(ATTRIBUTES)} from keyed"""


def add_versions(table: str) -> str:
    return f"""{changes(table, "valid_to is null")}
        update dw.{table} set valid_to = localtimestamp where sk in (select old_sk from changes);
        insert into dw.{table} select {new_key(table)}, * exclude (old_sk), localtimestamp, null from changes"""


def dimension(table: str) -> str:
    return f"create table dw.{table} as select row_number() over () as sk, * from read_csv({pattern(table)})"


def facts() -> str:
    keys = ", ".join(f"{table}.sk as {table}_key" for table in TABLES)
    joins = " ".join(f"asof left join dw.{t} on s.{t} = {t}.code and s.sold_on >= {t}.since" for t in TABLES)
    # Straight from the file, the joins take minutes.
    staged = f"create temp table sales as from {read_files(pattern('sale'))}"
    return f"{staged}; create table dw.sale as select id, sold_on, amount, {keys} from sales s {joins}"


def statements() -> list[str]:
    if LOAD == "facts":
        return [facts()] if STEP else [dimension(table) for table in TABLES]
    write = create if STEP == 0 else add_versions if LOAD == "type2" else overwrite
    return [write(table) for table in TABLES]


with duckdb.connect("warehouse.duckdb") as db:
    db.execute("create schema if not exists dw")
    for statement in statements():
        db.execute(f"begin; {statement}; commit")
