"""The fused engine's trainer, which allocates a job's memory and gives the kernel its addresses."""

import ctypes
import itertools

import numpy as np

from vmapnets._data.dataset import Table
from vmapnets._data.encode.encodings import Flags
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.contract import SUMS, JobSpec, Judged, Rows, Trainer, VectorName
from vmapnets._engines.fused import layout
from vmapnets._engines.fused.kernel.records import JOB, PACK, PACK_PARTS, PLACES, TABLE
from vmapnets._engines.fused.layout import packed, reading_of, runs, shapes_of
from vmapnets._engines.fused.parts import Part, of_architecture
from vmapnets._engines.host import LANES
from vmapnets._engines.inputs import inputs_by_width
from vmapnets._model.vectors import Vectors
from vmapnets._state.state import copied, has_best
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask, N, Records, Values
from vmapnets._util.grouping import combinations, offsets

_WORK_A_SECOND = 7.5e9  # weights times rows
_LINE_BYTES = 64
# A table of scaled rows must serve so many epochs in all, and fit in this share of the memory.
_EPOCHS_FOR_A_TABLE, _TABLE_SHARE = 8, 1 / 32
_READ = ("x_mean", "x_factor", "x_fill", "source", "level", "means", "y_mean", "y_factor")
# Numba passes the addresses of a result and of an error first. A call releases the GIL.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class FusedTrainer(Trainer):
    """Keeps each array whose address the kernel holds as an attribute, so that it stays alive."""

    def __init__(self, job_spec: JobSpec, parts: dict[Part, int], lanewise: bool) -> None:
        super().__init__(job_spec)
        recipes, state = self.recipes, self.start
        self.parts, self.lanewise = parts, lanewise
        self.sizes = recipes.sizes()
        self.starts = offsets(self.sizes)
        self.weights = state.weights.spread(self.sizes, np.empty)
        # The kernel reads these only for members that have begun, and a file may lack them.
        blank = np.zeros if state.weights.lengths.any() else np.empty
        self.best = state.best.spread(self.sizes, blank)
        self.moments = state.moments.spread(2 * self.sizes, blank)
        self.shapes, self.shape = shapes_of(recipes, lanewise)
        overrun = max(how.overrun for _, how in self.shapes)
        self.inputs = inputs_by_width(recipes, self.data, LANES, overrun)
        self.inner_folds, self.lists = self.data.inner_folds, list[Ints]()
        self.limits = recipes.init_limits()
        self.order = np.arange(len(recipes), dtype=np.int32)
        if lanewise:  # neighbours share a pack, which is as slow as its longest member
            keys = recipes["split"], recipes["rows"], recipes["batch_size"], self.shape
            self.order = np.lexsort(keys).astype(np.int32)
        self._lay_out()
        self.places = self._places()
        self._train(~self.active & (self.places["begun"] == 0), np.zeros(1, np.int32))  # no steps

    def advance(self) -> None:
        self._train(self.active, self.signals.stop)

    def judge(self, members: Ints[MEMBERS], rows: Rows) -> Judged:
        splits, split = self.data.splits, self.recipes["split"]
        sums = np.zeros((len(members), len(SUMS), self.recipes.architectures[0].targets))
        places, outputs = copied(self.places), None
        places["judged_list"] = _rows(splits.rows, splits.start[split, rows.part])
        places["judged_rows"] = counts = splits.count[split, rows.part]
        places["sums"][members] = _rows(sums, np.arange(len(members)))
        if rows.wants_outputs:
            widths = self.recipes.by_architecture(lambda architecture: architecture.outputs)
            lengths = (widths * np.minimum(counts, rows.most))[members]
            results = np.empty(lengths.sum(), np.float32)
            outputs = Vectors.packed(results, lengths)
            places["results"][members] = _rows(results, outputs.starts)
        chosen = np.zeros(len(places), bool)
        chosen[members] = True
        self._run("judge", chosen, places, rows.part, self.signals.stop, rows.most)
        return Judged(sums, outputs)

    def vectors(self, name: VectorName, final: bool) -> Vectors:
        flat, copies = getattr(self, name), 2 if name == "moments" else 1
        present = has_best(self.progress) if name == "best" else self.places["begun"]
        flat = flat if final else flat.copy()
        return Vectors.within(flat, copies * self.starts, copies * self.sizes * present)

    def _train(self, chosen: Mask[MEMBERS], stop: Ints[N]) -> None:
        if chosen.any():
            self._run("train", chosen, self.places, VALIDATION, stop, 0)

    def _run(
        self,
        name: str,
        chosen: Mask[MEMBERS],
        places: Records[MEMBERS],
        part: int,
        stop: Ints[N],
        most: int,
    ) -> None:
        members = self.order[chosen[self.order]]
        tables = np.array(
            [self._table(self.data.table), self._table(self.data.table_of(part))], TABLE
        )
        arrays = self.recipes.table, self.progress, places, tables, self.pack, stop, members
        budget = int(self.job_spec.round_seconds * _WORK_A_SECOND)
        job = np.array(
            [
                (
                    *map(_address, arrays),
                    len(members),
                    self.lanewise,
                    self.parts[Part("open_pack")],
                    budget,
                    most,
                )
            ],
            JOB,
        )
        spare = ctypes.byref(ctypes.c_void_p())
        _ENTRY(self.parts[Part(name)])(spare, spare, _address(job))

    def _lay_out(self) -> None:
        """Make a NETWORK record for each shape. All shapes take turns in one workspace."""
        self.layouts = [layout.lay_out(*shape, self.lanewise) for shape in self.shapes]
        self.pack = _aligned(PACK.itemsize // 4).view(PACK)
        self.workspace = _aligned(max(plan.floats for plan in self.layouts))
        self.layers, self.networks = layout.placed(self.layouts, _address(self.workspace))
        self.networks["layers"] += _address(self.layers)
        shared = {part.name: address for part, address in self.parts.items()}
        for name in PACK_PARTS:
            self.networks[name] = shared.get(name, 0)
        for alike in zip(*(of_architecture(a) for a, _ in self.shapes), strict=True):
            self.networks[alike[0].name] = [self.parts.get(part, 0) for part in alike]
        levels = [a.loss.levels or (0.0,) for a, _ in self.shapes]
        self.levels = np.fromiter(itertools.chain(*levels), np.float32)
        self.networks["levels"] = _rows(self.levels, offsets(np.array(list(map(len, levels)))))

    def _places(self) -> Records[MEMBERS]:
        splits, split = self.data.splits, self.recipes["split"]
        places = np.zeros(len(split), PLACES)
        places["network"] = _rows(self.networks, self.shape)
        places["begun"] = self.start.weights.lengths > 0
        places["limits"] = _rows(self.limits, np.arange(len(split)))
        places["train_list"] = _rows(splits.rows, splits.start[split, TRAIN])
        places["judged_list"] = _rows(splits.rows, splits.start[split, VALIDATION])
        self._place_inputs(places)
        if Part("scale_rows") in self.parts:
            self._place_scaled_rows(places)
        places["saved_weights"] = _rows(self.weights, self.starts)
        places["saved_best"] = _rows(self.best, self.starts)
        places["saved_moments"] = _rows(self.moments, 2 * self.starts)
        # The kernel indexes by epoch, and `losses` begins at the epoch where this job starts.
        before = 4 * self.start.progress["epoch"].astype(np.int64)
        for name, losses in zip(("train_losses", "val_losses"), self.losses, strict=True):
            places[name] = _rows(losses, np.arange(len(split))) - before
        return places

    def _place_inputs(self, places: Records[MEMBERS]) -> None:
        recipes, all_inputs = self.recipes, self.data.inputs
        all_counts = recipes.input_counts_by_selection
        for members, inputs in self.inputs:
            places["direct"][members] = inputs.direct[inputs.row]
            for name in _READ:
                places[name][members] = _rows(getattr(inputs, name), inputs.row)
            if any(counts.ramps for counts in all_counts):
                self.lists.append(runs(inputs.source))
                places["runs"][members] = _rows(self.lists[-1], inputs.row)
        starts = np.zeros((len(recipes.selections), 3), np.int64)
        for own, chosen, counts in zip(starts, recipes.selections, all_counts, strict=True):
            own[:2] = counts.values + counts.ramps, len(chosen) - counts.flags
            if reading_of(counts, self.lanewise).lookups:
                flags = Flags.of(all_inputs.source[chosen], all_inputs.level[chosen])
                self.lists.append(packed(flags))
                own[2] = _address(self.lists[-1])
        for name, column in zip(("means_start", "flags_start", "flags"), starts.T, strict=True):
            places[name] = column.take(recipes["selection"])

    def _place_scaled_rows(self, places: Records[MEMBERS]) -> None:
        """Number the ways in which members read rows, where a table of them repays its filling."""
        recipes, floats = self.recipes, layout.scaled_floats(self.recipes, self.lanewise)
        way = combinations(places["x_mean"], recipes["target"])[1]
        epochs = np.bincount(way, recipes.steps_left(self.progress) / recipes["batches"])
        is_used = (floats > 0) & (epochs[way] >= _EPOCHS_FOR_A_TABLE)
        is_used &= 4 * floats <= self.job_spec.device.memory * _TABLE_SHARE
        places["scaling"] = (way + 1) * is_used
        self.scaled = _aligned(int((floats * is_used).max()))
        self.pack["scaled"], self.pack["scaled_for"] = _address(self.scaled), 0

    def _table(self, table: Table) -> tuple[int, ...]:
        x, y = ((_address(m), m.strides[0], m.itemsize == 8) for m in (table.x, table.y))
        data = self.data
        others = table.weight, data.splits.rows, self.inner_folds, data.scaling.level_means
        reader = self.parts[Part("read_numbers", table.x.dtype.name)]
        return *x, *y, *(0 if array is None else _address(array) for array in others), reader


def _address(array: Values) -> int:
    return array.ctypes.data


def _rows(array: Values, rows: Ints[N]) -> Ints[N]:
    """Return the address of each of these rows."""
    return _address(array) + np.int64(array.strides[0]) * rows


def _aligned(floats: int) -> Floats[N]:
    """Allocate so many floats, starting on a cache line."""
    memory = np.empty(floats + _LINE_BYTES // 4, np.float32)
    return memory[-_address(memory) % _LINE_BYTES // 4 :][:floats]
