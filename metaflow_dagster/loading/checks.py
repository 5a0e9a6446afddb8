"""Runs the checks of checks.csv: inside a load's transaction, at the end of a reload, and for `mfd check`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from functools import cached_property
from itertools import chain

import polars as pl

from metaflow_dagster.conform.bad_rows import shown_value
from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.sensitivity import Sensitivity, table_of
from metaflow_dagster.errors import Held, MetaflowError, Refused, Unavailable, UsageError, command
from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.frames.names import RECORD
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Texts
from metaflow_dagster.loading.results import CheckOutcome, CheckResult
from metaflow_dagster.metadata.check_rows import CheckSpec
from metaflow_dagster.metadata.column_types import TIMESTAMP
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.lineage import warehouse_dialect
from metaflow_dagster.metadata.origins import ANY, Origin
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.specs import DatasetSpec, Limit, TableSpec
from metaflow_dagster.metadata.sql import tables_read
from metaflow_dagster.sources.base import Context
from metaflow_dagster.sources.query_faults import masked_if_it_fails
from metaflow_dagster.tables.sensitivity import sensitivity
from metaflow_dagster.warehouse.errors import FailedOnValue
from metaflow_dagster.warehouse.seed_queries import run_seed_query

_GUARD = "check "  # followed by the names of the failed checks, with | between them
_SHOWN_ROWS, _SHOWN_COLUMNS = 5, 8
_FLOAT_NOISE = 1e-12  # sums of floating-point numbers differ by this share with the order of their rows


class _Broken(Held):
    """A check's query cannot give an answer. That may spoil the transaction, so no load goes past it."""

    def __init__(self, check: CheckSpec, fault: str) -> None:
        super().__init__(f"{check.place}: the check '{check.name}' of {check.table} {fault}")
        self.result = _result(check, "error", "its query needs mending.", str(self).splitlines())


