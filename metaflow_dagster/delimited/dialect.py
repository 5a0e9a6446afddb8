"""The grammar of delimited text, as patterns that mean the same to Python's and to Polars' regular expressions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

LINE_END = r"(?:\r\n|\n|\r)"
# While text is parsed, MASK and one more character stand in for something that the grammar must not see.
MASK = "\ufdd0"  # Unicode keeps it for such use
MASKED_LINE_ENDS = {"\n": f"{MASK}\ufdd1", "\r": f"{MASK}\ufdd2", "\r\n": f"{MASK}\ufdd3"}
MASKED_LINE_END = f"(?:{'|'.join(MASKED_LINE_ENDS.values())})"
# What trimming removes: Unicode's White_Space, as in Polars.
SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class Record(NamedTuple):
    line: int  # where it starts, from 1
    end: int  # the offset after its line end
    cells: list[str]  # unquoted and trimmed
    sound: bool  # false if a field opens a quote and does not end with it
    start: int  # its offset


@dataclass(frozen=True)
class Dialect:
    """A quote is special only at the start of a field. One that does not also end it spoils the line."""

    delimiter: str
    quote: str = '"'  # "": no quoting
    comment: str = ""  # a line that starts with this, outside quotes, is no record

    @cached_property
    def separator(self) -> str:
        return literal(self.delimiter)

    @cached_property
    def padding(self) -> str:
        """The characters that may stand around a quoted field, for use in a character class."""
        return literal(" \t".replace(self.delimiter, ""))

    @cached_property
    def opened(self) -> str:
        """A quoted field, short of its closing quote."""
        quote = literal(self.quote)
        return f"[{self.padding}]*{quote}[^{quote}]*(?:{quote}{quote}[^{quote}]*)*"

    @cached_property
    def quoted(self) -> str:
        return f"{self.opened}{literal(self.quote)}[{self.padding}]*"

    @cached_property
    def rest(self) -> str:
        """Everything up to the next separator or line end."""
        return rf"[^{self.separator}\r\n]*"

    @cached_property
    def field(self) -> str:
        if not self.quote:
            return self.rest
        first = rf"[^{self.padding}{literal(self.quote)}{self.separator}\r\n]"
        return f"(?:{self.quoted}|[{self.padding}]*(?:{first}{self.rest})?)"

    @cached_property
    def comment_line(self) -> str:
        """A comment with its line end, which cannot be escaped."""
        return rf"{literal(self.comment)}[^\r\n]*?(?:{LINE_END}|{MASKED_LINE_END})"

    def records(self, text: str) -> Iterator[Record]:
        """Every record, empty ones too."""
        line, start = 1, 0
        while start < len(text):
            if self.comment and (comment := re.compile(self.comment_line).match(text, start)):
                line, start = line + 1, comment.end()
                continue
            record = self._record(text, start, line)
            yield record
            line, start = line + count_lines(text[start : record.end]), record.end

    def _record(self, text: str, start: int, line: int) -> Record:
        content, end = _rest_of_line(text, start)
        if not self.quote or self.quote not in content:
            return Record(line, end, [cell.strip(SPACES) for cell in content.split(self.delimiter)], True, start)
        cells, at = [], start
        while match := self._next_field.match(text, at):
            cells.append(self._value(match[1]))
            at = match.end()
            if match[2] != self.delimiter:
                return Record(line, at, cells, True, start)
        content, end = _rest_of_line(text, at)
        return Record(line, end, cells + [cell.strip(SPACES) for cell in content.split(self.delimiter)], False, start)

    @cached_property
    def _next_field(self) -> re.Pattern[str]:
        return re.compile(rf"({self.field})({self.separator}|{LINE_END}|\Z)")

    def _value(self, field: str) -> str:
        field = field.strip(" \t")
        if field.startswith(self.quote):
            field = field[1:-1].replace(self.quote * 2, self.quote)
        return field.strip(SPACES)


def literal(characters: str) -> str:
    """A pattern for exactly these characters, inside a character class or outside."""
    return "".join(rf"\x{ord(each):02x}" if each.isascii() else each for each in characters)


def count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


_LINE = re.compile(rf"([^\r\n]*){LINE_END}?")


def _rest_of_line(text: str, start: int) -> tuple[str, int]:
    match = _LINE.match(text, start)
    assert match
    return match[1], match.end()
