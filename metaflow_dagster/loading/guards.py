"""Holds deliveries that look damaged: a column gone blank, a snapshot cut short, a data row where the footer was."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from metaflow_dagster.conform.column_names import listed
from metaflow_dagster.datasets.files import FileReading
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.intake import Intake
from metaflow_dagster.loading.writer import Written
from metaflow_dagster.sources.base import OpenDelivery
from metaflow_dagster.tables.blanking import Blanking
from metaflow_dagster.tables.table import Table

BLANK_GUARD, CUT_GUARD, FOOTER_GUARD = "blank_column", "cut_file", "footer"
_USUAL_BLANKS, _USUAL_SHARE = 10, 0.9  # a column that goes blank for more than both is held


def emptied_columns(blanking: Blanking, table: Table, scope: Mapping[str, str] | None) -> dict[str, tuple[int, int]]:
    """Finds the fields that went blank for too many members, each with how many, and how many had a value."""
    many = {name: count for name, count in blanking.blanked.items() if count > _USUAL_BLANKS}
    had = {name: blanking.had_a_value(name, table, scope) for name in many}
    return {name: (count, had[name]) for name, count in many.items() if count > _USUAL_SHARE * had[name]}


@dataclass(frozen=True)
class DamageGuards:
    """The three guards for one delivery. How its files end goes into the load's record, for the next to go by.

    What `reload` or `rebuild` loads again has been let through once, and is not held.
    """

    opened: OpenDelivery
    reading: Reading  # as the source gave it
    intake: Intake

    def once_read(self) -> None:
        """Notes how the files end, and holds one whose footer is gone."""
        spec, record = self.intake.table.spec.for_source(self.opened.delivery.source), self.opened.record
        if not (self.opened.delivery.files and isinstance(self.reading, FileReading) and spec.dataset):
            record.cut_file = next(self._cut_in_staging(), None)
            return
        if spec.dataset.footer_count:  # the reader has compared it with the rows
            return
        endings = self.reading.endings()
        if ends := [ending.has_line_end for ending in endings if ending.has_line_end is not None]:
            record.line_end = all(ends)
            if not record.line_end and self._previous("line_end"):
                record.cut_file = next(ending.place for ending in endings if ending.has_line_end is False)
        footers = [(self.intake.mapping.conform(e.footer).rows.height, e.place) for e in endings if e.footer.height]
        if footers:
            record.rows_in_footer, place = max(footers)
            before = self._previous("rows_in_footer")
            if before is not None and record.rows_in_footer > before:
                self._hold(
                    FOOTER_GUARD,
                    f"{place}: skip_footer would drop a record that reads as a good data row, although the previous "
                    "file's footer did not. The file may have been cut, or have no footer. Get it again, or change "
                    "skip_footer in datasets.csv; if that record is a footer",
                )

    def once_written(self, written: Written) -> None:
        """Holds a merge that deletes members for a file that was cut, or that empties a column."""
        table, tally, cut = self.intake.table, written.tally, self.opened.record.cut_file
        if cut and written.scope is not None and tally.deleted:
            self._hold(
                CUT_GUARD,
                f"{cut} ends without a line end, although the previous file had one, and would delete "
                f"{tally.deleted:,} of the members of {table.name}. It was probably cut. Get it again; if it is whole",
            )
        if emptied := emptied_columns(tally.blanking, table, written.scope):
            blanked, had = next(iter(emptied.values()))
            first, *others = (table.columns[name].name for name in emptied)
            self._hold(
                BLANK_GUARD,
                f"{self.reading.place} would set '{first}' to NULL for {blanked:,} of the {had:,} "
                f"members of {table.name} that have a value in it{f', and likewise {listed(others)}' * bool(others)}. "
                "Check the source and the mapping; if that is right",
            )

    @property
    def _history(self) -> History:
        return self.intake.table.history.of_source(self.opened.delivery.source)

    def _hold(self, guard: str, message: str) -> None:
        """Raises `Held`, unless the guard was accepted or the delivery is being loaded again."""
        opened, name = self.opened, self.intake.table.name
        again = name in opened.txn.reloading or opened.delivery.rebuilds
        if guard not in opened.accepted and not again:
            raise Held(f"{message}, run `{command('accept', name)}`.", guard)

    def _previous(self, fact: str) -> int | None:
        """Gives what the last load that could tell has recorded. One with the same path parameters comes first."""
        parameters, fallback = self.opened.record.parameters, None
        for load in reversed(self._history.standing):
            value: int | None = getattr(load, fact)
            if value is not None and load.parameters == parameters:
                return value
            fallback = value if fallback is None else fallback
        return fallback

    def _cut_in_staging(self) -> Iterator[str]:
        """Finds the files that looked cut when a staging table loaded this delivery's rows.

        Staging deletes no member, so it is not held for them. The tables that take its rows may be.
        """
        txn, last = self.opened.txn, self._history.last
        for name in txn.catalog.sources(self.intake.table.name):
            load_id = self.opened.delivery.upstream.get(name, 0)
            load: Load | None = txn.ledger.history(name).by_id.get(load_id)
            is_new = not last or last.upstream.get(name) != load_id
            if load and load.cut_file and is_new and txn.catalog.table(name).load != "merge":
                yield load.cut_file
