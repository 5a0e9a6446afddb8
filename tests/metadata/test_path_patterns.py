from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.path_patterns import PathPattern


def matched(pattern, path, timezone="UTC", **parameters):
    matcher = PathPattern(pattern).matcher(parameters)
    match = matcher.path_regex().fullmatch(path)
    return match and (matcher.values(match), matcher.date(match, timezone))


@pytest.mark.parametrize(
    ("pattern", "fitting", "others"),
    [
        ("in/*.csv", ["in/a.csv", "in/A.CSV", "in/a b.c.csv"], ["in/x/a.csv", "IN/a.csv", "in/.a.csv", "in/~$a.csv"]),
        ("in/**/*.csv", ["in/a.csv", "in/x/y/a.csv"], ["in/.git/a.csv", "inn/a.csv"]),
        ("in/**", ["in/a", "in/x/a.json"], ["in/a.tmp", "in/a.csv.PART", "in/x/.a"]),
        ("in/", ["in/a.csv"], ["in/x/a.csv"]),
        ("in/p?[0-3][!a].csv.gz", ["in/px1b.CSV.GZ"], ["in/px4b.csv.gz", "in/px1a.csv.gz", "in/px1/.csv.gz"]),
        (r".\in\(a)+.csv", ["in/(a)+.csv"], ["in/a.csv"]),
        (".drop/*.csv", [".drop/a.csv"], [".drop/.a.csv"]),
        ("in/[{]a[}].csv", ["in/{a}.csv"], ["in/a.csv"]),
        ("C:\\data\\*.csv", ["C:/data/a.csv"], ["data/a.csv"]),
        ("\\\\server\\share\\*.csv", ["//server/share/a.csv"], ["/server/share/a.csv"]),
        ("{table}/{table}.csv", ["a/a.csv"], ["a/b.csv"]),
    ],
)
def test_globs(pattern, fitting, others):
    assert [path for path in fitting + others if matched(pattern, path)] == fitting


def test_a_parameter_without_a_value_takes_one_from_one_part_of_the_path():
    assert matched("{a}/{b}_{date}.csv", "x/y_z_20260301.csv") == ({"a": "x", "b": "y_z"}, datetime(2026, 3, 1))
    assert matched("{a}/{b}.csv", "x/y.csv", a="x") == ({"b": "y"}, None)
    assert not matched("{a}.csv", "x/y.csv")
    assert PathPattern("{Table}/{b}/{table}{date}").parameters == ("table", "b")


@pytest.mark.parametrize("value", ["*", "a.c", "[ab]c", "?bc", "(abc)", "{x}", "**", "abc|x"])
def test_marks_in_a_value_stay_text(value):
    assert matched("in/{table}/x.csv", f"in/{value}/x.csv", table=value)
    assert not matched("in/{table}/x.csv", "in/abc/x.csv", table=value)


@pytest.mark.parametrize(
    ("layout", "path", "time"),
    [
        ("{date}", "2026-03-01", datetime(2026, 3, 1)),
        ("{date:%Y/%m/%d}", "2026/3/1", datetime(2026, 3, 1)),
        ("{date:%Y/%m}/{date}", "2026/03/20260301", datetime(2026, 3, 1)),
        ("{date:%d-%b-%y}", "01-MAR-26", datetime(2026, 3, 1)),
        ("{date:%Y%m%d_%H%M%S}", "20260301_235901", datetime(2026, 3, 1, 23, 59, 1)),
        ("{date:%FT%H%M%z}", "2026-03-01T1200+0100", datetime(2026, 3, 1, 11)),
        ("{date:%G-W%V}", "2026-W10", datetime(2026, 3, 2)),
        ("{date:%Y%j}", "2026060", datetime(2026, 3, 1)),
        ("{date:%d%b%Y}", "1Mar2026", datetime(2026, 3, 1)),
        ("{date:%F_%-I%p}", "2026-03-01_9PM", datetime(2026, 3, 1, 21)),
    ],
)
def test_date_layouts(layout, path, time):
    assert matched(f"{layout}.csv", f"{path}.csv") == ({}, time)


def test_only_a_time_of_day_is_in_the_datasets_zone():
    assert matched("{date}", "2026-07-01", "Europe/Paris")[1] == datetime(2026, 7, 1)
    assert matched("{date:%F_%H}", "2026-07-01_01", "Europe/Paris")[1] == datetime(2026, 6, 30, 23)
    assert PathPattern("{date:%F_%H}").render({}, datetime(2026, 6, 30, 23), "Europe/Paris") == "2026-07-01_01"


