"""Edits to seeds keep what the user wrote, and never write a formula."""

import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.home.seed_edits import add_rows, edit_rows
from metaflow_dagster.metadata.placeholders import escape_braces
from metaflow_dagster.metadata.source_cells import source_cell
from metaflow_dagster.metadata.specs import Selector
from tests.metadata.seed_homes import catalog_of, column, landed, write

COLUMNS = "metadata_seeds/columns.csv"


def test_a_new_file_gets_the_headers_that_it_needs(tmp_path):
    add_rows(tmp_path, "columns.csv", [column("price", source="", type="decimal(9,2)")])
    assert (tmp_path / COLUMNS).read_bytes() == b'table,column,type\ndw.part,price,"decimal(9,2)"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_form_of_the_file_stays(tmp_path, encoding):
    write(tmp_path, columns='Spalten\r\n\r\nColumn;Table;x_Wer\r\n größe ;dw.part;"a;\nb"'.encode(encoding))
    add_rows(tmp_path, "columns.csv", [column("höhe", type="int")])
    expected = 'Spalten\r\n\r\nColumn;Table;x_Wer;type\r\n größe ;dw.part;"a;\nb";\r\nhöhe;dw.part;;int\r\n'
    assert (tmp_path / COLUMNS).read_bytes() == expected.encode(encoding)


@pytest.mark.parametrize("old", ["size", "größe"])
def test_text_beyond_the_encoding_makes_it_utf8_that_excel_knows(tmp_path, old):
    write(tmp_path, columns=f"table,column\ndw.part,{old}\n".encode("cp1252"))
    add_rows(tmp_path, "columns.csv", [column("高さ")])
    assert (tmp_path / COLUMNS).read_bytes() == f"table,column\ndw.part,{old}\ndw.part,高さ\n".encode("utf-8-sig")


def test_rows_are_changed_by_their_line(tmp_path):
    write(tmp_path, columns='table,column,type,x_note\nt.t,a,,"two\nlines"\nt.t,b,int,mine\n\nt.t,c\n')
    edit_rows(tmp_path, "columns.csv", {4: {"type": "date"}})
    assert (
        tmp_path / COLUMNS
    ).read_text() == 'table,column,type,x_note\nt.t,a,,"two\nlines"\nt.t,b,date,mine\n\nt.t,c\n'


def test_a_file_that_cannot_be_replaced_stays_whole(tmp_path, monkeypatch):
    def locked(self, target):
        raise PermissionError(13, "Permission denied")

    before = {path: path.read_bytes() for path in (write(tmp_path) / "metadata_seeds").iterdir()}
    monkeypatch.setattr(Path, "replace", locked)
    with pytest.raises(Unavailable, match="Excel"):
        add_rows(tmp_path, "columns.csv", [column("x")])
    assert {path: path.read_bytes() for path in (tmp_path / "metadata_seeds").iterdir()} == before


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from([*"=+-@'\"a1|#/,; \t\né", " + ", "{table}"]), min_size=1, max_size=6)
    .map("".join)
    .filter(str.strip)
)
def test_no_header_becomes_a_formula_and_each_reads_back(tmp_path_factory, header):
    home = write(tmp_path_factory.mktemp("home"), tables=[landed("dw.part")])
    add_rows(home, "columns.csv", [column(escape_braces(header), source=source_cell(header))])
    with (home / COLUMNS).open(encoding="utf-8-sig", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.lstrip().startswith(("=", "+", "-", "@"))]
    (read,) = catalog_of(home).table("dw.part").columns
    assert (read.name, read.source) == (header.strip(), ((Selector("name", header),),))
