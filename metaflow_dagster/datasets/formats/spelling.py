"""Typed values as text that reads back to the same values."""

import polars as pl


def as_text(values: pl.Series) -> pl.Series:
    """Numbers have a point, times are ISO 8601, and bytes are hexadecimal."""
    dtype = values.dtype
    if isinstance(dtype, pl.Datetime):
        return values.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + ("%:z" if dtype.time_zone else ""))
    if dtype == pl.Time:
        return values.dt.to_string("%H:%M:%S%.f")
    if dtype == pl.Duration:
        return values.dt.to_string("iso")
    if dtype == pl.Binary:
        return "0x" + values.bin.encode("hex")
    return values.cast(pl.String)
