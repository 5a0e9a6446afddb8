"""What one home's tables, jobs and resources are called in Dagster."""

import re
from dataclasses import dataclass
from hashlib import sha256

import dagster as dg

from metaflow_dagster.errors import UsageError

_PLAIN = re.compile(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*")


def identifier(text: str) -> str:
    """Turns `text` into the few characters that Dagster allows in a name. Different texts give different names."""
    parts = text.split(".")
    if all(_PLAIN.fullmatch(part) for part in parts):
        return "__".join(parts)
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text).strip('_')}___{sha256(text.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class DagsterNames:
    """Makes the names and asset keys of one home. `prefix` tells two homes in one code location apart."""

    prefix: str = ""

    def __post_init__(self) -> None:
        if self.prefix and not (_PLAIN.fullmatch(self.prefix) and len(self.prefix) <= 40):
            raise UsageError(
                f"The prefix '{self.prefix}' cannot be part of a Dagster name. "
                "Use up to 40 ASCII letters and digits, with single underscores between them."
            )

    def prefixed(self, name: str) -> str:
        """Names a job or an asset group."""
        return f"{self.prefix}_{name}" if self.prefix else name

    def namespaced(self, name: str) -> str:
        """Names a resource, op or sensor. `mfd_` keeps it apart from those of the project around it."""
        return f"mfd_{self.prefixed(name)}"

    @property
    def job_tag(self) -> str:
        """The hidden run tag whose value says which command a run of one of the home's jobs carries out."""
        return f".dagster/{self.namespaced('job')}"

    def key(self, *path: str) -> dg.AssetKey:
        return dg.AssetKey([self.prefix, *path] if self.prefix else path)

    def table_key(self, table: str) -> dg.AssetKey:
        return self.key(*table.split(".", 1))

    def step(self, table: str) -> str:
        """Names the step that materializes the table."""
        return self.prefixed(identifier(table))

    def op(self, table: str) -> str:
        """Names the table's `merge_op`."""
        return self.namespaced(self.step(table))

    def partitions(self, table: str) -> str:
        """Names the table's dynamic partitions."""
        return self.namespaced(identifier(table))

    def selector(self, text: str) -> str:
        """Turns a selector that names tables by asset key, such as `+dw/sale`, into one that `mfd run` takes."""
        prefix = f"(?:{self.prefix}/)?" if self.prefix else ""
        return re.sub(rf"(^|,)(\s*\d*\+?){prefix}([^/,.]+)/", r"\1\2\3.", text)
