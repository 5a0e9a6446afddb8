"""Every error that a user can cause. Each message gives the place, the value and the remedy."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches


class MetaflowError(Exception):
    """An error to show as it is, without a traceback."""

    exit_code = 1


class UsageError(MetaflowError):
    """A command was given something that it cannot work with."""

    exit_code = 2


@dataclass(frozen=True)
class Problem:
    """One fault in the metadata. `place` is `file:line`, or a file alone."""

    place: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


class MetadataError(UsageError):
    """All the faults found in the metadata."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("\n".join(map(str, self.problems)))


class Held(MetaflowError):
    """A delivery cannot be loaded right. `guard` names the check, if `mfd accept` may lift it."""

    def __init__(self, message: str, guard: str | None = None) -> None:
        super().__init__(message)
        self.guard = guard


class MissingColumns(Held):
    """A delivery lacks source columns that the seeds use."""

    def __init__(self, message: str, names: Iterable[str]) -> None:
        super().__init__(message)
        self.names = list(dict.fromkeys(names))


class NeedsOption(Held):
    """A file would probably load with these cells in datasets.csv. `discover` tries them."""

    def __init__(self, message: str, options: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.options = options or {}


class StillChanging(MetaflowError):
    """A file changed or went away while it was read, so what was read must not be committed."""


class Unavailable(MetaflowError):
    """A connection, a folder or the warehouse did not do what was asked. The input itself may be fine."""


class Refused(MetaflowError):
    """An operator's command would lose data or leave it wrong, and nothing was changed."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, with its leading space, that names the choice nearest to `word`; empty if none is near."""
    spellings = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), spellings, n=1)
    return f" Did you mean '{spellings[nearest[0]]}'?" if nearest else ""


class ShortOfMemory(Unavailable):
    """The warehouse ran out of memory, and has been allowed more for another try."""


def command(*words: str) -> str:
    """Writes an `mfd` command line for a message, quoted so that it can be pasted into a shell."""
    return " ".join(["mfd", *map(shell_word, words)])


def shell_word(word: str, windows: bool = os.name == "nt") -> str:
    """Quotes one argument for a POSIX shell, or on Windows for cmd.exe, which knows no single quotes."""
    if not windows:
        return shlex.quote(word)
    if re.fullmatch(r"[\w.:/\\=+*-]+", word):
        return word
    # cmd.exe replaces %NAME% even in quotes, and a program takes a backslash before a quote for an escape.
    pieces = (re.sub(r'(\\+)(?="|$)', r"\1\1", piece).replace('"', '""') for piece in word.split("%"))
    return "^%".join(f'"{piece}"' if piece else "" for piece in pieces) or '""'


class Overtaken(StillChanging):
    """Another run committed to a table first, so this transaction must not. A second try sees what it did."""
