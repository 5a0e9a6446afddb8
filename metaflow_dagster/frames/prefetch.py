"""Reads ahead in a second thread, so that two stages of a load work at the same time."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import polars as pl

T = TypeVar("T")

_SMALL_BYTES = 2**20


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """Yields the same items, making the next one in another thread while the caller uses this one.

    Making an item must therefore not touch the warehouse. If the first item is small, no thread is started.
    """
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
