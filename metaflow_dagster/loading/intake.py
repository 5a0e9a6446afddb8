"""The first pass over a delivery: conform it, look up its parents, and pass on the rows that may change something."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl

from metaflow_dagster.conform.mapping import Mapping
from metaflow_dagster.conform.rows import Conformed
from metaflow_dagster.conform.rules import Breach, ColumnRules
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import RECORD, value_field
from metaflow_dagster.frames.prefetch import prefetched
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.ledger.format import COLUMNS, REJECTS
from metaflow_dagster.loading.left_out import StoredValues
from metaflow_dagster.loading.references import References, quoted_key
from metaflow_dagster.loading.unchanged_rows import UnchangedRows
from metaflow_dagster.merge.duplicates import OTHER, find_duplicates
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.erasures import Erasures
from metaflow_dagster.tables.table import Table
from metaflow_dagster.warehouse.base import Warehouse

Frames = Generator[pl.DataFrame, None, None]


REJECTS_GUARD = "max_rejects"
_SHOWN = 5


class BadRows:
    """Collects a delivery's bad rows: it is held past `max_rejects`, and they are quarantined within it.

    Each has RECORD, `column`, `reason`, `raw`, `keyed`, and the business key's fields.
    """

    def __init__(
        self, spec: TableSpec, reading: Reading, mapping: Mapping, accepted: Collection[str], spool: Spool
    ) -> None:
        self._spec, self._reading, self._mapping, self.rows = spec, reading, mapping, spool
        self._unlimited = REJECTS_GUARD in accepted

    def add(self, bad: pl.DataFrame, chunk: pl.DataFrame | None = None) -> None:
        """Keeps bad rows with their raw values. Without their chunk, those take another pass over the reading."""
        if bad.is_empty():
            return
        wanted = pl.col(RECORD).is_in(bad[RECORD].implode())
        chunks = self._reading.chunks() if chunk is None else [chunk]
        raw = pl.concat(self._mapping.raw(chunk.filter(wanted)) for chunk in chunks)
        self.rows.append(bad.join(raw, on=RECORD, how="left").sort(RECORD))

    def check(self, total: int | None) -> None:
        """Holds the delivery if there are too many. `total` is None until all of it has been read."""
        limit = self._spec.max_rejects
        if self._unlimited or (limit.percent and total is None) or limit.allows(self.rows.rows, total or 0):
            return
        first = pl.concat(rows.select(RECORD, "reason").head(_SHOWN) for rows in self.rows).sort(RECORD).head(_SHOWN)
        places = self._reading.locate(first[RECORD].to_list())
        lines = [f"{place}: {reason}" for place, reason in zip(places, first["reason"], strict=True)]
        count = f"{'At least ' if total is None else ''}{self.rows.rows:,} bad row{'s' * (self.rows.rows > 1)}"
        remedy = (
            f"{count}, and max_rejects is {limit}. Mend the data or the seeds; or run "
            f"`{command('accept', self._spec.name)}` to quarantine the bad rows and load the rest."
        )
        raise Held("\n".join([*lines, remedy]), REJECTS_GUARD)

    def quarantine(self, warehouse: Warehouse, load_id: int, blank: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        """Stores the bad rows in the ledger. `blank` removes erased values from them first."""
        if not self.rows.rows:
            return
        bad = pl.concat(rows.select(RECORD, "column", "reason", "raw") for rows in self.rows).sort(RECORD)
        stored = bad.with_columns(
            pl.col("reason").str.replace_all("\0", "\\0", literal=True),
            table_name=pl.lit(self._spec.name.casefold()),
            load_id=pl.lit(load_id, pl.Int64),
            place=pl.Series(self._reading.locate(bad[RECORD].to_list())),
            column_name=pl.col("column").cast(pl.String),
        )
        warehouse.insert(REJECTS, blank(stored.select(COLUMNS[REJECTS].keys())))


@dataclass
class Intake:
    """Converts a delivery chunk by chunk, sets its bad rows aside, and checks it as a whole.

    A writer reads the delivery with either `take`, which spools all of it, or `early`, which hands rows over as they
    come. `rows` then gives what is still to be written.
    """

    table: Table
    reading: Reading
    mapping: Mapping
    references: References
    bad: BadRows
    erasures: Erasures
    spool: Spool
    progress: Callable[[int], None]
    write_before_validation: bool  # whether rows may be written before the whole delivery has been checked
    once_read: Callable[[], None] = lambda: None  # may hold the delivery, once all of it has been read
    unchanged: UnchangedRows | None = None  # a merge's filter, which fingerprints the rows and drops some
    stored_values: StoredValues | None = None  # set if the delivery leaves out values that have not changed
    read: int = 0  # records that passed `where`
    given: int = 0  # rows that `early` gave, less any that it took back
    taken_back: bool = False
    _dropped: list[pl.Series] = field(default_factory=list)
    _key_hashes: list[pl.Series] = field(default_factory=list)

    @cached_property
    def absent(self) -> frozenset[str]:
        """The table's fields for which the delivery has no source column."""
        return frozenset(map(value_field, self.mapping.absent)) - set(self.table.layout.key)

    @cached_property
    def _rules(self) -> ColumnRules:
        return self.mapping.rules(self.table.spec)

    def take(self) -> None:
        """Spools the whole delivery, less its unchanged rows."""
        with closing(self.prefetched(self._good_rows())) as chunks:
            for rows in chunks:
                self.spool.append(rows)
                if self.unchanged:
                    self.unchanged.prepare(self.read)
        self._check_whole_delivery()

    def early(self) -> Iterator[pl.DataFrame]:
        """Gives rows to write at once, up to the first chunk that has to wait for the rest of the delivery.

        A key that comes again later can spoil one of them. Then all are `taken_back`, and `rows` has them again.
        """
        parts, waiting = self.references.parts(self.table.columns), not self.write_before_validation
        for rows in self._good_rows():
            if waiting := waiting or self._must_wait(rows, parts):
                self.spool.append(rows)
            else:
                self.given += rows.height
                yield rows.drop(parts) if parts else rows
        self._check_whole_delivery()

    def _must_wait(self, rows: pl.DataFrame, parts: list[str]) -> bool:
        """Whether a chunk cannot be written yet: a parent is still to be inferred, or the first chunk repeats a key."""
        if any(rows[part].null_count() < rows.height for part in parts):
            return True
        return not self.given and any(hashes.n_unique() < hashes.len() for hashes in self._key_hashes[-1:])

    def _chunks(self, whole: bool) -> Frames:
        return prefetched(self.unchanged.chunks(whole) if self.unchanged else self.reading.chunks())

    def _good_rows(self) -> Frames:
        """Reads the delivery once, and gives each chunk's good rows less the unchanged ones. Bad rows go to `bad`."""
        converted = ((chunk, self.mapping.conform(chunk)) for chunk in self._chunks(whole=False))
        # Looking up parents needs the warehouse, and so this thread. Another converts the next chunk meanwhile.
        for chunk, conformed in prefetched(converted) if self.references.all else converted:
            self.bad.check(total=None)
            rows, bad = self._checked(chunk, conformed)
            self.read += rows.height + bad.height
            self.bad.add(bad, chunk)
            self.references.note(rows)
            if self.unchanged:
                rows = self.unchanged.changed(rows)
                self._key_hashes.append(self._key_hash(rows))
            yield rows
            self.progress(self.read + (self.unchanged.unconverted if self.unchanged else 0))
        self.read += self.unchanged.unconverted if self.unchanged else 0

    def _check_whole_delivery(self) -> None:
        """Applies the rules that need all the rows: duplicates, `max_rejects`, self-references and the guards."""
        if self._key_hashes:
            self._resolve_duplicates()
        self.bad.check(self.read)
        self._reject(self.references.resolve_self_references(self.kept))
        self.bad.check(self.read)
        self.once_read()
        self.references.guard(self.reading.place)

    def _conformed(self, chunk: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        return self._checked(chunk, self.mapping.conform(chunk))

    def _checked(self, chunk: pl.DataFrame, conformed: Conformed) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Looks up the parents of a converted chunk and applies the rules. Gives its good rows and its bad ones."""
        if self.stored_values:
            conformed = replace(conformed, rows=self.stored_values.fill(conformed.rows, chunk))
        rows, rejected = self.references.look_up(conformed.rows)
        for breach in self._rules.breaches(conformed.rows):
            rejected.append(self._breaking(breach, rows, chunk))
            rows = rows.join(rejected[-1], on=RECORD, how="anti", maintain_order="left")
        bad = self.references.look_up_key(conformed.bad)
        if rejected := [part for part in rejected if part.height]:
            bad = pl.concat([self._as_bad(part) for part in [bad, *rejected] if part.height], how="diagonal_relaxed")
        wider = dict(self.table.merge_spec.dtypes.items() - rows.schema.items())
        rows = rows.cast(wider) if wider else rows  # type: ignore[arg-type]
        return self.erasures.blank(self.unchanged.fingerprinted(rows, chunk) if self.unchanged else rows, chunk), bad

    def _breaking(self, breach: Breach, rows: pl.DataFrame, chunk: pl.DataFrame) -> pl.DataFrame:
        """Picks the rows that break a rule, but for those of members whose values in its columns are erased."""
        rows = rows.join(breach.rows, on=RECORD, maintain_order="left")
        fields = set(map(value_field, breach.columns)) - set(self.table.layout.key)
        left = self.erasures.blank(rows.with_columns(pl.lit(True).alias(field) for field in fields), chunk)
        return rows.filter(*(left[field].is_not_null() for field in fields)) if fields else rows

    def _as_bad(self, rows: pl.DataFrame) -> pl.DataFrame:
        key = [field for field in self._key_fields if field in rows.columns]
        return rows.select(RECORD, pl.col("column").cast(pl.String), "reason", "keyed", *key)

    @property
    def _key_fields(self) -> list[str]:
        """The fields that identify a member. For a missing parent, they include the parts of its business key."""
        return [*self.table.layout.key, *self.references.parts(self.table.layout.key)]

    @property
    def _identity(self) -> list[str]:
        """The fields in which two rows must be equal to count as duplicates: the key, and any time and sequence."""
        return [*self._key_fields, *self.mapping.ordering]

    def _key_hash(self, rows: pl.DataFrame) -> pl.Series:
        return rows.select(self._identity).hash_rows()

    def _member_hash(self, keys: pl.DataFrame) -> pl.Series:
        """Gives stored members the hashes that their rows would have in the delivery."""
        no_rows = next(iter(self.spool)).select(self._identity).clear()
        return self._key_hash(pl.concat([no_rows, keys], how="diagonal"))

    def _resolve_duplicates(self) -> None:
        """Drops the rows that only repeat another, and rejects those that share a key but differ.

        Keys are compared by 64-bit hash first, and only those that seem to repeat are read again in full.
        """
        hashes = pl.concat(self._key_hashes).sort()
        self._key_hashes.clear()
        assert self.unchanged
        dropped = self.unchanged.take_back_repeated(self._member_hash, hashes)
        suspects = pl.concat([hashes.tail(-1).filter(hashes.head(-1) == hashes.tail(-1)), dropped]).unique()
        if suspects.is_empty():
            return
        again = (self._conformed(chunk)[0] for chunk in self._chunks(whole=True))
        if self.given:
            self._take_back(again)
        chunks = again if dropped.len() else self.spool
        rows = pl.concat(rows.filter(self._key_hash(rows).is_in(suspects.implode())) for rows in chunks)
        if dropped.len():
            spooled = pl.concat(rows[RECORD] for rows in self.spool).implode()
            self.spool.append(rows.filter(~pl.col(RECORD).is_in(spooled)))
        duplicates = find_duplicates(rows, self._identity)
        self._dropped.append(duplicates.repeats)
        if not duplicates.conflicts.is_empty():
            self._reject(self._explained(duplicates.conflicts))

    def _take_back(self, chunks: Iterable[pl.DataFrame]) -> None:
        """Spools the whole delivery anew, since a row that `early` gave may be a duplicate."""
        self.given, self.taken_back = 0, True
        self.spool.clear()
        for rows in chunks:
            self.spool.append(rows)

    def _explained(self, conflicts: pl.DataFrame) -> pl.DataFrame:
        """Gives each conflicting duplicate the reason why it is a bad row."""
        key = [self.table.columns[field] for field in self.table.layout.key]
        others = conflicts[OTHER].unique().sort()
        place = pl.col(OTHER).replace_strict(others, self.reading.locate(others.to_list()))
        remedy = "and no changed_at to order them"
        if self.mapping.ordering:
            order = "and sequence" if self.table.spec.sequence else "and no `sequence` to order them"
            remedy = f"at the same changed_at time {order}"
        reason = pl.concat_str(
            pl.lit("the key "),
            quoted_key(conflicts, self.table.layout.key, any(column.sensitive for column in key)),
            pl.lit(" is also at "),
            place,
            pl.lit(f", with other values {remedy}. Keep one row, or add a column to the business key."),
        )
        return conflicts.with_columns(column=pl.lit(None, pl.String), reason=reason, keyed=True)

    def _reject(self, rows: pl.DataFrame) -> None:
        if not rows.is_empty():
            self._dropped.append(rows[RECORD])
            self.bad.add(self._as_bad(rows))

    def kept(self) -> Iterator[pl.DataFrame]:
        """The spooled rows, without those that were found to be repeated or bad."""
        dropped = pl.concat(self._dropped).implode() if self._dropped else None
        for rows in self.spool:
            yield rows if dropped is None else rows.filter(~pl.col(RECORD).is_in(dropped))

    def rows(self) -> Iterator[pl.DataFrame]:
        """The rows to write, with every parent found, inferred or taken as unknown."""
        parts = self.references.parts(self.table.columns)
        return (
            (self.references.with_missing_parents(rows).drop(parts) for rows in self.kept()) if parts else self.kept()
        )

    def prefetched(self, made_from_rows: Frames) -> Frames:
        """Makes the frames in another thread, unless that needs the warehouse."""
        return made_from_rows if self.references.all or self.stored_values else prefetched(made_from_rows)

    def bad_keys(self) -> tuple[pl.DataFrame, bool]:
        """The members whose rows were bad, and whether every bad row's key could be read."""
        key, parts = self.table.layout.key, self.references.parts(self.table.layout.key)
        members, readable = [self.table.stored.empty(key)], True
        for bad in self.bad.rows:
            readable &= bad["keyed"].all()
            found = (pl.col(part).is_null() for part in parts if part in bad.columns)
            members.append(bad.filter("keyed", *found).select(key).cast(members[0].schema))
        return pl.concat(members).unique() if self.bad.rows.rows else members[0], readable
