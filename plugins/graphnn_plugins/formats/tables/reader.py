"""The `csv` source."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from annotated_types import Ge

from graphnn import DataError
from graphnn.batch import Array, cut_rows
from graphnn.data import Context, Origin, Reader, Record
from graphnn_plugins.formats.names import has_suffix

if TYPE_CHECKING:
    from graphnn_plugins.formats.tables.cells import Cells
    from graphnn_plugins.formats.tables.sheet import Sheet

log = logging.getLogger("graphnn.data")

UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)*")


@dataclass(frozen=True)
class CsvReader(Reader):
    """A table with a header and a row for each frame."""

    path: str
    label: str | tuple[str, ...] = ()
    sequence: str | None = None
    features: str | tuple[str, ...] = ()
    missing: Literal["error", "drop", "mean"] | None = None
    horizon: Annotated[int, Ge(0)] | None = None
    decimal: Literal[".", ","] | None = None
    exact_names: bool = False

    @classmethod
    def for_input(cls, name: str) -> Self | None:
        return cls(name) if has_suffix(name, ".csv", ".tsv", ".csv.gz", ".tsv.gz") else None

    def read(self, context: Context) -> Iterator[Record]:
        from graphnn_plugins.formats.tables.cells import Cells
        from graphnn_plugins.formats.tables.sheet import Sheet

        options = self._with_settings(context)
        path = context.path(self.path)
        if context.labelled and not options.labels:
            raise DataError(f"{path}: say which column holds the labels, with `label: NAME`.")
        worded = [*options.labels, *filter(None, [options.sequence])]
        sheet = Sheet(path, [*worded, *options.features], worded, context.threads)
        cells = Cells(sheet, self.decimal, context.settings.setdefault("decimal", self.decimal))
        return _Table(sheet, cells, options, context).records()

    def _with_settings(self, context: Context) -> _Options:
        """The options, with those that are left out taken from the training table."""
        saved = context.settings
        features, known = _listed(self.features), saved.get("columns", [])
        return _Options(
            _listed(self.label) or saved.get("label", []),
            known if set(features) in (set(), set(known)) else features,
            self.sequence or saved.get("sequence"),
            self.missing or saved.get("missing", "error"),
            saved.get("horizon", 0) if self.horizon is None else self.horizon,
            self.exact_names or saved.get("exact_names", False),
        )


def _listed(names: str | tuple[str, ...]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@dataclass(frozen=True)
class _Options:
    labels: list[str]
    features: list[str]
    sequence: str | None
    missing: str
    horizon: int
    exact_names: bool


class _Table:
    """One reading of a table."""

    def __init__(self, sheet: Sheet, cells: Cells, options: _Options, context: Context) -> None:
        self.sheet, self.cells, self.options, self.context = sheet, cells, options, context
        labels = [name for name in options.labels if context.labelled or sheet.has(name)]
        self.label_columns = [sheet.position(name) for name in labels]
        self.feature_columns = [sheet.position(name) for name in options.features]
        self.key_column = self._key_column()
        self.feature_columns = self.feature_columns or self._numeric_columns()
        self.names = options.features or [sheet.names[c] for c in self.feature_columns]
        if not options.horizon and (both := set(self.label_columns) & set(self.feature_columns)):
            raise DataError(
                f'{sheet.path}: column "{sheet.names[min(both)]}" is both a feature and the label, '
                "so the network would see the answer. For a forecast, set `horizon`."
            )
        if "columns" not in context.settings:
            context.settings.update(
                columns=self.names,
                label=options.labels,
                sequence=options.sequence,
                missing=options.missing,
                horizon=options.horizon,
                exact_names=options.exact_names,
            )

    def _key_column(self) -> int | None:
        name = self.options.sequence
        used = len({*self.label_columns, *self.feature_columns})
        # A table to predict may be one sequence, if it has no column that could be the key.
        if name is None or (not self.context.labelled and used == len(self.sheet.names)):
            return None
        return self.sheet.position(name)

    def _numeric_columns(self) -> list[int]:
        """The named columns of numbers. A forecast also sees the present value of its label."""
        sheet = self.sheet
        taken = [self.key_column, *([] if self.options.horizon else self.label_columns)]
        free = [c for c, name in enumerate(sheet.names) if not UNNAMED.fullmatch(name)]
        free = [column for column in free if column not in taken]
        chosen = [sheet.position(sheet.names[c]) for c in free if self.cells.is_numeric(c)]
        if not chosen:
            raise DataError(f"{sheet.path}: it has no named column of numbers to be a feature.")
        # In a table that is or was sorted by class, a row's number gives its label away.
        counters = {c for c in chosen if self.cells.counts_rows(c)} - {*self.label_columns}
        counters = counters if len(counters) < len(chosen) else set()
        notes = {
            "the features are": {*chosen} - counters,
            "Not numeric, so left out:": {*free} - {*chosen},
            "Only the rows' numbers, so left out:": counters,
        }
        listed = {k: ", ".join(sheet.names[c] for c in sorted(v)) for k, v in notes.items() if v}
        log.info("%s: %s", sheet.path, " ".join(f"{k} {names}." for k, names in listed.items()))
        return [column for column in chosen if column not in counters]

    def records(self) -> Iterator[Record]:
        """The sequences in order of first appearance, each with its rows in the table's order."""
        options, labelled = self.options, self.context.labelled
        keys, numbers = self._keys()
        frames, complete = self._frames()
        labels, known = self._labels() if labelled else (None, complete)
        numeric = self.label_columns if labels is not None and labels.dtype.kind == "f" else []
        self.cells.require_one_decimal_mark(self.feature_columns + numeric)
        origin = Origin(
            str(self.sheet.path),
            columns=tuple(self.names),
            outputs=tuple(options.labels) if len(options.labels) > 1 else (),
            label_column=options.labels[0] if len(options.labels) == 1 else "",
            labels_each_frame=True,
            horizon=options.horizon,
        )
        shift = options.horizon if labelled else 0
        now, later, positions = _rows_by_sequence(numbers, min(shift, len(numbers)))
        kept = complete[now] & known[later] & np.array([*map(bool, keys)])[numbers[now]]
        if not kept.any():
            cause = "a missing cell" if len(kept) else f"no row {shift} rows after it"
            raise DataError(f"{self.sheet.path}: every row has {cause}.")
        if dropped := len(kept) - np.count_nonzero(kept):
            log.warning("%s: %d rows with missing cells are left out.", self.sheet.path, dropped)
            now, later, positions = now[kept], later[kept], positions[kept]
        lengths = np.bincount(numbers[now], minlength=len(keys)).tolist()
        answers = [None] * len(keys) if labels is None else cut_rows(labels[later], lengths)
        if not np.array_equal(now, np.arange(len(frames))):
            frames = frames.take(now, axis=0)
        parts = cut_rows(frames, lengths), answers, cut_rows(positions, lengths)
        for key, rows, answer, places in zip(keys, *parts, strict=True):
            if len(rows):
                yield Record(key, rows, answer, None, origin, None, places)

    def _keys(self) -> tuple[list[str], Array]:
        if self.key_column is None:
            return [self.sheet.path.stem], np.zeros(len(self.sheet), np.int8)
        names, numbers = self.cells.names(self.key_column)
        self._allow((names == "")[numbers], self.key_column)
        return names.tolist(), numbers

    def _frames(self) -> tuple[Array, Array]:
        """The features, and which rows have them all."""
        frames = np.empty((len(self.feature_columns), len(self.sheet)), np.float32)
        complete = np.ones(len(self.sheet), bool)
        means = dict(self.context.settings.get("means", {}))
        for values, name, column in zip(frames, self.names, self.feature_columns, strict=True):
            values[:] = self.cells.numbers(column)
            gaps = np.isnan(values)
            self._allow(gaps, column)
            if self.options.missing != "mean":
                complete &= ~gaps
                continue
            if name not in means:
                if gaps.all():
                    raise self.sheet.fault(0, column, "is empty in every row, so it has no mean.")
                means[name] = float(values[~gaps].mean(dtype=np.float64))
            values[gaps] = means[name]
        if means:
            self.context.settings["means"] = means
        return np.ascontiguousarray(frames.T), complete

    def _labels(self) -> tuple[Array, Array]:
        """The labels, and which rows have them."""
        columns = self.label_columns
        if len(columns) == 1 and not self.cells.holds_values(columns[0]):
            names, numbers = self.cells.names(columns[0])
            # An accent is the same whether it is stored with its letter or after it.
            names = np.array([unicodedata.normalize("NFC", name) for name in names.tolist()])
            if not self.options.exact_names:
                self.cells.require_distinct(columns[0], names, numbers)
            labels, gaps = names[numbers], (names == "")[numbers, None]
        else:
            labels = np.stack([self.cells.numbers(column) for column in columns], axis=1)
            gaps = np.isnan(labels)
            labels = labels[:, 0] if len(columns) == 1 else labels
        for column, column_gaps in zip(columns, gaps.T, strict=True):
            self._allow(column_gaps, column)
        return labels, ~gaps.any(axis=1)

    def _allow(self, gaps: Array, column: int) -> None:
        """Refuses missing cells, unless `missing` says what to do with them."""
        if self.options.missing == "error" and gaps.any():
            advice = "Fill it in, or train with `missing: drop` or `missing: mean`."
            raise self.sheet.fault(int(gaps.argmax()), column, f"has no value. {advice}")


def _rows_by_sequence(numbers: Array, shift: int) -> tuple[Array, Array, Array]:
    """The rows with another `shift` later in their sequence, those others, and their positions."""
    order, counts = np.argsort(numbers, kind="stable"), np.bincount(numbers)
    positions = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    early = np.flatnonzero(positions < np.repeat(counts - shift, counts))
    return order[early], order[early + shift], positions[early]
