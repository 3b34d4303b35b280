"""Updating an engine's weights, one batch at a time."""

from collections.abc import Callable, Mapping

import numpy as np

from graphnn.batch import Array, Batch
from graphnn.engine import schedules
from graphnn.engine.carried import CarriedStates
from graphnn.engine.engine import Engine
from graphnn.engine.totals import Totals
from graphnn.plugin.optimizer import Optimizer


class Trainer:
    """An optimizer at work. A new trainer starts from states of zero."""

    def __init__(self, engine: Engine, optimizer: Optimizer, clip: float | None = None) -> None:
        self.engine, self.optimizer, self.clip = engine, optimizer, clip
        self.updates = 0
        self._carried = CarriedStates(engine)
        states = optimizer.states()
        self._states = {
            f"{weight.name}:{state}": engine.tables[weight.name]
            for weight in schedules.learning(engine.graph)
            for state in states
        }
        for name in self._states.keys() & engine.tables.keys():
            engine.store.write(name, np.broadcast_to(np.float32(0), self._states[name]))
        engine.add_tables(self._states)

    def step(self, batch: Batch, rate: float) -> Callable[[], Totals]:
        """Start one update. The result waits for it, and gives the batch's totals before it."""
        chunks = self._carried.inputs(batch, 0, len(batch.lengths))
        engine, form = self.engine, self.engine.form(batch, self._carried.room)
        job = engine.compiled(
            (repr(self.optimizer), self.clip, form),
            lambda: schedules.training(engine.graph, self.optimizer, self.clip, form),
        )
        targets = engine.targets(batch)
        inputs = engine.inputs(batch, job, self.updates) | chunks | self._numbers(rate, targets)
        pending = job.program.run(batch.lengths, inputs)
        self.updates += 1
        return lambda: job.totals(pending(), targets)

    def align(self) -> None:
        """Give every process the weights of the first. Here there is only one."""

    def state(self) -> dict[str, Array]:
        """All that is needed to go on from here."""
        states = {name: self.engine.store.read(name) for name in self._states}
        return {"updates": np.array([self.updates]), **states, **self._carried.read()}

    def restore(self, state: Mapping[str, Array]) -> None:
        """Go on from what `state` gave."""
        self.updates = int(state["updates"][0])
        for name in self._states:
            self.engine.store.write(name, state[name])
        self._carried.write({k: state[k] for k in state.keys() - {"updates", *self._states}})

    def _numbers(self, rate: float, targets: int) -> dict[str, Array]:
        """What the optimizer takes."""
        numbers = {f"number:{k}": v for k, v in self.optimizer.numbers(self.updates + 1).items()}
        numbers |= {"rate": rate, "targets": targets}
        return {name: np.array([[number]], np.float32) for name, number in numbers.items()}
