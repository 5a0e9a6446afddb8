"""Column lineage: which columns of which tables a query's columns come from. All names are in lower case."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

ANY = "*"  # in place of a column: any of the table's


@dataclass(frozen=True)
class Origin:
    """A table's column from which a result column is made."""

    table: str
    column: str
    alias_path: tuple[str, ...] = ()  # the aliases through which the query reads it, to tell a self-join's sides apart
    copied: bool = True  # False: the value is computed from it
    # In `select p from part p`, `p` is the whole row unless a table has a column `p`. This holds such a name.
    unless: str = ""


@dataclass(frozen=True)
class ColumnOrigins:
    """The origins of every column of a query, a subquery or a table."""

    named: Mapping[str, frozenset[Origin]] = field(default_factory=dict)
    star_tables: frozenset[Origin] = frozenset()  # tables whose columns a `*` selects under their own names
    unnamed: frozenset[Origin] = frozenset()  # the origins of columns that only the engine can name
    joined_columns: frozenset[tuple[Origin, Origin]] = frozenset()  # pairs of columns that its joins equate

    def origins(self, column: str) -> frozenset[Origin]:
        """Returns the tables' columns from which this result column may be made."""
        column = column.casefold()
        if column in self.named:
            return self.named[column]
        origins = self.unnamed | {replace(table, column=column) for table in self.star_tables}
        repeat = re.fullmatch(r"(.+)_\d+", column)  # a second `name` in the result is called `name_1`
        return origins | computed(self.origins(repeat[1])) if repeat and self._may_repeat_names else origins

    @property
    def _may_repeat_names(self) -> bool:
        return bool(self.named) or len(self.star_tables) > 1

    def equals(self, column: str) -> frozenset[Origin]:
        """Returns the tables' columns that have this column's value: those that it copies, and those joined to them."""
        copies = frozenset(origin for origin in self.origins(column) if origin.copied)
        return copies | {other for one, other in self.joined_columns if one in copies}

    def resolved(self, is_column: Callable[[str], bool]) -> "ColumnOrigins":
        """Drops each origin that took a name for a whole row, if `is_column` says that the name is a column."""

        def kept(origins: frozenset[Origin]) -> frozenset[Origin]:
            return frozenset(origin for origin in origins if not (origin.unless and is_column(origin.unless)))

        return replace(self, named={name: kept(each) for name, each in self.named.items()}, unnamed=kept(self.unnamed))

    def everything(self) -> frozenset[Origin]:
        """Returns the origins of all the columns together."""
        return computed(self.unnamed.union(self.star_tables, *self.named.values()))


def whole_table(table: str) -> ColumnOrigins:
    """Returns the origins of `select * from table`."""
    return ColumnOrigins(star_tables=frozenset([Origin(table.casefold(), ANY)]))


def computed(origins: Iterable[Origin]) -> frozenset[Origin]:
    """Marks origins as going into a computed value, and not a plain copy."""
    return frozenset(replace(origin, copied=False) for origin in origins)
