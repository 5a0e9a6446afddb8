"""Turns the entries that a store found into a dataset's files, in the order that they load."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cache
from typing import NamedTuple

from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.path_patterns import PathMatcher
from metaflow_dagster.metadata.specs import DatasetSpec

_NUMBER = re.compile(r"(\d+)")


class Entry(NamedTuple):
    match: re.Match[str]  # of the whole path
    size: int
    modified: float
    signature: str


def source_files(
    store: Store, dataset: DatasetSpec, matcher: PathMatcher, entries: Iterable[Entry], exists: Callable[[str], bool]
) -> list[SourceFile]:
    if dataset.ready:
        entries = _ready(entries, dataset.ready, cache(exists))
    files = [
        SourceFile(
            match.string, matcher.values(match), _date(store, dataset, matcher, match), size, modified, signature
        )
        for match, size, modified, signature in entries
    ]
    return sorted(files, key=_order) if len(files) > 1 else files


def _ready(entries: Iterable[Entry], marker: str, exists: Callable[[str], bool]) -> Iterable[Entry]:
    for entry in entries:
        folder, slash, name = entry.match.string.rpartition("/")
        if name != marker and exists(folder + slash + marker):
            yield entry


def _date(store: Store, dataset: DatasetSpec, matcher: PathMatcher, match: re.Match[str]) -> datetime | None:
    try:
        return matcher.date(match, dataset.timezone)
    except (ValueError, OverflowError) as error:
        raise Held(
            f"{store.place(match.string)}: its path fits '{dataset.path}', but the date in it cannot be used: {error}. "
            "Rename the file, or move it away."
        ) from None


def _order(file: SourceFile) -> tuple[datetime, object, str]:
    return file.date or datetime.min, natural_key(file.path), file.path


def natural_key(name: str) -> tuple[str | int, ...]:
    """Puts part2 before part10, and an accented letter beside its plain one."""
    parts = _NUMBER.split(unicodedata.normalize("NFD", name))
    return tuple(int(part) if n % 2 else part for n, part in enumerate(parts))
