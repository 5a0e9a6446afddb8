"""The columns that a delivery gets from its files' paths.

They follow the data's own and replace none: a parameter named like a data column is spelt like it too, so that
mapping finds two and does not choose.
"""

import re
from collections.abc import Sequence

import polars as pl

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import DATE, TIMESTAMP
from metaflow_dagster.metadata.specs import DatasetSpec

_TIME_IN_LAYOUT = re.compile(r"\{date:[^}]*%[HIMSfTRXczs]")


def path_columns(
    files: Sequence[SourceFile], dataset: DatasetSpec, data: Sequence[SourceColumn]
) -> list[tuple[SourceColumn, pl.Series]]:
    """Each column, with its value for each file."""
    spelt = {column.name.casefold(): column.name for column in data}
    columns = [
        (
            SourceColumn(spelt.get(name.casefold(), name), origin="parameter"),
            pl.Series([file.parameters.get(name, "").strip() or None for file in files], dtype=pl.String),
        )
        for name in dict.fromkeys(name for file in files for name in file.parameters)
    ]
    if any(file.date for file in files):
        dates = pl.Series([file.date for file in files], dtype=pl.Datetime("us"))
        timed = _TIME_IN_LAYOUT.search(dataset.path)
        columns.append(
            (SourceColumn("date", TIMESTAMP if timed else DATE, "date"), dates if timed else dates.dt.date())
        )
    return columns
