import pytest

from metaflow_dagster.delimited.table import read_table
from metaflow_dagster.errors import Held

EXPECTED = ["table", "source", "where"]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv", "t.csv", EXPECTED)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_saved_forms(read, encoding, delimiter):
    text = 'Tables,\r\n\r\n Table ,source\r\ndw.é, "two\r\nlines"\r\n,\r\ndw.b\r\n'.replace(",", delimiter)
    assert read(text.encode(encoding)) == (["Table", "source"], [(4, ["dw.é", "two\r\nlines"]), (7, ["dw.b"])])


def test_a_pipe_between_values_is_no_separator(read):
    assert read("table,source\ndw.a,x|y|z\n")[1] == [(2, ["dw.a", "x|y|z"])]


def test_a_misspelt_header_is_still_the_header(read):
    assert read("tabel,sorce\ndw.a,source\n")[0] == ["tabel", "sorce"]


def test_an_empty_file(read):
    assert read("") == ([], [])


def test_a_quote_that_does_not_end_its_cell(read):
    with pytest.raises(Held, match=r"t\.csv:2: .*quote"):
        read('table,where\ndw.a,"Unit Price" > 0\n')


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["é", "½°µ", "Å€ñü–“", "„Gruß“ für"])  # noqa: RUF001
def test_short_text_keeps_its_letters(read, word, encoding):
    assert read(f"table\n{word}\n".encode(encoding))[1] == [(2, [word])]


def test_semicolons_with_one_decimal_comma_in_every_row(tmp_path):
    (tmp_path / "a.csv").write_text("item;price\nnut;1,50\nbolt;2,25\nnail;0,10\n")
    assert read_table(tmp_path / "a.csv", "a.csv", ())[0] == ["item", "price"]
