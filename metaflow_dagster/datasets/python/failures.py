"""Describes an exception of the user's code: its file and line, and its message without any secret."""

import os
import re
import tomllib
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType

from dotenv import dotenv_values

from metaflow_dagster.metadata.secrets import MASK, redact
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import ConnectionSpec

_SHORTEST_SECRET = 6
_LONGEST_MESSAGE = 1000
_NOT_SECRETS = ("PWD", "OLDPWD")
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=\?)[^\s'\")]*=[^\s'\")]*|(?<=Bearer )[^\s'\"]+")


def describe(error: BaseException, file: Path, settings: Settings, with_message: bool) -> tuple[str | None, str]:
    """Gives the deepest line of the user's own code, if the error passed through any, and what was raised."""
    chain = list(_chain(error))
    steps = [step for each in chain for step in traceback.walk_tb(each.__traceback__)]
    lines = [(frame.f_code.co_filename, line) for frame, line in steps]
    error = next((each for each in chain if not _only_wraps(each)), error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        lines.append((error.filename, error.lineno))
    own = [(Path(name), line) for name, line in lines if _is_own(Path(name), file)]
    place = f"{Path(os.path.relpath(own[-1][0], settings.home)).as_posix()}:{own[-1][1]}" if own else None
    message = _masked(str(error), settings, [frame for frame, _ in steps]) if with_message else ""
    return place, f"{type(error).__name__}: {message}" if message else type(error).__name__


def _chain(error: BaseException) -> Iterator[BaseException]:
    yield error
    if _only_wraps(error) and error.__cause__:
        yield from _chain(error.__cause__)


def _only_wraps(error: BaseException) -> bool:
    """Tells whether this is the error that dlt raises around that of a resource."""
    return type(error).__module__.startswith("dlt.") and error.__cause__ is not None


def _is_own(path: Path, file: Path) -> bool:
    """Tells whether a path is the user's own code: the function's file, or one beside it that is no library."""
    return path == file or (
        path.is_relative_to(file.parent) and not {"site-packages", "metaflow_dagster"} & {*path.parts}
    )


def _masked(text: str, settings: Settings, frames: list[FrameType]) -> str:
    """Masks the values of `.env` and dlt's secrets.toml, and of any variable whose name says that it is a secret."""
    scopes = [os.environ, *(scope for frame in frames for scope in (frame.f_locals, frame.f_globals))]
    known = {
        "named": [{name: value} for scope in scopes for name, value in _texts(scope) if name not in _NOT_SECRETS],
        "secret": [value for _, value in _texts(_secret_files(settings.home), depth=10)],
    }
    text = redact(redact(text, settings), ConnectionSpec("", "folder", "", known))
    return " ".join(_CREDENTIALS.sub(MASK, text).split())[:_LONGEST_MESSAGE]


def _texts(values: Mapping[str, object], depth: int = 2) -> Iterator[tuple[str, str]]:
    """Lists the texts that could be secrets, with those in small dictionaries, such as a request's headers."""
    for name, value in list(values.items()):
        if isinstance(value, str) and _SHORTEST_SECRET <= len(value) <= 10_000:
            yield str(name), value
        elif isinstance(value, dict) and depth and len(value) <= 100:
            yield from _texts(value, depth - 1)


def _secret_files(home: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    with suppress(OSError, ValueError):
        found |= dotenv_values(home / ".env", encoding="utf-8-sig")
    with suppress(OSError, ValueError):
        found |= tomllib.loads((home / ".dlt" / "secrets.toml").read_text(encoding="utf-8"))
    return found