@dataclass(frozen=True)
class TableChecks:
    """The checks of one table, run on whatever the warehouse's connection sees now."""

    spec: TableSpec
    context: Context
    source_columns: Sequence[str] | None = None  # those of a delivery that the ledger has yet to record

    def of_stored_rows(self) -> list[CheckResult]:
        """Runs each check, outside any transaction. One that cannot be run does not stop the others."""
        results = []
        for check in self._checks:
            try:
                results.append(self._run(check))
            except _Broken as error:
                results.append(error.result)
        return results

    def of_load(self, place: str, accepted: Collection[str], is_last: bool) -> tuple[list[CheckResult], Held | None]:
        """Runs the checks on a load that has yet to commit. Also gives the reason to hold it, if there is one."""
        if self.spec.name in self.context.reload.tables | self.context.reload.keeping_keys:
            return [], None  # readers see only the end of a reload
        reconciles = any(check.equals for check in self._checks) and is_last and not self._more_is_coming()
        later = "it waits for the last pending delivery."
        try:
            results = [
                _result(c, "not run", later) if c.equals and (not reconciles or self._is_unread(c)) else self._run(c)
                for c in self._checks
            ]
        except _Broken as error:
            return [error.result], error
        lifted = {name for guard in accepted if guard.startswith(_GUARD) for name in guard[len(_GUARD) :].split("|")}
        results = _with_accepted(results, lifted)
        if not (failed := self._holding(results)):
            return results, None
        remedy = f"Mend the data or the check; or run `{command('accept', self.spec.name)}` to load it all the same."
        reason = "\n".join([f"{place} fails {self._listed(failed)}", remedy])
        return results, Held(reason, _GUARD + "|".join(result.check for result in failed))

    def of_reload(self) -> list[CheckResult]:
        """Runs the checks when a reload or a rebuild has made all its loads. Raises `Refused` if one stops it.

        A failure that was accepted in the last load passes again.
        """
        dataset, moved_on = self.spec.dataset, "its source may have moved on since these deliveries."
        just_read = dataset is not None and dataset.connection.kind == "database"
        runs = (
            self._run(c) if just_read or not c.asks_a_database else _result(c, "not run", moved_on)
            for c in self._checks
        )
        results = self.with_earlier_accepts(list(runs))
        if failed := self._holding(results):
            raise Refused(
                f"Nothing was changed, since {self.spec.name} would then fail {self._listed(failed)}\n"
                "Mend the data, the mapping or the check, or set the check's severity to warn."
            )
        return results

    def with_earlier_accepts(self, results: list[CheckResult]) -> list[CheckResult]:
        """Marks as accepted the failures that were accepted when their checks last ran."""
        before = last_results(self.context.ledger, self.spec.name, self._checks, held=False)
        return _with_accepted(results, {result.check for result in before if result.outcome == "accepted"})

    @property
    def _checks(self) -> tuple[CheckSpec, ...]:
        return self.context.catalog.checks(self.spec.name)

    def _more_is_coming(self) -> bool:
        """Whether a table upstream has a delivery pending. A database that could be read again does not count."""
        catalog = self.context.catalog
        upstream = map(catalog.table, reach([self.spec.name], catalog.sources)[1:])
        pending = (delivery for table in upstream if table.active for delivery in self.context.pending(table))
        return any(delivery.files or delivery.upstream for delivery in pending)

    def _is_unread(self, check: CheckSpec) -> bool:
        """Whether the check asks one of the table's other sources, a database that this run does not read."""
        own = [dataset.connection for dataset in self.context.catalog.table(self.spec.name).datasets]
        return check.asks_a_database and self.context.read_databases_after is None and check.connection in own

    def _holding(self, results: Sequence[CheckResult]) -> list[CheckResult]:
        """Picks the failures that stop a load. A source that cannot be asked fails the table, which is tried again."""
        failed = [result for result in results if not result.ok]
        if unanswered := [result for result in failed if result.outcome == "unanswered"]:
            raise Unavailable(f"{self.spec.name} cannot be loaded without {self._listed(unanswered)}")
        return failed

    def _listed(self, results: Sequence[CheckResult]) -> str:
        places = {check.name: check.place for check in self._checks}
        texts = [
            "\n  ".join([f"the check '{each.check}' ({places[each.check]}): {each.summary}", *each.examples])
            for each in results
        ]
        return "\nand ".join(texts)

    def _run(self, check: CheckSpec) -> CheckResult:
        warehouse = self.context.ledger.warehouse
        if absent := next((name for name in (check.table, *check.reads) if warehouse.describe(name) is None), None):
            return _result(check, "not run", f"{absent} has not been loaded yet.")
        if check.connection and not check.connection.active:
            return _result(check, "not run", f"the connection '{check.connection.name}' is not active.")
        return self._reconcile(check) if check.equals else self._look_for_rows(check)

    def _look_for_rows(self, check: CheckSpec) -> CheckResult:
        """Runs a check without `equals`, which fails if its query returns any row."""
        first, count = self._on_warehouse(check, check.sql)
        if not count:
            return _result(check, "passed")
        names = first.columns[:_SHOWN_COLUMNS]
        texts = [_texts(first.to_series(at), self._is_sensitive(check.sql, name)) for at, name in enumerate(names)]
        rows = (zip(names, row, strict=True) for row in zip(*texts, strict=True))
        examples = [", ".join(f"{name}={text}" for name, text in row) for row in rows]
        return _result(check, "failed", f"it returns {count:,} row{'s' * (count > 1)}.", examples)

    def _reconcile(self, check: CheckSpec) -> CheckResult:
        """Runs a check with `equals`, which fails if its two queries give different values."""
        assert check.equals and check.connection
        ours = _one_value(check, "sql", *self._on_warehouse(check, check.sql))
        if not check.asks_a_database:
            theirs = _one_value(check, "equals", *self._on_warehouse(check, check.equals))
        else:
            try:
                theirs = _one_value(check, "equals", *self._on_source(check))
            except _Broken:
                raise
            except MetaflowError as error:
                return _result(check, "unanswered", f"{check.connection.name} gave no answer.", [str(error)])
            theirs = self._in_utc(theirs, check)
        if _agree(ours, theirs, check.tolerance):
            return _result(check, "passed")
        masked = self._is_sensitive(check.sql, ours.name) or (
            not check.asks_a_database and self._is_sensitive(check.equals, theirs.name)
        )
        values = f"`sql` gives {_texts(ours, masked)[0]}, and `equals` gives {_texts(theirs, masked)[0]}"
        by = "" if masked or (gap := _gap(ours, theirs)) is None else f" by {gap.normalize():f}"
        allowed = f", and the tolerance is {check.tolerance}" if check.tolerance and by else ""
        return _result(check, "failed", f"it differs from {check.connection.name}{by}{allowed}.", [values])

    def _in_utc(self, value: pl.Series, check: CheckSpec) -> pl.Series:
        """Reads a timestamp from the table's own source as a load does, in the dataset's `timezone`."""
        datasets = self.context.catalog.table(self.spec.name).datasets
        zone = next((dataset.timezone for dataset in datasets if dataset.connection == check.connection), None)
        if zone is None or value.dtype != pl.Datetime:
            return value
        converted = convert(value, Conversion(TIMESTAMP, timezone=zone))
        return converted.values if converted.failures is None else value

    def _on_warehouse(self, check: CheckSpec, sql: str) -> tuple[pl.DataFrame, int]:
        with self._explained(check, sql):
            return _first_rows(run_seed_query(self.context.ledger.warehouse, self.context.catalog.settings, sql))

    def _on_source(self, check: CheckSpec) -> tuple[pl.DataFrame, int]:
        assert check.connection
        query = DatasetSpec(check.name, "`equals`", check.connection, check.equals)
        with (
            masked_if_it_fails(self.spec.name, self.context),
            self.context.connections.databases.read(query, self.spec.parameters) as reading,
        ):
            return _first_rows(chunk.drop(RECORD) for chunk in reading.chunks())

    @contextmanager
    def _explained(self, check: CheckSpec, sql: str) -> Iterator[None]:
        """Turns the failure of a check's query into `_Broken`.

        If the query may read a sensitive column, all of the engine's message about a bad value is masked: it words the
        value in too many ways to be cut out.
        """
        try:
            yield
        except FailedOnValue as error:
            dialect, schema = warehouse_dialect(self.context.catalog.settings)
            read = (Origin(f"{s or schema}.{name}".casefold(), ANY) for s, name in tables_read(sql, dialect))
            fault = MASK if any(map(self._may_be_sensitive, read)) else error.fault.rstrip(".")
            raise _Broken(check, f"fails on a value: {fault}. Mend the data or the query.") from None
        except UsageError as error:
            raise _Broken(check, f"is at fault. {error}") from None

    def _is_sensitive(self, sql: str, column: str) -> bool:
        """Whether a column of a query's result is made from a sensitive one."""
        from metaflow_dagster.metadata.query_lineage import query_origins  # sqlglot is slow to import

        result = query_origins(sql, *warehouse_dialect(self.context.catalog.settings))
        return any(map(self._may_be_sensitive, result.origins(column)))

    def _may_be_sensitive(self, origin: Origin) -> bool:
        """Whether a column that a query reads may hold sensitive values.

        A table or a view that is not in the seeds may be made from any that is.
        """
        catalog = self.context.catalog
        if not (table := table_of(catalog, origin)):
            return any(self._sensitivity.of_origin(Origin(name.casefold(), ANY)) for name in catalog.tables)
        stored = {column.name.casefold() for column in self.context.ledger.warehouse.describe(table) or ()}
        return origin.unless not in stored and self._sensitivity.of_origin(origin)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        reading = {} if self.source_columns is None else {self.spec.source_label: self.source_columns}
        return sensitivity(self.context.catalog, self.context.ledger, reading)


