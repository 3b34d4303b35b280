"""From a reader's records to a writer's results, a batch at a time."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from graphnn.batch import Batch, Floats, Integers, cut_rows
from graphnn.data.network import Network
from graphnn.data.ordered import frames_at_once, predict_rows
from graphnn.data.reader import Context, Origin, Reader
from graphnn.data.records import checked_frames, fits, read_records, require_finite, surely_finite
from graphnn.data.shares import Predict
from graphnn.data.transcripts import unpadded
from graphnn.data.writer import Result
from graphnn.errors import DataError

_Waiting = list[tuple[str, Floats, Origin, Integers | None]]
"""Each record's key, frames, origin and positions. The frames may not be finite."""


def predictions(
    reader: Reader, context: Context, network: Network, predict: Predict, processes: int = 1
) -> Iterator[Result]:
    """The result for each of a reader's records, in their order."""
    most = frames_at_once(network) * processes
    batches = _batches(reader, context, network, most // 2)
    return chain.from_iterable(_predicted(batch, network, predict, most) for batch in batches)


def _batches(reader: Reader, context: Context, network: Network, enough: int) -> Iterator[_Waiting]:
    waiting: _Waiting = []
    seen: set[str] = set()
    count, width = 0, network.inputs
    for name, given, _, _, origin, _, positions in read_records(reader, context):
        if (key := str(name)) in seen:
            raise DataError(f"{origin.place(key)} occurs twice.")
        seen.add(key)
        frames = given if fits(given, width) else checked_frames(given, key, origin, network)
        count += len(frames)
        if count < enough:  # The source may reuse its buffer for the next record.
            waiting.append((key, frames.copy(), origin, positions))
        else:
            yield [*waiting, (key, frames, origin, positions)]
            waiting, count = [], 0
    if waiting:
        yield waiting


def _predicted(
    waiting: _Waiting, network: Network, predict: Predict, most: int
) -> Iterator[Result]:
    keys, parts, _, positions = zip(*waiting, strict=True)
    lengths = [*map(len, parts)]
    frames = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if len(frames) > most or not surely_finite(frames):
        for key, part, origin, _ in waiting:
            require_finite(part, key, origin)
    rows = predict_rows(Batch(frames, np.array(lengths, np.int64)), network, predict, most)
    pieces = cut_rows(rows, [1] * len(parts) if network.per_sequence else lengths)
    decoded = network.transcripts and rows.ndim == 1
    return map(Result, keys, map(unpadded, pieces) if decoded else pieces, positions)
