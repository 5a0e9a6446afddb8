import pytest

from metaflow_dagster.errors import Held

pytestmark = pytest.mark.usefixtures("any_blocks")


@pytest.mark.parametrize(
    "content, options, rows",
    [
        ('a~|~b\n1~|~x|y\n2~|~"x~|~y"\n3~|~\x1e\ufdd0\n', {"delimiter": "~|~"}, ["x|y", "x~|~y", "\x1e\ufdd0"]),
        ("a||b\n1||\n2||x|y\n", {"delimiter": "||"}, [None, "x|y"]),
        ('a,b\n1,"5\\" wide, tin"\n2,\\N\n3,\\\\N\n4,x\\,y\n', {"escape": "\\"}, ['5" wide, tin', None, "\\N", "x,y"]),
        ('a,b\n1,C:\\new\\;\n2,"end\\\\"\n3,\\Name\n', {"escape": "\\"}, ["C:\\new\\;", "end\\", "\\Name"]),
        ("a\tb\n1\tx\\\ty\n2\tx\r\\\ny\n3\tz\n", {"escape": "\\"}, ["x\ty", "x\r\ny", "z"]),
        ('# a,"b\na,b\n1,"x\n# y"\n#2,"\n3,#z\n', {"comment": "#"}, ["x\n# y", "#z"]),
        ("-- in C:\\\na,b\n-- in D:\\\n1,x\n", {"comment": "--", "escape": "\\"}, ["x"]),
        ("# note\n" * 5000 + "a;b\n1;x\n", {"comment": "#"}, ["x"]),
        ("#\nTitle\n#\na,b\n1,x\n", {"comment": "#", "skip_rows": 1}, ["x"]),
        ('="a",b\n1,="0012"\n2,"=""0013"""\n3,=""\n4,="a"&"b"\n', {}, ["0012", "0013", None, '="a"&"b"']),
        ('a,b\n1,="0012"\n', {"quote": ""}, ['="0012"']),
        ('a,b\n1,NULL\n2,"NULL"\n3,"say ""NULL"""\n', {"null_values": ("NULL",)}, [None, "NULL", 'say "NULL"']),
        ('a,b\n1,"x"\n2,"NULL"\n', {"null_values": ("NULL",)}, ["x", None]),
        ('a,b\n1,x\n2,"n,a"\n', {"null_values": ("n,a",)}, ["x", None]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_declared_dialects(folder, content, options, rows):
    read = folder.one(content, **options)
    assert (read.names, [row[1] for row in read.rows], read.problems) == (["a", "b"], rows, {})


def test_comments_and_escaped_line_ends_count_as_lines(folder):
    read = folder.one('#\na,"b\\\nc"\n1,x\\\n\\\ny\n# no\n2\\,\n3,z\n', comment="#", escape="\\")
    assert (read.places, read.unparsed) == (["a.csv:4", "a.csv:8", "a.csv:9"], {"a.csv:8": "2\\,"})


def test_each_file_shows_for_itself_whether_it_quotes_all_text(folder):
    folder.put("1.csv", 'a,b\n"x","NULL"\n')
    folder.put("2.csv", 'a,b\nx,"NULL"\n')
    assert folder.read(null_values=("NULL",)).rows == [("x", None), ("x", "NULL")]


@pytest.mark.parametrize("separator", ["~|~", "^|", "#;#"])
def test_an_undeclared_long_separator_is_named(folder, separator):
    with pytest.raises(Held) as held:
        folder.one("a,b\n1,x\n".replace(",", separator))
    assert f"seems to be '{separator}'" in str(held.value)
    assert folder.read(delimiter=separator).rows == [("1", "x")]


def test_marks_that_belong_to_the_values_are_no_separator(folder):
    assert folder.one("a,#\n1,#5\n").rows == [("1", "#5")]


@pytest.mark.parametrize("record, option", [('2,"5\\" x"', "escape"), ("# note", "comment"), ("END", "skip_footer")])
def test_a_bad_record_names_the_option_that_may_mend_it(folder, record, option):
    assert f"set {option}" in folder.one(f"a,b\n1,x\n{record}\n").problems["a.csv:3"]


@pytest.mark.parametrize("others", ["", "1,Lee,tin\n"])
def test_a_trailing_separator_that_no_other_record_has_is_a_bad_row(folder, others):
    assert "too many fields" in folder.one(f"id,name,metal\n2,Smith, Bob,\n{others}").problems["a.csv:2"]


def test_one_file_may_have_trailing_separators_and_the_next_not(folder):
    folder.put("1.csv", "id,name\n1,a\n2,b\n")
    folder.put("2.csv", "id,name\n3,c,\n4,d,\n")
    folder.put("3.csv", "id,name\n5,e,\n6,f\n7,g\n")
    assert list(folder.read().problems) == ["3.csv:2"]


def test_years_may_head_columns_below_a_preamble(folder):
    read = folder.one('"Source","Survey",\n\n"Updated","2026-01-30",\n\n"Land","2024","2025",\n"A","1","2",\n')
    assert (read.names, read.rows) == (["Land", "2024", "2025"], [("A", "1", "2")])


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("1,Иван Петров\n2,Ольга Смирнова\n", "windows-1251"),
        ("1,Łódź\n2,Kraków\n", "windows-1250"),
        ("1,東京都\n", "cp932"),
    ],
)
def test_another_code_page_is_held_with_both_readings(folder, text, encoding):
    line = text.partition("\n")[0]
    with pytest.raises(Held, match=r"a\.csv:2: ") as held:
        folder.one(f"a,b\n{text}".encode(encoding))
    for shown in ("windows-1252", line.encode(encoding).decode("cp1252", "replace"), encoding, line):
        assert shown in str(held.value)
    assert ",".join(folder.read(encoding=encoding).rows[0]) == line


def test_of_a_sensitive_file_one_character_is_shown(folder):
    with pytest.raises(Held, match="reads 'È', and as windows-1251, which is only a guess, 'И'"):
        folder.one("a,b\n1,Иван Петров\n2,Ольга Смирнова\n".encode("cp1251"), sensitive=True)
