"""The `kaldi` source."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from graphnn import DataError
from graphnn.batch import Array
from graphnn.data import SOFT, Context, Origin, Reader, Record, Store
from graphnn_plugins.formats.kaldi.objects import soft_rows
from graphnn_plugins.formats.kaldi.table import Item, Table
from graphnn_plugins.formats.names import SPECIFIER, has_suffix, read_map

log = logging.getLogger("graphnn.data")

LABEL_MEMORY = 32 << 20
"""The bytes of labels that wait for their features in memory. The rest wait on the disk."""


@dataclass(frozen=True)
class KaldiReader(Reader):
    """Kaldi archives and script files. With `utt2spk`, validation takes whole speakers."""

    features: str
    labels: str | None = None
    utt2spk: str | None = None

    @classmethod
    def for_input(cls, name: str) -> Self | None:
        known = SPECIFIER.fullmatch(name) or has_suffix(name, ".ark", ".ark.gz", ".scp", ".scp.gz")
        return cls(name) if known else None

    def read(self, context: Context) -> Iterator[Record]:
        features = Table(self.features, context)
        if self.labels is None or not context.labelled:
            return map(partial(_record, Origin(features.name, unit="utterance")), features)
        return self._labelled(features, Table(self.labels, context), context)

    def _labelled(self, features: Table, table: Table, context: Context) -> Iterator[Record]:
        origin = Origin(features.name, table.name, "utterance", labels_each_frame=True)
        speakers = read_map(context.path(self.utt2spk)) if self.utt2spk else None
        labels = _Labels(table)
        matched, unlabelled = 0, []
        for item in features:
            if (key := item[0]) not in labels.rows:
                unlabelled.append(key)
                continue
            if speakers is not None and key not in speakers:
                raise DataError(f"{self.utt2spk}: utterance {key} has no speaker.")
            matched += 1
            speaker = speakers[key] if speakers else None
            yield _record(origin, item, labels.pop(key), speaker)
        if unlabelled:
            message = (
                f"{table.name}: {len(unlabelled)} of the {matched + len(unlabelled)} utterances in "
                f"{features.name} have no labels, such as {unlabelled[0]}."
            )
            if len(unlabelled) > matched:
                raise DataError(f"{message} Do the two files belong together?")
            log.warning("%s They are left out.", message)
        # A script file is how Kaldi picks a subset, but an archive may have lost its end.
        if labels.rows and not features.is_script:
            log.warning(
                "%s: %d utterances of %s are not in it, such as %s.",
                *(features.name, len(labels.rows), table.name, next(iter(labels.rows))),
            )


def _record(
    origin: Origin, item: Item, labels: Array | None = None, speaker: str | None = None
) -> Record:
    key, frames, reread = item
    if frames.dtype.kind != "f":
        raise DataError(f"{origin.place(key)} is not a matrix of features. Are these the labels?")
    if frames.ndim == 1 and len(frames):  # A vector, such as an i-vector, is one frame.
        frames, reread = frames[None], None
    return Record(key, frames, labels, speaker, origin, reread)


class _Labels:
    """All the labels by key, since the features may come in another order."""

    def __init__(self, table: Table) -> None:
        store = Store(LABEL_MEMORY)
        self._name = table.name
        self.rows = {}
        kinds: dict[str, str] = {}
        worded = 0
        for key, array, _ in table:
            self.rows[key] = store.keep(array)
            if len(array):
                kinds.setdefault(array.dtype.kind, key)
                worded += array.dtype.kind == "U"
        # Among transcripts, a few may happen to be all numbers.
        self._worded = 2 * worded > len(self.rows)
        if self._worded:
            kinds.pop("i", None)
        self._soft = SOFT.kind in kinds
        words = kinds.pop("U", None)
        if words and kinds:
            raise DataError(
                f"{table.name}: utterance {words} has words among its labels, but utterance "
                f"{next(iter(kinds.values()))} has only numbers."
            )

    def pop(self, key: str) -> Array:
        """An utterance's labels, in the form of the others."""
        array = self.rows.pop(key)[:]
        if self._worded and array.dtype.kind == "i":
            array = array.astype(str)
        if array.dtype.kind == "U" and len(array) == 1:
            return array.reshape(())
        if not self._soft or array.dtype == SOFT:
            return array
        # Taken alone, empty posteriors look like zeros, and one frame of text like a vector.
        if array.dtype.kind == "i" and not array.any():
            return np.zeros((len(array), 1), SOFT)
        if array.dtype.kind == "f" and array.ndim == 1 and len(array) % 2 == 0:
            classes, weights = array[::2], array[1::2]
            if (np.abs(array) < 2**31).all() and (classes == np.floor(classes)).all():
                return soft_rows(np.array([len(classes)]), classes, weights)
        raise DataError(f"{self._name}: utterance {key} is not a posterior, as the others are.")
