"""Finds the files of a target that still hold a member's erased values."""

from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import PROBLEM, source_field, value_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.ledger.records import Erasure
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.type_names import parse_type
from metaflow_dagster.sources.targets import with_original_text
from metaflow_dagster.tables.erasures import is_member


def files_with_values(loader: Loader, spec: TableSpec, erasure: Erasure | None, erased_at: int) -> list[str]:
    """Lists the files from before the load `erased_at` that have the values, or in which that cannot be told.

    `erasure` is None for a table that lacks the member's key.
    """
    assert spec.target
    history, target = loader.ledger.history(spec.name), spec.target
    written = {load.output: load.id for load in history.records if load.output}
    store, files = loader.targets.find(spec, [path for path, load_id in written.items() if load_id < erased_at])
    if not erasure:
        return [store.place(file.path) for file in files]
    types = (history.layout or {})["types"]
    key = {field: Conversion(parse_type(types[field]), (), target.decimal, target.timezone) for field in erasure.key}
    found = []
    for file in (replace(file, parameters={}, date=None) for file in files):
        try:
            with read_files(store, [file], target) as reading:
                is_clean = _is_clean(with_original_text(reading, target, [file]), key, erasure)
        except Held:
            is_clean = False
        found += [] if is_clean else [store.place(file.path)]
    return found


def _is_clean(reading: Reading, key: dict[str, Conversion], erasure: Erasure) -> bool:
    """Whether the file surely has no row of the member."""
    fields = {value_field(column.name): source_field(at) for at, column in enumerate(reading.columns)}
    if not key.keys() <= fields.keys():
        return not reading.columns
    members = [[part and part.strip() for part in member] for member in erasure.members]  # as text files are read
    for chunk in reading.chunks():
        parts = {field: convert(chunk[fields[field]], conversion) for field, conversion in key.items()}
        if any(part.unfit is not None for part in parts.values()) or (PROBLEM in chunk and chunk[PROBLEM].count()):
            return False
        keys = pl.DataFrame({field: part.values for field, part in parts.items()})
        if is_member(keys, erasure.key, [*erasure.members, *members]).any():
            return False
    return True
