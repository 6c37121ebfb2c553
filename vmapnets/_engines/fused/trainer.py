"""The fused engine's trainer, which allocates a job's memory and gives the kernel its addresses."""

from collections.abc import Callable

import numpy as np

from vmapnets._data.dataset import Table
from vmapnets._data.encode.encodings import Flags
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.contract import SUMS, Feed, JobSpec, Judged, Rows, Trainer, VectorName
from vmapnets._engines.fused import layout
from vmapnets._engines.fused.feed import FusedFeed
from vmapnets._engines.fused.kernel.records import PLACES
from vmapnets._engines.fused.layout import packed, reading_of, runs, shapes_of
from vmapnets._engines.fused.parts import READERS, Part
from vmapnets._engines.fused.workspace import (
    FORWARD_SHARE,
    WORK_A_SECOND,
    Crew,
    address,
    entry_at,
    row_addresses,
)
from vmapnets._engines.host import LANES
from vmapnets._engines.inputs import inputs_by_width
from vmapnets._model.vectors import Vectors
from vmapnets._state.state import copied, has_best
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask, N, Records
from vmapnets._util.grouping import combinations, offsets

# A table of scaled rows must serve so many epochs in all, and fit in this share of the memory.
_EPOCHS_FOR_A_TABLE, _TABLE_SHARE = 8, 1 / 32
_READ = ("x_mean", "x_factor", "x_fill", "source", "level", "means", "y_mean", "y_factor")

Loader = Callable[[frozenset[Part]], dict[Part, int]]  # returns the addresses of the kernel's parts


