import gzip
import hashlib

import pytest

from metaflow_dagster.errors import Held, StillChanging

pytestmark = pytest.mark.usefixtures("any_blocks")

CLEAN = "id,town,sum\n1,Köln,2.50\n2,Malmö €,3\n"
ROWS = [("1", "Köln", "2.50"), ("2", "Malmö €", "3")]
FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows-1252": CLEAN.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
    "pipes": CLEAN.replace(",", "|"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN[:-1],
    "end-of-file mark": CLEAN + "\x1a",
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Towns\n" + CLEAN,
    "padded title": "Towns; all of them,,\n,,\n" + CLEAN,
    "title with a comma": "Towns, March\nExported,2026-03-01\n\n" + CLEAN,
    "empty rows": "\n\n" + CLEAN.replace("\n2", '\n \n,,\n"",""\n2') + ",,,,\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the header": CLEAN.replace("\n", ",\n", 1),
    "trailing separator in the rows": CLEAN.replace("\n", ",\n").replace("sum,", "sum"),
    "spaces": CLEAN.replace(",", " , "),
    "wide spaces": CLEAN.replace(",", "\xa0,\u3000"),
    "spaces before quotes": CLEAN.replace(",Köln", ', "Köln" '),
    "gzip": gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode()),
}


@pytest.mark.parametrize("expected", [(), ("ID",), ("id", "town", "other")])
@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms(folder, form, expected):
    read = folder.one(FORMS[form], expected=expected)
    assert (read.names, read.rows, read.problems) == (["id", "town", "sum"], ROWS, {})


@pytest.mark.parametrize(
    "record, fields, problem",
    [
        ("3,x", ("3", "x", None), "too few fields: 2 where there should be 3"),
        ("3,x,y,z", ("3", "x", "y"), "too many fields: 4"),
        ('3,"x,y', ("3", '"x', "y"), "quote"),
        ('3,"x" y,z', ("3", '"x" y', "z"), "quote"),
        ("3,x\0\0,y", ("3", "x\0\0", "y"), "NUL"),
        ("ID,Town,sum", ("ID", "Town", "sum"), "header is repeated"),
        ("\ufeffid,town,sum", ("\ufeffid", "town", "sum"), "header is repeated"),
    ],
)
@pytest.mark.parametrize("first", ['1,"a\nb",c', "1,a,c\n"])
def test_a_bad_record_spoils_only_itself(folder, first, record, fields, problem):
    read = folder.one(f"id,town,sum\n{first}\n{record}\n4,d,e\n")
    assert read.rows[1:] == [fields, ("4", "d", "e")]
    assert read.unparsed == {"a.csv:4": record}
    assert problem in read.problems["a.csv:4"]


def test_a_short_and_a_long_record_do_not_cancel_out(folder):
    assert list(folder.one("a,b\n1,2\n3\n4,5,6\n7,8\n").problems) == ["a.csv:3", "a.csv:4"]


def test_a_header_is_not_taken_for_a_title_because_every_record_is_long(folder):
    read = folder.one("a,b\n1,2,3\n4,5,6\n")
    assert (read.names, len(read.problems)) == (["a", "b"], 2)


def test_a_later_header_never_hides_the_rows_above_it(folder):
    read = folder.one("id,twon\n1,a\nid,town\n2,b\n", expected=["id", "town"])
    assert read.names == ["id", "twon"]


def test_a_later_and_wider_header_never_hides_the_rows_above_it(folder):
    read = folder.one("id,town\n1,a\nid,town,sum\n2,b,3\n4,c,5\n", expected=["id", "town", "sum"])
    assert (read.names, len(read.problems)) == (["id", "town"], 3)


def test_values_stay_as_they_are(folder):
    read = folder.one('a,b\n5" nail,NA\n0081,7" nail\n""," "\n"say ""hi""",\0\n')
    assert read.rows == [('5" nail', "NA"), ("0081", '7" nail'), ('say "hi"', None)]


@pytest.mark.parametrize("value", ["x^2", "\ufeffa", "(µ"])
def test_a_first_value_that_looks_like_a_magic_number(folder, value):
    assert folder.one(f"a,b\n{value},1\n").rows == [(value, "1")]


