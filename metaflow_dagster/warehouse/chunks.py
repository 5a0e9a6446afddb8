"""How many rows go in one chunk of a stream."""

_MOST_ROWS = 500_000
_MOST_CELLS = 4_000_000


def chunk_rows(width: int) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // width)
