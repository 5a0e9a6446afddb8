"""Describes a conversion: its target type, how the source writes values, and why a value may not convert."""

from dataclasses import dataclass

from metaflow_dagster.metadata.column_types import ColumnType

FIX_OR_RETYPE = "Correct the value, or change the column's type in columns.csv."
TRUE_WORDS = ("true", "t", "yes", "y", "on", "1", "1.0")
FALSE_WORDS = ("false", "f", "no", "n", "off", "0", "0.0")
FIX_OR_WIDEN = "Correct the value, or widen the column's type in columns.csv."
SET_FORMAT = "Set its format in columns.csv."


@dataclass(frozen=True)
class Conversion:
    """The type to convert to, and how the source writes its numbers and times.

    Its `repr` is part of the fingerprints' salt, so renaming it or an attribute makes stored fingerprints stop
    matching.
    """

    type: ColumnType
    formats: tuple[str, ...] = ()
    decimal: str | None = None
    timezone: str = "UTC"
    canonical: bool = False  # a decimal point and ISO 8601 come before `decimal` and `formats`
    keeps_digits: bool = False  # a time with digits past the microsecond does not fit; otherwise they are cut


class ConversionError(Exception):
    """A value does not convert exactly.

    `why` continues a message after the word "which". `discreet` takes its place for a sensitive value, and gives
    nothing of the value away.
    """

    def __init__(self, why: str, remedy: str = FIX_OR_RETYPE, discreet: str | None = None) -> None:
        self.why, self.remedy, self.discreet = why, remedy, discreet or why

    def sentence(self, masked: bool) -> str:
        """Gives the end of a message: the reason and the remedy."""
        return f"which {self.discreet if masked else self.why}. {self.remedy}"


def too_precise_error() -> ConversionError:
    """Gives the error for a time in a key that has more digits than a timestamp keeps."""
    remedy = "A key is never cut: make the column text, or cut the digits in an expression."
    return ConversionError("has digits past the microsecond", remedy)
