"""Finds a delivery's source columns by name, position or pattern, and words the messages for those it cannot find."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from metaflow_dagster.conform.column_names import bare_name, listed, most_similar, without_separators
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.metadata.specs import Alternatives, Selector


class SourceColumns:
    """The columns of one reading, to be looked up by the selectors in the `source` of columns.csv.

    Names match without case, spaces and punctuation. `mapped_names` are the names that the seeds use: a column that is
    spelt exactly like one of them is not taken for another that differs by more than separators.
    """

    def __init__(self, reading: Reading, mapped_names: Collection[str] = ()) -> None:
        self.place, self.columns = reading.place, reading.columns
        self.data = [at for at, column in enumerate(self.columns) if column.origin == "data"]
        self._mapped_names = mapped_names
        self._by_bare_name: dict[str, list[int]] = defaultdict(list)
        for at, column in enumerate(self.columns):
            self._by_bare_name[bare_name(column.name) or column.name].append(at)

    @cached_property
    def labels(self) -> list[str]:
        """Each column's name, with its position where the name alone does not tell it apart."""
        counts = Counter(column.name for column in self.columns if column.origin != "date")
        return [
            column.name
            if column.name and counts[column.name] == (column.origin != "date")
            else f"{column.name} #{at + 1}".lstrip()
            for at, column in enumerate(self.columns)
        ]

    def find(self, alternatives: Alternatives, wanted_by: str) -> int | None:
        """Gives the position of the first alternative that the source has. Holds if that matches several columns."""
        for selector in alternatives:
            found = self.matches(selector)
            if len(found) > 1:
                raise Held(
                    f"{self.place}: '{selector}', for {wanted_by}, matches {self.describe(found)}. "
                    "Name one of them exactly or by its position, or rename one."
                )
            if found:
                return found[0]
        return None

    def named(self, name: str, wanted_by: str) -> int:
        """Gives the position of the column with this name. Holds if there is none."""
        alternatives = (Selector("name", name),)
        found = self.find(alternatives, wanted_by)
        if found is None:
            raise Held(self.missing_message(alternatives, wanted_by, "Correct the source or tables.csv."))
        return found

    def matches(self, selector: Selector) -> list[int]:
        """Gives the positions of all the columns that a selector matches."""
        if selector.kind == "position":
            return self.data[int(selector.value) - 1 : int(selector.value)]
        if selector.kind == "name":
            return self._by_name(selector.value)
        named = ((at, column.name) for at, column in enumerate(self.columns) if column.origin != "date")
        return [at for at, name in named if re.search(selector.value, name)]

    def describe(self, positions: Iterable[int]) -> str:
        """Names columns for a message."""
        return " and ".join(
            f"'{self.columns[at].name}' (#{at + 1})" if at in self.data else f"the path's {{{self.columns[at].name}}}"
            for at in positions
        )

    def missing_message(
        self, alternatives: Alternatives, wanted_by: str, remedy: str, used: Collection[int] = ()
    ) -> str:
        """Words the message for a missing column, with its likeliest new name among the columns not `used`."""
        spare = [self.columns[at].name for at in self.data if at not in used and self.columns[at].name]
        guesses = (most_similar(selector.value, spare) for selector in alternatives if selector.kind != "position")
        guess = next(filter(None, guesses), spare[0] if len(spare) == 1 else None)
        hint = f" Is it now '{guess}'?" if guess else f" Not mapped: {listed(spare)}." if spare else ""
        wanted = "|".join(map(str, alternatives))
        return f"{self.place}: there is no column '{wanted}', which {wanted_by} needs.{hint} {remedy}"

    def partly_missing_error(self, position: int, wanted_by: str) -> Held:
        """Gives the error for a column that only some files of the delivery have."""
        column = self.columns[position]
        return Held(
            f"{column.missing_in}: there is no column '{column.name}', which {wanted_by} takes from the other files "
            "of this delivery. Give all the files the same columns."
        )

    def _by_name(self, name: str) -> list[int]:
        """Finds the columns of this name, preferring the exact spelling.

        The path's {date} counts only if no other does.
        """
        alike = self._by_bare_name.get(bare_name(name) or name, [])
        alike = [at for at in alike if self.columns[at].origin != "date"] or alike
        exact = [at for at in alike if self.columns[at].name == name]
        return exact or [at for at in alike if not self._is_mapped_elsewhere(self.columns[at].name, name)]

    def _is_mapped_elsewhere(self, found: str, wanted: str) -> bool:
        return found in self._mapped_names and without_separators(found) != without_separators(wanted)