@pytest.mark.parametrize(
    ("layout", "path"),
    [("{date}", "2026-02-30"), ("{date:%Y/%m}/{date}", "2026/02/20260301"), ("{date:%F_%H%M}", "2026-03-29_0230")],
)
def test_an_impossible_date_still_matches_and_is_an_error(layout, path):
    with pytest.raises(ValueError, match=r"range|disagree|skipped"):
        matched(layout, path, "Europe/Paris")


@pytest.mark.parametrize("pattern", ["in/{table.csv", "in/{}.csv", "{a:b}", "{date:%Q}", "{date:%m%d}", "."])
def test_malformed_patterns(pattern):
    with pytest.raises(ValueError, match=r"Write|write|Use|Add"):
        PathPattern(pattern)


@pytest.mark.parametrize("name", ["table", "folder"])
@pytest.mark.parametrize("value", ["..", "../x", "a/../../x", "/etc", "..\\x", "C:x", "", " ", ".hidden", "a\0"])
def test_a_value_never_leads_out_of_its_dataset(name, value):
    with pytest.raises(Held, match=name):
        PathPattern(f"{{{name}}}/x.csv").render({name: value}, None)


def test_only_a_parameter_from_the_metadata_may_name_a_subfolder():
    assert PathPattern("../out/{folder}/x.csv").render({"folder": "a/b"}, None) == "../out/a/b/x.csv"
    with pytest.raises(Held, match="a/b"):
        PathPattern("out/{table}.csv").render({"table": "a/b"}, None)


@pytest.mark.parametrize("pattern", ["out/*.csv", "out/{division}.csv", "out/{date}.csv"])
def test_a_path_to_write_must_be_settled(pattern):
    with pytest.raises(Held, match="out/"):
        PathPattern(pattern).render({}, None)


@settings(derandomize=True, deadline=None)
@given(st.text("ab./\\[]{}%é -", max_size=6), st.datetimes(datetime(1000, 1, 1)))
def test_what_is_rendered_matches_with_the_same_values(value, time):
    pattern, time = "out/{table}/{date:%Y/%-m/%d_%H%M%S}.csv", time.replace(microsecond=0)
    try:
        path = PathPattern(pattern).render({"table": value}, time)
    except Held:
        assert not value.strip() or value[0] == "." or set(value) & set("/\\")
    else:
        assert matched(pattern, path) == ({"table": value}, time)


@pytest.mark.parametrize(
    ("folder", "value"), [("a%2Fb%3A 100%25", "a/b: 100%"), ("x+y", "x+y"), ("__HIVE_DEFAULT_PARTITION__", "")]
)
def test_a_hive_folder_is_read_found_and_written_as_hive_escapes_it(folder, value):
    pattern, path = PathPattern("in/city={city}/{name}.csv"), f"in/city={folder}/5%25.csv"
    matcher = pattern.matcher({})
    assert matcher.values(matcher.path_regex().fullmatch(path)) == {"city": value, "name": "5%25"}
    assert pattern.matcher({"city": value}).path_regex().fullmatch(path)
    assert pattern.render({"city": value, "name": "5%25"}) == path


def test_a_hive_value_may_be_written_without_its_escapes():
    assert PathPattern("at={at}/a.csv").matcher({"at": "10:30"}).path_regex().fullmatch("at=10:30/a.csv")


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("{date:%Y%m%dT%H%M%SZ}.csv", "20260301T230000Z.csv"),
        ("{date:%Y%m%d-%H}Z/a.csv", "20260301-23Z/a.csv"),
        ("{date:%Y%m%d_%H%M_UTC}.csv", "20260301_2300_UTC.csv"),
        ("{date:%Y%m%d_%H%M}Zurich.csv", "20260302_0000Zurich.csv"),
        ("{date:%Y%m%d_%H%M}GMT+1.csv", "20260302_0000GMT+1.csv"),
    ],
)
def test_a_time_that_says_it_is_utc_is_not_in_the_datasets_zone(text, path):
    pattern, time = PathPattern(text), datetime(2026, 3, 1, 23)
    matcher = pattern.matcher({})
    assert matcher.date(matcher.path_regex().fullmatch(path), "Europe/Zurich") == time
    assert pattern.render({}, time, "Europe/Zurich") == path
