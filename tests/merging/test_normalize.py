"""`normalize`, and the hold on a parent that only looks like another."""

import polars as pl
import pytest

from metaflow_dagster.conform.normalizing import normalize
from metaflow_dagster.errors import MetadataError
from tests.homes import dimension


def star(home, steps="", key="code", **reference):
    columns = [
        row | {"normalize": steps} if row.get("key") == "business" else row for row in dimension(key=key, name={})
    ]
    home.seeds(
        datasets=[{"dataset": "parts", "path": "parts/{date}.csv"}, {"dataset": "sales", "path": "sales/*.csv"}],
        tables=[{"table": "dw.part", "source": "parts"}, {"table": "dw.sale", "source": "sales", "load": "append"}],
        columns=[
            *columns,
            {"table": "dw.sale", "column": "part", "source": key.replace(" ", " + "), "references": "dw.part"}
            | reference,
        ],
    )


def sold(home):
    return home.rows("name", "dw.sale join dw.part on sk = part")


@pytest.mark.parametrize(
    "steps, given, expected",
    [
        ("trim", [" a\t", "\u00a0", None], ["a", None, None]),
        ("upper", ["é1", " a", ""], ["É1", " A", ""]),
        ("lower", ["É1"], ["é1"]),
        ("zeros", ["007", "000", "0A", "0.5", "00.5", "100", "A07"], ["7", "0", "A", "0.5", "0.5", "100", "A07"]),
        ("unicode", ["E\u200b\u0301", "\uff21\ufeff1", "\u200b"], ["É", "A1", None]),
        ("upper zeros trim unicode", ["\u200b 00ab "], ["AB"]),
    ],
)
def test_steps(steps, given, expected):
    once = normalize(pl.Series(given), steps.split())
    assert once.to_list() == expected
    assert normalize(once, steps.split()).to_list() == expected


def test_text_is_normalized_before_its_length_is_checked(home):
    home.one_table(dimension(zip={"type": "text(2)", "normalize": "zeros"}))
    home.load("in/1.csv", "code,zip A,00042")
    assert home.rows("zip") == [("42",)]


def test_a_star_row_normalizes_the_text_that_it_brings(home):
    home.one_table([*dimension(), {"table": "dw.part", "column": "*", "normalize": "upper"}])
    home.load("in/1.csv", "code,town,size a,ayr,3")
    assert home.rows("code, town, size") == [("a", "AYR", 3)]


@pytest.mark.parametrize(
    "cells, fault",
    [
        ({"normalize": "uper"}, "Did you mean 'upper'"),
        ({"normalize": "upper|lower"}, "both upper and lower"),
        ({"normalize": "zeros", "type": "int"}, "'normalize' is for text"),
    ],
)
def test_faults(home, cells, fault):
    home.one_table(dimension(name=cells))
    with pytest.raises(MetadataError, match=fault):
        home.run()


@pytest.mark.parametrize(
    "twin, shown, steps",
    [("ab1", "'ab1'", "upper"), ("0AB1", "'0AB1'", "zeros"), ("ab1\u200b", r"'ab1\u200b'", "unicode|upper")],
)
def test_a_look_alike_is_held_and_the_named_steps_mend_it(home, twin, shown, steps):
    star(home)
    home.load("parts/2026-03-01.csv", "code,name AB1,bolt")
    reason = home.held("sales/1.csv", f"code AB1 {twin}")
    assert f"refers to {shown}" in reason and "its member 'AB1'" in reason and f"normalize={steps} " in reason
    star(home, steps)
    assert "mfd reload dw.part" in home.held()
    home.reload(["dw.part"])
    home.load()
    assert sold(home) == [("bolt",), ("bolt",)]
    assert home.rows("code") == [("AB1",)]


def test_a_look_alike_that_is_another_member_is_accepted_or_declared(home):
    star(home)
    home.load("parts/2026-03-01.csv", "code,name AB1,bolt")
    home.held("sales/1.csv", "code ab1")
    assert home.accept("dw.sale").ok
    home.load("sales/2.csv", "code ab1 ZZ")
    star(home, on_missing="infer")
    home.load("sales/3.csv", "code Ab1")
    assert home.rows("code") == [("AB1",), ("Ab1",), ("ZZ",), ("ab1",)]


