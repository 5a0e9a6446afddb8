"""The input of the star. Many values can be read in two ways, so that a reading option or a type makes a difference."""

import json
import random
import sqlite3
from contextlib import closing

import xlsxwriter

DAYS = range(1, 7)
# A part is (site, code). Swapped and read as numbers, the first two are each other.
ALWAYS = [("1", "2"), ("02", "1")]  # in each version of the first day's file
SOMETIMES = [("3", "3"), ("4", "4")]
SOLD = [*ALWAYS, *ALWAYS, *SOMETIMES, ("2", "1"), ("9", "9")]
FIRST_DAYS = {"part": (1, 4), "site": (1,), "sale": (3,)}
# A table can be pointed at another folder, which has other files of the same days.
FOLDERS = {"part": ("part", "other_part"), "site": ("site",), "sale": ("sale", "other_sale")}


def date(day):
    return f"2026-03-0{day}"


def content(feed, day, variant):
    """Give the text of a feed's file. Each `variant` is another content for that day."""
    draw = random.Random(f"{feed} {day} {variant}")
    lines = {"part": _parts, "site": _sites, "sale": _sales}[feed.removeprefix("other_")](draw, day, variant)
    return "".join(",".join(line) + "\n" for line in lines)


def _parts(draw, day, variant):
    members = [part for part in ALWAYS if day == 1 or draw.random() < 0.8]
    members += [part for part in SOMETIMES if draw.random() < 0.5]
    members = members if len(members) > 1 else [*ALWAYS]
    draw.shuffle(members)
    width = None if draw.random() < 0.7 else -1  # some files have no note
    yield ["site", "code", "town", "tier", "price", "seen", "op", "ts", "batch", "note"][:width]
    for site, code in members:
        yield [
            site,
            code,
            draw.choice(["Ayr", "Ayr", "Rye", "Évry", '"Ely"']),
            draw.choice(["gold", "gold", "iron", "-", "", "\\N"]),
            draw.choice(["5", "5", "1.250", ""]),
            draw.choice(["01/02/2026 10:00", "03/03/2026 10:00"]),
            "U" if day == 1 else draw.choice("UUUD"),
            date(draw.randint(1, day)),
            str(variant),
            draw.choice(["new", "old"]),
        ][:width]


def _sites(draw, day, variant):
    yield ["site", "name", "batch"]
    for site in ["1", "02", *["3"] * draw.randint(0, 1)]:
        yield [site, draw.choice(["North", "South"]), f"b{variant}"]


def _sales(draw, day, variant):
    yield ["id", "sold", "shipped", "site", "code", "qty", "batch"]
    for number in range(4):
        site, code = draw.choice(SOLD) if number else ALWAYS[0]
        qty = draw.choice(["1", "2", "03", "2.5"]) if number else "1"
        sold, shipped = date(draw.choice(DAYS)), draw.choice([date(draw.choice(DAYS)), *[""] * (number > 0)])
        if not number or draw.random() < 0.9:
            yield [f"{day}{number}", sold, shipped, site, code, qty, str(variant)]


def write_rates(folder):
    """Write two lists of rates, as the sheets of a workbook and as the arrays of a JSON document."""
    lists = {"first": [(1, 10), (2, 20)], "second": [(2, 21), (3, 31)]}
    document = {name: [{"id": number, "rate": rate} for number, rate in rows] for name, rows in lists.items()}
    (folder / "rates.json").write_text(json.dumps(document))
    with xlsxwriter.Workbook(folder / "rates.xlsx", {"in_memory": True}) as book:
        for name, rows in lists.items():
            sheet = book.add_worksheet(name)
            for line, row in enumerate([("id", "rate"), *rows]):
                sheet.write_row(line, 0, row)


def write_database(path, rows):
    """Give two tables `rows` rows each. They only ever grow, so a fresh home can have all that was read before."""
    with closing(sqlite3.connect(path)) as database, database:
        for table, first in {"rate": 5, "other_rate": 1}.items():
            database.execute(f"create table if not exists {table} (id int primary key, serial int, rate int)")
            values = [(first + n, 100 + n, first * n) for n in range(rows)]
            database.executemany(f"insert or ignore into {table} values (?, ?, ?)", values)
