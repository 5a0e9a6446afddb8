"""Locates a Delta table in a store, and opens it with `deltalake`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.errors import MetaflowError, Unavailable
from metaflow_dagster.metadata.output_paths import fixed_path
from metaflow_dagster.metadata.secrets import redact
from metaflow_dagster.metadata.specs import DatasetSpec

if TYPE_CHECKING:
    from deltalake import DeltaTable


@dataclass(frozen=True)
class DeltaFolder:
    """The folder of one Delta table."""

    store: Store
    dataset: DatasetSpec
    parameters: Mapping[str, str]

    @property
    def path(self) -> str:
        return fixed_path(self.dataset, self.parameters)

    @property
    def place(self) -> str:
        return self.store.place(self.path)

    def has_version(self, version: int) -> bool:
        return self.store.exists(f"{self.path}/_delta_log/{version:020}.json")

    def files(self) -> list[SourceFile]:
        """Lists all that lies in the folder, but for the log and hidden files."""
        everything = replace(self.dataset, path=f"{self.dataset.path.rstrip('/')}/**/*")
        return [file for file in self.store.files(everything, self.parameters) if "/_delta_log/" not in file.path]

    def open(self) -> "DeltaTable | None":
        """Opens the table at its latest version. None if there is none. Call it within `explaining_errors`."""
        from deltalake import DeltaTable
        from deltalake.exceptions import TableNotFoundError

        if self.dataset.connection.kind == "folder" and not Path(self.dataset.connection.url, self.path).is_dir():
            return None
        try:
            return DeltaTable(self.url, storage_options=self.storage_options)
        except TableNotFoundError:
            return None

    @property
    def url(self) -> str:
        connection = self.dataset.connection
        if connection.kind == "folder":
            return Path(connection.url, self.path).resolve().as_uri()
        return f"{connection.url.partition('?')[0].rstrip('/')}/{quote(self.path.lstrip('/'))}"

    @property
    def storage_options(self) -> dict[str, str]:
        """The connection's options, which `deltalake` takes as text, and for S3 under AWS's own names."""
        connection = self.dataset.connection
        if connection.kind == "folder":
            return {}
        options = {
            name.lower(): str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in connection.options.items()
        }
        if query := connection.url.partition("?")[2]:
            options.setdefault("sas_key", query)
        if any("endpoint" in name and value.startswith("http://") for name, value in options.items()):
            options.setdefault("allow_http", "true")
        if connection.url.lower().startswith("s3:"):
            return {_AWS_NAMES.get(name.removeprefix("aws_"), name): value for name, value in options.items()}
        return options

    @contextmanager
    def explaining_errors(self, action: str) -> Iterator[None]:
        """Turns the library's failures, many of which are a plain Exception, into a message that holds no secret."""
        try:
            import deltalake  # noqa: F401
        except ImportError as error:
            raise Unavailable(
                f"Cannot {action} the Delta table {self.place}: {error}. "
                "Install the extra 'delta' with pip install \".[delta]\" in the project's folder."
            ) from None
        try:
            yield
        except MetaflowError:
            raise
        except Exception as error:
            connection = self.dataset.connection
            raise Unavailable(
                f"Cannot {action} the Delta table {self.place} in connection '{connection.name}': "
                f"{_reason(redact(str(error), connection))}. Check the table and its connection, then run again."
            ) from None


_AWS_NAMES = {
    **dict.fromkeys(["endpoint", "endpoint_url"], "AWS_ENDPOINT_URL"),
    **{name: f"AWS_{name.upper()}" for name in ("region", "access_key_id", "secret_access_key", "session_token")},
}


def _reason(message: str) -> str:
    """Leaves out terminal colours, the query of any URL, and a server's answer, which may repeat a signature."""
    code = re.search(r"<Code>(\w+)</Code>", message)
    summary = re.sub(r"\x1b\[[\d;]*m|\?[^\s)]*|[↳\ufeff]", "", message.partition("<")[0])
    return " ".join(f"{summary} {code[1] if code else ''}".split()).rstrip(".:")