class FusedTrainer(Trainer):
    """Keeps each array whose address the kernel holds as an attribute, so that it stays alive."""

    def __init__(
        self, job_spec: JobSpec, load: Loader, parts: frozenset[Part], lanewise: bool
    ) -> None:
        super().__init__(job_spec)
        recipes, state = self.recipes, self.start
        self.load, self.parts, self.lanewise = load, load(parts), lanewise
        self.sizes = recipes.sizes()
        self.starts = offsets(self.sizes)
        total = int(self.sizes.sum())
        if state.weights.lengths.any():  # A file may lack a member's moments, which are then zero.
            self.weights = state.weights.spread(self.sizes, np.empty)
            self.best = state.best.spread(self.sizes, np.zeros)
            self.moments = state.moments.spread(2 * self.sizes, np.zeros)
        else:  # The C library tends to reuse one large block, and to give back several small ones.
            block = np.empty(4 * total, np.float32)
            self.weights, self.moments, self.best = (
                block[:total],
                block[total:-total],
                block[-total:],
            )
        self.shapes, self.shape = shapes_of(recipes, lanewise)
        overrun = max(how.overrun for _, how in self.shapes)
        self.inputs = inputs_by_width(recipes, self.data, LANES, overrun)
        self.lists = list[Ints]()
        self.limits = recipes.init_limits()
        self.order = np.arange(len(recipes), dtype=np.int32)
        if lanewise:  # neighbours share a pack, which is as slow as its longest member
            keys = recipes["split"], recipes["rows"], recipes["batch_size"], self.shape
            self.order = np.lexsort(keys).astype(np.int32)
        self.places = self._places()
        scaled = self._number_scalings() if Part("scale_rows") in parts else 0
        self.crew = Crew(
            self.shapes, lanewise, self.parts, scaled, min(job_spec.threads, len(recipes))
        )
        self.tables = [self._table(t) for t in (self.data.table, self.data.validation_data) if t]
        self._train(~self.active & (self.places["begun"] == 0), np.zeros(1, np.int32))  # no steps

    def advance(self) -> None:
        self._train(self.active, self.signals.stop)

    def judge(self, members: Ints[MEMBERS], rows: Rows) -> Judged:
        splits, split = self.data.splits, self.recipes["split"]
        sums = np.zeros((len(members), len(SUMS), self.recipes.architectures[0].targets))
        places, outputs = copied(self.places), None
        places["judged_list"] = row_addresses(splits.rows, splits.start[split, rows.part])
        places["judged_rows"] = counts = splits.count[split, rows.part]
        places["sums"][members] = row_addresses(sums, np.arange(len(members)))
        if rows.wants_outputs:
            widths = self.recipes.by_architecture(lambda architecture: architecture.outputs)
            lengths = (widths * np.minimum(counts, rows.most))[members]
            results = np.empty(lengths.sum(), np.float32)
            outputs = Vectors.packed(results, lengths)
            places["results"][members] = row_addresses(results, outputs.starts)
        chosen = np.zeros(len(places), bool)
        chosen[members] = True
        work = np.minimum(counts, rows.most) * FORWARD_SHARE
        self._run("judge", chosen, work, places, rows.part, self.signals.stop, rows.most)
        return Judged(sums, outputs)

    def vectors(self, name: VectorName, final: bool) -> Vectors:
        flat, copies = getattr(self, name), 2 if name == "moments" else 1
        present = has_best(self.progress) if name == "best" else self.places["begun"]
        flat = flat if final else flat.copy()
        return Vectors.within(flat, copies * self.starts, copies * self.sizes * present)

    def feed(self) -> Feed:
        return FusedFeed(self)

    def _train(self, chosen: Mask[MEMBERS], stop: Ints[N]) -> None:
        if chosen.any():
            rows = self.recipes.steps_left(self.progress) * self.recipes["batch_size"].astype(float)
            self._run("train", chosen, rows + LANES, self.places, VALIDATION, stop, 0)

    def _run(
        self,
        name: str,
        chosen: Mask[MEMBERS],
        rows: Floats[MEMBERS],
        places: Records[MEMBERS],
        part: int,
        stop: Ints[N],
        most: int,
    ) -> None:
        """Call a part of the kernel. Each member has as much work as training on `rows` rows."""
        members, crew = self.order[chosen[self.order]], self.crew
        threads = crew.threads_for((crew.row_costs[self.shape] * rows).sum(where=chosen))
        budget = int(self.job_spec.round_seconds * WORK_A_SECOND)
        tables = self.tables[0], self.tables[-1 if part == VALIDATION else 0]
        arrays = self.recipes.table, self.progress, places, stop, *tables
        fields = address(members), len(members), budget, *map(address, arrays), most, 0
        crew.run(entry_at(self.parts[Part(name)]), threads, fields)

    def _places(self) -> Records[MEMBERS]:
        splits, split = self.data.splits, self.recipes["split"]
        places = np.zeros(len(split), PLACES)
        places["network"] = self.shape
        places["begun"] = self.start.weights.lengths > 0
        places["limits"] = row_addresses(self.limits, np.arange(len(split)))
        places["train_list"] = row_addresses(splits.rows, splits.start[split, TRAIN])
        places["judged_list"] = row_addresses(splits.rows, splits.start[split, VALIDATION])
        self._place_inputs(places)
        places["saved_weights"] = row_addresses(self.weights, self.starts)
        places["saved_best"] = row_addresses(self.best, self.starts)
        places["saved_moments"] = row_addresses(self.moments, 2 * self.starts)
        # The kernel indexes by epoch, and `losses` begins at the epoch where this job starts.
        before = 4 * self.start.progress["epoch"].astype(np.int64)
        for name, losses in zip(("train_losses", "val_losses"), self.losses, strict=True):
            places[name] = row_addresses(losses, np.arange(len(split))) - before
        return places

    def _place_inputs(self, places: Records[MEMBERS]) -> None:
        recipes, all_inputs = self.recipes, self.data.inputs
        all_counts = recipes.input_counts_by_selection
        for members, inputs in self.inputs:
            places["direct"][members] = inputs.direct[inputs.row]
            for name in _READ:
                places[name][members] = row_addresses(getattr(inputs, name), inputs.row)
            if any(counts.ramps for counts in all_counts):
                self.lists.append(runs(inputs.source))
                places["runs"][members] = row_addresses(self.lists[-1], inputs.row)
        starts = np.zeros((len(recipes.selections), 3), np.int64)
        for own, chosen, counts in zip(starts, recipes.selections, all_counts, strict=True):
            own[:2] = counts.values + counts.ramps, len(chosen) - counts.flags
            if reading_of(counts, self.lanewise).lookups:
                flags = Flags.of(all_inputs.source[chosen], all_inputs.level[chosen])
                self.lists.append(packed(flags))
                own[2] = address(self.lists[-1])
        for name, column in zip(("means_start", "flags_start", "flags"), starts.T, strict=True):
            places[name] = column.take(recipes["selection"])

    def _number_scalings(self) -> int:
        """Fill in `scaling` where a table repays its filling, and return the largest one's size."""
        places, recipes = self.places, self.recipes
        floats = layout.scaled_floats(recipes, self.lanewise)
        way = combinations(places["x_mean"], recipes["target"])[1]
        epochs = np.bincount(way, recipes.steps_left(self.progress) / recipes["batches"])
        is_used = (floats > 0) & (epochs[way] >= _EPOCHS_FOR_A_TABLE)
        is_used &= 4 * floats <= self.job_spec.device.memory * _TABLE_SHARE
        places["scaling"] = (way + 1) * is_used
        return int((floats * is_used).max())

    def _table(self, table: Table) -> Ints[N]:
        """Return the fields of a TABLE."""
        x, y = ((address(m), m.strides[0], 0, m.itemsize == 8) for m in (table.x, table.y))
        lists = self.data.splits.rows, self.data.inner_folds, self.data.scaling.level_means
        reader = self.parts[READERS[table.x.itemsize]]
        return np.array([*x, *y, address(table.weight), 0, *map(address, lists), reader], np.int64)
