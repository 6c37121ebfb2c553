"""Trains a job in launches of the kernel. The members' state stays on the card between them."""

import itertools
import math

import numpy as np

from vmapnets._engines.contract import (
    SUMS,
    Feed,
    JobSpec,
    Judged,
    OutOfMemory,
    Rows,
    Trainer,
    VectorName,
)
from vmapnets._engines.cuda.card import STREAMS, Buffer, Card, Launch
from vmapnets._engines.cuda.feed import CudaFeed
from vmapnets._engines.cuda.layout import BlockPlan, lay_out, shapes_of
from vmapnets._engines.cuda.members import Constants
from vmapnets._engines.cuda.records import MEMBER, SWEEP
from vmapnets._engines.cuda.shaped import Shaped, blocks_of
from vmapnets._engines.cuda.work import CYCLES_A_SECOND
from vmapnets._model.vectors import Vectors
from vmapnets._state.state import State, copied, has_best, words
from vmapnets._util.arrays import MEMBERS, Ints, Mask, Records
from vmapnets._util.grouping import distinct, offsets

# A desktop's driver kills a launch after two seconds, and Ctrl-C waits for the one under way.
LAUNCH_SECONDS = 0.1
_COPIES: dict[VectorName, int] = {"weights": 1, "best": 1, "moments": 2}  # floats per weight


class CudaTrainer(Trainer):
    def __init__(self, job_spec: JobSpec, card: Card, shaped: Shaped) -> None:
        super().__init__(job_spec)
        self.card, self.sizes = card, self.recipes.sizes()
        shapes, which = shapes_of(self.recipes)
        layouts = [lay_out(*shape, card.chip) for shape in shapes]
        general = [layout.block for layout in layouts]  # These blocks evaluate every member.
        training = blocks_of(shapes, general, shaped)
        for kernel in sorted({block.kernel for block in general + training}):
            card.load(kernel, job_spec.signals)
        self.judging = Launcher(card, general, which)
        self.training = Launcher(card, training, which) if shaped else self.judging
        self.constants = Constants(card, self.recipes, self.data, layouts, which)
        self.records, self.buffers = self.constants.records, dict[str, Buffer]()
        self._send_state(np.array([p.off_chip_floats for p in layouts])[which])
        self._train(~self.active & (self.records["begun"] == 0))  # This draws their weights.

    def advance(self) -> None:
        """Launch until some member ends a step, since handing a job back loses partial steps."""
        before = words(copied(self.progress))
        while self.active.any() and not self.signals.stop[0]:
            self._train(self.active)
            if (words(self.progress) != before).any():
                return

    def pause_at(self, epochs: Ints[MEMBERS]) -> None:
        super().pause_at(epochs)
        self.constants.recipes.write(self.recipes.table)

    def feed(self) -> Feed:
        return CudaFeed(self)

    def judge(self, members: Ints[MEMBERS], rows: Rows) -> Judged:
        """Evaluate in halves if the outputs do not fit, since halving the job would retrain it."""
        try:
            return self._judge(members, rows)
        except OutOfMemory as error:
            error.free_arrays()
            if len(members) == 1:
                raise
        halves = [self.judge(half, rows) for half in np.array_split(members, 2)]
        sums, outputs = zip(*halves, strict=True)
        joined = Vectors.of(itertools.chain(*outputs)) if rows.wants_outputs else None
        return Judged(np.concatenate(sums), joined)

    def _judge(self, members: Ints[MEMBERS], rows: Rows) -> Judged:
        split = self.recipes["split"][members]
        lists = self.constants.data.row_lists(split, rows.part)
        counts = self.data.splits.count[split, rows.part]
        taken = np.minimum(counts, rows.most)
        return self.judge_rows(members, lists, counts, taken, rows.wants_outputs)

    def judge_rows(
        self,
        members: Ints[MEMBERS],
        lists: Records[MEMBERS],
        counts: Ints[MEMBERS],
        taken: Ints[MEMBERS],
        wants_outputs: bool,
    ) -> Judged:
        """Evaluate each member on `taken` evenly spaced rows of the `counts` in its ROW_LIST."""
        card, records = self.card, self.records.take(members)
        records["judged"], records["judged_count"], records["judged_taken"] = lists, counts, taken
        sums = np.zeros((len(members), len(SUMS), self.recipes.architectures[0].targets))
        sweeps, each = np.zeros(len(members), SWEEP), np.arange(len(members))
        sent_sums, sent_sweeps = card.send(sums), card.send(sweeps)
        records["sums"], records["sweep"] = sent_sums.at(each), sent_sweeps.at(each)
        lengths = self.recipes.by_architecture(lambda a: a.outputs)[members] * taken
        if wants_outputs:
            outputs = card.empty((lengths.sum(),))
            records["outputs"] = outputs.at(offsets(lengths))
        while len(due := np.flatnonzero(sweeps["done"] < taken)):
            self.judging.run("judge", records.take(due), members[due], self.job_spec.round_seconds)
            sent_sweeps.read(sweeps)
        if not wants_outputs:
            return Judged(sent_sums.read(sums), None)
        flat = outputs.read(np.empty(lengths.sum(), np.float32))
        return Judged(sent_sums.read(sums), Vectors.packed(flat, lengths))

    def vectors(self, name: VectorName, final: bool) -> Vectors:
        sizes = _COPIES[name] * self.sizes
        flat = self.buffers[name].read(np.empty(sizes.sum(), np.float32))
        present = has_best(self.progress) if name == "best" else self.records["begun"]
        return Vectors.within(flat, offsets(sizes), sizes * present)

    def state(self, final: bool) -> State:
        """Fetch the loss histories, which nothing else reads, and return the state."""
        self.buffers["train_losses"].read(self.losses[0])
        if self.recipes["val_rows"].any():
            self.buffers["val_losses"].read(self.losses[1])
        return super().state(final)

    def _train(self, chosen: Mask[MEMBERS]) -> None:
        if len(members := np.flatnonzero(chosen)):
            records = self.records.take(members)
            self.training.run("train", records, members, self.job_spec.round_seconds)
            self.buffers["progress"].read(self.progress)
            self.records["begun"][members] = 1

    def _send_state(self, off_chip_floats: Ints[MEMBERS]) -> None:
        card, start, everyone = self.card, self.start, np.arange(len(self.records))
        self.records["begun"] = start.weights.lengths > 0
        self.records["history_start"] = start.progress["epoch"]
        for name, copies in _COPIES.items():
            sizes = copies * self.sizes
            self._attach(name, card.empty((sizes.sum(),)), offsets(sizes))
            if self.records["begun"].any():  # Moments that a saved file lacks become zero.
                self.buffers[name].write(getattr(start, name).spread(sizes, np.zeros))
        self._attach("gradient", card.empty((self.sizes.sum(),)), offsets(self.sizes))
        self._attach("off_chip", card.empty((off_chip_floats.sum(),)), offsets(off_chip_floats))
        self._attach("train_losses", card.empty(self.losses[0].shape), everyone)
        self._attach("val_losses", card.empty(self.losses[1].shape), everyone)
        self._attach("progress", card.send(self.progress), everyone)
        self._attach("sweep", card.send(np.zeros(len(everyone), SWEEP)), everyone)

    def _attach(self, name: str, buffer: Buffer, rows: Ints[MEMBERS]) -> None:
        self.buffers[name], self.records[name] = buffer, buffer.at(rows)


