"""Parsers for the text of one cell or setting. Each raises ValueError with the bad value and the remedy."""

import codecs
import re
from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata.specs import Limit

# Excel saves its booleans in the language of its menus.
_TRUE = {"true", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro", "sant", "sand"}
_FALSE = {"false", "no", "n", "0", "0.0", "falsch", "faux", "falso", "onwaar", "falskt", "falsk", "usann"}
_NUMBER = r"[0-9]{1,30}(?:[.,][0-9]{1,30})?"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_CHARACTERS = {"tab": "\t", "\\t": "\t", "space": " ", "none": "", "comma": ",", "semicolon": ";", "pipe": "|"}
_EPOCHS = ("epoch_s", "epoch_ms", "epoch_us")
_DIRECTIVE = re.compile(r"%[-.:]?[369]?.?")
_KNOWN_DIRECTIVE = re.compile(r"%(?:[YybBhaAwuUWGVDFPpRTXxcZz%]|-?[mdejHkIlMS]|\.?[369]?f|:z)")


def boolean(text: str) -> bool:
    if text.casefold() not in _TRUE | _FALSE:
        raise ValueError(f"'{text}' is neither true nor false.{suggestion(text, ['true', 'false'])}")
    return text.casefold() in _TRUE


def integer(text: str) -> int:
    if not (whole := re.fullmatch(r"([-+]?[0-9]{1,18})(?:[.,]0{1,2})?", text)):
        raise ValueError(f"'{text}' is not a whole number. Write one such as 2.")
    return int(whole[1])


def count(text: str) -> int:
    if (number := integer(text)) < 0:
        raise ValueError(f"'{text}' is negative. Write 0 or more.")
    return number


def one_of(*choices: str) -> Callable[[str], str]:
    """Makes a parser that accepts these keywords, in any case."""

    def parse(text: str) -> str:
        if text.casefold() not in choices:
            listed = ", ".join(f"'{choice}'" for choice in choices)
            raise ValueError(f"'{text}' is not one of {listed}.{suggestion(text, choices)}")
        return text.casefold()

    return parse


def scd(text: str) -> int:
    if not (kind := re.fullmatch(r"(?:type|scd)? ?([012])(?:[.,]0+)?", text.casefold())):
        raise ValueError(f"'{text}' is not 0 (keep the first value), 1 (overwrite) or 2 (keep history).")
    return int(kind[1])


def limit(text: str) -> Limit:
    """Parses a count or a percentage: `10` or `5%`."""
    if share := re.fullmatch(rf"({_NUMBER})\s*%", text):
        if (amount := _decimal(share[1])) > 100:
            raise ValueError(f"'{text}' is more than all. Write 100% or less.")
        return Limit(amount, percent=True)
    try:
        return Limit(Decimal(count(text)))
    except ValueError:
        raise ValueError(f"'{text}' is neither a count nor a percentage. Write it like 10 or 5%.") from None


def tolerance(text: str) -> Limit:
    """Parses a number or a percentage: `0.01` or `2%`."""
    if text.endswith("%"):
        return limit(text)
    if re.fullmatch(rf"{_NUMBER}(?:[eE]-?[0-9]{{1,2}})?", text):  # a spreadsheet saves 0.000001 as 1E-06
        return Limit(_decimal(text))
    raise ValueError(f"'{text}' is neither a number nor a percentage. Write it like 0.01 or 2%.")


def check_name(text: str) -> str:
    if "|" in text or not text.isprintable():
        raise ValueError(f"{text!r} has a '|' or a line break. Give the check a plain name, such as one_email.")
    return text


def duration(text: str) -> timedelta:
    span = re.fullmatch(rf"({_NUMBER})\s*([smhdw])", text.casefold())
    if not span or _decimal(span[1]) > 10**8:
        raise ValueError(f"'{text}' is not a length of time. Write it like 90s, 10m, 2h or 1d.")
    return timedelta(**{_UNITS[span[2]]: float(_decimal(span[1]))})


def duration_text(span: timedelta) -> str:
    """Writes a length of time as the seeds do, in the largest unit that it is a whole number of."""
    whole = [unit for unit, name in _UNITS.items() if not span % timedelta(**{name: 1})]
    return f"{span // timedelta(**{_UNITS[whole[-1]]: 1})}{whole[-1]}" if whole else f"{span.total_seconds()}s"


def lookback(text: str) -> timedelta | Decimal:
    """Parses a plain number, or a duration such as `10m`."""
    return _decimal(text) if re.fullmatch(_NUMBER, text) else duration(text)


def _decimal(text: str) -> Decimal:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        raise ValueError(f"the comma in '{text}' could mark thousands or decimals. Leave it out, or write a dot.")
    return Decimal(format(Decimal(text.replace(",", ".")).normalize(), "f"))


def character(text: str) -> str:
    """Parses one character, or a name such as `tab`. `none` gives the empty string."""
    if text.casefold() in _CHARACTERS:
        return _CHARACTERS[text.casefold()]
    if len(text) != 1:
        raise ValueError(f"'{text}' is not one character, 'tab' or 'none'.{suggestion(text, _CHARACTERS)}")
    return text


def delimiter(text: str) -> str:
    r"""Parses a delimiter of one or more characters. A control character may be given as a code, such as `\x01`."""
    if code := re.fullmatch(r"\\(?:x|u00)(0[1-9bcef]|1[0-9a-f])", text, re.IGNORECASE):
        return chr(int(code[1], 16))
    if text.casefold() in _CHARACTERS or len(text) == 1:
        return character(text)
    if re.search(r"[^\W_]|[\r\n]", text) and not re.fullmatch(r"[^\w\s\\]+\w*[^\w\s]+", text):
        raise ValueError(
            f"'{text}' is not one character, several marks such as ~|~, 'tab' or 'none'.{suggestion(text, _CHARACTERS)}"
        )
    return text


def footer_pattern(text: str) -> str:
    """Parses a `/regex/` with exactly one group. Returns it without the slashes."""
    example = r"Write it like /TRAILER (\d+)/."
    if len(text) < 3 or text[0] != "/" or text[-1] != "/":
        raise ValueError(f"'{text}' is not between slashes. {example}")
    try:
        groups = re.compile(text[1:-1]).groups
    except (re.error, OverflowError) as error:
        raise ValueError(f"{text} is not a regular expression: {error}. {example}") from None
    if groups != 1:
        raise ValueError(f"{text} has {groups} groups, and needs one, around the count. {example}")
    return text[1:-1]


def pipe_list(text: str) -> tuple[str, ...]:
    """Splits `a|b|c` into its values."""
    return tuple(value.strip() for value in text.split("|") if value.strip())


def asset_keys(text: str) -> tuple[str, ...]:
    """Parses Dagster asset keys. Spaces around a slash are dropped, since Dagster's UI shows them."""
    keys = [[part.strip() for part in key.split("/")] for key in pipe_list(text)]
    if not keys or not all(map(all, keys)):
        raise ValueError(f"'{text}' is no asset key. Write its parts with / between them, such as airbyte/customers.")
    return tuple(map("/".join, keys))


def normalizing_steps(text: str) -> tuple[str, ...]:
    """Parses `normalize`. The steps are sorted into the order in which they run, so reordering them is no edit."""
    known = ("unicode", "trim", "zeros", "upper", "lower")
    steps = set(map(one_of(*known), re.findall(r"[^\s|,]+", text)))
    if {"upper", "lower"} <= steps:
        raise ValueError(f"'{text}' has both upper and lower. Keep one.")
    return tuple(step for step in known if step in steps)


def encoding(text: str) -> str:
    try:
        "".encode(text)
    except (LookupError, ValueError):
        usual = ["utf-8", "utf-16", "windows-1252", "latin-1", "shift_jis", "gb18030"]
        raise ValueError(f"unknown encoding '{text}'.{suggestion(text, usual) or ' Try windows-1252.'}") from None
    return codecs.lookup(text).name


def timezone(text: str) -> str:
    """Parses a time zone in any case. Returns it as the time zone database spells it."""
    if text.upper() == "UTC":
        return "UTC"
    from zoneinfo import available_timezones

    zones = {zone.casefold(): zone for zone in available_timezones() - {"localtime", "Factory"}}
    if text.casefold() not in zones:
        nearest = suggestion(text, zones.values()) or " Write it like Europe/Berlin."
        raise ValueError(f"unknown time zone '{text}'.{nearest}")
    return zones[text.casefold()]


def date_formats(text: str) -> tuple[str, ...]:
    """Parses the `format` of a column: strftime layouts or epoch units, separated by `|`."""
    return tuple(map(_date_format, pipe_list(text)))


def _date_format(text: str) -> str:
    """Validates one layout, and catches the usual slips, such as %M for the month."""
    if text.casefold() in _EPOCHS:
        return text.casefold()
    directives = [directive for directive in _DIRECTIVE.findall(text) if directive != "%%"]
    if not directives:
        raise ValueError(f"'{text}' is not a strftime layout. Write it like %d/%m/%Y %H:%M.{suggestion(text, _EPOCHS)}")
    for directive in directives:
        if not _KNOWN_DIRECTIVE.fullmatch(directive):
            raise ValueError(f"'{directive}' in '{text}' cannot be read. Write it like %d/%m/%Y %H:%M.")
        if directives.count(directive) > 1:
            raise ValueError(f"'{text}' has {directive} twice. %m is the month and %M the minute.")
    if {"%M", "%d"} <= set(directives) and not {"%m", "%-m", "%b", "%B", "%h"} & set(directives):
        raise ValueError(f"'{text}' has a day and no month: %M is the minute. Did you mean '%m'?")
    if {"%I", "%-I", "%l"} & set(directives) and not {"%p", "%P"} & set(directives):
        raise ValueError(f"'{text}' counts hours to 12 and has no AM or PM. Add %p, or write %H.")
    return text


def assignments(text: str) -> dict[str, str]:
    """Parses `parameters`: `a=1|target.b=2`."""
    values: dict[str, str] = {}
    for assignment in pipe_list(text):
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals or not value or not name.removeprefix("target.").isidentifier():
            raise ValueError(f"'{assignment}' is not name=value. Separate several with |, as in a=1|target.b=2.")
        if name in values:
            raise ValueError(f"'{name}' is given twice. Keep one.")
        values[name] = value
    return values


def dataset_name(text: str) -> str:
    if "." in text:
        raise ValueError(f"'{text}' has a dot, which marks a table. Did you mean '{text.replace('.', '_')}'?")
    return text


def table_name(text: str) -> str:
    schema, _, name = (part.strip() for part in text.partition("."))
    if not schema or not name:
        raise ValueError(f"'{text}' is not schema.name. Did you mean 'dw.{text.strip('.')}'?")
    if "*" in schema or ("*" in name and name != "*"):
        raise ValueError(f"in '{text}', * can only stand for the whole name after the dot, as in staging.*.")
    return f"{schema}.{name}"


def cron(text: str) -> str:
    from croniter import croniter

    five_fields = len(text.split()) == 5 or text in ("@hourly", "@daily", "@weekly", "@monthly")
    if not five_fields or not croniter.is_valid(text):
        raise ValueError(f"'{text}' is not a cron schedule. Give minute, hour, day, month and weekday: '0 2 * * *'.")
    return text
