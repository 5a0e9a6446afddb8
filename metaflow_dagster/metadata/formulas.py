"""Seeds are opened in Excel, where a leading apostrophe keeps a cell from being taken for a formula."""

import re

_FORMULA = re.compile(r"'*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]")


def guard(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguard(cell: str, sql: bool = False) -> str:
    """In SQL such as `'-' || code` the apostrophe has a partner, and stays."""
    guarded = cell.startswith("'") and _FORMULA.match(cell) and not (sql and cell.count("'") % 2 == 0)
    return cell[1:] if guarded else cell
