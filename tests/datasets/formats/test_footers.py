import pytest

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import PROBLEM

pytestmark = pytest.mark.usefixtures("any_blocks")


@pytest.mark.parametrize("footer, pattern", [("TRAILER 0002", r"TRAILER (\d+)"), ("T|2", r"^T\|(\d+)$")])
def test_a_footer_with_the_right_count(folder, footer, pattern):
    assert folder.one(f"a|b\nx|1\ny|5\n{footer}\n", footer_count=pattern).rows == [("x", "1"), ("y", "5")]


@pytest.mark.parametrize(
    "content, message",
    [("a,b\nx,1\nROWS 2\n", r"2\.csv:3: the footer counts 2 rows, and the file has 1"), ("a,b\nx,1\n", "no count")],
)
def test_each_file_is_counted_by_itself(folder, content, message):
    folder.put("1.csv", "a,b\nROWS 0\n")
    folder.put("2.csv", content)
    folder.put("3.csv", "a,b\nx,1\nROWS 1\n")
    with pytest.raises(Held, match=message):
        folder.read(footer_count=r"ROWS (\d+)")


@pytest.mark.parametrize(
    "rows",
    [
        "A;1\nB;4\nTotal;5",
        "A;1.000,50\nB;(0,25)\nGesamtsumme:;1.000,25",
        "A;0.33\nSubtotal;0.33\nB;2\nSubtotal;2\nGRAND TOTAL;2.33",
    ],
)
def test_a_last_row_of_totals_holds_the_file_until_skip_footer_is_set(folder, rows):
    count = len(rows.splitlines())
    folder.put("b.csv", "a;b\nC;9\n")
    folder.put("a.csv", f"a;b\n{rows}\n")
    with pytest.raises(Held, match=rf"a\.csv:{count + 1}: .*Set skip_footer to 1"):
        folder.read()
    assert [len(folder.read("a.csv", skip_footer=skip).rows) for skip in (0, 1)] == [count, count - 1]


def test_a_total_above_the_footer(folder):
    with pytest.raises(Held, match="skip_footer to 2"):
        folder.one("a,b\nA,1\nB,4\nTotal,5\nEND\n", skip_footer=1)


@pytest.mark.parametrize("rows", ["Esso,1\nAgip,4\nTotal,7", "A,1\nB,4\nC,5", "A,0\nB,0\nTotal,0", "Total,5"])
def test_a_last_row_that_lacks_the_label_or_the_sum_is_data(folder, rows):
    assert len(folder.one(f"a,b\n{rows}\n").rows) == len(rows.splitlines())


def test_a_reading_tells_how_each_file_ends(folder):
    folder.put("1.csv", "a,b\nx,1\nEND\n")
    folder.put("2.csv", "a,b\nx,1\ny,2")
    folder.put("3.json", '[{"a": "z"}]')
    with folder.open(skip_footer=1) as reading:
        first, second, third = reading.endings()
    assert [ending.has_line_end for ending in (first, second, third)] == [True, False, None]
    assert "too few" in first.footer[PROBLEM].item()
    assert (second.place, second.footer.rows(), third.footer.height) == ("2.csv", [(0, "y", "2")], 0)
