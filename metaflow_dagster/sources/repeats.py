"""Keeps `append` from loading rows twice: from a file that grew, was rewritten, or is a copy of another."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import UNPARSED, source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.ledger.history import History
from metaflow_dagster.merge.row_hash import stable_hashes
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery, OpenDelivery

COPY, REWRITE = "copy", "on_rewrite"  # the guards


@dataclass
class DigestedReading:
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
        """Whether the first so many records have this digest, as those of a file that has only grown do."""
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


def without_repeats(spec: TableSpec, opened: OpenDelivery, source: Reading, history: History) -> Reading:
    """Reads a file for `append` from its first new row, and has it checked against the files already loaded."""
    reading, reloading = DigestedReading(source, opened.delivery.last_record), bool(opened.txn.reloading)
    if reloading:
        opened.delivery = past_reloaded_rows(spec, opened.delivery, reading, history)
    else:
        opened.delivery = past_earlier_rows(spec, opened.delivery, reading, opened.accepted)

    def check() -> None:
        if not reloading:
            refuse_copy(spec, opened.delivery, reading, history, opened.accepted)
        opened.record.records, opened.record.digest = reading.records, reading.digest
        opened.record.extends = bool(opened.delivery.extends)

    opened.check = check
    return reading


def _text(total: int) -> str:
    return f"{total:x}"


def past_reloaded_rows(spec: TableSpec, delivery: Delivery, reading: DigestedReading, history: History) -> Delivery:
    """Sets the reading of a file that is loaded again to start where it did then."""
    if not (delivery.corrects and (then := delivery.corrects[0]).extends):
        return delivery
    earlier = (load for load in history.standing if load.delivery == then.delivery and load.at < then.at)
    last = max(earlier, key=lambda load: load.at)
    if not reading.starts_with(last.records, last.digest):
        raise Held(f"{reading.place} no longer reads as it did. Reload all of it: `{command('reload', spec.name)}`.")
    reading.skip = last.records
    return replace(delivery, extends=(last,))


def past_earlier_rows(
    spec: TableSpec, delivery: Delivery, reading: DigestedReading, accepted: Collection[str]
) -> Delivery:
    """Decides what a changed undated file means, and sets the reading to start after rows that are loaded."""
    if not delivery.extends:
        return delivery
    last = delivery.extends[-1]
    if reading.starts_with(last.records, last.digest):
        reading.skip = last.records
        return delivery
    if spec.on_rewrite == "replace":
        return replace(delivery, corrects=delivery.extends, extends=())
    if spec.on_rewrite == "add" or REWRITE in accepted:
        return replace(delivery, extends=())
    raise Held(
        f"{reading.place} was loaded before, and has been rewritten and not just extended. Set on_rewrite in "
        f"tables.csv to `replace` its earlier rows or to `add` to them; "
        f"`{command('accept', spec.name)}` adds them this once.",
        REWRITE,
    )


def refuse_copy(
    spec: TableSpec, delivery: Delivery, reading: DigestedReading, history: History, accepted: Collection[str]
) -> None:
    """Holds a file that has the same rows as one that is loaded under another name."""
    if COPY in accepted or not reading.records:
        return
    for load in history.standing:
        alike = load.digest == reading.digest and load.date == delivery.date and load.parameters == delivery.parameters
        if alike and delivery.name != load.delivery:
            raise Held(
                f"{reading.place} has the same rows as {load.delivery}, which is loaded. Pass it over with "
                f"`{command('skip', spec.name)}`; or, if the rows really came twice, run "
                f"`{command('accept', spec.name)}`.",
                COPY,
            )


_SEPARATOR = "\x1f"


def hash_sum(texts: pl.Series) -> int:
    """Adds up the hashes of the texts. Each has 96 bits, which leaves room for the sum."""
    return int((stable_hashes(texts) // 2**32).sum())


def digest_of(chunks: Iterable[pl.DataFrame], width: int | None = None) -> str:
    """Gives a digest of the first `width` columns that is the same in any order of the rows.

    The ledger keeps such digests, so the encoding cannot change.
    """
    return f"{sum(hash_sum(encoded(rows, rows.columns[:width])) for rows in chunks):x}"


def encoded(rows: pl.DataFrame, fields: list[str]) -> pl.Series:
    """One text per row, never the same for two different rows.

    The values are joined by a separator, with NULL as nothing. The rare row for which that would be ambiguous, because
    it holds an empty text or the separator, is encoded as JSON, which never has a bare separator.
    """
    schema = rows.schema
    texts = [_as_text(field, schema[field]) for field in fields]
    joined = pl.concat_str(pl.lit(""), *(text.fill_null("") for text in texts), separator=_SEPARATOR)
    signs = [text.eq_missing("") for text, f in zip(texts, fields, strict=True) if schema[f] in (pl.String, pl.Binary)]
    signs.append(pl.col("text").str.count_matches(_SEPARATOR, literal=True) != len(fields))
    plain, ambiguous = rows.with_columns(text=joined).select("text", ambiguous=pl.any_horizontal(signs))
    if not ambiguous.any():
        return plain
    json = rows.filter(ambiguous).select(pl.struct(texts).struct.json_encode()).to_series()
    return plain.scatter(ambiguous.arg_true(), json)


def _as_text(field: str, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Binary:
        return pl.col(field).bin.encode("hex")
    return pl.col(field) if dtype == pl.String else pl.col(field).to_physical().cast(pl.String)
