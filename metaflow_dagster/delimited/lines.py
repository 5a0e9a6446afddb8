"""A file's bytes as blocks of whole lines in UTF-8."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator

from metaflow_dagster.delimited.encodings import Undecodable
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, too_long
from metaflow_dagster.errors import Held

_LONE_RETURN = re.compile(rb"\r(?!\n)")
_END_OF_FILE = b"\x1a"  # which `copy` on Windows appends


Text = Callable[[], Iterable[bytes]]  # gives a file's text in UTF-8, from its start on each call


def text_blocks(text: Text, place: str) -> Iterator[bytes]:
    """The text, cut anywhere. A fault in its encoding holds the file, and names the line."""
    try:
        yield from filter(None, text())
    except Undecodable as fault:
        raise Held(f"{place}:{_line_after(text())}: {fault}") from None


def line_blocks(text: Text, place: str, size: int = 1) -> Generator[bytes, None, bool | None]:
    """Blocks that end with a line end, the last one too. All others have at least `size` bytes.

    Returns whether the file had that last line end itself; None if it has no text.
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
            raise too_long(f"{place}:{_line_after(text(), given + whole)}")
    if last := b"".join(pieces).removesuffix(_END_OF_FILE):
        yield last if last.endswith(b"\n") else last + b"\n"
        return last.endswith((b"\n", b"\r"))
    return True if given else None


def has_lone_return(data: bytes) -> bool:
    return b"\r" in data and _LONE_RETURN.search(data) is not None


def count_line_ends(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if has_lone_return(data) else 0)


def _line_after(blocks: Iterable[bytes], size: int | None = None) -> int:
    """The line that follows the first `size` bytes, or all that can be decoded."""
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
