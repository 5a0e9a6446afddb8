import json
import sys

import pytest

from tests.homes import dimension
from tests.operations.processes import mfd

RECORD = (
    "import sys; print(sys.stdin.read(), file=open('calls.jsonl', 'a')); print('noise'); sys.exit(int(sys.argv[1]))"
)


@pytest.fixture
def hooked(home):
    home.one_table(dimension(colour={}, salary={"type": "int", "sensitive": "true"}))
    home.deliver("in/1.csv", "code,colour,salary A,mauve,1")
    set_hooks(home)
    return home


def set_hooks(home, failing=None):
    hooks = ("before", "after", "on_failure")
    commands = {name: [sys.executable, "-S", "-c", RECORD, str(3 * (name == failing)), "s3cret"] for name in hooks}
    home.settings("[hooks]\n" + "".join(f"{name} = {json.dumps(command)}\n" for name, command in commands.items()))


def calls(home):
    path = home.path / "calls.jsonl"
    return {call["hook"]: call for call in map(json.loads, path.read_text().splitlines() if path.exists() else ())}


def test_a_good_run_calls_before_and_after_and_keeps_stdout_for_its_json(hooked, capfd):
    assert mfd(hooked.path, "run", "--json") == 0
    assert json.loads(capfd.readouterr().out)["ok"]
    assert list(calls(hooked)) == ["before", "after"]
    assert calls(hooked)["before"]["tables"] == ["dw.part"]
    (load,) = calls(hooked)["after"]["tables"][0]["loads"]
    assert (load["counts"]["inserted"], load["effective_at"][10]) == (1, "T")
    assert "mauve" not in str(calls(hooked))


def test_a_hold_calls_on_failure_without_sensitive_values(hooked):
    hooked.deliver("in/2.csv", "code,colour,salary B,red,91k")
    assert mfd(hooked.path, "run") == 1
    assert list(calls(hooked)) == ["before", "on_failure", "after"]
    reason = calls(hooked)["on_failure"]["tables"][0]["hold"]["reason"]
    assert calls(hooked)["on_failure"]["tables"][0]["ok"] is False
    assert "in/2.csv:2" in reason and "91k" not in reason


def test_a_failing_before_stops_the_run(hooked, capfd):
    set_hooks(hooked, failing="before")
    assert mfd(hooked.path, "run") == 1
    assert "exit code 3" in calls(hooked)["on_failure"]["error"] and "after" in calls(hooked)
    assert "s3cret" not in "".join(capfd.readouterr())
    assert hooked.status().tables[0].pending == 1


def test_a_failing_after_fails_the_run_and_keeps_its_loads(hooked):
    set_hooks(hooked, failing="after")
    assert mfd(hooked.path, "run") == 1
    assert hooked.rows("code") == [("A",)]


def test_a_hook_that_cannot_start_is_named(hooked, capfd):
    hooked.settings('[hooks]\nbefore = ["./no-such-program"]')
    assert mfd(hooked.path, "run") == 1
    assert "`before` hook did not start" in capfd.readouterr().err


def test_a_warehouse_that_cannot_be_opened_raises_the_alarm(hooked):
    hooked.put("warehouse.duckdb", "not a database" * 999)
    assert mfd(hooked.path, "run") == 1
    assert "warehouse.duckdb" in calls(hooked)["on_failure"]["error"]


def test_broken_seeds_raise_the_alarm(hooked):
    hooked.one_table(dimension(colour={"type": "txet"}))
    assert mfd(hooked.path, "run") == 2
    assert list(calls(hooked)) == ["on_failure", "after"]
    assert "txet" in calls(hooked)["on_failure"]["error"]


def test_only_a_run_calls_hooks(hooked):
    assert (mfd(hooked.path, "plan"), mfd(hooked.path, "status")) == (0, 0)
    assert calls(hooked) == {}
