"""A change feed's `sequence`, as text that sorts in the order of the values."""

import polars as pl

from metaflow_dagster.frames.text import as_text

_DIGITS = r"^(?:0x|\\x)?0*([0-9a-f]{1,200})(?:\.0+)?$"


def sortable(values: pl.Series) -> pl.Series:
    """Gives NULL for a value that is neither a whole number from 0 up, in decimal or hexadecimal digits, nor a time.

    In either base the number with more digits is the greater, so each value starts with its length.
    """
    value = pl.col(values.name)
    text = value.dt.epoch("us").cast(pl.String) if values.dtype == pl.Datetime else as_text(value, values.dtype)
    digits = values.to_frame().select(text.str.strip_chars().str.to_lowercase().str.extract(_DIGITS)).to_series()
    return digits.str.len_bytes().cast(pl.String).str.zfill(3) + digits
