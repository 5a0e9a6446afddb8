"""Lets the stages of a load work at once."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import polars as pl

T = TypeVar("T")

_SMALL_BYTES = 2**20


def ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, each made in another thread while the one before it is used, so making one must not touch the
    warehouse. An input that starts small gets no thread."""
    item = next(items, None)
    if item is not None and _is_small(item):
        yield item
        yield from items
        return
    with ThreadPoolExecutor(1, "ahead") as pool:
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()


def _is_small(item: object) -> bool:
    if isinstance(item, tuple):
        return _is_small(item[0])
    if isinstance(item, pl.DataFrame):
        return item.estimated_size() < _SMALL_BYTES
    return isinstance(item, bytes | memoryview) and len(item) < _SMALL_BYTES
