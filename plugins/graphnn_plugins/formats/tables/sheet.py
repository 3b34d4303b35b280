"""A table's cells as text, under its header, with a way back from a row to its line."""

import csv
import difflib
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from graphnn import DataError
from graphnn_plugins.formats.names import not_utf8
from graphnn_plugins.formats.tables.header import TITLE_LINES, find_header, folded

BLOCK, QUICK_BLOCK = 1 << 22, 1 << 19
PLAIN = re.compile(r" *-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)? *")


class Sheet:
    """The rows below the header, without the empty ones. No cell is ever rounded or dropped.

    Columns of nothing but plain numbers are parsed as they are read, unless they are among
    `worded`. Their text is read only if someone asks for it.
    """

    def __init__(
        self, path: Path, wanted: Sequence[str], worded: Sequence[str], threads: int | None
    ) -> None:
        self.path = path
        self._parallel = threads is None or threads >= pa.cpu_count()  # Arrow takes one or all.
        self._zipped = path.suffix.lower() == ".gz"
        try:
            with self._open() as file:
                start = file.read(QUICK_BLOCK)
                if start.count(b"\n") < TITLE_LINES:
                    start += file.read(BLOCK - QUICK_BLOCK)
            self._header = find_header(start, wanted, path)
            self.names = self._header.names
            self._positions: dict[str, list[int]] = {}
            for number, name in enumerate(self.names):
                self._positions.setdefault(folded(name), []).append(number)
            numeric, quoted = self._likely_numbers(worded), b'"' in start[self._header.end :]
            columns = self._read_quickly(numeric, quoted) if numeric else None
            self._columns = columns or self._read_text()
        except UnicodeDecodeError:
            raise not_utf8(path) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path}: it is cut short or damaged ({error}).") from error

    def __len__(self) -> int:
        return len(self._columns[0])

    def parsed(self, column: int) -> Any:
        """A column as it was read: in float64, or as text."""
        return self._columns[column]

    def text(self, column: int) -> Any:
        """A column's cells as they are written."""
        if self._columns[column].type != pa.string():
            self._columns = self._read_text()
        return self._columns[column]

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return folded(name) in self._positions

    def position(self, name: str) -> int:
        """Where a column is. Case counts only where two names differ in nothing else."""
        alike = self._positions.get(folded(name), [])
        found = [number for number in alike if self.names[number] == name] or alike
        if len(found) == 1:
            return found[0]
        place = f"{self.path}:{self._header.line}"
        if found:
            raise DataError(f'{place}: {len(found)} columns are called "{name}". Rename one.')
        close = difflib.get_close_matches(name, self.names, 1)
        hint = f' Did you mean "{close[0]}"?' if close else ""
        names = ", ".join(self.names)[:300]
        raise DataError(f'{place}: there is no column "{name}".{hint} The columns are: {names}.')

    def fault(self, row: int, column: int, problem: str) -> DataError:
        """The error for a cell. Lines are counted only now, in a second reading."""
        line, _ = next(islice(self._records(), row, None), ("?", None))
        return DataError(f'{self.path}:{line}: column "{self.names[column]}" {problem}')

    def _open(self) -> io.BufferedIOBase:
        return gzip.open(self.path) if self._zipped else self.path.open("rb")

    def _likely_numbers(self, worded: Sequence[str]) -> set[int]:
        """The columns that start with a plain number."""
        try:
            _, cells = next(self._records(), (0, list[str]()))
        except DataError:  # The parser proper is less strict, and may well accept the row.
            return set()
        found = {number for number, cell in enumerate(cells) if PLAIN.fullmatch(cell)}
        return found.difference(*(self._positions.get(folded(name), []) for name in worded))

    def _read_quickly(self, numeric: set[int], quoted: bool) -> list[Any] | None:
        """The columns, unless one that starts with numbers holds anything else.

        Threads can start at any line as long as there are no quotes.
        """
        try:
            table = self._table(numeric, quoted, self._parallel)
        except (pa.ArrowInvalid, OSError):
            return None
        texts = (column for column in table.columns if column.type == pa.string())
        if not quoted and any(map(_has_quote, texts)):
            return self._read_quickly(numeric, quoted=True)
        return self._trimmed(table)

    def _read_text(self) -> list[Any]:
        try:
            table = self._table(set(), quoted=True, parallel=False)
        except (pa.ArrowInvalid, OSError) as error:
            self._require_even_rows()
            raise DataError(f"{self.path}: it is not a table ({str(error)[:200]}).") from error
        return self._without_empty_rows(self._trimmed(table))

    def _table(self, numeric: set[int], quoted: bool, parallel: bool) -> Any:
        types = {
            str(n): pa.float64() if n in numeric else pa.string() for n in range(len(self.names))
        }
        with pa.input_stream(self.path, "gzip" if self._zipped else None) as file:
            file.read(self._header.end)
            return pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(
                    use_threads=parallel,
                    block_size=QUICK_BLOCK if parallel and len(types) < 1000 else BLOCK,
                    column_names=list(types),
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._header.separator,
                    quote_char=quoted and '"',
                    newlines_in_values=quoted,
                    invalid_row_handler=None if parallel else self._skip_if_empty,
                ),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=[]),
            )

    def _trimmed(self, table: Any) -> list[Any]:
        # A quote that is never closed swallows all the rows after it.
        if not len(table) or "\n" in str(table.columns[-1][-1].as_py()).replace("\r", "\n"):
            self._require_even_rows()
        return [pc.utf8_trim_whitespace(c) if c.type == pa.string() else c for c in table.columns]

    def _without_empty_rows(self, columns: list[Any]) -> list[Any]:
        filled = pc.not_equal(columns[0], "")
        for column in columns[1:]:
            if pc.all(filled).as_py():
                break
            filled = pc.or_(filled, pc.not_equal(column, ""))
        if not pc.any(filled).as_py():
            raise DataError(f"{self.path}: there are no rows below its header.")
        return columns if pc.all(filled).as_py() else [column.filter(filled) for column in columns]

    def _skip_if_empty(self, row: Any) -> str:
        return "error" if row.text.replace(self._header.separator, "").strip() else "skip"

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The first line and the cells of each row that is not empty."""
        with self._open() as file:
            file.seek(self._header.end)
            text = io.TextIOWrapper(file, "utf-8", newline="")  # type: ignore[type-var]
            reader = csv.reader(text, delimiter=self._header.separator, strict=True)
            line = self._header.line + 1
            try:
                for cells in reader:
                    if "".join(cells).strip():
                        yield line, cells
                    line = self._header.line + reader.line_num + 1
            except csv.Error as error:
                raise DataError(f"{self.path}:{line}: a quote is misplaced ({error}).") from error

    def _require_even_rows(self) -> None:
        line = 0
        for line, cells in self._records():
            if len(cells) != len(self.names):
                raise DataError(
                    f"{self.path}:{line}: this row has {len(cells)} cells, but the header in line "
                    f"{self._header.line} has {len(self.names)}."
                )
        if not line:
            raise DataError(f"{self.path}: there are no rows below its header.")


def _has_quote(column: Any) -> bool:
    return any(b'"' in bytes(chunk.buffers()[-1] or b"") for chunk in column.chunks)
