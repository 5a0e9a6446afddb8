"""The narrowest type that holds two others."""

from metaflow_dagster.metadata.column_types import MAX_PRECISION, TEXT, ColumnType

EXACT_NUMBERS = ("int", "bigint", "decimal")


def widen(stored: ColumnType | None, needed: ColumnType) -> ColumnType:
    """No other type holds bytes, so a binary column stays one, and bytes go into any other as hexadecimal text."""
    if stored is None:
        return needed
    if stored.holds(needed):
        return stored
    if needed.holds(stored):
        return needed
    if stored.kind in EXACT_NUMBERS and needed.kind in EXACT_NUMBERS:
        return decimal_or_text(max(stored.whole_digits, needed.whole_digits), max(stored.scale, needed.scale))
    return stored if stored.kind == "binary" else TEXT


def decimal_or_text(whole_digits: int, scale: int) -> ColumnType:
    precision = whole_digits + scale
    return ColumnType("decimal", precision=precision, scale=scale) if precision <= MAX_PRECISION else TEXT