def _result(check: CheckSpec, outcome: CheckOutcome, summary: str = "", examples: Sequence[str] = ()) -> CheckResult:
    return CheckResult(check.table, check.name, check.severity, outcome, summary, tuple(examples))


def _with_accepted(results: list[CheckResult], names: Collection[str]) -> list[CheckResult]:
    return [replace(r, outcome="accepted") if r.outcome == "failed" and r.check in names else r for r in results]


def _first_rows(chunks: Iterator[pl.DataFrame]) -> tuple[pl.DataFrame, int]:
    """Gives the first few rows of a result, and how many it has."""
    first = next(chunks)
    return first.head(_SHOWN_ROWS), first.height + sum(chunk.height for chunk in chunks)


def _texts(values: pl.Series, masked: bool) -> list[str]:
    value = pl.col("value")
    text = pl.when(value.is_null()).then(pl.lit("NULL")).otherwise(shown_value(as_text(value, values.dtype), masked))
    return values.to_frame("value").select(text).to_series().to_list()


def _one_value(check: CheckSpec, cell: str, first: pl.DataFrame, count: int) -> pl.Series:
    """Gives a query's single value, or raises `_Broken` if the result is not one row of one column."""
    if (count, first.width) != (1, 1):
        shape = f"{count:,} row{'s' * (count != 1)} of {first.width} column{'s' * (first.width != 1)}"
        raise _Broken(check, f"compares two values, and `{cell}` gives {shape}. Select one, such as count(*).")
    return first.to_series()


