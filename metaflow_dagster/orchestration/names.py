"""What one home's tables, jobs and resources are called in Dagster."""

import re
from dataclasses import dataclass
from hashlib import sha256

import dagster as dg

from metaflow_dagster.errors import UsageError

_PLAIN = re.compile(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*")


def identifier(text: str) -> str:
    """`text` in the few characters that Dagster allows in a name. Different texts give different names."""
    parts = text.split(".")
    if all(_PLAIN.fullmatch(part) for part in parts):
        return "__".join(parts)
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text).strip('_')}___{sha256(text.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Names:
    prefix: str = ""

    def __post_init__(self) -> None:
        if self.prefix and not (_PLAIN.fullmatch(self.prefix) and len(self.prefix) <= 40):
            raise UsageError(
                f"The prefix '{self.prefix}' cannot be part of a Dagster name. "
                "Use up to 40 ASCII letters and digits, with single underscores between them."
            )

    def job(self, name: str) -> str:
        return f"{self.prefix}_{name}" if self.prefix else name

    def own(self, name: str) -> str:
        """The name of a resource, op or sensor, kept apart from those of the project around it."""
        return f"mfd_{self.job(name)}"

    @property
    def job_tag(self) -> str:
        """Its value names the command that a run of one of the home's jobs carries out. The UI hides such a tag."""
        return f".dagster/{self.own('job')}"

    def key(self, *path: str) -> dg.AssetKey:
        return dg.AssetKey([self.prefix, *path] if self.prefix else path)

    def table_key(self, table: str) -> dg.AssetKey:
        return self.key(*table.split(".", 1))

    def step(self, table: str) -> str:
        return self.job(identifier(table))

    def op(self, table: str) -> str:
        """The name of the table's `merge_op`."""
        return self.own(self.step(table))

    def partitions(self, table: str) -> str:
        """The name of the table's own dynamic partitions."""
        return self.own(identifier(table))

    def selector(self, text: str) -> str:
        """A selector as `mfd run` takes it, from one that may name tables by their asset keys, such as `+dw/sale`."""
        prefix = f"(?:{self.prefix}/)?" if self.prefix else ""
        return re.sub(rf"(^|,)(\s*\d*\+?){prefix}([^/,.]+)/", r"\1\2\3.", text)
