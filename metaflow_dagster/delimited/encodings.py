"""Text in any supported encoding as UTF-8.

The standard codecs do the work, strictly. The detector is asked only about text that is not UTF-8, and never chooses
an encoding: it confirms Windows-1252, or the file is held.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

_BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_BYTE_ORDER_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"\x28\xb5\x2f\xfd")
_UTF8_LETTERS = re.compile(r"[\xa0-\xff\u2010-\u2122]|[^\x00-\x7f\ufffd]{2}")  # that Windows-1252 does not form
_SAMPLE_BYTES = 200_000
_SHOWN = 40  # characters on either side of a difference
_REMEDY = "Save the file as UTF-8, or set encoding in datasets.csv."


class Undecodable(Exception):
    """Some bytes are not in the encoding. It is raised after the text before them was yielded, to tell the line."""


def as_utf8(
    blocks: Iterable[bytes], declared: str | None = None, confirm_1252: Callable[[], None] = lambda: None
) -> Iterator[bytes]:
    """Converts blocks of bytes to UTF-8. A byte order mark outranks the `declared` encoding.

    With neither, the text is UTF-8 or else Windows-1252. `confirm_1252` may refuse the latter, by raising Undecodable.
    """
    blocks = filter(None, blocks)
    first = next(blocks, b"")
    if first.startswith(_NOT_TEXT):
        raise Undecodable("this is a workbook, an archive or Parquet, not text. Set format in datasets.csv.")
    known = next((name for mark, name in _BYTE_ORDER_MARKS.items() if first.startswith(mark)), declared)
    blocks = chain(filter(None, [first.removeprefix(codecs.BOM_UTF8)]), blocks, [b""])
    yield from _from_encoding(blocks, known) if known else _from_utf8_or_1252(blocks, confirm_1252)


def confirm_windows_1252(blocks: Iterable[bytes], sensitive: bool) -> None:
    """Raises Undecodable unless the detector reads the lines that are not ASCII as Windows-1252 does.

    The message shows a line both ways, or only one character if the file is `sensitive`.
    """
    import chardet

    sample = b""
    for block in blocks:
        sample += b"".join(line + b"\n" for line in block.splitlines() if not line.isascii())
        if len(sample) > _SAMPLE_BYTES:
            break
    web = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(sample, encoding_era=web, max_bytes=len(sample), compat_names=False, prefer_superset=True)
    likely = found["encoding"] or "cp1252"
    if likely.startswith(("utf-16", "utf-32")):
        raise Undecodable(f"this seems to be {likely[:6].upper()} with no BOM. {_REMEDY}")
    for line in sample.splitlines():
        western, other = (line.decode(encoding, "replace") for encoding in ("cp1252", likely))
        if western != other:
            at = next((at for at, pair in enumerate(zip(western, other, strict=False)) if pair[0] != pair[1]), 0)
            shown = slice(at, at + 1) if sensitive else slice(max(0, at - _SHOWN), at + _SHOWN)
            name = re.sub("^cp(?=125)", "windows-", likely)
            raise Undecodable(
                f"the text is not UTF-8. As windows-1252 it reads '{western[shown]}', and as {name}, which is only a "
                f"guess, '{other[shown]}'. Set encoding in datasets.csv to the one that is right."
            )


def _from_encoding(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Converts from a known encoding. An empty block marks the end of the text."""
    encoding = codecs.lookup(encoding).name
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for block in blocks:
            yield _convert_block(block, decoder, encoding)
    except UnicodeDecodeError as fault:
        yield fault.object[: fault.start].decode(encoding, "ignore").encode()
        raise Undecodable(f"the byte 0x{fault.object[fault.start]:02X} is not {encoding}. {_REMEDY}") from None
    except UnicodeError as fault:
        raise Undecodable(f"the text is not {encoding}: {fault}. Set encoding in datasets.csv.") from None


def _from_utf8_or_1252(blocks: Iterator[bytes], confirm_1252: Callable[[], None]) -> Iterator[bytes]:
    """Reads UTF-8, and changes to Windows-1252 if that fails in the first block that is not ASCII."""
    decoder, all_ascii = codecs.getincrementaldecoder("utf-8")(), True
    for block in blocks:
        if all_ascii and block.isascii() and not decoder.getstate()[0]:
            yield block
            continue
        try:
            text = _convert_block(block, decoder, "utf-8")
        except UnicodeDecodeError as fault:
            data = bytes(fault.object)
            line = max(data.rfind(end, 0, fault.start) for end in (b"\n", b"\r")) + 1
            if not all_ascii or _has_utf8(data[:line]):
                yield data[:line]
                found = f"the byte 0x{data[fault.start]:02X} is not utf-8, though the text before it is"
                raise Undecodable(f"{found}. {_REMEDY}") from None
            yield from _from_encoding([data[:line]], "cp1252")
            confirm_1252()
            yield from _from_encoding(map(_refuse_utf8, chain([data[line:]], blocks)), "cp1252")
            return
        all_ascii = all_ascii and text.isascii()
        yield text


def _convert_block(block: bytes, decoder: codecs.IncrementalDecoder, encoding: str) -> bytes:
    """Gives the block in UTF-8, without copying it if it is that already."""
    pending = decoder.getstate()[0]
    if not pending and encoding in ("utf-8", "cp1252") and block.isascii():
        return block
    text = decoder.decode(block, final=not block)
    return block if encoding == "utf-8" and not pending and not decoder.getstate()[0] else text.encode()


def _has_utf8(data: bytes) -> bool:
    """Tells whether the bytes have UTF-8 letters that are unlikely to be Windows-1252 text."""
    return not data.decode("utf-8", "ignore").isascii() and bool(_UTF8_LETTERS.search(data.decode("utf-8", "replace")))


def _refuse_utf8(block: bytes) -> bytes:
    if _has_utf8(block):
        raise Undecodable("from here on, UTF-8 is mixed with Windows-1252. Save the file in one encoding.")
    return block