def _agree(ours: pl.Series, theirs: pl.Series, tolerance: Limit | None) -> bool:
    """Compares two values that may come from engines with different types. NULL equals only NULL."""
    if ours.has_nulls() or theirs.has_nulls():
        return ours.has_nulls() and theirs.has_nulls()
    if (gap := _gap(ours, theirs)) is not None:
        size = abs(Decimal(str(theirs.item())))
        allowed = 0 if tolerance is None else tolerance.amount * size / 100 if tolerance.percent else tolerance.amount
        inexact = ours.dtype.is_float() or theirs.dtype.is_float()
        return gap <= allowed + (size * Decimal(_FLOAT_NOISE) if inexact else 0)
    common = Conversion(type_of(theirs.dtype if ours.dtype in (pl.String, pl.Date) else ours.dtype))
    one, other = convert(ours, common), convert(theirs, common)
    return one.failures is None and other.failures is None and one.values.equals(other.values)


def _gap(ours: pl.Series, theirs: pl.Series) -> Decimal | None:
    """Gives how far apart two numbers are, of which one may have come as text. None if they are not numbers."""
    if ours.dtype.is_numeric() or theirs.dtype.is_numeric():
        with suppress(InvalidOperation):
            gap = abs(Decimal(str(ours.item())) - Decimal(str(theirs.item())))
            return gap if gap.is_finite() else None
    return None


def as_recorded(results: Sequence[CheckResult]) -> Texts:
    """Gives what the ledger keeps of the results. It leaves out the examples, which may have to be erased one day."""
    return [[result.check, result.severity, result.outcome, result.summary] for result in results]


def last_results(ledger: Ledger, table: str, checks: Sequence[CheckSpec], held: bool = True) -> list[CheckResult]:
    """Gives each check's result when it last ran in a load of the table, or in its `held` delivery."""
    hold = ledger.hold(table) if held else None
    loads = (load.checks for load in reversed(ledger.history(table).records) if load.outcome != "undone")
    wanted, found = [check.name for check in checks], dict[str, CheckResult]()
    for recorded in chain([hold.checks] if hold else [], loads):
        if len(found) == len(wanted):
            break
        for name, severity, outcome, summary in recorded:
            if name in wanted and outcome != "not run":
                found.setdefault(name, CheckResult(table, name, severity, outcome, summary))  # type: ignore[arg-type]
    return [found[name] for name in wanted if name in found]
