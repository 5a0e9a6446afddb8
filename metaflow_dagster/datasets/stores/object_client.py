"""The client of an object store, and its failures in words that are safe to show."""

import re
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

from obstore.exceptions import BaseError
from obstore.store import ObjectStore as Client
from obstore.store import from_url

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.secrets import redact
from metaflow_dagster.metadata.specs import ConnectionSpec

__all__ = ["Client", "ObjectClient"]

Result = TypeVar("Result")

# The library's own limit is 30 seconds for a whole request, however large the file.
_TIMEOUTS = {"connect_timeout": "15s", "read_timeout": "120s", "timeout": "24h"}
_HTTP_OPTIONS = re.compile(r"allow_\w+|\w*timeout|proxy_\w+|http[12]_\w+|root_certificate|user_agent")
_RETRIES = 5
_BACKOFF = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=15), "base": 3}


class ObjectClient:
    def __init__(self, connection: ConnectionSpec) -> None:
        self._connection = connection
        self._url, _, self._query = connection.url.partition("?")

    def place(self, path: str) -> str:
        return redact(self._url.rstrip("/"), self._connection) + "/" + path

    def call(self, action: str, path: str, request: Callable[[Client], Result]) -> Result:
        try:
            return request(self._client)
        except (BaseError, OSError, ValueError, TypeError) as error:
            reason = _reason(redact(str(error), self._connection))
        # Raised out here, so that the library's error, which may hold a signed URL, is not even its context.
        raise Unavailable(
            f"Cannot {action} {self.place(path)} in connection '{self._connection.name}': {reason}. "
            "Check the store, and its url and options in settings.toml."
        )

    @cached_property
    def _client(self) -> Client:
        options: dict[str, Any] = {name.lower(): value for name, value in self._connection.options.items()}
        if self._query:
            options.setdefault("sas_key", self._query)
        plain = any("endpoint" in name and str(value).startswith("http://") for name, value in options.items())
        http = {name: options.pop(name) for name in list(options) if _HTTP_OPTIONS.fullmatch(name)}
        retries = {"max_retries": int(options.pop("max_retries", _RETRIES)), "backoff": _BACKOFF}
        settings: dict[str, Any] = {
            "config": options,
            "client_options": _TIMEOUTS | ({"allow_http": True} if plain else {}) | http,
            "retry_config": retries | {"retry_timeout": timedelta(minutes=1)},
        }
        client: Client = from_url(self._url, **settings)
        return client


def _reason(message: str) -> str:
    """Without any URL's query, and with only the code of a server's answer, which may repeat keys and signatures."""
    summary = message.partition("Debug source:")[0]
    code = re.search(r"<Code>(\w+)</Code>", summary)
    summary = re.sub(r"\?[^\s)]*", "", summary.partition("<")[0])
    return " ".join(f"{summary} {code[1] if code else ''}".replace("\ufeff", "").split()).rstrip(".:")
