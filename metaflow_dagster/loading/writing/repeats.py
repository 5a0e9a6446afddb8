"""Keeps `append` from loading rows twice: from a file that grew, was rewritten, or is a copy of another."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from shlex import quote

import polars as pl

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import UNPARSED, source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.digests import encoded, hash_sum
from metaflow_dagster.loading.ledger.history import History
from metaflow_dagster.metadata.specs import TableSpec


@dataclass
class Digesting:
    """A reading that ends at `stop`, sums the hashes of its records as it is read, and leaves out the first `skip`.

    The digest is of the values as they were read, so neither the mapping nor the file's format or row order matters.
    """

    source: Reading
    stop: int | None = None
    skip: int = 0
    records: int = 0
    digest: str = ""

    @property
    def place(self) -> str:
        return self.source.place

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return self.source.columns

    def locate(self, records: Sequence[int]) -> list[str]:
        return self.source.locate(records)

    def chunks(self) -> Iterator[pl.DataFrame]:
        total = records = 0
        for whole in self.source.chunks():
            chunk = whole if self.stop is None else whole.head(self.stop - records)
            total += 0 if self.digest else self._sum(chunk)
            yield chunk.slice(min(chunk.height, max(self.skip - records, 0)))
            records += chunk.height
        self.records, self.digest = records, self.digest or _text(total)

    def starts_with(self, records: int, digest: str) -> bool:
        total = 0
        for chunk in self.source.chunks():
            total += self._sum(chunk.head(records))
            records -= min(records, chunk.height)
        return not records and _text(total) == digest

    def _sum(self, chunk: pl.DataFrame) -> int:
        text = encoded(chunk, [source_field(n) for n, column in enumerate(self.columns) if column.origin == "data"])
        if UNPARSED in chunk.columns:
            text = chunk[UNPARSED].fill_null(text)
        return hash_sum(text)


def _text(total: int) -> str:
    return f"{total:x}"


def past_reloaded_rows(spec: TableSpec, delivery: Delivery, reading: Digesting, history: History) -> Delivery:
    """Sets the reading of a file that is loaded again to start where it did then."""
    if not (delivery.corrects and (then := delivery.corrects[0]).extends):
        return delivery
    earlier = (load for load in history.standing if load.delivery == then.delivery and load.at < then.at)
    last = max(earlier, key=lambda load: load.at)
    if not reading.starts_with(last.records, last.digest):
        raise Held(f"{reading.place} no longer reads as it did. Reload all of it: `mfd reload {quote(spec.name)}`.")
    reading.skip = last.records
    return replace(delivery, extends=(last,))


def past_earlier_rows(spec: TableSpec, delivery: Delivery, reading: Digesting, accepted: Collection[str]) -> Delivery:
    """Decides what a changed undated file means, and sets the reading to start after rows that are loaded."""
    if not delivery.extends:
        return delivery
    last = delivery.extends[-1]
    if reading.starts_with(last.records, last.digest):
        reading.skip = last.records
        return delivery
    if spec.on_rewrite == "replace":
        return replace(delivery, corrects=delivery.extends, extends=())
    if spec.on_rewrite == "add" or "on_rewrite" in accepted:
        return replace(delivery, extends=())
    raise Held(
        f"{reading.place} was loaded before, and has been rewritten and not just extended. Set on_rewrite in "
        f"tables.csv to `replace` its earlier rows or to `add` to them; "
        f"`mfd accept {quote(spec.name)}` adds them this once.",
        "on_rewrite",
    )


def refuse_copy(
    spec: TableSpec, delivery: Delivery, reading: Digesting, history: History, accepted: Collection[str]
) -> None:
    if "copy" in accepted or not reading.records:
        return
    for load in history.standing:
        alike = load.digest == reading.digest and load.date == delivery.date and load.parameters == delivery.parameters
        if alike and delivery.name != load.delivery:
            raise Held(
                f"{reading.place} has the same rows as {load.delivery}, which is loaded. Pass it over with "
                f"`mfd skip {quote(spec.name)}`; or, if the rows really came twice, run "
                f"`mfd accept {quote(spec.name)}`.",
                "copy",
            )
