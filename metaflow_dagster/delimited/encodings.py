"""Text in any supported encoding as UTF-8.

The standard codecs do the work, strictly. A statistical detector is no use here: it takes some valid UTF-8 for
Windows-1252, which changes values in silence.
"""

import codecs
from collections.abc import Iterable, Iterator
from itertools import islice

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"\x28\xb5\x2f\xfd")
_ASCII = bytes(range(128))


class Undecodable(Exception):
    """Raised once the text before the fault has been given, so that the caller can tell its line."""


def as_utf8(blocks: Iterable[bytes], declared: str | None = None, together: int = 1) -> Iterator[bytes]:
    """A byte order mark outranks what is declared. With neither, the first block that is not ASCII decides.

    Little text can pass for UTF-8 by chance, so `together` blocks are judged as one.
    """
    transcoder, blocks = None, iter(blocks)
    for block in blocks:
        if transcoder is None:
            if block.startswith(_NOT_TEXT):
                raise Undecodable("this is a workbook, an archive or Parquet, not text. Set format in datasets.csv.")
            marked = next((name for mark, name in _MARKS.items() if block.startswith(mark)), None)
            transcoder, block = _Transcoder(marked or declared), block.removeprefix(codecs.BOM_UTF8)
        if transcoder.in_doubt and not block.isascii():
            block = b"".join([block, *islice(blocks, together - 1)])
        yield from transcoder.convert(block)
    if transcoder:
        yield from transcoder.convert(b"")


class _Transcoder:
    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding and codecs.lookup(encoding).name
        self._certain = encoding is not None
        self._decoder = codecs.getincrementaldecoder(encoding or "utf-8")()

    @property
    def in_doubt(self) -> bool:
        return not self._certain and self._encoding != "utf-8"

    def convert(self, block: bytes) -> Iterator[bytes]:
        """An empty block ends the text."""
        pending = self._decoder.getstate()[0]
        if not pending and block.isascii() and self._encoding in (None, "utf-8", "cp1252"):
            yield block
            return
        try:
            yield self._recode(pending, block)
        except UnicodeDecodeError as fault:
            if self._encoding is None and not _holds_utf8(pending + block):
                self._encoding, self._decoder = "cp1252", codecs.getincrementaldecoder("cp1252")()
                yield from self.convert(pending + block)
                return
            yield fault.object[: fault.start].decode(self._encoding or "utf-8", "ignore").encode()
            raise self._undecodable(fault.object[fault.start]) from None
        except UnicodeError as fault:
            raise Undecodable(f"the text is not {self._encoding}: {fault}. Set encoding in datasets.csv.") from None

    def _recode(self, pending: bytes, block: bytes) -> bytes:
        text = self._decoder.decode(block, final=not block)
        if self._encoding is None and not text.isascii():
            self._encoding = "utf-8"
        if self._encoding == "cp1252" and not self._certain and _holds_utf8(block):
            raise Undecodable("from here on, UTF-8 is mixed with Windows-1252. Save the file in one encoding.")
        unchanged = self._encoding == "utf-8" and not pending and not self._decoder.getstate()[0]
        return block if unchanged else text.encode()

    def _undecodable(self, byte: int) -> Undecodable:
        found = f"the byte 0x{byte:02X} is not {self._encoding or 'utf-8'}"
        if self._encoding != "cp1252" and not self._certain:
            found += ", though other text in the file is"
        return Undecodable(f"{found}. Save the file as UTF-8, or set encoding in datasets.csv.")


def _holds_utf8(data: bytes) -> bool:
    """Whether there is more valid UTF-8 than Windows-1252 forms by chance, as it does in a German closing quote."""
    valid = data.decode("utf-8", "ignore")
    if valid.isascii():
        return False
    letters = valid.encode().translate(None, _ASCII)
    if len(letters) > 2 * (len(data) - len(valid.encode())):
        return True
    return any(letter <= "\xff" or "\u2010" <= letter <= "\u2122" for letter in set(letters.decode()))
