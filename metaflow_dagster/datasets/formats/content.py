"""Reads a local file's bytes or text. It hashes them on the way, and unpacks gzip."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import IO, Any, cast

from metaflow_dagster.delimited.encodings import as_utf8, confirm_windows_1252
from metaflow_dagster.delimited.lines import line_blocks, text_blocks
from metaflow_dagster.errors import Held, StillChanging, Unavailable

BLOCK_BYTES = 15 * 2**20  # larger buffers come fresh from the system each time, which is slower
_PIECE_BYTES = 2**19  # is hashed and decoded while it is in the processor's cache
MAX_EXPANSION = 200  # times the packed size ...
FREE_EXPANSION_BYTES = 256 * 2**20  # ... once this much is unpacked
_GZIP = b"\x1f\x8b"


@dataclass
class FileContent:
    """One file of a delivery, on local disk."""

    path: Path
    place: str
    size: int
    index: int  # among the files of its delivery
    encoding: str | None = None
    sensitive: bool = False  # messages must not show its text
    has_line_end: bool | None = None  # at its very end; known once its lines have been read
    _digest: str | None = None
    _is_1252: bool = False

    def digest(self) -> str:
        """Gives the SHA-256 of the bytes that were last read to their end, or else reads the file for it."""
        if self._digest is None:
            with self.open() as file:
                self._digest = hashlib.file_digest(file, "sha256").hexdigest()
        return self._digest

    def open(self) -> BufferedReader:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise StillChanging(f"{self.place} went away while it was read.") from None
        except OSError as fault:
            raise Unavailable(f"{self.place} cannot be opened: {fault.strerror}.") from None

    def lines(self, size: int | None = None) -> Iterator[bytes]:
        """Yields the text in UTF-8, in blocks of whole lines."""
        size = size or BLOCK_BYTES
        self.has_line_end = yield from line_blocks(lambda: self._as_utf8(min(size, _PIECE_BYTES)), self.place, size)

    def text(self) -> Iterator[bytes]:
        """Yields the text in UTF-8, in blocks that may end anywhere."""
        return text_blocks(self._as_utf8, self.place)

    def blocks(self, size: int | None = None) -> Iterator[bytes]:
        """Yields the bytes, unpacked. Raises StillChanging if they differ from those of an earlier pass."""
        size = size or BLOCK_BYTES
        with self.open() as file:
            packed, hashed = file.peek(2).startswith(_GZIP), _HashingReader(file)
            if packed:
                yield from self._unpack(hashed, size)
            else:
                yield from iter(lambda: hashed.read(min(size, self.size + 4)), b"")
            self._note_digest(hashed.sha256.hexdigest())

    def is_packed(self) -> bool:
        """Tells whether the bytes at `path` differ from those that `blocks` gives."""
        with self.open() as file:
            return file.peek(2).startswith(_GZIP)

    def check_expansion(self, unpacked: int) -> None:
        """Holds a file that unpacks to far more than its size, as a zip bomb does."""
        if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * self.size):
            raise Held(
                f"{self.place}: it unpacks to more than {FREE_EXPANSION_BYTES // 2**20} MiB and more than "
                f"{MAX_EXPANSION} times its size, which is the limit. If it is sound, deliver it unpacked."
            )

    def _as_utf8(self, size: int | None = None) -> Iterator[bytes]:
        return as_utf8(self.blocks(size), self.encoding, self._confirm_1252)

    def _confirm_1252(self) -> None:
        if not self._is_1252:
            confirm_windows_1252(self.blocks(_PIECE_BYTES), self.sensitive)
            self._is_1252 = True

    def _unpack(self, file: "_HashingReader", size: int) -> Iterator[bytes]:
        from isal import igzip, isal_zlib

        try:
            with igzip.IGzipFile(fileobj=cast(IO[bytes], file), mode="rb") as unpacked:  # type: ignore[no-untyped-call]
                total = 0
                while block := unpacked.read(size):
                    self.check_expansion(total := total + len(block))
                    yield block
        except (EOFError, OSError, isal_zlib.error) as fault:  # type: ignore[misc]
            raise Held(f"{self.place}: the gzip data is damaged or cut short ({fault}). Deliver it again.") from None

    def _note_digest(self, digest: str) -> None:
        if self._digest not in (None, digest):
            raise StillChanging(f"{self.place} changed while it was read.")
        self._digest = digest


class _HashingReader(RawIOBase):
    """Passes a file's bytes on, and hashes them."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self.sha256 = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.sha256.update(data)
        return data

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)
        self.sha256.update(memoryview(buffer)[:count])
        return count
