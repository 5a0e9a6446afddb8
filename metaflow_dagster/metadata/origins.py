"""Which columns of other tables a source's columns are made from. All names are in lower case."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

ANY = "*"  # in place of a column: any of the table's


@dataclass(frozen=True)
class Origin:
    """A table's column that goes into a column of the result."""

    table: str
    column: str
    mention: tuple[str, ...] = ()  # tells apart the places where the query reads this table, as in a self-join
    copied: bool = True  # False: the value is computed from it
    unless: str = ""  # it counts only if no table has this column: `p` in `select p from part p` is then the whole row


@dataclass(frozen=True)
class ColumnOrigins:
    """The columns of a query, a subquery or a table."""

    named: Mapping[str, frozenset[Origin]] = field(default_factory=dict)
    passed_on: frozenset[Origin] = frozenset()  # tables whose columns `*` passes on under their own names
    unnamed: frozenset[Origin] = frozenset()  # what goes into columns whose names only the engine knows
    equal: frozenset[tuple[Origin, Origin]] = frozenset()  # pairs of columns that its joins equate

    def origins(self, column: str) -> frozenset[Origin]:
        column = column.casefold()
        if column in self.named:
            return self.named[column]
        origins = self.unnamed | {replace(table, column=column) for table in self.passed_on}
        repeat = re.fullmatch(r"(.+)_\d+", column)  # a second `name` in the result is called `name_1`
        return origins | computed(self.origins(repeat[1])) if repeat and self._may_repeat_names else origins

    @property
    def _may_repeat_names(self) -> bool:
        return bool(self.named) or len(self.passed_on) > 1

    def equals(self, column: str) -> frozenset[Origin]:
        """The tables' columns whose value this column has: those that it copies, and those joined to them."""
        copies = frozenset(origin for origin in self.origins(column) if origin.copied)
        return copies | {other for one, other in self.equal if one in copies}

    def resolved(self, is_column: Callable[[str], bool]) -> "ColumnOrigins":
        """Drops the whole rows whose name turns out to be that of a column."""

        def kept(origins: frozenset[Origin]) -> frozenset[Origin]:
            return frozenset(origin for origin in origins if not (origin.unless and is_column(origin.unless)))

        return replace(self, named={name: kept(each) for name, each in self.named.items()}, unnamed=kept(self.unnamed))

    def everything(self) -> frozenset[Origin]:
        return computed(self.unnamed.union(self.passed_on, *self.named.values()))


def whole_table(table: str) -> ColumnOrigins:
    return ColumnOrigins(passed_on=frozenset([Origin(table.casefold(), ANY)]))


def computed(origins: Iterable[Origin]) -> frozenset[Origin]:
    return frozenset(replace(origin, copied=False) for origin in origins)
