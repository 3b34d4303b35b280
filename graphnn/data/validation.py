"""Sets part of the training data aside for validation."""

from __future__ import annotations

import numpy as np

from graphnn.batch import Array, Integers
from graphnn.data.dataset import Dataset, Entry
from graphnn.data.labels import miscounted
from graphnn.data.network import Network
from graphnn.data.reader import SOFT
from graphnn.errors import DataError


def split(data: Dataset, share: float, network: Network, seed: int) -> tuple[Dataset, Dataset]:
    """The training side and the validation side, neither of them empty.

    Validation takes whole groups, or else whole sequences, in proportion to their classes. Of a
    single series it takes the end, and of a table of unrelated rows it takes some at random.
    """
    random = np.random.default_rng([seed % 2**64, 1])
    whole = network.per_sequence or network.transcripts
    entries = [entry for entry in data.entries if entry.length or whole]
    if len(entries) == 1:
        train, valid = _split_rows(data, entries[0], share, network, random)
        return data.holding([entries[0].select(train)]), data.holding([entries[0].select(valid)])
    if any(entry.group is not None for entry in entries):
        chosen = _choose_groups(data, entries, share, random)
    else:
        chosen = _choose(_sequence_classes(entries, network), share, random)
    return (
        data.holding(entries[number] for number in np.flatnonzero(~chosen)),
        data.holding(entries[number] for number in np.flatnonzero(chosen)),
    )


def _split_rows(
    data: Dataset, entry: Entry, share: float, network: Network, random: np.random.Generator
) -> tuple[range, range] | tuple[Integers, Integers]:
    length = entry.length
    if length < 2 or network.per_sequence or network.transcripts:
        raise DataError(
            f"{data.origin.features}: there is only one example, so none can be set aside for "
            "validation."
        )
    if not entry.divisible:
        raise miscounted(entry, data.origin, "")
    if network.looks_across_time or data.origin.horizon:
        border = length - _count(length, share)
        return range(border), range(border, length)
    classes = np.zeros(length, np.int8)
    if network.meaning != "values" and (labels := _classes(entry)) is not None:
        classes = labels if len(labels) == length else classes
    chosen = _choose(classes, share, random)
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def _classes(entry: Entry) -> Array | None:
    """A sequence's labels as a list, unless they are rows or shares, which name no class."""
    if entry.labels is None or entry.label_shape[1:] not in ((), (1,)):
        return None
    labels = entry.read_labels().ravel()
    soft = labels.dtype == SOFT or (labels.dtype.kind == "f" and (labels % 1).any())
    return None if soft else labels


def _count(total: int, share: float) -> int:
    return min(max(round(total * share), 1), total - 1)


def _sequence_classes(entries: list[Entry], network: Network) -> Array:
    """The class of each sequence if each has just one, or else the same for all."""
    classes = []
    for entry in entries if network.meaning != "values" and not network.transcripts else ():
        labels = _classes(entry)
        if labels is None or not len(labels) or (labels != labels[0]).any():
            break
        classes.append(labels[0])
    return np.array(classes) if len(classes) == len(entries) else np.zeros(len(entries))


def _choose(classes: Array, share: float, random: np.random.Generator) -> Array:
    """Marks a share of the items of each class, and leaves one of each class if it can."""
    _, numbers, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    order = random.permutation(len(classes))
    order = order[np.argsort(numbers[order], kind="stable")]
    size = np.repeat(sizes, sizes)
    rank = np.arange(len(classes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Each class is spread evenly from 0 to 1, and the lowest positions overall are taken.
    position = (rank + np.repeat(random.random(len(sizes)), sizes)) / size + (rank == size - 1)
    chosen = np.zeros(len(classes), bool)
    count = min(_count(len(classes), share), max(1, len(classes) - len(sizes)))
    chosen[order[np.argsort(position, kind="stable")[:count]]] = True
    return chosen


def _choose_groups(
    data: Dataset, entries: list[Entry], share: float, random: np.random.Generator
) -> Array:
    groups = [entry.key if entry.group is None else entry.group for entry in entries]
    names, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(names) == 1:
        raise DataError(
            f"{data.origin.features}: validation takes whole speakers or groups, but all the data "
            f'is from "{names[0]}". Give separate validation data, or leave the speakers out.'
        )
    order = random.permutation(len(names))
    distance = np.abs(np.cumsum(sizes[order])[:-1] - share * len(entries))
    return np.isin(numbers, order[: distance.argmin() + 1])
