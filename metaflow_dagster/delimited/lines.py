"""Cuts a file's text into blocks of whole lines, and counts lines."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator

from metaflow_dagster.delimited.encodings import Undecodable
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, too_long_error
from metaflow_dagster.errors import Held

_LONE_RETURN = re.compile(rb"\r(?!\n)")
_END_OF_FILE = b"\x1a"  # which `copy` on Windows appends


TextSource = Callable[[], Iterable[bytes]]  # gives a file's text in UTF-8, from its start on each call


def text_blocks(text: TextSource, place: str) -> Iterator[bytes]:
    """Yields the text in blocks that may end anywhere. A fault in its encoding holds the file, and names the line."""
    try:
        yield from filter(None, text())
    except Undecodable as fault:
        raise Held(f"{place}:{_line_after(text())}: {fault}") from None


def line_blocks(text: TextSource, place: str, size: int = 1) -> Generator[bytes, None, bool | None]:
    """Yields the text in blocks that end with a line end. All but the last have at least `size` bytes.

    A missing last line end is added. The generator returns whether the file had it, or None if the file has no text.
    """
    pieces: list[bytes | memoryview] = []
    given = whole = rest = 0  # bytes: that were given, that wait in whole lines, and of the line after those
    for block in text_blocks(text, place):
        if cut := block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1:
            whole, rest = whole + rest + cut, 0
        rest += len(block) - cut
        if whole >= size:
            yield b"".join([*pieces, memoryview(block)[:cut]])
            pieces, block, given, whole = [], block[cut:], given + whole, 0
        pieces.append(block)
        if rest > MAX_RECORD_BYTES:
            raise too_long_error(f"{place}:{_line_after(text(), given + whole)}")
    if last := b"".join(pieces).removesuffix(_END_OF_FILE):
        yield last if last.endswith(b"\n") else last + b"\n"
        return last.endswith((b"\n", b"\r"))
    return True if given else None


def has_lone_return(data: bytes) -> bool:
    """Tells whether any line ends in a CR alone, which Polars does not take for a line end."""
    return b"\r" in data and _LONE_RETURN.search(data) is not None


def without_lone_returns(data: bytes) -> bytes:
    """Gives text whose line ends Polars can read: if any is a lone CR, they all become LF."""
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if has_lone_return(data) else data


def count_line_ends(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if has_lone_return(data) else 0)


def _line_after(blocks: Iterable[bytes], size: int | None = None) -> int:
    """Gives the number of the line that follows the first `size` bytes, or follows all that can be decoded."""
    line, last = 1, b""
    try:
        for block in filter(None, blocks):
            line += count_line_ends(block[:size]) - (last + block[:1] == b"\r\n")
            last, size = block[-1:], None if size is None else size - len(block)
            if size is not None and size <= 0:
                break
    except Undecodable:
        pass
    return line
