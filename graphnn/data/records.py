"""Checks on what a source or a caller hands over, which need no network."""

import math
from collections.abc import Iterator
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from graphnn.batch import Array, Floats
from graphnn.data.network import Network
from graphnn.data.reader import SOFT, Context, Origin, Reader, Record
from graphnn.errors import DataError

FLOAT32 = np.dtype(np.float32)

BLOCK = 1 << 20
"""The number of values to examine at a time, so that a memory-mapped array is never copied."""

_RAGGED = "its rows differ in length. For sequences of one feature, give each reshape(-1, 1)."


def read_records(reader: Reader, context: Context) -> Iterator[Record]:
    """A reader's records, of which there must be some. The system's errors become ours."""
    try:
        records = iter(reader.read(context))
        if (first := next(records, None)) is None:
            raise DataError(f"{reader}: there are no sequences in it.")
        yield first
        yield from records
    except OSError as error:
        name = error.filename or type(reader).__name__
        raise DataError(f"{name}: cannot read it: {error.strerror or error}.") from error


def as_float32(array: Array) -> Floats:
    """The array in the engine's type and order, copied only if need be."""
    if array.dtype == FLOAT32:
        return np.ascontiguousarray(array)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


def as_frames(frames: ArrayLike, key: str, origin: Origin) -> Array:
    """The frames as a 2-D array of numbers."""
    try:
        array = np.asarray(frames)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        cause = _RAGGED if "inhomogeneous" in str(error) else error
        raise DataError(f"{origin.place(key)} is not a table of numbers: {cause}") from error
    if array.dtype.kind not in "fiub":
        raise DataError(f"{origin.place(key)} holds {array.dtype}, not real numbers.")
    if array.shape == (0,):
        return array.reshape(0, 0)
    if array.ndim != 2 or (len(array) and not array.shape[1]):
        raise DataError(
            f"{origin.place(key)} has the shape {array.shape}, but needs a row for each frame and "
            "a column for each feature. For a single feature use reshape(-1, 1), and for a single "
            "frame reshape(1, -1)."
        )
    return array


def as_labels(labels: ArrayLike, key: str, origin: Origin) -> Array:
    """The labels as an array of finite numbers, of text or of sparse soft targets."""
    try:
        array = np.asarray(labels)
        if array.dtype.kind in "iuU" and array.ndim <= 2:
            return array
        if array.dtype.kind == "O":
            array = _unboxed(array)
        if array.dtype.kind in "ST":
            array = np.array(array.tolist(), str)
    except (TypeError, ValueError) as error:
        raise DataError(f"{origin.place(key, True)} has unusable labels: {error}") from error
    if array.ndim > 2 or (array.dtype.kind not in "fiubU" and array.dtype != SOFT):
        raise DataError(
            f"{origin.place(key, True)} has labels of the type {array.dtype} and the shape "
            f"{array.shape}. A label is a number, a name or a row of numbers."
        )
    if fault := _first_not_finite(array["weight"] if array.dtype.names else array):
        row, _, value = fault
        raise DataError(f"{origin.place(key, True)} has the label {value} in row {row}.")
    return array


def _unboxed(array: Array) -> Array:
    """An array of Python objects, such as a pandas column, in a type of NumPy's own."""
    names = [isinstance(item, str) for item in array.flat]
    if any(names) and not all(names):
        raise ValueError(f"names are mixed with {array.flat[names.index(False)]!r}.")
    return array.astype(str if any(names) else np.float64)


def require_finite(frames: Array, key: str, origin: Origin) -> None:
    """Refuses features that are NaN or infinite in float32."""
    if fault := _first_not_finite(frames):
        row, column, value = fault
        name = f'"{origin.columns[column]}"' if column < len(origin.columns) else column
        raise DataError(
            f"{origin.place(key)} has {value} in row {row}, column {name} (counting from 0). "
            "Features must be finite float32 numbers."
        )


def require_width(width: int, network: Network, place: str) -> None:
    """Refuses frames of another width than the network's input."""
    if width != network.inputs:
        raise DataError(
            f"{place} has {width} features in each frame, but the network takes {network.inputs}."
        )


def fits(frames: object, width: int) -> TypeGuard[Floats]:
    """Whether these are some frames that a network takes as they are, if they are finite."""
    if type(frames) is not np.ndarray or frames.dtype is not FLOAT32:
        return False
    return frames.ndim == 2 and frames.shape[1] == width and len(frames) > 0


def checked_frames(frames: ArrayLike, key: str, origin: Origin, network: Network) -> Floats:
    """The frames of one sequence, ready for the network."""
    if fits(frames, network.inputs) and surely_finite(frames):
        return np.ascontiguousarray(frames)
    array = as_frames(frames, key, origin)
    if not len(array):
        if network.per_sequence:
            raise no_frames(key, origin)
        return np.empty((0, network.inputs), np.float32)
    if array.shape[1] != network.inputs:
        require_width(array.shape[1], network, origin.place(key))
    rows = as_float32(array)
    if not surely_finite(rows):
        require_finite(array, key, origin)
    return rows


def surely_finite(rows: Floats) -> bool:
    """A quick test, which very large finite numbers may fail too."""
    if rows.size < 8192:  # BLAS would wake its threads for more.
        return math.isfinite(np.vdot(rows, rows))
    return bool(np.isfinite(rows).all())


def no_frames(key: str, origin: Origin) -> DataError:
    """The error for an empty sequence where each must give a row."""
    return DataError(
        f"{origin.place(key)} has no frames, but the network gives one row for each "
        f"{origin.unit}. Leave it out."
    )


def _first_not_finite(array: Array) -> tuple[int, int, float] | None:
    if array.dtype.kind != "f" or not array.size:
        return None
    if array.dtype == FLOAT32 and array.size <= BLOCK and surely_finite(array):
        return None
    table = array if array.ndim == 2 else array.reshape(-1, 1)
    step = max(1, BLOCK // table.shape[1])
    for start in range(0, len(table), step):
        finite = np.isfinite(as_float32(table[start : start + step]))
        if not finite.all():
            row, column = map(int, np.argwhere(~finite)[0])
            return start + row, column, float(table[start + row, column])
    return None
