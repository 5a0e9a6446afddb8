"""`${NAME}` and `${NAME:-default}` in settings, from the environment or the home's `.env`.

`$${NAME}` stands for the text `${NAME}`.
"""

import os
import re
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from metaflow_dagster.errors import suggestion

UNSET = "0000000"  # fits anywhere in a URL, as its port too
_VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_PASSWORD = re.compile(r"://[^:/]*:(.*)@")


class Variables:
    """Expands variables from the environment or, failing that, from the home's `.env`."""

    def __init__(self, home: Path, lenient: bool = False) -> None:
        """With `lenient`, a variable that is not set becomes `UNSET`. That is for commands that connect to nothing."""
        self._file, self.lenient = home / ".env", lenient

    def expand(self, text: str) -> str:
        """Expands the variables in `text`. One in a URL's password is percent-encoded, so it may hold `@` or `/`."""
        password = _PASSWORD.search(_VARIABLE.sub(lambda found: "$" * len(found[0]), text))  # a default may hold : or @

        def value(found: re.Match[str]) -> str:
            if found[1]:
                return found[0][1:]
            in_password = password and password.start(1) <= found.start() < password.end(1)
            return quote(self._value(found[2]), safe="") if in_password else self._value(found[2])

        return _VARIABLE.sub(value, text)

    def _value(self, inside: str) -> str:
        """Looks up `NAME` or `NAME:-default`. As in a shell, the default also replaces an empty value."""
        name, has_default, default = inside.partition(":-")
        if not name.isidentifier():  # not shown, since it could hold a password
            raise ValueError("Write ${NAME} or ${NAME:-default} for a variable, and $${ for the text ${.")
        value = os.environ[name] if name in os.environ else self._from_file.get(name)
        if has_default:
            return value or default
        if value is None and self.lenient:
            return UNSET
        if value is None:
            nearest = suggestion(name, self._from_file.keys() - {name})
            raise ValueError(f"${{{name}}} is not set. Set it in the environment or in .env.{nearest}")
        return value

    @cached_property
    def _from_file(self) -> dict[str, str | None]:
        from dotenv import dotenv_values

        try:
            return dotenv_values(self._file, encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise ValueError(".env cannot be read. Make it readable, and save it as UTF-8.") from None
