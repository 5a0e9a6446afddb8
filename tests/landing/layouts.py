"""The homes that the landing tests share."""

from datetime import datetime

from tests.homes import dimension

QTY = [{"table": "dw.part", "column": "qty", "type": "int"}]
JOIN = "select p.code, k.name as kind from {parts} p left join {kinds} k on k.id = p.kind_id"


def day(number):
    return datetime(2026, 3, number)


def dated(folder, number):
    return f"in/{folder}/2026-03-{number:02}.csv"


def text_columns(table, *names):
    return [{"table": table, "column": name, "type": "text"} for name in names]


def staged(home, columns, path="in/{table}/{date}.csv", staging=None, more=(), datasets=(), **table):
    """Files go to stg.part, and from there to dw.part. `more` are further rows of tables.csv."""
    home.seeds(
        datasets=[{"dataset": "feed", "path": path}, *datasets],
        tables=[
            {"table": "stg.part", "source": "feed", "load": "replace", **(staging or {})},
            {"table": "dw.part", "source": "stg.part", **table},
            *more,
        ],
        columns=columns,
    )


def joined(home, parts="in/part/{date}.csv", kinds="in/kind/{date}.csv", chain=False, columns=None, **table):
    """dw.part comes from a query over two staging tables. With `chain`, each is copied once more on its way."""
    last = "mid" if chain else "stg"
    home.put("part.sql", JOIN.format(parts=f"{last}.part", kinds=f"{last}.kind"))
    names = ("part", "kind")
    home.seeds(
        datasets=[
            {"dataset": "part", **(parts if isinstance(parts, dict) else {"path": parts})},
            {"dataset": "kind", **(kinds if isinstance(kinds, dict) else {"path": kinds})},
            {"dataset": "joined", "connection": "warehouse", "path": "part.sql"},
        ],
        tables=[
            *({"table": f"stg.{name}", "source": name, "load": "replace"} for name in names),
            *({"table": f"mid.{name}", "source": f"stg.{name}", "load": "replace"} for name in names if chain),
            {"table": "dw.part", "source": "joined", **table},
        ],
        columns=columns or dimension(kind={"scd": "2"}),
    )


def by_table(result):
    return {table.table: table for table in result.tables}


def settled(home):
    """Whether nothing is pending, held or in need of a reload."""
    return {entry.state for entry in home.status().tables} <= {"loaded", "empty", "inactive"}


def text_of(home, path):
    return " ".join((home.path / path).read_text().split())
