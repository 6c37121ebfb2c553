"""Defines `Learner`, which keeps a study's members open and trains them one step at a time."""

import threading
from collections.abc import Callable
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from vmapnets._data.read.batches import BatchReader
from vmapnets._data.read.frames import check_aligned
from vmapnets._engines.contract import Batch
from vmapnets._model.fast_pass import finishing
from vmapnets._operations.learning import open_members, record_after
from vmapnets._rules.stopping import RUNNING
from vmapnets._state.record import Record
from vmapnets._util import checks, interrupts
from vmapnets._util.arrays import COLUMNS, MEMBERS, ROWS, Data, Floats, Ints

if TYPE_CHECKING:
    import vmapnets as vn

MOST_STEPS = 2**31 - 1  # Engines count a member's steps in 32 bits.
_SURE_BYTES = 2**26  # So much is allocated without asking how much memory there is.


class Learner:
    """A study's members, open for training on rows as they come. `Study.learner` returns one.

    A copy or a pickle of it is a new learner of its `study()`.

    >>> learner = vn.train(vn.grid(seed=range(5), epochs=0), X, y, progress=False).learner()
    >>> losses = [learner.step(X[at : at + 20], y[at : at + 20]) for at in range(0, 100, 20)]
    >>> losses[0].shape, learner(X[:3]).shape, len(learner.study())
    ((5,), (5, 3), 5)
    """

    def __init__(self, record: Record, as_study: Callable[[Record], "vn.Study"]) -> None:
        roster, schema = record.roster, record.roster.schema
        self._record, self._as_study, self._count = record, as_study, len(roster)
        self._opened, self._lock = open_members(record), threading.Lock()
        target = roster.members["target"] if schema.target_groups > 1 else None
        least = np.array([each.loss.least for each in roster.architectures])[roster.architecture]
        inputs = schema.inputs, roster.inputs_used()
        self._reader = BatchReader(*inputs, schema.targets, target, least, roster.loss_settings)
        self._by_row = roster.field("loss", callable)
        self._row_shape = shape = roster.result_shape(of_a_member=True)
        self._finishes = [finishing(roster.head(own.members), shape) for own in self._opened]
        self._row_bytes = 20.0 * float(roster.by_architecture(lambda each: each.outputs).sum())
        # One trainer usually holds them all, and then nothing has to be split or put together.
        self._is_whole = [len(own.members) for own in self._opened] == [self._count]
        self._steps_left = MOST_STEPS - int(record.state.progress["updates"].max())
        self._failed: Ints[MEMBERS] | None = None  # This is looked up once after a step.

    def __len__(self) -> int:
        return self._count

    def step(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Floats[MEMBERS]:
        """Take one optimizer step of every member on these rows, at its constant `lr`.

        An argument with one more leading axis gives each member its own. Shapes, classes and
        weights are checked, but not the values of X: an infinite one makes members diverge.

        Args:
            X: Numeric rows, as from `encode`. Their number may change from step to step.
            y: Targets in their own units, or positions in `Study.classes`. NaN is left out.
            sample_weight: A weight for each row. The loss is their weighted mean.

        Returns:
            Each member's loss before the step, in the units of `Study.history`. It is NaN if the
            member has failed, or if it has no target in these rows and so does not step.
        """
        reader, count = self._reader, self._count
        if hasattr(y, "iloc") or sample_weight is not None:
            check_aligned(X=X if hasattr(X, "columns") else None, y=y, sample_weight=sample_weight)
        x = reader.x(X, count)
        rows = x.shape[-2:-1]
        batch = Batch(x if rows else x[None], reader.y(y, rows, count), None, 1.0)
        if rows == (0,):
            return np.full(count, np.nan, np.float32)
        if sample_weight is not None:
            weight = reader.weights(sample_weight, rows, count)
            batch = Batch(*batch[:2], weight, reader.mean_weights(batch.y, weight, self._by_row))
        if self._steps_left <= 0:
            raise OverflowError(
                f"A member may take {MOST_STEPS:,} steps. To count from 0 again, with a fresh "
                "optimizer, use study.with_params(study.params).learner()."
            )
        with self._lock:
            self._steps_left, self._failed = self._steps_left - 1, None
            if self._is_whole:
                return self._opened[0].feed.step(batch)
            losses = np.full(count, np.nan, np.float32)
            with interrupts.held():
                for members, _, feed in self._opened:
                    losses[members] = feed.step(batch.take(members))
        return losses

    def __call__(self, X: ArrayLike) -> Floats:
        """Return (members, rows, ...), with what `net(x)` gives for each member.

        X is a matrix for all members, a matrix for each, or a single row, whose result has no axis
        of rows. A member that has failed gives NaN.
        """
        x = self._reader.x(X, self._count)
        if x.ndim == 1:
            return self(x[None])[:, 0]
        if (size := self._row_bytes * x.shape[-2]) > _SURE_BYTES:
            checks.require_memory("The predictions", size, "Pass fewer rows at a time.")
        with self._lock:
            if self._is_whole and x.size:
                values = self._finishes[0](self._opened[0].feed.outputs(x))
            else:
                values = np.full((self._count, x.shape[-2], *self._row_shape), np.nan)
                for own, finish in zip(self._opened, self._finishes, strict=True):
                    if x.size:
                        rows = x[own.members] if x.ndim == 3 else x
                        values[own.members] = finish(own.feed.outputs(rows))
            if self._failed is None:
                self._failed = self._diverged()
            if len(self._failed):
                values[self._failed] = np.nan
        return values

    def encode(self, X: Data) -> Floats[ROWS, COLUMNS]:
        """Turn the raw rows `X` into the matrix that the other methods take: see `Net.encode`."""
        return self._reader.encode(X)

    def study(self) -> "vn.Study":
        """Return a Study of the members as they are now, to save, evaluate or train further.

        Steps are not epochs: they add nothing to its history, and it has no scores after one.
        """
        with self._lock:
            return self._as_study(record_after(self._record, self._opened))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a new learner of the study, since trainers hold raw addresses."""
        return methodcaller("learner"), (self.study(),)

    def __repr__(self) -> str:
        specs = [own.trainer.job_spec for own in self._opened]
        places = dict.fromkeys(f"{spec.engine} on {spec.device.name}" for spec in specs)
        return f"<Learner of {self._count:,} members: {', '.join(places) or 'all have failed'}>"

    def _diverged(self) -> Ints[MEMBERS]:
        found = [own.members[own.trainer.progress["status"] != RUNNING] for own in self._opened]
        return found[0] if len(found) == 1 else np.concatenate([np.zeros(0, int), *found])
