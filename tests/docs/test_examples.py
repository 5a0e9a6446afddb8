"""Follows each page that shows a console, and checks the manual's links and its other examples."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NEED_A_SERVER = ["postgresql-log.md"]  # followed in tests/log
GUIDES = [
    page for page in PAGES if "```console\n$ mfd" in page.read_text(encoding="utf-8") and page.name not in NEED_A_SERVER
]


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False)


def follow(console, folder):
    """`...` stands for any text. A command with no output shown must succeed."""
    for step in console.split("$ mfd ")[1:]:
        command, _, shown = step.partition("\n")
        done = python(folder, "-m", "metaflow_dagster", *shlex.split(command))
        pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
        assert re.fullmatch(pattern, done.stdout.strip(), re.DOTALL) if shown else done.returncode == 0, done


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_works_as_written(tmp_path, page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    for language, name, text in blocks:
        if name:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        elif language == "console":
            follow(text, tmp_path)
        elif language == "python":
            done = python(tmp_path, "-c", text)
            assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_exist(page):
    text = page.read_text(encoding="utf-8")
    links = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", text))
    assert [link for link in links if not (page.parent / link).exists()] == []
    commands = set(re.findall(r"^## (\w+)$", (ROOT / "docs/commands.md").read_text(encoding="utf-8"), re.MULTILINE))
    assert set(re.findall(r"(?:^|`|\$ )mfd ([a-z]+)", text, re.MULTILINE)) <= commands


def test_the_readme_lists_every_page_and_ci_runs_its_test_command():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    (command,) = re.findall(r"^python .*pytest.*$", readme, re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()
