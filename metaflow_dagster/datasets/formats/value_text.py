"""Writes typed values as text or JSON that reads back to the same values."""

import json
from collections.abc import Callable, Sequence

import polars as pl


def as_file_text(values: pl.Series) -> pl.Series:
    """Writes values as a file has them: numbers with a point, times in ISO 8601, and bytes as `0x` and hex digits."""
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


def as_json(values: pl.Series) -> pl.Series:
    """Writes each value as compact JSON. NULL stays NULL. JSON has no NaN or infinity, so those become strings."""
    if values.dtype == pl.Boolean or values.dtype.is_numeric():
        text = values.cast(pl.String)
        return text.zip_with(values.is_finite(), '"' + text + '"') if values.dtype.is_float() else text
    if isinstance(values.dtype, pl.Struct):
        text = _json_structs(values)
    elif isinstance(values.dtype, pl.Map):
        text = _json_maps(values)
    elif values.dtype.is_nested():
        text = _json_lists(values.arr.to_list() if values.dtype == pl.Array else values)
    else:
        wrapped = as_file_text(values).to_frame("v").to_struct().struct.json_encode()
        text = wrapped.str.strip_prefix('{"v":').str.strip_suffix("}")
    return pl.select(pl.when(values.is_not_null()).then(text)).to_series()


def json_objects(names: Sequence[str], columns: Sequence[pl.Series]) -> pl.Series:
    """Writes one JSON object for each row."""
    frame = pl.DataFrame({str(place): as_json(values).fill_null("null") for place, values in enumerate(columns)})
    pieces = []
    for place, name in enumerate(names):
        pieces += [pl.lit(("," if place else "{") + json.dumps(name, ensure_ascii=False) + ":"), pl.col(str(place))]
    return frame.select(pl.concat_str(*pieces, pl.lit("}"))).to_series()


def _json_structs(values: pl.Series) -> pl.Series:
    fields = values.struct.unnest()
    return json_objects(fields.columns, fields.get_columns())


def _json_lists(values: pl.Series) -> pl.Series:
    return "[" + _join_items(values, lambda items: as_json(items).fill_null("null")) + "]"


def _json_maps(values: pl.Series) -> pl.Series:
    def members(entries: pl.Series) -> pl.Series:
        keys, items = entries.struct.unnest()
        names = as_json(keys) if keys.dtype.is_nested() else as_file_text(keys)
        return as_json(names) + ":" + as_json(items).fill_null("null")

    return "{" + _join_items(values.map.entries(), members) + "}"


def _join_items(values: pl.Series, spell: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Writes the items of each list with `spell`, and joins them with commas."""
    lengths = values.list.len().fill_null(0).cast(pl.Int64)
    items = spell(values.filter(lengths > 0).explode())
    owners = pl.int_range(len(values), eager=True).repeat_by(lengths).filter(lengths > 0).explode()
    joined = pl.DataFrame({"owner": owners, "item": items}).group_by("owner").agg(pl.col("item").str.join(","))
    rows = pl.int_range(len(values), eager=True).to_frame("owner")
    return rows.join(joined, on="owner", how="left", maintain_order="left")["item"].fill_null("")
