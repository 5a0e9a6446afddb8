"""Files as they are published and exported, drafted and then loaded unedited."""

import csv
import io
import shutil
import zipfile
from decimal import Decimal

import pytest
import xlsxwriter
import xlwt

from tests.homes import ScratchHome

AUDIT = "columns(lambda name: not (starts_with(name, '_') or ends_with(name, '_key')))"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ScratchHome(tmp_path)


def drafted(home, content=None, name="t.csv"):
    """The notes, and the table as it loads."""
    if content:
        home.put(f"in/{name}", content)
    result = home.discover("in")
    home.load()
    return "\n".join(result.notes), home.query(f"select {AUDIT} from {result.tables[0].table} order by all")


def seed(home, name):
    with (home.path / "metadata_seeds" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "content, names, note",
    [
        ("18.09.2026;Shop;-33,87\n19.09.2026;Inn;-23,55\n", "column1 column2 column3", "no header"),
        ('"Source","Survey",\n\n"Updated","2026-01-30",\n\n"Land","2024","2025",\n"A","1","2",\n"B","3","4",\n',
         "Land 2024 2025", "header seems to be 'Land, 2024, 2025'"),
        ("Note: figures are rounded, see page 2\nland,people\nA,1\nB,2\n", "land people", "skip_rows is 1"),
        ("Made in May, by the office\nname,town,land\na,b,c\nd,e,f\n", "name town land", "skip_rows is 1"),
        ("# Station 4, north\n# units: m\nyear,depth\n1,2\n# gap\n3,4\n", "year depth", "comment is '#'"),
        ("land,Sales,,Costs,\n,q1,q2,q1,q2\nA,1,2,3,4\nB,5,6,7,8\n",
         "land sales_q1 sales_q2 costs_q1 costs_q2", "2 rows"),
        ("land,People,,Remark\n,2024,2025,\nA,1,2,x\nB,5,6,y\n", "land people_2024 people_2025 Remark", "2 rows"),
        (",Plan,,Real,\n,in,out,in,out\n,EU,US,EU,US\nland,a,b,a,b\nA,1,2,3,4\nB,5,6,7,8\n",
         "land plan_in_eu_a plan_out_us_b real_in_eu_a real_out_us_b", "4 rows"),
        ("land,height,width\n,m,m\nA,1,2\nB,5,6\n", "land height_m width_m", "2 rows"),
        ("id,a,b\nx,1,2\ny,3,4\nTotal,4,6\nSource: the survey,,\n", "id a b", "skip_footer is 2"),
        ("name,a,b\nAnn Lee,1,2\nBob Ray,,\n", "name a b", ""),
        ("id,a,b\nx,1,2\ny,3,4\n\n(2 rows affected)\n", "id a b", "start at '(2 rows affected)'"),
        ("id~|~a\n1~|~x\n2~|~y\n", "id a", "delimiter is '~|~'"),
        ('id,a\n1,"5\\" nail"\n2,y\n', "id a", "escape is"),
        ("id,a,b\nx,NA,NA\ny,3,4\n", "id a b", "because of 'NA'"),
        ("id,day\n1,01/02/2026\n2,03/02/2026\n", "id day", "set type and format"),
    ],
)  # fmt: skip
def test_both_records_load_under_the_right_names(home, content, names, note):
    notes, table = drafted(home, content)
    assert (table.columns, table.height) == (names.split(), 2)
    assert note in notes


def test_a_header_that_may_be_a_record_is_pointed_out(home):
    assert "nothing shows whether 'Ann, Oslo'" in drafted(home, "Ann,Oslo\nBob,Bern\n")[0]


@pytest.mark.parametrize(
    "last_rows, skip",
    [("Unit,EUR,EUR\n", 3), (",2021,2022\n,EUR,kg\n", 4), ("Day,2026-03-31,2026-06-30\n", 3)],
)
def test_a_record_that_may_be_the_end_of_the_header_is_pointed_out(home, last_rows, skip):
    notes, _ = drafted(home, f"land,a,b\n,x,y\n{last_rows}" + "".join(f"L{n},{n},{n}\n" for n in range(9)))
    assert f"If it belongs to the header, set header to false and skip_rows to {skip}," in notes


def test_scattered_notes_at_the_end_are_pointed_out_and_the_remedy_works(home):
    home.put("in/t.csv", "id,a,b,c,d,e\nx,1,2,3,4,5\ny,6,7,8,9,0\nSee,,,,,\n,,the,annex,,\n")
    assert "If they are notes, set skip_footer to 2." in "\n".join(home.discover("in").notes)
    shutil.rmtree(home.path / "metadata_seeds")
    home.put("metadata_seeds/datasets.csv", "dataset,path,skip_footer\nt,in/t.csv,2\n")
    notes, table = drafted(home)
    assert ("nearly empty" in notes, table["a"].to_list()) == (False, [1, 6])


def test_a_last_record_that_is_as_empty_as_earlier_ones_gets_no_note(home):
    assert "nearly empty" not in drafted(home, "id,a,b\nx,,\ny,1,2\nz,,\n")[0]


def test_a_first_record_with_a_word_among_numbers_is_no_header_and_a_clean_file_gets_no_note(home):
    notes, table = drafted(home, "id,size\na,XL\nb,1\nc,2\nd,3\n")
    assert (notes, table.height) == ("", 4)


