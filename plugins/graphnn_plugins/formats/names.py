"""What several formats need to know about file names and lists of keys."""

import re
from collections.abc import Iterator
from pathlib import Path

from graphnn import DataError

SPECIFIER = re.compile(r"((?:[a-z]+,)*(?:ark|scp)(?:,[a-z]+)*):(.*)", re.DOTALL)
"""Kaldi's way to name a table: options, a colon and a file."""


def has_suffix(name: str, *suffixes: str) -> bool:
    """Whether a name is a plain file name with one of these endings, in either case."""
    return name.lower().endswith(suffixes) and not SPECIFIER.fullmatch(name)


def not_utf8(path: object) -> DataError:
    """The error for text in another encoding."""
    return DataError(f"{path}: it is not UTF-8 text. Save it with that encoding.")


def read_text(path: Path) -> str:
    """A whole text file, with its line ends as "\\n"."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise not_utf8(path) from None


def keyed_lines(text: str, file: object) -> Iterator[tuple[str, str, int]]:
    """The key, the rest and the number of each line that is not blank. No key may recur."""
    seen = set()
    for number, line in enumerate(text.split("\n"), 1):
        if not (fields := line.split(None, 1)):
            continue
        if len(fields) == 1:
            raise DataError(
                f'{file}:{number}: expected a key, a space and a value, not "{line[:80]}".'
            )
        if fields[0] in seen:
            raise DataError(f"{file}:{number}: the key {fields[0]} occurs twice.")
        seen.add(fields[0])
        yield fields[0], fields[1].strip(), number


def read_map(path: Path) -> dict[str, str]:
    """A file with a key and its text on each line, such as Kaldi's utt2spk."""
    lines = keyed_lines(read_text(path), path)
    return {key: " ".join(rest.split()) for key, rest, _ in lines}
