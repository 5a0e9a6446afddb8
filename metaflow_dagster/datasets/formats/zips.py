"""Reads the files in a zip as if they were files on disk."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import cast
from zipfile import BadZipFile, ZipFile, ZipInfo

from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.stores.listing import natural_key
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.file_formats import has_known_extension

MAX_FILES = 10_000
_NO_DATA = re.compile(r"/$|(^|/)(\.[^./]|~\$|__MACOSX/|_SUCCESS$|Thumbs\.db$|desktop\.ini$)")
_DOCUMENT = re.compile(r"(^|/)(readme|licen[cs]e)(\.txt)?$|\.(pdf|md|html?|docx?|rtf)$", re.IGNORECASE)


class Archives:
    """Opens the zips of one delivery. The last one used stays open, since it may have many files."""

    def __init__(self) -> None:
        self._open: tuple[Path, ZipFile] | None = None

    def members(self, packed: FileContent, name: str) -> list[tuple[FileContent, str]]:
        """Lists the data files in the zip called `name`, in order, each with the name that tells its format."""
        with _holding_if_damaged(packed.place):
            entries = [each for each in self.get(packed.path).infolist() if not _NO_DATA.search(each.filename)]
        entries = [each for each in entries if not _DOCUMENT.search(each.filename)]
        if not entries:
            raise Held(f"{packed.place}: the zip has no data file in it. Deliver it again, remove it, or skip it.")
        if len(entries) > MAX_FILES:
            raise Held(f"{packed.place}: the zip has {len(entries):,} files, and the limit is {MAX_FILES:,}. Split it.")
        packed.check_expansion(sum(each.file_size for each in entries))
        members: list[tuple[FileContent, str]] = []
        alone = len(entries) == 1
        for index, entry in enumerate(sorted(entries, key=lambda each: natural_key(each.filename)), packed.index):
            place = packed.place if alone else f"{packed.place}/{entry.filename}"
            common = (packed.path, place, entry.file_size, index, packed.encoding, packed.sensitive)
            member = _Member(*common, archives=self, entry=entry, packed=packed)
            members.append((member, name if alone and not has_known_extension(entry.filename) else entry.filename))
        return members

    def get(self, path: Path) -> ZipFile:
        if self._open is None or self._open[0] != path:
            self.close()
            self._open = path, ZipFile(path)
        return self._open[1]

    def close(self) -> None:
        """Closes the open zip. A file in it that is being read stays readable."""
        if self._open:
            self._open[1].close()
            self._open = None


@dataclass(kw_only=True)
class _Member(FileContent):
    """One file in a zip."""

    archives: Archives
    entry: ZipInfo
    packed: FileContent

    def open(self) -> BufferedReader:
        return cast(BufferedReader, self.archives.get(self.path).open(self.entry))

    def blocks(self, size: int | None = None) -> Iterator[bytes]:
        with _holding_if_damaged(self.place):
            yield from super().blocks(size)

    def is_packed(self) -> bool:
        return True

    def check_expansion(self, unpacked: int) -> None:
        self.packed.check_expansion(unpacked)


@contextmanager
def _holding_if_damaged(place: str) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as fault:
        raise Held(f"{place}: the zip cannot be unpacked ({fault}). Deliver it unpacked, or as gzip.") from None
    except RuntimeError:
        raise Held(f"{place}: the zip is locked with a password. Deliver it without one.") from None
    except (BadZipFile, zlib.error, EOFError, OSError, UnicodeDecodeError) as fault:
        raise Held(f"{place}: the zip is damaged or cut short ({fault}). Deliver it again.") from None