def test_names_may_be_empty_or_repeated(folder):
    assert folder.one(",a,a,*,^a$\n1,2,3,4,5\n").names == ["", "a", "a", "*", "^a$"]
    assert folder.one(",value\nx,y\n").names == ["", "value"]


def test_one_column(folder):
    assert folder.one("mail\na;b\n\nc\nd\n").rows == [("a;b",), ("c",), ("d",)]
    assert "delimiter to none" in folder.one("name\nLee, Ann\n", expected=["name"]).problems["a.csv:2"]
    assert folder.one("name\nLee, Ann\n", delimiter="").rows == [("Lee, Ann",)]


def test_no_header(folder):
    read = folder.one("1\ta\n2\tb\n", header=False)
    assert (read.names, read.places) == (["column1", "column2"], ["a.csv:1", "a.csv:2"])


def test_skips_count_records(folder):
    read = folder.one('"two\nlines",x\na,b\n1,2\n3,4\nTotal\n"2\nrows"\n\n', skip_rows=1, skip_footer=2)
    assert (read.names, read.rows, read.problems) == (["a", "b"], [("1", "2"), ("3", "4")], {})


def test_declared_options(folder):
    read = folder.one(
        "a¦b\n'x¦y'¦ - \n".encode("cp850"), encoding="cp850", delimiter="¦", quote="'", null_values=("-",)
    )
    assert read.rows == [("x¦y", None)]
    assert folder.one('a,b\n"x,y"\n', quote="").rows == [('"x', 'y"')]


def test_two_separators_that_both_fit(folder):
    with pytest.raises(Held, match=r"comma or a semicolon\. Set delimiter"):
        folder.one("a;1,5\nb;2,5\n", header=False)
    assert folder.read(header=False, decimal=",").rows == [("a", "1,5"), ("b", "2,5")]
    assert folder.one("id;sum, net\na;1,5\n", expected=["id"]).rows == [("a", "1,5")]


def test_windows_1252_that_shows_late(folder):
    assert folder.one(b"a\n" + b"x\n" * 40 + b"caf\xe9").rows[-1] == ("café",)


@pytest.mark.parametrize(
    "content, options, message",
    [
        (b"", {}, r"a\.csv: the file is empty"),
        ("a\né\n".encode() + b"x\n" * 20 + b"\xe9\n", {}, r"a\.csv:23: the byte 0xE9 .* encoding"),
        (b"a\n\xe9\n" + b"x\n" * 20 + "é\n".encode(), {}, r"a\.csv:\d+: .*encoding"),
        (b"a\nx\n\x81\n", {}, r"a\.csv:3: the text is not UTF-8"),
        (b"a\n\xe9\n", {"encoding": "utf-8"}, r"a\.csv:2: the byte 0xE9"),
        (CLEAN.encode("utf-16-le"), {}, "UTF-16 with no BOM"),
        (CLEAN.encode("utf-16")[:-1], {}, r"a\.csv:3"),
        (gzip.compress(CLEAN.encode())[:-9], {}, "gzip data is damaged"),
        (gzip.compress(CLEAN.encode())[:-8] + b"12345678", {}, "gzip data is damaged"),
        (b"PK\x03\x04\x14\x00\x06\x00abc", {}, "format"),
        ('a,"b\n1,2\n', {}, r"a\.csv:1: a name in the header"),
    ],
)
def test_held(folder, content, options, message):
    with pytest.raises(Held, match=message):
        folder.one(content, **options)


def test_a_header_alone_gives_one_empty_chunk(folder):
    folder.put("a.csv", "a,b")
    with folder.open() as reading:
        assert [chunk.shape for chunk in reading.chunks()] == [(0, 3)]


def test_the_digest_is_of_the_bytes_on_disk(folder):
    assert folder.one(FORMS["gzip"], "a.gz").digests == {"a.gz": hashlib.sha256(FORMS["gzip"]).hexdigest()}


def test_a_file_that_changes_between_passes(folder):
    folder.put("a.csv", CLEAN)
    with pytest.raises(StillChanging), folder.open() as reading:
        list(reading.chunks())
        folder.put("a.csv", CLEAN.replace("1", "7"))
        list(reading.chunks())
