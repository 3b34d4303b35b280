"""Expands Kaldi's `CM` matrices as vector code. It rounds where Kaldi does, to the last bit.

A matrix is a header (lowest value, range, rows, columns), four 16-bit quartiles for each column,
and then each column's bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from graphnn.batch import Floats

if TYPE_CHECKING:
    from graphnn.native import Code, Register

HEADER = 16
SPARE = 16
"""The rows that the widest vector may read and write beyond a column's last."""

_PADDING = bytes(SPARE)

BORDERS = (0, 64, 192, 255)
"""The bytes that stand for a column's quartiles. Those between them are linear."""


def packed_size(rows: int, columns: int) -> int:
    """The bytes of a matrix, with its header."""
    return HEADER + (8 + rows) * columns


def expand(packed: bytes, rows: int, columns: int) -> Floats:
    """The matrix. The caller has checked that the bytes are as many as the header says."""
    matrix = np.empty((rows + SPARE, columns), np.float32)
    _kernel()(packed + _PADDING, matrix)
    return matrix[:rows]


@cache
def _kernel() -> Callable[..., None]:
    from graphnn.native import compiled  # LLVM is slow to import.

    return compiled(_write, "ptr", "ptr")


def _write(code: Code, packed: Register, out: Register) -> None:
    lanes = code.target.lanes
    doubles = f"<{lanes} x double>"

    def read(type_: str, offset: Register | int) -> Register:
        place = code.emit("ptr", f"getelementptr i8, {packed}, {code.constant(offset)}")
        return code.emit(type_, f"load {type_}, {place}, align 1")

    rows, columns = (read("i32", offset).cast("sext", "i64") for offset in (8, 12))
    low, step = read("float", 0), read("float", 4) * (1 / 65535)
    with code.range(0, columns) as column:
        shorts = (read("i16", HEADER + 8 * column + 2 * number) for number in range(4))
        quartiles = [code.splat(low + step * short.cast("uitofp", "float")) for short in shorts]
        with code.range(0, rows, lanes) as row:
            codes = read(f"<{lanes} x i8>", HEADER + 8 * columns + column * rows + row)
            codes = codes.cast("uitofp", code.vector)
            zero, start, gap, unit = (code.constant(0, t) for t in [code.vector] * 3 + [doubles])
            for number, border in enumerate(BORDERS[:-1]):
                beyond = codes > (border or -1)
                zero = code.select(beyond, border, zero)
                start = code.select(beyond, quartiles[number], start)
                gap = code.select(beyond, quartiles[number + 1] - quartiles[number], gap)
                unit = code.select(beyond, 1 / (BORDERS[number + 1] - border), unit)
            rise = (gap * (codes - zero)).cast("fpext", doubles) * unit
            values = (start.cast("fpext", doubles) + rise).cast("fptrunc", code.vector)
            for lane in range(lanes):
                value = code.emit("float", f"extractelement {values}, i64 {lane}")
                code.store(value, out + ((row + lane) * columns + column))
