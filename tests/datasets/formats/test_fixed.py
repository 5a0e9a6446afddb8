import pytest

from metaflow_dagster.errors import Held

pytestmark = pytest.mark.usefixtures("any_blocks")
RANGES = ["@4-9", "@1-3", "@10"]


def read(folder, content, expected=RANGES, **options):
    return folder.one(content, "a.dat", format="fixed", expected=expected, **options)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_positions_count_characters_and_a_line_may_end_early(folder, line_end):
    found = read(folder, '001Köln  Y rest\n\n  2"a,b\n'.replace("\n", line_end), header=False)
    assert (found.names, found.places) == (["@1-3", "@4-9", "@10"], ["a.dat:1", "a.dat:3"])
    assert found.rows == [("001", "Köln", "Y"), ("2", '"a,b', None)]


def test_options(folder):
    options = {"skip_rows": 1, "comment": "*", "footer_count": r"^TRL +(\d+)", "null_values": ("?",)}
    assert read(folder, "* old\nHDR 2026\n001?     N\nTRL      00001\n", header=False, **options).rows == [
        ("001", None, "N")
    ]


def test_only_a_line_that_looks_like_a_header_is_passed_over(folder):
    assert read(folder, "No Town\n001Oslo\n").rows == [("001", "Oslo", None)]
    assert read(folder, "Id Town\nabcOslo\n", [*RANGES, "town"]).rows == [("abc", "Oslo", None)]
    for content in ("001Oslo\n002Bern\n", "abcOslo\ndefBern\n"):
        with pytest.raises(Held, match="Set header to false"):
            read(folder, content)


def test_the_seeds_must_give_the_ranges(folder):
    with pytest.raises(Held, match="such as @1-5"):
        read(folder, "001Oslo\n", ["town"])
