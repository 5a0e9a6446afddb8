"""Lets two stages of a load work at once."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made in another thread while the one before it is used. Making one must not touch the
    warehouse. The first two are made here, so that an input of one item costs no thread."""
    if (first := next(items, None)) is None:
        return
    second = next(items, None)
    yield first
    del first
    if second is None:
        return
    with ThreadPoolExecutor(1, "ahead") as pool:
        item: T | None = second
        del second
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()