def test_a_member_that_comes_after_its_inferred_twin_is_held(home):
    star(home)
    home.deliver("parts/2026-03-01.csv", "code,name CD2,nut")
    home.load("sales/1.csv", "code ab1")
    reason = home.held("parts/2026-03-02.csv", "code,name AB1,bolt")
    assert "has the key 'AB1'" in reason and "its member 'ab1'" in reason and "normalize=upper" in reason
    star(home, "upper")
    home.reload(["dw.part", "dw.sale"])
    home.load()
    assert sold(home) == [("bolt",)]


def test_every_part_of_a_key_must_look_alike(home):
    star(home, key="site code")
    home.load("parts/2026-03-01.csv", "site,code,name N,AB1,bolt")
    home.load("sales/1.csv", "site,code S,ab1")
    assert "'n' + 'AB1'" in home.held("sales/2.csv", "site,code n,AB1")


def test_a_twin_is_not_inferred_through_a_parents_key_either(home):
    home.seeds(
        datasets=[{"dataset": name, "path": f"{name}.csv"} for name in ("sites", "bins", "moves")],
        tables=[{"table": f"dw.{name}", "source": f"{name}s"} for name in ("site", "bin", "move")],
        columns=[
            *dimension("dw.site"),
            *dimension("dw.bin", key="number"),
            {"table": "dw.bin", "column": "site", "key": "business", "references": "dw.site"},
            *dimension("dw.move", key="id"),
            {"table": "dw.move", "column": "bin", "source": "number + site", "references": "dw.bin"},
        ],
    )
    home.deliver("sites.csv", "code N")
    home.load("bins.csv", "number,site 1,N")
    assert "not in dw.bin but looks like its member '1' + 'N'" in home.held("moves.csv", "id,number,site 1,1,n")
    assert "not in dw.site but looks like its member 'N'" in home.held("moves.csv", "id,number,site 1,2,n")


def test_a_row_may_not_refer_to_a_twin_of_another_in_its_own_file(home):
    home.one_table([*dimension(), {"table": "dw.part", "column": "boss", "references": "dw.part"}])
    assert "looks like its member 'A'" in home.held("in/1.csv", "code,boss A, B,a")
    home.load("in/1.csv", "code,boss A, B,A")


def test_a_sensitive_key_is_not_shown(home):
    star(home, sensitive="true")
    home.load("parts/2026-03-01.csv", "code,name AB1,bolt")
    assert "AB1" not in home.held("sales/1.csv", "code ab1").upper()


def test_normalizing_a_key_holds_its_table_and_every_child_until_they_are_reloaded(home):
    star(home, on_missing="infer")
    home.deliver("parts/2026-03-01.csv", "code,name ab1,bolt")
    home.load("sales/1.csv", "code AB1 ab1")
    star(home, "upper", on_missing="infer")
    assert home.status().tables[0].remedy == "mfd reload dw.part"
    home.reload(["dw.part"])
    assert [(each.state, each.remedy) for each in home.status().tables][1] == ("held", "mfd reload dw.sale")
    home.reload(["dw.sale"])
    assert sold(home) == [("bolt",), ("bolt",)]
    assert home.rows("code", where="not _is_deleted") == [("AB1",)]


def test_erase_reads_the_key_as_a_delivery_would(home):
    columns = dimension(email={"sensitive": "true"})
    columns[1] |= {"normalize": "upper"}
    home.one_table(columns)
    home.load("in/1.csv", "code,email ab1,a@b cd2,c@d")
    home.erase("dw.part", ["ab1"])
    assert home.rows("code, email") == [("AB1", None), ("CD2", "c@d")]


def test_an_erasure_covers_every_spelling_once_the_key_is_normalized(home):
    columns = dimension(email={"sensitive": "true"})
    home.one_table(columns)
    home.load("in/1.csv", "code,email ab1,a@b")
    home.erase("dw.part", ["ab1"])
    columns[1] |= {"normalize": "upper"}
    home.one_table(columns)
    home.reload(["dw.part"])
    home.load("in/2.csv", "code,email Ab1,new@b")
    assert home.rows("email") == [(None,), (None,)]
