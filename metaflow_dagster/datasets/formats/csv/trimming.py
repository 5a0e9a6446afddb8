"""Trims CSV values and makes empty ones NULL."""

from collections.abc import Iterator

import polars as pl

from metaflow_dagster.delimited.dialect import SPACES, Dialect, regex_literal

_SMALL_BYTES = 2**19
_PIECE_BYTES = 2**20
_WIDE_SPACES = [space for space in SPACES if not space.isascii()]


def trimmed(values: pl.Expr) -> pl.Expr:
    """Trims the values, and makes empty ones NULL."""
    values = values.str.strip_chars()
    return pl.when(values != "").then(values).name.keep()


def trim_where_needed(
    frame: pl.DataFrame, data: bytes, dialect: Dialect, quoted: bool, spanning: bool = False
) -> pl.DataFrame:
    """Trims only the columns that need it, since trimming all of them is slow.

    `data` is the text that the frame came from. Values hold line ends only if it is `spanning`.
    """
    spaces = [space for space in " \t\v\f" if space.encode() in data and (quoted or space != dialect.delimiter)]
    spaces += _wide_spaces(data)
    if not (spaces or quoted):
        return frame
    quicker = not spanning and (not quoted or len(data) < _SMALL_BYTES)
    if quicker and not _has_space_at_edge(data, spaces, dialect, quoted):
        return frame
    values = pl.all()
    needs = values == ""
    for space in [*spaces, *("\r\n" if spanning else "")]:
        needs |= values.str.starts_with(space) | values.str.ends_with(space)
    needy = [name for name, needed in frame.select(needs.any()).row(0, named=True).items() if needed]
    return frame.with_columns(trimmed(pl.col(needy))) if needy else frame


def _wide_spaces(data: bytes) -> list[str]:
    """Lists the spaces beyond ASCII that occur. Looking for their first bytes is far quicker than looking for them."""
    leads = set() if data.isascii() else {lead for lead in {s.encode()[0] for s in _WIDE_SPACES} if lead in data}
    if pattern := "|".join(space for space in _WIDE_SPACES if space.encode()[0] in leads):
        return list(_text(data).str.extract_all(pattern)[0].unique())
    return []


def _has_space_at_edge(data: bytes, spaces: list[str], dialect: Dialect, quoted: bool) -> bool:
    """Tells whether a space stands next to anything that can bound a value. Many quotes make this slow to tell."""
    bounds = dialect.delimiter + "\r\n" + (dialect.quote if quoted else "")
    pairs = [pair for space in spaces for bound in bounds for pair in (space + bound, bound + space)]
    pairs += [dialect.quote * 2] if quoted else []
    if data.startswith(tuple(space.encode() for space in spaces)):
        return True
    pattern = "|".join(map(regex_literal, pairs))
    return bool(pairs) and any(_text(piece).str.contains(pattern).item() for piece in _pieces(data))


def _pieces(data: bytes) -> Iterator[bytes]:
    """Cuts a block into pieces that share a line end. Copying it whole would take fresh memory, which is slow."""
    start = 0
    while (end := data.find(b"\n", start + _PIECE_BYTES)) >= 0:
        yield data[start : end + 1]
        start = end
    yield data[start:]


def _text(data: bytes) -> pl.Series:
    return pl.Series([data]).cast(pl.String)
