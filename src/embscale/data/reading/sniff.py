"""The detection of a delimited file's separator and header from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from embscale.data.reading.limits import MAX_LINE

SEPARATORS = {"ctrl-a": "\x01", "tab": "\t", "colons": "::", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
"""The separators in order of preference: a tab between two commas is the separator, as a comma between spaces is."""

_TITLE_ROWS = 30
SAMPLE_ROWS = 500
_MIXED_LIST = re.compile(r"^\d+(: *\d+(, ?| )|[\t,;]\d+ )\d+([, ]+\d+)*$", re.MULTILINE)  # `1: 5, 6` or `1,5 6`
csv.field_size_limit(MAX_LINE)


@dataclass(frozen=True)
class Dialect:
    """A separator, by its name in SEPARATORS or `mixed`, and the treatment of quotes."""

    name: str
    quotes: bool
    padded_quotes: bool = False

    @property
    def delimiter(self) -> str:
        return {**SEPARATORS, "colons": "\t", "mixed": " "}[self.name]

    def normalize_text(self, text: str) -> str:
        """Return `text` with a single-character delimiter and no padding before quotes, as CSV parsers require."""
        if self.name == "colons":
            text = text.replace("::", "\t")
        if self.name == "mixed":
            text = text.translate(str.maketrans(",;:\t", "    "))
        if self.padded_quotes:
            text = re.sub(rf'(^|{re.escape(self.delimiter)}) +(?=")', r"\1", text, flags=re.MULTILINE)
        return text

    def create_reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        """Return a `csv.reader` of `lines`, which raises on malformed quotes if `strict`."""
        quoting: Any = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=strict)


@dataclass(frozen=True)
class ParsedRow:
    """A parsed row, which spans the file's zero-based lines from `start` to `end`, exclusive."""

    start: int
    end: int
    fields: list[str]


@dataclass(frozen=True)
class TextSample:
    """The first rows of a file, as one dialect parses them."""

    dialect: Dialect
    lines: list[ParsedRow]
    """The non-empty rows."""

    @property
    def width(self) -> int:
        """The most frequent field count."""
        return Counter(len(line.fields) for line in reversed(self.lines)).most_common(1)[0][0]

    @property
    def is_ragged(self) -> bool:
        """Whether the field count varies as in an adjacency list."""
        width, firsts = self.width, {line.fields[0] for line in self.lines}
        # A spreadsheet pads an adjacency list's short lines.
        if len(firsts) == len(self.lines) and len({sum(map(bool, line.fields)) for line in self.lines}) > 3:
            return True
        return sum(len(line.fields) != width for line in self.lines) > max(len(self.lines) / 5, 3)


def sniff_dialect(
    head: str, separator: str | None, quotes: bool, is_header: Callable[[list[str]], bool]
) -> tuple[TextSample, int | None] | None:
    """Return the rows of `head` and the index of the one that `is_header`, or None if it has a single column."""
    if not separator and len(_MIXED_LIST.findall(head)) > head.count("\n") / 2:
        return _parse_sample(head, "mixed", quotes), None
    names = [separator] if separator else [name for name, mark in SEPARATORS.items() if mark in head]
    samples = [sample for name in names if (sample := _parse_sample(head, name, quotes)).lines]
    for sample in samples:
        titles = sample.lines[:_TITLE_ROWS]
        candidates = [i for i, line in enumerate(titles) if is_header(line.fields)]
        # A title can name users and items too; the header is as wide as the rows under it.
        fitting = [i for i in candidates if len(titles[i].fields) == sample.width]
        if not fitting and (sample.dialect.name != "space" or '"' in head):  # rows may lack or add a last field
            fitting = candidates[-1:]
        if fitting and (sample.width > 1 or len(sample.lines) < 3):
            return sample, fitting[0]
    bare = [line for line in (re.sub(r'"[^"]*"', "x", head) if quotes else head).splitlines() if line.strip()]
    for sample in samples:
        mark = SEPARATORS[sample.dialect.name]
        if sum(mark in line.strip(" ") for line in bare) > len(bare) / 2:
            return sample, None
    return None


def _parse_sample(head: str, name: str, quotes: bool) -> TextSample:
    padded = (
        quotes
        and name not in ("space", "mixed")
        and bool(re.search(rf'(^|{re.escape(SEPARATORS[name])}) +"', head, re.MULTILINE))
    )
    dialect = Dialect(name, quotes, padded)
    text = re.sub(r" +$", "", head, flags=re.MULTILINE) if name == "space" else head
    reader, lines, start = dialect.create_reader(io.StringIO(dialect.normalize_text(text))), [], 0
    for row in reader:
        if any(fields := [field.strip() for field in row]):
            lines.append(ParsedRow(start, reader.line_num, fields))
        start = reader.line_num
        if len(lines) == SAMPLE_ROWS:
            break
    return TextSample(dialect, lines)
