"""`required`, `allowed` and `check` in columns.csv."""

import pytest

from metaflow_dagster.errors import MetadataError, Refused
from tests.homes import DATED, dimension, in_pieces, reference

RULED = {"tier": {"required": "true", "allowed": "gold|iron"}, "qty": {"type": "int", "check": "qty > 0"}}


def reasons(home):
    return {reject.place.rpartition(":")[2]: reject.reason for reject in home.rejects()}


def state(home):
    (table,) = home.status().tables
    return table.state


@pytest.mark.parametrize("load", ["merge", "append", "replace"])
def test_each_rule_makes_a_located_bad_row(home, load):
    home.one_table(dimension(**RULED), load=load, max_rejects="4")
    with in_pieces():
        (done,) = home.load("in/1.csv", "code,tier,qty A,gold,1 B,,1 C,tin,0 D,iron,-4 E,iron, F,,x")
    assert (home.rows("code"), done.counts.rejected) == ([("A",), ("E",)], 4)
    found = reasons(home)
    assert found["3"].startswith("'tier' is empty, and it is required.")
    assert found["4"].startswith("'tier' is 'tin', which is not allowed.")
    assert found["5"].startswith("The check `qty > 0` is false where 'qty' is '-4'.")
    assert found["7"].startswith("'qty' is 'x'")


def test_a_bad_row_holds_the_delivery_and_deletes_no_member(home):
    home.one_table(dimension(**RULED), DATED, deletes="missing")
    home.load("in/2026-03-01.csv", "code,tier,qty A,gold,1 B,gold,1 C,gold,1")
    assert "2026-03-02.csv:3: 'tier' is 'tin'" in home.held("in/2026-03-02.csv", "code,tier,qty A,gold,1 B,tin,2")
    assert home.accept("dw.part").ok
    assert home.rows("code, tier, _is_deleted") == [("A", "gold", False), ("B", "gold", False), ("C", "gold", True)]


def test_rules_see_converted_values_under_the_tables_names(home):
    columns = dimension(
        rate={"type": "decimal(5,2)", "source": "Satz", "allowed": "7|19.5"},
        start={"type": "date", "format": "%d.%m.%Y", "allowed": "2026-03-01|02.03.2026"},
        until={"type": "date", "check": "Until >= start -- the same day will do"},
        size={"type": "int", "check": "10 // cast(code as int) >= size"},
    )
    home.one_table(columns, dataset={"decimal": ","}, max_rejects="9")
    home.load(
        "in/1.csv",
        "code;Satz;start;until;size 1;7,00;01.03.2026;2026-03-01;1 2;19,5;02.03.2026;;1 3;19;01.03.2026;;1 "
        "4;7;02.03.2026;2026-03-01;1 X;7;01.03.2026;;1 6;7;03.03.2026;;1",
    )
    assert home.rows("code") == [("1",), ("2",)]
    assert "is false where 'until' is '2026-03-01' and 'start' is '2026-03-02'" in reasons(home)["5"]
    assert "cannot be computed where 'code' is 'X'" in reasons(home)["6"]


def test_a_delete_needs_only_its_key(home):
    home.one_table(dimension(**RULED), deletes="op = 'D'")
    home.load("in/1.csv", "op,code,tier,qty I,A,gold,1")
    home.load("in/2.csv", "op,code,tier,qty D,A,,0")
    assert home.rows("code, _is_deleted") == [("A", True)]


def test_rules_on_a_reference_see_the_parents_business_key(home):
    maker = reference("dw.maker", "maker", required="true", allowed="M|N", check="maker_sk <> code")
    home.seeds(
        datasets=[{"dataset": name, "path": f"{name}/*.csv"} for name in ("makers", "in")],
        tables=[{"table": "dw.maker", "source": "makers"}, {"table": "dw.part", "source": "in", "max_rejects": "3"}],
        columns=dimension("dw.maker") + dimension(maker_sk=maker),
    )
    home.deliver("makers/1.csv", "code M")
    home.load("in/1.csv", "code,maker A,M B, C,Z N,N")
    assert (home.rows("code"), home.rows("code", "dw.maker")) == ([("A",)], [("M",)])


