"""Runs the manual's examples, and checks its links.

A page that has a `console` block is followed from top to bottom in an empty folder:

- A block with a file name after its language, as in ```csv in/1.csv, is written to that file.
- In a `console` block, each `$ mfd` or `$ dagster` line is run, and its output is compared with the lines below it.
- A `python` block with no name is run, and must succeed.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
STEP = re.compile(r"^\$ (\S+) (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)  # program, arguments, output
MODULES = {"mfd": "metaflow_dagster", "dagster": "dagster"}
NEED_A_SERVER = ["postgresql-log.md"]  # followed in tests/log
GUIDES = [
    page for page in PAGES if "```console\n$ mfd" in page.read_text(encoding="utf-8") and page.name not in NEED_A_SERVER
]


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False)


def follow(console, folder):
    """Runs a console block's commands. `...` stands for any text. A command with no output shown must succeed."""
    for program, arguments, shown in STEP.findall(console):
        done = python(folder, "-m", MODULES[program], *shlex.split(arguments))
        pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
        assert re.fullmatch(pattern, done.stdout.strip(), re.DOTALL) if shown else done.returncode == 0, done


def anchors(page):
    """Lists the anchors that GitHub gives the page's headings. A repeated one is numbered: `keys`, `keys-1`."""
    found = []
    for heading in re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        found.append(re.sub(r"[^\w -]", "", text.strip().lower()).replace(" ", "-"))
    return [f"{name}-{n}" if (n := found[:at].count(name)) else name for at, name in enumerate(found)]


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def broken_links(page):
    """Lists the page's links to a file that is not there, or to a heading that the file lacks."""
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# Keys\n## The `_current` view, again\n## Keys\n```sh\n# a comment\n```\n")
    good = ["b.md", "b.md#keys", "b.md#keys-1", "b.md#the-_current-view-again", "#own"]
    bad = ["c.md", "c.md#keys", "b.md#keys-2", "b.md#a-comment", "b.md#own", "#keys"]
    (tmp_path / "a.md").write_text("# Own\n" + " ".join(f"[text]({link})" for link in good + bad))
    assert broken_links(tmp_path / "a.md") == bad


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_that_a_page_names_exist(page):
    text = page.read_text(encoding="utf-8")
    commands = set(re.findall(r"^## (\w+)$", (ROOT / "docs/commands.md").read_text(encoding="utf-8"), re.MULTILINE))
    assert set(re.findall(r"(?:^|`|\$ )mfd ([a-z]+)", text, re.MULTILINE)) <= commands


def test_the_readme_lists_every_page_and_ci_runs_its_test_command():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    (command,) = re.findall(r"^python .*pytest.*$", readme, re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()
