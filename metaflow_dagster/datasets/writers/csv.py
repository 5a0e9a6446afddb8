"""Delimited text."""

import codecs
from collections.abc import Iterable, Iterator

import polars as pl

from metaflow_dagster.datasets.formats.csv.fast import joined
from metaflow_dagster.datasets.formats.names import extension
from metaflow_dagster.datasets.formats.spelling import as_text
from metaflow_dagster.datasets.writers.base import Target
from metaflow_dagster.datasets.writers.formulas import escaped
from metaflow_dagster.delimited.dialect import regex_literal
from metaflow_dagster.errors import Held

_DELIMITERS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}


def write_csv(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    encoding = codecs.lookup(target.dataset.encoding or "utf-8").name
    encoder = codecs.getincrementalencoder(encoding)()
    keeps_formulas = target.dataset.formulas == "keep"
    with target.open() as file:
        for texts in _texts(target, chunks):
            data = joined(_records(texts if keeps_formulas else _escaped(texts), target))
            try:
                file.write(data if encoding == "utf-8" else encoder.encode(data.decode()))
            except UnicodeEncodeError as fault:
                raise Held(
                    f"{target.name}: {encoding} has no character U+{ord(fault.object[fault.start]):04X}. "
                    "Set encoding to utf-8 in datasets.csv."
                ) from None


def _texts(target: Target, chunks: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    if target.dataset.header:
        yield pl.DataFrame({str(place): [name] for place, name in enumerate(target.columns)})
    for chunk in chunks:
        yield pl.DataFrame([_text(values, target) for values in target.zoned(chunk)])


def _escaped(texts: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([escaped(column) for column in texts])


def _text(values: pl.Series, target: Target) -> pl.Series:
    if target.dataset.decimal == "," and values.dtype.is_numeric():
        return as_text(values).str.replace(".", ",", literal=True)
    return as_text(values).alias(values.name)


def _records(texts: pl.DataFrame, target: Target) -> pl.Series:
    dataset = target.dataset
    delimiter = _DELIMITERS.get(extension(target.name), ",") if dataset.delimiter is None else dataset.delimiter
    if not delimiter and texts.width > 1:
        raise Held(f"{target.name}: {texts.width} columns need a separator. Set delimiter in datasets.csv.")
    # With no delimiter declared every likely one is quoted, so that a reader cannot take another.
    others = ",;|\t" if dataset.quote and dataset.delimiter is None else ""
    special = rf"[{regex_literal(delimiter + dataset.quote + others)}\r\n]"
    needy = texts.select(pl.all().str.contains(special).any()).row(0)
    fields = [
        _quoted(field, name, special, target) if needs else pl.col(field)
        for field, name, needs in zip(texts.columns, target.columns, needy, strict=True)
    ]
    return texts.select(pl.concat_str([field.fill_null("") for field in fields], separator=delimiter)).to_series()


def _quoted(field: str, name: str, special: str, target: Target) -> pl.Expr:
    quote, text = target.dataset.quote, pl.col(field)
    if not quote:
        raise Held(f"{target.name}: a value of '{name}' holds the separator or a line end. Set quote in datasets.csv.")
    quoted = pl.lit(quote) + text.str.replace_many([quote], [quote * 2]) + pl.lit(quote)
    return pl.when(text.str.contains(special)).then(quoted).otherwise(text)
