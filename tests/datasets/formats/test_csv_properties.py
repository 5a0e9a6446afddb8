import csv
import io
import re
import zipfile
from itertools import cycle
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from metaflow_dagster.delimited.dialect import SPACES, Dialect, count_lines
from metaflow_dagster.delimited.headers import filled_width
from metaflow_dagster.delimited.layout import LayoutOptions, find_layout

SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)
CELLS = st.text("ab1 ,;|\t\"'\r\né€\xa0\\", max_size=6)
TABLES = st.integers(1, 4).flatmap(lambda width: st.lists(st.lists(CELLS, min_size=width, max_size=width), min_size=1))
MARKS = [*'a,|~¦#/N\\"\t\r\n \x01\x1e\ufdd0\ufdd1', "~|~", "NULL", "\\N", "\r\n"]
MARKED_CELLS = st.none() | st.lists(st.sampled_from(MARKS), max_size=4).map("".join)
MARKED_CELLS = MARKED_CELLS.filter(lambda cell: not cell or cell.strip() != "NULL" or cell.strip(" ") == "NULL")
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
        patch("metaflow_dagster.datasets.formats.csv.reader.SMALL_BYTES", 0),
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
    told |= {"encoding": encoding} if encoding == "cp1252" else {}  # a jumble of marks is no language to detect
    read = read_in_blocks(shared_folder, size, "".join(lines).encode(encoding), expected=names, **told)
    rows = [tuple(cell.strip(SPACES) or None for cell in row) for row in table]
    assert (read.names, read.rows, read.problems) == (names, [row for row in rows if any(row)], {})


def written(cell, delimiter, style):
    """A field as Excel (doubled quotes), Spark (escapes inside quotes) or MySQL (escapes, no quotes) writes it."""
    if cell is None:
        return "NULL" if style == "excel" else "\\N"
    if style == "mysql":
        return re.sub(rf'[\\"\n{re.escape(delimiter[0])}]|\r(?!\n)', r"\\\g<0>", cell)
    inside = cell.replace('"', '""') if style == "excel" else re.sub(r'[\\"]', r"\\\g<0>", cell)
    return f'"{inside}"'


@SEEDED
@given(
    st.integers(1, 3).flatmap(lambda width: st.lists(st.tuples(*[MARKED_CELLS] * width), max_size=6)),
    st.sampled_from([",", "\t", "\x01", "~|~", "||", "¦¦"]),
    st.sampled_from(["excel", "spark", "mysql"]),
    st.sampled_from(["", "#", "//"]),
    st.lists(st.text('a,"\\|~', max_size=4), min_size=1),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["a.csv", "a.zip"]),
    BLOCKS,
)
def test_long_separators_escapes_comments_and_zips_read_back(
    shared_folder, table, delimiter, style, comment, remarks, line_end, name, size
):
    names = [f"n{place}" for place in range(1 + (len(table[0]) if table else 1))]
    text, places = "", []
    for cells, remark in zip([names[1:], *table], cycle(remarks)):
        text += comment and comment + remark + line_end
        line = count_lines(text) + 1 - (text.count("\r\\\n") if style == "mysql" else 0)
        places.append(f"{name}:{line}")
        fields = (written(cell and cell.rstrip("\r"), delimiter, style) for cell in cells)
        text += delimiter.join(["n0" if len(places) == 1 else "key", *fields]) + line_end
    content = (text + f"ROWS {len(table)}").encode()
    if name == "a.zip":
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
            files.writestr("a.csv", content)
        content = archive.getvalue()
    options = {"null_values": ("NULL",)} if style == "excel" else {"escape": "\\"}
    options |= {"delimiter": delimiter, "comment": comment, "footer_count": r"ROWS (\d+)", "skip_rows": 0}
    read = read_in_blocks(shared_folder, size, content, name=name, **options)
    rows = [("key", *((cell or "").strip(SPACES) or None for cell in row)) for row in table]
    assert (read.names, read.rows, read.places, read.problems) == (names, rows, places[1:], {})


@SEEDED
@given(st.lists(st.tuples(*[st.text('a1 é€,"', max_size=3)] * 3), max_size=6), BLOCKS)
def test_fixed_width_reads_back(shared_folder, table, size):
    text = "".join("".join(cell.ljust(3) for cell in row).rstrip() + "\n" for row in table)
    read = read_in_blocks(shared_folder, size, text, format="fixed", header=False, expected=["@1-3", "@4-6", "@7-9"])
    assert read.rows == [row for row in (tuple(cell.strip() or None for cell in row) for row in table) if any(row)]


@SEEDED
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.sampled_from(['"', '"', ""]), BLOCKS)
def test_the_fast_path_agrees_with_the_grammar_on_any_text(shared_folder, body, quote, size):
    text = "h1,h2,h3\n" + body
    read = read_in_blocks(shared_folder, size, text, delimiter=",", quote=quote, skip_rows=0)
    records = [record for record in Dialect(",", quote).records(text) if any(record.cells)][1:]
    most = find_layout(text, "a.csv", LayoutOptions(",", quote, skip_rows=0)).max_width
    assert read.places == [f"a.csv:{record.line}" for record in records]
    for record, row, place in zip(records, read.rows, read.places, strict=True):
        assert (place not in read.problems) == (
            record.well_quoted and filled_width(record.cells) <= 3 <= len(record.cells) <= most
        )
        if record.well_quoted:
            assert row == tuple(cell or None for cell in [*record.cells, "", ""][:3])
