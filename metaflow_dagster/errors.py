"""Every error that a user can cause. Each message gives the place, the value and the remedy."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches


class MetaflowError(Exception):
    """The base of all expected errors. The command line prints its message with no traceback."""

    exit_code = 1


class UsageError(MetaflowError):
    """A command was given an invalid argument or option."""

    exit_code = 2


@dataclass(frozen=True)
class Problem:
    """One problem in the seeds. `place` is `file:line`, or a file alone."""

    place: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


class MetadataError(UsageError):
    """The seeds are invalid. It lists every problem that was found."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__("\n".join(map(str, self.problems)))


class Held(MetaflowError):
    """A delivery cannot be loaded correctly, so it is held: nothing of it is written, and each run tries it again.

    `guard` names the check that held it, if `mfd accept` may lift that check.
    """

    def __init__(self, message: str, guard: str | None = None) -> None:
        super().__init__(message)
        self.guard = guard


class MissingColumns(Held):
    """A delivery lacks source columns that the seeds use."""

    def __init__(self, message: str, names: Iterable[str]) -> None:
        super().__init__(message)
        self.names = list(dict.fromkeys(names))


class NeedsOption(Held):
    """A file is held, but would probably load with these `options` in datasets.csv. `mfd discover` tries them."""

    def __init__(self, message: str, options: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.options = options or {}


class StillChanging(MetaflowError):
    """A file changed or went away while it was read, so what was read must not be committed."""


class Overtaken(StillChanging):
    """Another run committed to the table first, so this transaction must roll back and be tried again."""


class Unavailable(MetaflowError):
    """A connection, a folder or the warehouse failed. The input itself may be fine."""


class SourceFailedOnValue(Unavailable):
    """A source database broke off a read of `what`, and its message may quote a value."""

    def __init__(self, what: str, fault: str) -> None:
        super().__init__(f"Cannot read {what}: {fault}")
        self.what = what


class ShortOfMemory(Unavailable):
    """The warehouse ran out of memory. Its limit has been raised, so the load can be tried again."""


class Refused(MetaflowError):
    """A command would lose data or leave it wrong, so it changed nothing."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the choice nearest to `word`, or "" if none is near."""
    spellings = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), spellings, n=1)
    return f" Did you mean '{spellings[nearest[0]]}'?" if nearest else ""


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
