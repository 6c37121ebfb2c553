"""As many members as the programs map at once, on a device. Its work is queued, never awaited."""

from collections.abc import Iterator

import numpy as np
from jax import Array

from vmapnets._arrays import MEMBERS, PARAMETERS, Floats, Ints, N, Pytree, Values, Words
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.compiled import Programs
from vmapnets._engines.stacked.program import Lengths, TileState
from vmapnets._engines.trainer import Rows, Signals


class Tile:
    def __init__(
        self, members: Ints[MEMBERS], programs: Programs, fixed: Words[MEMBERS, N], signals: Signals
    ) -> None:
        self.members = members  # the rest of the tile repeats the last of these, switched off
        self.programs, self.signals = programs, signals
        self.fixed = devices.send(fixed, programs.handle)
        self.state = TileState(None, None, None, None)
        # What the host has of the present state: columns by name, and the judgements of Rows.
        self.fetched: dict[str | Rows, Pytree] = {}

    def begin(self, progress: Words[MEMBERS, N]) -> None:
        """Draw the first weights on the device, which saves a GPU the transfer."""
        self.state = self.programs.get("first_state", self.signals)(progress, self.fixed)

    def first_moments(self, weights: Floats[MEMBERS, PARAMETERS]) -> Floats[MEMBERS, N]:
        moments = self.programs.get("first_moments", self.signals)(weights, self.fixed)
        return np.array(devices.fetch(moments))

    def load(self, state: TileState) -> None:
        self.state = devices.send(state, self.programs.handle)

    def train(self, lengths: Lengths) -> Array:
        """Returns the losses, (at least `lengths.epochs`, train and validation, members)."""
        self.fetched = {}
        arguments = self.state, self.fixed, self.programs.data, np.array(lengths, np.uint32)
        self.state, histories = self.programs.get("train", self.signals)(*arguments)
        return next(history for history in histories if len(history) >= lengths.epochs)

    def judge(self, rows: Rows, count: int) -> Iterator[tuple[Array, Array | None]]:
        """The sums and, if wanted, the outputs of one chunk after another, up to `count` rows."""
        program = self.programs.get("judge", self.signals, rows.part)
        arguments = self.state._replace(moments=None), self.fixed, self.programs.data.of(rows.part)
        for first in range(0, count, self.programs.judged_rows):
            sums, outputs = program(*arguments, np.array([rows.part, rows.most, first], np.uint32))
            yield sums, outputs if rows.wants_outputs else None

    def column(self, name: str) -> Values[MEMBERS, N]:
        """The members' rows of a field of the state. This waits, unless they were fetched."""
        if name not in self.fetched:
            self.fetched[name] = devices.fetch(getattr(self.state, name))
        return self.fetched[name][: len(self.members)]
