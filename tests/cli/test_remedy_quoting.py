import shlex

import pytest

from metaflow_dagster.errors import command, shell_word


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        ("+dw.größe", "+dw.größe"),
        ("dw.Order Lines", '"dw.Order Lines"'),
        ("dw.R&D", '"dw.R&D"'),
        ("dw.o'neil", '"dw.o\'neil"'),
        ('dw.5" nail', '"dw.5"" nail"'),
        ("dw.%PATH%", '"dw."^%"PATH"^%'),
        ("D:\\my feeds\\", '"D:\\my feeds\\\\"'),
        ("", '""'),
    ],
)
def test_a_word_is_quoted_for_the_shell_of_its_platform(word, quoted):
    assert shell_word(word, windows=True) == quoted
    assert shlex.split(shell_word(word, windows=False)) == [word]
    assert command("accept", word) == f"mfd accept {shell_word(word)}"
