"""What a value is converted to, how its source writes it, and why it may not fit."""

from dataclasses import dataclass

from metaflow_dagster.metadata.column_types import ColumnType

FIX_OR_RETYPE = "Correct the value, or change the column's type in columns.csv."
TRUE = ("true", "t", "yes", "y", "on", "1", "1.0")
FALSE = ("false", "f", "no", "n", "off", "0", "0.0")
FIX_OR_WIDEN = "Correct the value, or widen the column's type in columns.csv."
SET_FORMAT = "Set its format in columns.csv."


@dataclass(frozen=True)
class Conversion:
    type: ColumnType
    formats: tuple[str, ...] = ()
    decimal: str | None = None
    timezone: str = "UTC"
    canonical: bool = False  # a decimal point and ISO 8601 come before `decimal` and `formats`
    keeps_digits: bool = False  # a time with digits past the microsecond does not fit; otherwise they are cut


class Unfit(Exception):
    """A value does not convert exactly. `why` follows the word "which"; `discreet` tells nothing of the value."""

    def __init__(self, why: str, remedy: str = FIX_OR_RETYPE, discreet: str | None = None) -> None:
        self.why, self.remedy, self.discreet = why, remedy, discreet or why

    def sentence(self, masked: bool) -> str:
        return f"which {self.discreet if masked else self.why}. {self.remedy}"
