"""The limits on a file's columns and on the size of one record. Both are far above real use."""

from metaflow_dagster.errors import Held

MAX_COLUMNS = 4096
MAX_RECORD_BYTES = 16 * 2**20


def check_columns(count: int, place: str) -> None:
    if count > MAX_COLUMNS:
        raise Held(f"{place}: there are at least {count:,} columns, and the limit is {MAX_COLUMNS:,}. Split the file.")


def too_long_error(place: str) -> Held:
    return Held(
        f"{place}: the record is longer than the limit of {MAX_RECORD_BYTES // 2**20} MiB. "
        "Look for a quote or a bracket that is never closed, and check format and quote in datasets.csv."
    )
