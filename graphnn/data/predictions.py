"""From a reader's records to a writer's results, a batch at a time."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from graphnn.batch import Batch, Floats, Integers, cut_rows
from graphnn.data.network import Network
from graphnn.data.ordered import frames_at_once, predict_rows
from graphnn.data.reader import Context, Origin, Reader, Record
from graphnn.data.records import checked_frames, fits, read_records, require_finite, surely_finite
from graphnn.data.shares import Predict
from graphnn.data.transcripts import unpadded
from graphnn.data.writer import Result
from graphnn.errors import DataError

_Waiting = list[tuple[str, int, Origin, Integers | None]]
"""Each record's key, length, origin and positions."""


def predictions(
    reader: Reader, context: Context, network: Network, predict: Predict, processes: int = 1
) -> Iterator[Result]:
    """The result for each of a reader's records, in their order."""
    most = frames_at_once(network) * processes
    batches = _batches(read_records(reader, context), network, most)
    return chain.from_iterable(_predicted(*batch, network, predict, most) for batch in batches)


def _batches(
    records: Iterator[Record], network: Network, most: int
) -> Iterator[tuple[_Waiting, Floats]]:
    """Records with their frames end to end, which are not yet known to be finite.

    Frames are copied at once, since a source may reuse its buffer, unless they fill a batch.
    """
    waiting: _Waiting = []
    seen: set[str] = set()
    count, width = 0, network.inputs
    block = np.empty((most, width), np.float32)
    for record in records:
        key, given, origin = str(record.key), record.frames, record.origin
        if key in seen:
            raise DataError(f"{origin.place(key)} occurs twice.")
        seen.add(key)
        frames = given if fits(given, width) else checked_frames(given, key, origin, network)
        length = len(frames)
        waiting.append((key, length, origin, record.positions))
        if count + length <= most:
            block[count : count + length] = frames
            count += length
            if 2 * count < most:
                continue
            yield waiting, block[:count]
        else:
            yield waiting, np.concatenate([block[:count], frames]) if count else frames
        waiting, count, block = [], 0, np.empty_like(block)
    if waiting:
        yield waiting, block[:count]


def _predicted(
    waiting: _Waiting, frames: Floats, network: Network, predict: Predict, most: int
) -> Iterator[Result]:
    keys, lengths, origins, positions = zip(*waiting, strict=True)
    if len(frames) > most or not surely_finite(frames):
        for part, key, origin in zip(cut_rows(frames, lengths), keys, origins, strict=True):
            require_finite(part, key, origin)
    batch = Batch(np.ascontiguousarray(frames), np.array(lengths, np.int64))
    rows = predict_rows(batch, network, predict, most)
    pieces = cut_rows(rows, [1] * len(keys) if network.per_sequence else lengths)
    decoded = network.transcripts and rows.ndim == 1
    return map(Result, keys, map(unpadded, pieces) if decoded else pieces, positions)
