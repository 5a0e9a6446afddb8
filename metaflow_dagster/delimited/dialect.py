"""The grammar of delimited text, as regular expressions that mean the same to Python and to Polars."""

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
    """One record of delimited text, which may span several lines."""

    line: int  # where it starts, from 1
    end: int  # the offset after its line end
    cells: list[str]  # unquoted and trimmed
    well_quoted: bool  # false if a field opens a quote and does not end with it
    start: int  # its offset


@dataclass(frozen=True)
class Dialect:
    """A separator, quote and comment mark, with the patterns that follow from them.

    A quote is special only at the start of a field. If it does not also end that field, the record is not
    `well_quoted`. The `repr` is part of the fingerprints' salt, so keep the names of the class and its attributes.
    """

    delimiter: str
    quote: str = '"'  # "": no quoting
    comment: str = ""  # a line that starts with this, outside quotes, is no record

    @cached_property
    def separator(self) -> str:
        """A pattern for the delimiter."""
        return regex_literal(self.delimiter)

    @cached_property
    def padding(self) -> str:
        """The characters that may stand around a quoted field, for use in a character class."""
        return regex_literal(" \t".replace(self.delimiter, ""))

    @cached_property
    def unclosed(self) -> str:
        """A pattern for a quoted field without its closing quote."""
        quote = regex_literal(self.quote)
        return f"[{self.padding}]*{quote}[^{quote}]*(?:{quote}{quote}[^{quote}]*)*"

    @cached_property
    def quoted(self) -> str:
        """A pattern for a whole quoted field, with any spaces around it."""
        return f"{self.unclosed}{regex_literal(self.quote)}[{self.padding}]*"

    @cached_property
    def rest(self) -> str:
        """A pattern for everything up to the next separator or line end."""
        return rf"[^{self.separator}\r\n]*"

    @cached_property
    def field(self) -> str:
        """A pattern for one field, quoted or not."""
        if not self.quote:
            return self.rest
        first = rf"[^{self.padding}{regex_literal(self.quote)}{self.separator}\r\n]"
        return f"(?:{self.quoted}|[{self.padding}]*(?:{first}{self.rest})?)"

    @cached_property
    def comment_line(self) -> str:
        """A pattern for a comment with its line end, which cannot be escaped."""
        return rf"{regex_literal(self.comment)}[^\r\n]*?(?:{LINE_END}|{MASKED_LINE_END})"

    def records(self, text: str) -> Iterator[Record]:
        """Parses the text into records, empty ones too. It is slow, so it is for seeds and the first rows of a file."""
        line, start = 1, 0
        while start < len(text):
            if self.comment and (comment := re.compile(self.comment_line).match(text, start)):
                line, start = line + 1, comment.end()
                continue
            record = self._parse_record(text, start, line)
            yield record
            line, start = line + count_lines(text[start : record.end]), record.end

    def _parse_record(self, text: str, start: int, line: int) -> Record:
        content, end = _rest_of_line(text, start)
        if not self.quote or self.quote not in content:
            return Record(line, end, [cell.strip(SPACES) for cell in content.split(self.delimiter)], True, start)
        cells, at = [], start
        while match := self._next_field.match(text, at):
            cells.append(self._unquoted(match[1]))
            at = match.end()
            if match[2] != self.delimiter:
                return Record(line, at, cells, True, start)
        content, end = _rest_of_line(text, at)
        return Record(line, end, cells + [cell.strip(SPACES) for cell in content.split(self.delimiter)], False, start)

    @cached_property
    def _next_field(self) -> re.Pattern[str]:
        return re.compile(rf"({self.field})({self.separator}|{LINE_END}|\Z)")

    def _unquoted(self, field: str) -> str:
        field = field.strip(" \t")
        if field.startswith(self.quote):
            field = field[1:-1].replace(self.quote * 2, self.quote)
        return field.strip(SPACES)


def regex_literal(characters: str) -> str:
    """Gives a pattern for exactly these characters, valid both inside a character class and outside."""
    return "".join(rf"\x{ord(each):02x}" if each.isascii() else each for each in characters)


def count_lines(text: str) -> int:
    """Counts the line ends: LF, CRLF and a lone CR."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")


_LINE = re.compile(rf"([^\r\n]*){LINE_END}?")


def _rest_of_line(text: str, start: int) -> tuple[str, int]:
    """Gives the text up to the next line end, and the offset after that line end."""
    match = _LINE.match(text, start)
    assert match
    return match[1], match.end()
