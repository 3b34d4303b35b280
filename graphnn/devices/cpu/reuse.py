"""Writing a kernel only once for all operations that differ only in where their data lies."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from graphnn.devices.cpu.kernel import Call
from graphnn.devices.cpu.target import Target
from graphnn.formula.value import Value
from graphnn.scheduler.operations import Buffer, Operation, Pass, View

_written: dict[Hashable, Call] = {}
"""Their views stand on numbered buffers, so they keep no model alive."""


def reused(
    write: Callable[[Operation, Target], Call], operation: Operation, target: Target
) -> Call:
    """What `write` gives for this operation."""
    outline = _Outline()
    key = target, outline.of(operation)
    buffers = [*outline.buffers]
    if key not in _written:
        numbered = {old: replace(old, name=str(n)) for n, old in enumerate(buffers)}
        _written[key] = _moved(write(operation, target), numbered.__getitem__)
    return _moved(_written[key], lambda numbered: buffers[int(numbered.name)])


def _moved(call: Call, place: Callable[[Buffer], Buffer]) -> Call:
    args = (
        View(place(a.buffer), a.start, a.width) if isinstance(a, View) else a for a in call.args
    )
    return replace(call, args=tuple(args))


class _Outline:
    """All that an operation holds but names. Buffers and values count in their order of use."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, int] = {}
        self._values: dict[Value, int] = {}

    def of(self, part: Any) -> Hashable:
        kind = type(part)
        if kind is View:
            buffer = part.buffer
            number = self.buffers.setdefault(buffer, len(self.buffers))
            return number, buffer.kind == "local", buffer.rows, buffer.width, part.start, part.width
        if kind is Value:
            return self._values[part]
        if kind is Pass:
            return part.width, tuple(map(self._define, part.values)), self.of(part.stores)
        if kind is tuple:
            return tuple(map(self.of, part))
        if hasattr(kind, "__dataclass_fields__"):
            return kind, *map(self.of, vars(part).values())
        return repr(part)  # since -0.0 == 0.0

    def _define(self, value: Value) -> Hashable:
        number = self._values.setdefault(value, len(self._values))
        args = map(self._values.__getitem__, value.args)
        return number, value.op, value.width, value.rows, self.of(value.detail), *args
