"""The fused engine: turns a job into packs and hands them to the kernel."""

from typing import Any

import numpy as np

from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.contract import Signals, Trainer
from vmapnets._engines.fused import cache, layout
from vmapnets._engines.fused.host import LANES, round_up
from vmapnets._engines.inputs import member_inputs
from vmapnets._members.recipes import RECIPE, Recipes
from vmapnets._members.state import PROGRESS, State, cut, lengths, offsets
from vmapnets._settings.mlp import ACTIVATIONS, LOSS_TASKS
from vmapnets._settings.table import groups

_ROUND = 1_500_000_000  # weights times rows: about a fifth of a second
_ROW_OVERHEAD = 200  # what a row costs beyond its weights, in the same unit


class FusedTrainer(Trainer):
    """Every array that the kernel has the address of is an attribute, and so stays alive."""

    def __init__(
        self, recipes: Recipes, state: State, data: Dataset, signals: Signals, lanewise: bool
    ) -> None:
        super().__init__(recipes, state, data, signals)
        self.run, self.lanewise = cache.kernel(signals), lanewise
        self.sizes = recipes.sizes()
        self.starts = offsets(self.sizes)
        self.weights = _joined(recipes.weights_or_initial(state.weights), self.sizes)
        self.best = _joined(state.best, self.sizes)
        self.moments = _joined(state.moments, 2 * self.sizes)
        self.inputs = member_inputs(recipes, data, round_up(max(map(len, recipes.selections))))
        self.networks = self._lay_out()
        self.columns = self._columns()
        self.packs, self.lanes = self._pack(np.flatnonzero(self.active))

    def advance(self) -> None:
        still = self.active[self.lanes]
        if self.lanewise and (still.any(axis=1) != still.all(axis=1)).any():
            self.packs, self.lanes = self._pack(np.flatnonzero(self.active))
        elif not still.all():
            self.packs, self.lanes = self.packs[still[:, 0]], self.lanes[still[:, 0]]
        self.run(self.packs, self._tables(VALIDATION), _ROUND, 0, 0, _address(self.signals.stop))
        real = np.arange(self.lanes.shape[1]) < self.packs["members"][:, None]
        members = self.lanes[real]
        for name in PROGRESS.names or ():
            self.progress[name][members] = self.packs[name][:, : real.shape[1]][real]

    def vectors(self, final: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        has_best = np.isfinite(self.progress["best_loss"])
        parts = (self.weights, 1, 1), (self.best, 1, has_best), (self.moments, 2, 2)
        weights, best, moments = (
            cut(flat if final else flat.copy(), spacing * self.starts, length * self.sizes)
            for flat, spacing, length in parts
        )
        return weights, best, moments

    def outputs(self, members: np.ndarray, part: int, first: int, count: int) -> np.ndarray:
        width = self.recipes.architectures[self.recipes["architecture"][members[0]]].widths[-1]
        results = np.zeros((len(members), width, count), np.float32)
        addresses = np.zeros(len(self.recipes), np.int64)
        addresses[members] = _rows(results, np.arange(len(members)))
        has_best, split = np.isfinite(self.progress["best_loss"]), self.recipes["split"]
        packs, _ = self._pack(
            members,
            results=addresses,
            saved_best=np.where(
                has_best, self.columns["saved_best"], self.columns["saved_weights"]
            ),
            judged_list=_rows(self.data.splits.rows, self.data.splits.start[split, part]),
            val_rows=self.data.splits.count[split, part],
        )
        self.run(packs, self._tables(part), 0, first, count, 0)
        return results

    def _lay_out(self) -> np.ndarray:
        """A NETWORK for each architecture. They take turns in one workspace."""
        architectures = self.recipes.architectures
        self.layouts = [layout.lay_out(a.widths, a.targets, self.lanewise) for a in architectures]
        self.workspace = np.empty(max(plan.floats for plan in self.layouts) + 16, np.float32)
        self.workspace = self.workspace[-_address(self.workspace) % 64 // 4 :]
        base = _address(self.workspace)
        self.layers = np.concatenate([plan.layers for plan in self.layouts], dtype=layout.LAYER)
        for name in layout.LAYER_BUFFERS:
            self.layers[name] += base
        records, address = [], _address(self.layers)
        for a, plan in zip(architectures, self.layouts, strict=True):
            kinds = ACTIVATIONS.index(a.activation), list(LOSS_TASKS).index(str(a.loss))
            cost = (a.size + _ROW_OVERHEAD) * (LANES // 2 if self.lanewise else 1)
            head = address, len(plan.layers), a.targets, *kinds, a.optimizer == "sgd"
            records.append((*head, plan.chunk, plan.pitch, cost, *(base + b for b in plan.buffers)))
            address += plan.layers.nbytes
        return np.array(records, layout.NETWORK)

    def _columns(self) -> dict[str, np.ndarray]:
        """The fields of PACK that are fixed for each member."""
        recipes, splits, inputs = self.recipes, self.data.splits, self.inputs
        columns = {name: recipes[name] for name in RECIPE.names or ()}
        for name in ("beta1", "beta2"):
            columns[f"log_{name}"] = np.log(np.maximum(recipes[name].astype(np.float64), 1e-37))
        for name in ("x_mean", "x_factor", "x_fill", "source", "level", "y_mean", "y_factor"):
            columns[name] = _rows(getattr(inputs, name), inputs.row)
        before = 4 * self.start.progress["epoch"].astype(np.int64)
        return columns | {
            "direct": inputs.direct[inputs.row],
            "train_list": _rows(splits.rows, splits.start[recipes["split"], TRAIN]),
            "judged_list": _rows(splits.rows, splits.start[recipes["split"], VALIDATION]),
            "saved_weights": _rows(self.weights, self.starts),
            "saved_best": _rows(self.best, self.starts),
            "saved_moments": _rows(self.moments, 2 * self.starts),
            "train_losses": _rows(self.losses[0], np.arange(len(recipes))) - before,
            "val_losses": _rows(self.losses[1], np.arange(len(recipes))) - before,
        }

    def _pack(self, members: np.ndarray, **changed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The packs of these members, and (packs, LANES or 1) the member in each lane."""
        lanes, sizes = members[:, None], np.ones(len(members), np.int64)
        if self.lanewise and len(members):
            recipes = self.recipes
            members = members[
                np.lexsort((recipes["rows"][members], recipes["batch_size"][members]))
            ]
            runs = [members[group] for group in groups(recipes["architecture"][members])]
            lanes = np.concatenate([np.r_[run, [run[-1]] * (-len(run) % LANES)] for run in runs])
            lanes = lanes.astype(np.int64).reshape(-1, LANES)
            sizes = 1 + (lanes[:, 1:] != lanes[:, :-1]).sum(axis=1)
        packs = np.zeros(len(lanes), layout.PACK)
        progress: dict[str, Any] = {name: self.progress[name] for name in PROGRESS.names or ()}
        for name, column in (self.columns | progress | changed).items():
            packs[name] = column[lanes]
        networks = self.networks[self.recipes["architecture"][lanes[:, 0]]]
        for name in layout.NETWORK.names or ():
            packs[name] = networks[name]
        packs["members"], packs["lanewise"] = sizes, self.lanewise
        packs["vector_rows"] = 1 if self.lanewise else LANES
        if self.lanewise:
            packs["pause_epoch"] *= np.arange(LANES) < sizes[:, None]
        else:
            packs["lane_row"] = np.arange(LANES)
        return packs, lanes

    def _tables(self, judged: int) -> np.ndarray:
        return np.array([_table(self.data.table), _table(self.data.table_of(judged))], layout.TABLE)


def _table(table: Table) -> tuple[int, ...]:
    x, y = ((_address(m), m.strides[0], m.itemsize == 8) for m in (table.x, table.y))
    return *x, *y, 0 if table.weight is None else _address(table.weight)


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The address of each of these rows."""
    return _address(array) + array.strides[0] * rows.astype(np.int64)


def _joined(vectors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The vectors end to end, with zeros for the empty ones."""
    present = lengths(vectors) > 0
    flat = np.zeros(sizes.sum(), np.float32)
    if present.all():
        np.concatenate(vectors.tolist(), out=flat)
    elif present.any():
        flat[np.repeat(present, sizes)] = np.concatenate(vectors[present].tolist())
    return flat
