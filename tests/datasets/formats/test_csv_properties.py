import csv
import io
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from metaflow_dagster.delimited.dialect import SPACES, Dialect
from metaflow_dagster.delimited.headers import extent

SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)
CELLS = st.text("ab1 ,;|\t\"'\r\né€\xa0\\", max_size=6)
TABLES = st.integers(1, 4).flatmap(lambda width: st.lists(st.lists(CELLS, min_size=width, max_size=width), min_size=1))
PIECES = [
    "a",
    "b",
    ",",
    ",",
    ",",
    "\n",
    "\n",
    "\r\n",
    "\r",
    '"',
    '""',
    " ",
    '"x"',
    '"y\nz"',
    "\t",
    "\nu,v,w\n",
    '"p,q",',
]
BLOCKS = st.sampled_from([16, 50, 2**20])


def read_in_blocks(folder, size, content, **options):
    with (
        patch("metaflow_dagster.datasets.formats.content.BLOCK_BYTES", size),
        patch("metaflow_dagster.datasets.formats.csv.part.SMALL_BYTES", 0),
    ):
        return folder.one(content, **options)


@SEEDED
@given(
    TABLES,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    BLOCKS,
)
def test_any_table_in_any_dialect_reads_back(shared_folder, table, delimiter, line_end, encoding, quoting, size):
    names = [f"name {place}" for place in range(len(table[0]))]
    lines = []
    for row in [names, *table]:
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(line.getvalue()[:-2] + line_end)
    told = {"delimiter": delimiter} if len(names) == 1 else {}
    read = read_in_blocks(shared_folder, size, "".join(lines).encode(encoding), expected=names, **told)
    rows = [tuple(cell.strip(SPACES) or None for cell in row) for row in table]
    assert (read.names, read.rows, read.problems) == (names, [row for row in rows if any(row)], {})


@SEEDED
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.sampled_from(['"', '"', ""]), BLOCKS)
def test_the_fast_path_agrees_with_the_grammar_on_any_text(shared_folder, body, quote, size):
    text = "h1,h2,h3\n" + body
    read = read_in_blocks(shared_folder, size, text, delimiter=",", quote=quote, skip_rows=0)
    records = [record for record in Dialect(",", quote).records(text) if any(record.cells)][1:]
    assert read.places == [f"a.csv:{record.line}" for record in records]
    for record, row, place in zip(records, read.rows, read.places, strict=True):
        assert (place not in read.problems) == (record.sound and extent(record.cells) <= 3 <= len(record.cells))
        if record.sound:
            assert row == tuple(cell or None for cell in [*record.cells, "", ""][:3])
