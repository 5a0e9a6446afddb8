import pytest

EVERY_COLUMN = [{"table": "dw.part", "column": "*"}]


def test_a_first_row_that_reads_like_the_others_holds_the_file_until_header_is_false(home):
    home.one_table(EVERY_COLUMN, load="append")
    assert "set header to false" in home.held("in/1.csv", "1,bolt 2,nut")
    home.one_table(EVERY_COLUMN, dataset={"header": "false"}, load="append")
    home.load()
    assert home.rows("column2") == [("bolt",), ("nut",)]


@pytest.mark.parametrize("load", ["append", "replace", "consolidate"])
def test_a_file_of_text_is_told_by_the_names_that_came_before(home, load):
    home.one_table(EVERY_COLUMN, load=load)
    home.load("in/1.csv", "code,name A,bolt")
    assert "in/2.csv: the first row has none of the names" in home.held("in/2.csv", "B,nut C,pin")
    home.load("in/2.csv", "code,title B,nut C,pin")


def test_a_header_of_numbers_is_accepted_once(home):
    home.one_table(EVERY_COLUMN, load="append")
    home.held("in/1.csv", "10,20 1,2")
    home.accept("dw.part")
    home.load("in/2.csv", "10,20 3,4")
    assert home.rows('"10"') == [(1,), (3,)]


def test_years_may_head_columns(home):
    home.one_table(EVERY_COLUMN, load="append")
    home.load("in/1.csv", "town,2024,2025 A,5,6")


def test_no_line_of_a_file_with_a_sensitive_column_is_shown(home):
    home.one_table([{"table": "dw.part", "column": "name", "sensitive": "true"}], load="append")
    home.put("in/1.csv", "name\nИван Петров\nЮлия Шишкин\n".encode("cp1251"))  # noqa: RUF001
    assert "windows-1251" in (reason := home.held()) and "Петров" not in reason


def test_a_fixed_width_header_is_known_by_the_tables_own_names(home):
    columns = [{"column": "town", "source": "@3-6"}, {"column": "loud", "expression": 'upper("@3-6")'}]
    home.one_table([{"table": "dw.part", **each} for each in columns], dataset={"format": "fixed"}, load="append")
    home.load("in/1.csv", "IdTown abOslo")
    assert home.rows("town, loud") == [("Oslo", "OSLO")]