def test_a_star_row_gives_its_rules_to_each_column(home):
    home.one_table([*dimension(), {"table": "dw.part", "column": "*", "allowed": "1|2|none", "required": "true"}])
    reason = home.held("in/1.csv", "code,a,b A,1,none B,3,none C,2,")
    assert "1.csv:3: 'a' is '3'" in reason and "1.csv:4: 'b' is empty" in reason and "2 bad rows" in reason


def test_sensitive_values_are_masked_and_erased_ones_are_not_required(home):
    email = {"sensitive": "true", "required": "true"}
    home.one_table(dimension(email=email, login={"check": "starts_with(email, login)"}))
    home.load("in/1.csv", "code,email,login A,ann@example.com,ann")
    reason = home.held("in/2.csv", "code,email,login B,bob@example.com,rob")
    assert "'rob'" in reason and "bob@" not in reason
    home.skip("dw.part")
    home.erase("dw.part", "A")
    reason = home.held("in/3.csv", "code,email,login A,,ann B,,bob")
    assert "3.csv:3" in reason and "3.csv:2" not in reason


@pytest.mark.parametrize(
    "cells, says",
    [
        ({"check": "qyt > 0"}, "names 'qyt', which dw.part does not load. Did you mean 'qty'?"),
        ({"check": "qty + 1"}, "not true or false"),
        ({"check": "qty in (select 1)"}, "a subquery"),
        ({"allowed": "1|two"}, "`allowed` of 'qty' has 'two'"),
    ],
)
def test_a_rule_that_cannot_be_applied_holds_the_delivery(home, cells, says):
    home.one_table(dimension(qty={"type": "int", **cells}))
    reason = home.held("in/1.csv", "code,qty A,1")
    assert reason.startswith("metadata_seeds/columns.csv:4: ") and says in reason


def test_validate_finds_a_misspelt_column_unless_a_delivery_may_bring_it(home):
    columns = dimension(qty={"type": "int", "check": "qyt > 0 and CODE <> ''"})
    home.one_table(columns)
    with pytest.raises(MetadataError, match=r"columns\.csv:4: the check of 'qty' names 'qyt'.*Did you mean 'qty'\?$"):
        home.validate()
    home.one_table([*columns, {"table": "dw.part", "column": "*"}])
    home.validate()
    assert home.load("in/1.csv", "code,qty,qyt A,1,1")


@pytest.mark.parametrize(
    "row, says",
    [
        ({"column": "a", "required": "true", "optional": "true"}, "both required and optional"),
        ({"column": "a", "check": "a >"}, "not valid SQL"),
        ({"column": "*", "check": "true"}, "cannot have 'check'"),
    ],
)
def test_faults_in_the_seed(home, row, says):
    home.one_table([*dimension(), {"table": "dw.part", **row}])
    with pytest.raises(MetadataError, match=says):
        home.validate()


def test_a_tighter_rule_asks_for_a_reload_and_a_looser_one_only_if_rows_are_in_quarantine(home):
    home.one_table(dimension(tier={}))
    home.load("in/1.csv", "code,tier A,gold B,tin")
    home.one_table(dimension(tier={"allowed": "gold"}))
    assert state(home) == "needs reload"
    with pytest.raises(Refused, match=r"1\.csv:3: 'tier' is 'tin'"):
        home.reload("dw.part")
    home.one_table(dimension(tier={"allowed": "gold"}), max_rejects="1")
    home.reload("dw.part")
    assert (state(home), home.rows("code", where="not _is_deleted")) == ("loaded", [("A",)])
    home.one_table(dimension(tier={"allowed": "tin|gold"}))
    assert state(home) == "needs reload"
    home.reload("dw.part")
    assert home.rows("code", where="not _is_deleted") == [("A",), ("B",)]
    home.one_table(dimension(tier={"allowed": "tin|gold|iron"}))
    home.load()
    assert state(home) == "loaded"
