"""Finds the line that names a table's columns, and with it the separator."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from graphnn import DataError
from graphnn_plugins.formats.names import not_utf8

SEPARATORS = ";\t,|"
"""A lone column is read with the first, which leaves its decimal commas whole."""

TITLE_LINES = 50
LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class Header(NamedTuple):
    """A line that may name the columns, as one separator splits it."""

    names: list[str]
    separator: str
    line: int
    end: int


def folded(name: str) -> str:
    """A column's name without regard to case and spacing."""
    return " ".join(name.casefold().split())


def find_header(start: bytes, wanted: Sequence[str], path: Path) -> Header:
    """The first of the top lines with the most wanted names and, among those, the most cells."""
    matches = enumerate(islice(LINE.finditer(start), TITLE_LINES), 1)
    lines = [(n, line[0].decode().removeprefix("\ufeff"), line.end()) for n, line in matches]
    if any("\0" in text for _, text, _ in lines):
        raise not_utf8(path)
    sought = set(map(folded, wanted))

    def found(header: Header) -> int:
        return len(sought.intersection(map(folded, header.names)))

    # One look rules out most rows of data.
    words = re.compile("|".join({re.escape(re.split('[ "]', name)[0]) for name in sought}))
    likely = _splits(line for line in lines if sought and words.search(line[1].casefold()))
    if named := [header for header in likely if found(header) and any(header.names)]:
        return max(named, key=lambda header: (found(header), _filled(header)))
    headers = [header for header in _splits(lines) if any(header.names)]
    if not headers:
        raise DataError(f"{path}: it is empty, or has no header in its first {TITLE_LINES} lines.")
    # A row of data may well be fuller than the header.
    fullest = max(headers, key=_filled)
    alike = (header for header in headers if header.separator == fullest.separator)
    best = next(header for header in alike if len(header.names) == len(fullest.names))
    if all(name.lstrip("+-.")[:1].isdigit() for name in best.names if name):
        raise DataError(f"{path}:{best.line}: the table needs a header that names its columns.")
    return best


def _filled(header: Header) -> int:
    return sum(map(bool, header.names))


def _splits(lines: Iterable[tuple[int, str, int]]) -> Iterator[Header]:
    """Each line as each of its separators would split it, and whole."""
    for number, text, end in lines:
        absent = [separator for separator in SEPARATORS if separator not in text]
        for separator in [each for each in SEPARATORS if each not in absent[1:]]:
            try:
                cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            except csv.Error:
                continue
            yield Header([cell.strip() for cell in cells], separator, number, end)