@pytest.mark.parametrize(
    "content, values, note",
    [
        ("id;a;b\n1;1.250;3,50\n2;980;1.100,25\n", [1250, 980], "decimal is ','"),
        ('id,a,b\n1,"1,250",3.50\n2,980,1\n', [1250, 980], "decimal is '.'"),
        ('id,a\n1,"($1,250.50)"\n2,$9\n', [Decimal("-1250.5"), 9], "decimal is '.'"),
        ("id;a\n1;1.250\n2;980\n", ["1.250", "980"], "mark is in doubt"),
        ("id;a;b;c\n1;1.250;3,50;1.5\n", ["1.250"], "mark is in doubt"),
        ("id,a\n1,1.250\n2,980\n", [Decimal("1.25"), 980], "read as a decimal point"),
        ("id;a;b;c\n1;+5,25;3,50;187.6094\n", [Decimal("5.25")], "'c' stayed text"),
        ("id,a\n1,-\n2,1.5\n3,2\n", ["-", "1.5", "2"], "because of '-'"),
        ("id,a\n1,$5\n2,€5\n", ["$5", "€5"], "more than one currency"),
        ("id;a;b\n1;612 345 678;3,50\n", ["612 345 678"], ""),
        ("id,a\n1,10.100.200.250\n", ["10.100.200.250"], ""),
    ],
)
def test_numbers_are_read_as_the_file_writes_them_or_stay_text(home, content, values, note):
    notes, table = drafted(home, content)
    assert table["a"].to_list() == values
    assert note in notes


def test_floating_point_noise_does_not_decide_the_scale(home):
    drafted(home, "noisy,third,exact\n59.970000000000006,0.3333333333333333,0.123456789012\n1.5,2,1\n")
    assert [row["type"] for row in seed(home, "columns")] == ["decimal(16,2)", "double", "decimal(26,12)"]


def test_a_workbook_with_a_merged_header(home):
    with xlsxwriter.Workbook(content := io.BytesIO()) as book:
        sheet, _ = book.add_worksheet(), book.add_worksheet("empty")
        sheet.write("A1", "Sales by quarter")
        for cells, value in {"A2:A3": "id", "B2:C2": "North", "D2:E2": "South"}.items():
            sheet.merge_range(cells, value)
        sheet.write_row("B3", ["q1", "q2"] * 2)
        sheet.write_row("A4", ["a", 1, 2, 3, 4])
    notes, table = drafted(home, content.getvalue(), "t.xlsx")
    assert "Left out" not in notes
    assert table.to_dicts() == [{"id": "a", "north_q1": 1, "north_q2": 2, "south_q1": 3, "south_q2": 4}]


def test_a_total_in_one_file_costs_no_other_file_its_last_record(home):
    home.put("in/2026-03-01.csv", "id,n\na,1\nb,2\nTotal,3\n")
    home.put("in/2026-03-02.csv", "id,n\na,1\nb,2\n")
    result = home.discover("in")
    assert not result.tables and "not all the files" in result.notes[0]


def test_an_envelope(home):
    notes, table = drafted(home, '{"page": 1, "data": [{"id": 1}, {"id": 2}]}', "t.json")
    assert (table.rows(), "left out: 'page'" in notes) == ([(1,), (2,)], True)


def test_every_file_is_drafted_or_named(home):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        files.writestr("a.csv", "id\n1\n")
    (book := xlwt.Workbook()).add_sheet("data").write(0, 0, "id")
    book.save(old := io.BytesIO())
    for name, content in {"a.zip": archive.getvalue(), "b.xls": old.getvalue(), "c.dat": "id\n1\n"}.items():
        home.put(f"in/{name}", content)
    result = home.discover("in")
    assert [table.table for table in result.tables] == ["dw.a", "dw.b"]
    assert "Left out: 'in/c.dat'" in result.notes[0]


def test_hive_folders_become_columns(home):
    home.put("in/sales/city=A%2FB/part-00000-1f2e.c000.csv", "id\n1\n")
    home.put("in/sales/city=__HIVE_DEFAULT_PARTITION__/part-00001-9a8b.c000.csv", "id\n2\n")
    assert drafted(home)[1].rows() == [(1, "A/B"), (2, None)]
    assert [(row["dataset"], row["path"]) for row in seed(home, "datasets")] == [
        ("sales_files", "in/sales/city={city}/part-*.csv")
    ]


def test_the_remedy_for_a_file_that_was_left_out_works(home):
    home.put("in/t.csv", "id;name;sum\n1;Иван Петров;1,5\n2;Ольга Смирнова;2\n".encode("cp1251"))
    first, second = home.discover("in").notes
    assert "windows-1251" in first and "discover again" in second
    home.put("metadata_seeds/datasets.csv", "dataset,path,encoding\npeople,in/*.csv,windows-1251\n")
    assert drafted(home)[1].row(0) == (1, "Иван Петров", Decimal("1.5"))
    assert seed(home, "datasets") == [
        {"dataset": "people", "path": "in/*.csv", "encoding": "windows-1251", "decimal": ","}
    ]


def test_options_declared_for_a_folder_reach_each_of_its_tables_and_are_never_overruled(home):
    home.put("in/a.dat", "id:v\n1:1.250\n")
    home.put("in/b.dat", "1:2\n3:4\n")
    home.put("metadata_seeds/datasets.csv", 'dataset,path,format,delimiter,decimal,header\nall,in/*,csv,:,",",true\n')
    assert drafted(home)[1].rows() == [(1, 1250)]
    assert home.rows('"1", "2"', "dw.b") == [(3, 4)]
