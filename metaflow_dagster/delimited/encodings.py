"""Which encoding a file's bytes are in."""

from metaflow_dagster.errors import Held

_REMEDY = "Save the file as UTF-8, or set encoding in datasets.csv."


def encoding_of(data: bytes, place: str) -> str:
    """The codec of bytes that end at the end of a character: UTF-8, UTF-16 with a BOM, or Windows-1252."""
    from charset_normalizer import from_bytes

    best = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100).best()
    if best is None:
        raise Held(f"{place}: the text is not UTF-8, UTF-16 or Windows-1252. {_REMEDY}")
    return best.encoding


def decode(data: bytes, place: str) -> str:
    return data.decode("ascii" if data.isascii() else encoding_of(data, place)).removeprefix("\ufeff")
