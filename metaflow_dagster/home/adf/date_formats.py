""".NET's custom date and time formats beside strftime layouts. One without a counterpart is a ValueError."""

import re

_TO_DOTNET = {
    **{"%Y": "yyyy", "%y": "yy", "%m": "MM", "%-m": "M", "%b": "MMM", "%B": "MMMM"},
    **{"%d": "dd", "%-d": "d", "%a": "ddd", "%A": "dddd", "%p": "tt", "%:z": "zzz", "%z": "K"},
    **{"%H": "HH", "%-H": "H", "%I": "hh", "%-I": "h", "%M": "mm", "%-M": "m", "%S": "ss", "%-S": "s"},
    **{"%.f": ".FFFFFFF", "%.3f": ".fff", "%.6f": ".ffffff"},
}
_TO_STRFTIME = {dotnet: directive for directive, dotnet in _TO_DOTNET.items()}
_DOTNET_PIECE = re.compile(r"""\.[fF]+|([A-Za-z])\1*|'[^']*'|"[^"]*"|\\.|.""", re.DOTALL)
_STRFTIME_PIECE = re.compile(r"\.%f|%[-:.]?[0-9]?.|[A-Za-z]+|.", re.DOTALL)
_SPECIFIERS = "dfFghHKmMstyz"


def to_strftime(dotnet: str) -> str:
    if len(dotnet) == 1:
        raise ValueError(f"the format '{dotnet}' is one of .NET's standard ones, which depend on the culture")
    return "".join(_directive(piece[0], dotnet) for piece in _DOTNET_PIECE.finditer(dotnet))


def to_dotnet(layout: str) -> str:
    spelt_out = layout.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")
    return "".join(_specifier(piece, layout) for piece in _STRFTIME_PIECE.findall(spelt_out))


def _directive(piece: str, dotnet: str) -> str:
    if piece in _TO_STRFTIME:
        return _TO_STRFTIME[piece]
    if re.fullmatch(r"\.[fF]+", piece):
        return "%.f"
    if piece[0] in _SPECIFIERS or piece == "%" or "|" in piece:
        raise ValueError(f"'{piece}' in the format '{dotnet}' has no counterpart")
    text = piece[1:] if piece[0] == "\\" else piece[1:-1] if piece[0] in "'\"" else piece
    return text.replace("%", "%%")


def _specifier(piece: str, layout: str) -> str:
    if piece == ".%f":
        return _TO_DOTNET["%.f"]
    if piece in _TO_DOTNET:
        return _TO_DOTNET[piece]
    if piece.startswith("%") and piece != "%%":
        raise ValueError(f"'{piece}' in the format '{layout}' has no counterpart")
    return f"'{piece}'" if piece.isalpha() else f"\\{piece[0]}" if piece[0] in "%'\"\\" else piece
