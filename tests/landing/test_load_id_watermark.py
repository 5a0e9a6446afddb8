"""A warehouse query whose watermark is `_load_id` reads only the rows that its tables' later loads changed."""

from tests.homes import dimension

QUERY = """
select p.code, p.town, t.land, greatest(p._load_id, t._load_id) as _load_id
from stage.part_current p join stage.town_current t on t.town = p.town; -- the end
"""


def test_only_changed_rows_are_read_and_gone_ones_are_deleted(any_home):
    home = any_home
    home.put("part.sql", QUERY)
    home.seeds(
        datasets=[
            {"dataset": "files", "path": "{table}.csv"},
            {"dataset": "joined", "path": "part.sql", "connection": "warehouse"},
        ],
        tables=[
            {"table": "stage.part", "source": "files", "deletes": "missing"},
            {"table": "stage.town", "source": "files", "deletes": "missing"},
            {"table": "dw.part", "source": "joined", "deletes": "missing", "watermark": "_load_id"},
        ],
        columns=dimension("stage.part", town={}) + dimension("stage.town", "town", land={}) + dimension(land={}),
    )

    def read(name, lines):
        (load,) = (load for load in home.load(name, lines) if load.table == "dw.part")
        return load.counts.read, home.rows("code, land", "dw.part_current")

    home.deliver("town.csv", "town,land Leeds,GB Bonn,DE")
    assert read("part.csv", "code,town A,Leeds B,Bonn C,Bonn") == (3, [("A", "GB"), ("B", "DE"), ("C", "DE")])
    assert read("town.csv", "town,land Leeds,UK Bonn,DE") == (1, [("A", "UK"), ("B", "DE"), ("C", "DE")])
    assert read("part.csv", "code,town A,Leeds C,Bonn") == (0, [("A", "UK"), ("C", "DE")])
    assert read("part.csv", "code,town A,Leeds B,Leeds C,Bonn") == (1, [("A", "UK"), ("B", "UK"), ("C", "DE")])
    assert read("town.csv", "town,land Leeds,UK Bonn,FR")[1] == [("A", "UK"), ("B", "UK"), ("C", "FR")]
    home.undo("dw.part")
    home.undo("stage.town")
    assert read("town.csv", "town,land Leeds,GB Bonn,DE")[1] == [("A", "GB"), ("B", "GB"), ("C", "DE")]
