"""Options, help, errors and start-up."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from metaflow_dagster.cli import app
from metaflow_dagster.cli.manual import manual
from metaflow_dagster.home import Home


def imported_by(*arguments):
    script = "import sys; from metaflow_dagster.cli import main; assert main() == 0; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_the_command_reference_is_current():
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text(encoding="utf-8")
    assert page == manual(), "Run: python -m metaflow_dagster.cli.manual > docs/commands.md"


@pytest.mark.parametrize("name", app.mfd.commands)
def test_each_command_has_examples_that_parse(mfd, name):
    examples = [line for line in mfd(name, "--help").out.splitlines() if line.strip().startswith(f"mfd {name}")]
    assert examples
    for example in examples:
        app.mfd.commands[name].make_context(name, shlex.split(example.partition(" > ")[0])[2:])


def test_help_imports_nothing_heavy():
    assert not imported_by("--help") & {"rich", "polars", "duckdb", "sqlalchemy", "dagster"}


def test_a_piped_run_imports_only_what_it_needs(mfd, parts):
    libraries = {"rich", "dagster", "sqlalchemy", "sqlglot", "pydantic", "pyarrow", "numpy", "pandas", "natsort"}
    ours = {"home.harvest", "datasets.formats.json", "datasets.formats.parquet", "datasets.formats.xlsx"}
    assert not imported_by("run") & {*libraries, "shellingham", *(f"metaflow_dagster.{name}" for name in ours)}


def test_the_home_is_named_before_or_after_the_command_or_in_the_environment(mfd, monkeypatch):
    mfd("init", "shop")
    mfd("validate", code=2)
    mfd("--home", "shop", "validate")
    mfd("validate", "--home", "shop")
    monkeypatch.setenv("MFD_HOME", "shop")
    mfd("validate")
    mfd("validate", "--home", "nowhere", code=2)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["rnu"], "Did you mean 'run'"),
        (["run", "--bad"], "--bad"),
        (["run", "--param", "north"], "NAME=VALUE"),
        (["run", "--param", "a=1", "--param", "a=2"], "two values"),
        (["skip", "dw.prat"], "dw.part"),
        (["reload", "dw.part", "--from", "1/3/26"], "2026-03-01"),
    ],
)
def test_bad_usage_exits_2_as_text_or_json(mfd, parts, arguments, says):
    assert says in mfd(*arguments, code=2).err
    assert says in mfd(*arguments, "--json", code=2).json["error"]["message"]


def test_json_lists_each_problem_in_the_metadata(mfd, parts, put):
    put("metadata_seeds/columns.csv", "table,column,type,key\ndw.part,code,txet,business\ndw.part,qty,intger\n")
    problems = mfd("--json", "validate", code=2).json["error"]["problems"]
    assert [problem["place"] for problem in problems] == [f"metadata_seeds/columns.csv:{line}" for line in (2, 3)]


def fail_with(monkeypatch, error):
    def validate(self):
        raise error

    monkeypatch.setattr(Home, "validate", validate)


def test_a_traceback_needs_debug_and_shows_no_secret(mfd, parts, put, monkeypatch):
    put("metadata_seeds/settings.toml", '[connections.erp]\nurl = "postgresql://u:hunter-22@127.0.0.1/erp"\n')
    error = RuntimeError("cannot log in with hunter-22")
    error.__cause__ = ValueError("hunter-22 is wrong")
    fail_with(monkeypatch, error)
    quiet, loud = mfd("validate", code=1).err, mfd("validate", "--debug", code=1).err
    assert "Traceback" not in quiet
    assert "Traceback" in loud
    assert "is wrong" in loud
    assert "hunter-22" not in quiet + loud


def test_ctrl_c_says_so_even_when_a_library_wraps_it(mfd, parts, monkeypatch):
    wrapped = RuntimeError("Query interrupted")
    wrapped.__context__ = KeyboardInterrupt()
    for error in (KeyboardInterrupt(), wrapped):
        fail_with(monkeypatch, error)
        assert mfd("validate", code=130).err.startswith("Interrupted.")


def test_the_shell_completes_table_names(mfd, parts):
    asking = {"_MFD_COMPLETE": "bash_complete", "COMP_WORDS": "mfd undo dw.p", "COMP_CWORD": "2"}
    done = subprocess.run([sys.executable, "-m", "metaflow_dagster"], env=os.environ | asking, capture_output=True)
    assert done.stdout.split() == [b"plain,dw.part"]


def test_completion_is_added_to_the_profile_once(mfd, put, monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("fish", "fish"))
    put(".config/fish/config.fish", "# mine")
    script, profile = mfd("--show-completion").out, tmp_path / ".config/fish/config.fish"
    assert "_MFD_COMPLETE=fish_complete" in script
    for _ in range(2):
        mfd("--install-completion")
        assert profile.read_bytes().decode() == f"# mine\n{script}"
    profile.write_text("# mine", encoding="utf-16")
    assert "not UTF-8" in mfd("--install-completion", code=2).err
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("tcsh", "tcsh"))
    assert "no completion for tcsh" in mfd("--install-completion", code=2).err


def test_ui_serves_this_home_on_the_port_and_passes_on_the_exit_code(mfd, parts, monkeypatch, tmp_path):
    served = []
    monkeypatch.setattr(
        "metaflow_dagster.orchestration.ui.serve", lambda home, port: served.append((home.path, port)) or 3
    )
    mfd("ui", "--port", "3456", code=3)
    assert served == [(tmp_path.resolve(), 3456)]