class Launcher:
    """Launches the kernels. A launch has one block size, so members of similar needs share one."""

    def __init__(self, card: Card, blocks: list[BlockPlan], which: Ints[MEMBERS]) -> None:
        self._card = card
        needs = [(b.kernel, b.threads, b.members, b.resident.bit_length()) for b in blocks]
        self._sizes, size_of = distinct(needs)
        self._size = size_of[which]
        self._resident = np.array([b.resident for b in blocks])[which]
        self._shared_bytes = np.array([b.shared_bytes for b in blocks])[which]

    def run(
        self, job: str, records: Records[MEMBERS], members: Ints[MEMBERS], seconds: float
    ) -> None:
        """Run "train" or "judge" for about `seconds`. `records` has a MEMBER for each member."""
        card, order = self._card, np.argsort(self._size[members], kind="stable")
        members, sent = members[order], card.send(records.take(order))
        size_of = self._size[members]
        sizes, starts, counts = np.unique(size_of, return_index=True, return_counts=True)
        most_bytes = np.maximum.reduceat(self._shared_bytes[members], starts)
        fewest = np.minimum.reduceat(self._resident[members], starts)
        table = np.column_stack([sizes, starts, counts, most_bytes, fewest]).tolist()
        launches, load = [], 0.0
        for size, start, count, shared_bytes, resident in table:
            kernel, threads, each, _ = self._sizes[size]
            first, blocks = sent.address + start * MEMBER.itemsize, -(-count // each)
            launches.append(Launch(kernel, job, first, count, blocks, threads, shared_bytes))
            load += blocks / resident / card.chip.multiprocessors
        # Blocks that do not fit wait for others to end, and so do launches that share a stream.
        turns = max(math.ceil(load), math.ceil(len(launches) / STREAMS))
        cycles = int(min(seconds, LAUNCH_SECONDS) * CYCLES_A_SECOND / turns)
        card.run(launches, cycles)
