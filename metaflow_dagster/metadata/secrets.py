"""Keeps passwords and other credentials out of all that is stored or printed."""

import re
from collections.abc import Iterator, Mapping
from typing import Protocol
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from metaflow_dagster.metadata.specs import ConnectionSpec

MASK = "***"
_SECRET_WORDS = r"pass|pwd|secret|token|key|sas|sig|credential|auth(?!ority|entication)|conn\w*str|odbc_connect|dsn"
_SECRET_NAME = re.compile(_SECRET_WORDS, re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)([^:/]*:)(.*)(?=@)", re.DOTALL)
_PARAMETER = re.compile(rf"((?:\A|[?&;\s])[\w.-]*(?:{_SECRET_WORDS})[\w.-]*=)(\{{[^}}]*\}}|[^&;]+)", re.IGNORECASE)
_ODBC = re.compile(r"(odbc_connect=)([^&]+)", re.IGNORECASE)
_SHORT = 4  # a secret shorter than this is masked only as a whole word


class HasConnections(Protocol):
    """The part of `Settings` that may hold secrets. It is a protocol because `settings` imports this module."""

    @property
    def urls(self) -> tuple[str, ...]: ...

    @property
    def connections(self) -> Mapping[str, ConnectionSpec]: ...


def safe_url(url: str) -> str:
    """Returns the URL with its password and credential parameters masked."""
    url = _ODBC.sub(rf"\1{MASK}", url)
    return _PARAMETER.sub(rf"\1{MASK}", _PASSWORD.sub(rf"\1{MASK}", url, count=1))


def public_options(options: Mapping[str, object]) -> dict[str, object]:
    """Returns a connection's options with the value of each credential masked, at any depth."""
    return {name: MASK if _is_secret(name, value) else _masked(value) for name, value in options.items()}


def redact(text: str, settings_or_connection: HasConnections | ConnectionSpec) -> str:
    """Masks in `text` every secret of the settings or the connection, whether plain or percent-encoded."""
    spellings = {spelling for secret in _secrets(settings_or_connection) for spelling in _spellings(secret)}
    patterns = [
        re.escape(spelling) if len(spelling) >= _SHORT else rf"(?<!\w){re.escape(spelling)}(?!\w)"
        for spelling in sorted(spellings, key=len, reverse=True)
        if spelling.strip()
    ]
    return re.sub("|".join(patterns), MASK, text) if patterns else text


def _is_secret(name: str, value: object) -> bool:
    return not isinstance(value, bool) and _SECRET_NAME.search(name) is not None


def _masked(value: object) -> object:
    if isinstance(value, Mapping):
        return public_options(value)
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    return safe_url(value) if isinstance(value, str) else value


def _secrets(holder: HasConnections | ConnectionSpec) -> Iterator[str]:
    if isinstance(holder, ConnectionSpec):
        yield from _secrets_in_value([holder.url, holder.options], secret=False)
    else:
        yield from _secrets_in_value(holder.urls, secret=False)
        for connection in holder.connections.values():
            yield from _secrets(connection)


def _secrets_in_value(value: object, secret: bool) -> Iterator[str]:
    """Yields the secrets in a nested value. `secret` says that it lies under a key such as `password`."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_in_value(item, secret or _is_secret(name, item))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in_value(item, secret)
    else:
        yield from [str(value)] if secret else []
        yield from _secrets_in_url(str(value))


def _secrets_in_url(url: str) -> Iterator[str]:
    if password := _PASSWORD.search(url):
        yield from (password[2], password[2].partition("@")[0])  # a later @ may belong to a parameter
    for text in (url, *(unquote_plus(found[2]) for found in _ODBC.finditer(url))):
        yield from (found[2].strip("{}") for found in _PARAMETER.finditer(text))


def _spellings(secret: str) -> set[str]:
    """Returns the forms in which a secret may appear in a message: plain, percent-encoded or escaped."""
    plain = {secret, unquote(secret), unquote_plus(secret)}
    return {spelt for text in plain for spelt in (text, quote(text, safe=""), quote_plus(text), repr(text)[1:-1])}
