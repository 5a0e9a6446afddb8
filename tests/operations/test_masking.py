import pytest

from tests.homes import dimension, reference
from tests.operations.test_erase import traces

HIDDEN = {"sensitive": "true"}
PAY = dimension(pay={"type": "int", **HIDDEN}, qty={"type": "int"})
BAD_ROWS = {
    "its own value": (PAY, {}, "A,secret,1"),
    "another column's value": (PAY, {}, "A,secret,many"),
    "a ragged row": (PAY, {}, "A,secret,1,2"),
    "too long": (dimension(pay={"type": "varchar(3)", **HIDDEN}), {}, "A,secret,1"),
    "a second use": (dimension(pay=HIDDEN, n={"type": "int", "source": "pay"}), {}, "A,secret,1"),
    "an expression": (dimension(pay=HIDDEN, n={"type": "int", "expression": "cast(pay as int)"}), {}, "A,secret,1"),
    "a condition": (dimension(pay=HIDDEN), {"where": "cast(pay as int) > 0"}, "A,secret,1"),
    "a repeated key": ([{**row, **HIDDEN} for row in dimension(key="pay", qty={})[1:]], {}, "A,secret,1 B,secret,2"),
    "a rule": ([*dimension(qty={"type": "int"}), {"table": "dw.part", "column": "*", **HIDDEN}], {}, "A,secret,many"),
}


@pytest.mark.parametrize(("columns", "table", "rows"), BAD_ROWS.values(), ids=BAD_ROWS)
def test_no_report_of_a_bad_row_shows_a_sensitive_value(home, columns, table, rows):
    home.one_table(columns, **table)
    home.deliver("in/1.csv", f"code,pay,qty Y,1,1 Z,2,2 {rows}")
    reports = [home.plan(), home.run(), home.status()]
    assert traces(home) == set()
    reports += [home.accept("dw.part"), rejects := home.rejects()]
    assert rejects and rejects[0].place == "in/1.csv:4"
    assert "secret" not in str(reports)


def test_examples_are_masked_before_and_after(home):
    home.one_table(dimension(email=HIDDEN))
    home.load("in/1.csv", "code,email A,secret1")
    home.deliver("in/2.csv", "code,email A,secret2")
    ((example,),) = [load.examples for load in home.plan().tables[0].loads]
    assert example.before == example.after == {"sk": 1, "code": "A", "email": "***"}


@pytest.mark.parametrize("value", ["secret", "secret" * 40, "secret\x07"])
@pytest.mark.parametrize("cells", [{}, {"expression": "pay || '!'"}, {"expression": "cast(pay as int)"}])
def test_rows_that_were_quarantined_before_a_column_became_sensitive(home, value, cells):
    home.one_table(dimension(pay={"type": "int", **cells}), max_rejects="1")
    home.load("in/1.csv", f"code,pay A,{value}")
    assert "secret" in home.rejects()[0].reason
    home.one_table(dimension(pay={"type": "int", **cells, **HIDDEN}))
    assert "secret" not in str(home.rejects())


def test_rows_that_were_quarantined_when_the_source_column_had_another_name(home):
    home.one_table(dimension(email={"source": "mail", **HIDDEN}, qty={"type": "int"}), max_rejects="1")
    home.load("in/1.csv", "code,mail,qty A,secret,many")
    home.one_table(dimension(email=HIDDEN, qty={"type": "int"}))
    assert home.rejects()[0].raw == {"code": "A", "mail": "***", "qty": "many"}


def test_a_parents_sensitive_key_is_masked_in_its_child(home):
    home.seeds(
        datasets=[{"dataset": "feed", "path": "{table}.csv"}],
        tables=[{"table": "dw.part", "source": "feed"}, {"table": "dw.sale", "source": "feed", "max_rejects": "1"}],
        columns=[
            dimension()[0],
            {**dimension()[1], **HIDDEN},
            *dimension("dw.sale", part=reference("dw.part", "who", on_missing="reject")),
        ],
    )
    home.deliver("part.csv", "code A")
    home.load("sale.csv", "code,who 1,secret")
    assert home.rejects()[0].raw == {"code": "1", "who": "***"}
    assert "secret" not in home.rejects()[0].reason


def test_rejects_come_newest_load_first_in_line_order_up_to_the_limit(any_home):
    any_home.one_table(PAY, max_rejects="100%")
    any_home.load("in/1.csv", "code,pay,qty A,1,x")
    any_home.load("in/2.csv", "code,pay,qty " + " ".join(f"P{n},1,x" for n in range(11)))
    places = [f"in/2.csv:{line}" for line in range(2, 13)]
    assert [reject.place for reject in any_home.rejects("DW.PART")] == [*places, "in/1.csv:2"]
    assert [reject.place for reject in any_home.rejects(limit=2)] == places[:2]
    any_home.undo("dw.part")
    assert len(any_home.rejects()) == any_home.status().tables[0].quarantined == 1
