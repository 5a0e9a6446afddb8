"""Finds a reading's columns by name, position and pattern."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from metaflow_dagster.conform.likeness import bare, likeliest
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.metadata.specs import Alternatives, Selector


class Sources:
    """`spoken_for` are names that the seeds use: a column spelt exactly so is no look-alike for another of them."""

    def __init__(self, reading: Reading, spoken_for: Collection[str] = ()) -> None:
        self.place, self.columns = reading.place, reading.columns
        self.data = [at for at, column in enumerate(self.columns) if column.origin == "data"]
        self._spoken_for = spoken_for
        self._by_bare_name: dict[str, list[int]] = defaultdict(list)
        for at, column in enumerate(self.columns):
            self._by_bare_name[bare(column.name) or column.name].append(at)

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
        alternatives = (Selector("name", name),)
        found = self.find(alternatives, wanted_by)
        if found is None:
            raise Held(self.missing(alternatives, wanted_by, "Correct the source or tables.csv."))
        return found

    def matches(self, selector: Selector) -> list[int]:
        if selector.kind == "position":
            return self.data[int(selector.value) - 1 : int(selector.value)]
        if selector.kind == "name":
            return self._called(selector.value)
        named = ((at, column.name) for at, column in enumerate(self.columns) if column.origin != "date")
        return [at for at, name in named if re.search(selector.value, name)]

    def describe(self, positions: Iterable[int]) -> str:
        return " and ".join(
            f"'{self.columns[at].name}' (#{at + 1})" if at in self.data else f"the path's {{{self.columns[at].name}}}"
            for at in positions
        )

    def missing(self, alternatives: Alternatives, wanted_by: str, remedy: str, used: Collection[int] = ()) -> str:
        """The message for a column that is not there, with the likeliest new name among those not `used`."""
        spare = [self.columns[at].name for at in self.data if at not in used and self.columns[at].name]
        guesses = (likeliest(selector.value, spare) for selector in alternatives if selector.kind != "position")
        guess = next(filter(None, guesses), spare[0] if len(spare) == 1 else None)
        hint = f" Is it now '{guess}'?" if guess else f" Not mapped: {listed(spare)}." if spare else ""
        wanted = "|".join(map(str, alternatives))
        return f"{self.place}: there is no column '{wanted}', which {wanted_by} needs.{hint} {remedy}"

    def partly_missing(self, position: int, wanted_by: str) -> Held:
        column = self.columns[position]
        return Held(
            f"{column.missing_in}: there is no column '{column.name}', which {wanted_by} takes from the other files "
            "of this delivery. Give all the files the same columns."
        )

    def _called(self, name: str) -> list[int]:
        """The path's {date} counts only where the data has no such column."""
        alike = self._by_bare_name.get(bare(name) or name, [])
        alike = [at for at in alike if self.columns[at].origin != "date"] or alike
        exact = [at for at in alike if self.columns[at].name == name]
        return exact or [at for at in alike if not self._is_another(self.columns[at].name, name)]

    def _is_another(self, found: str, wanted: str) -> bool:
        return found in self._spoken_for and without_separators(found) != without_separators(wanted)


def without_separators(name: str) -> str:
    """Stricter than `bare`: `Unit Price` is `unit_price`, but `rate%` is not `rate#`."""
    return re.sub(r"(?<=[^\W_])[\s_.-]+(?=[^\W_])", "", name.casefold())


def listed(names: Collection[str], most: int = 12) -> str:
    shown = ", ".join(f"'{name}'" for name in list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
