"""Which members share a compiled program: padding wastes time, and so does each compile."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vmapnets._engines.fused.host import LANES
from vmapnets._engines.stacked.form import Form, bucket
from vmapnets._members.recipes import Recipes
from vmapnets._plan import costs
from vmapnets._settings.table import combinations, distinct, groups

# A tile stays about in a core's own caches, which are larger where the vectors are wider.
_TILE_BYTES, _LARGEST_TILE = 4.5e6 if LANES == 16 else 1.6e6, 256
_LANEWISE_SIZE, _LANEWISE_BATCH, _LANEWISE_MEMBERS = 64, 16, 32

# The tile sizes that each form has run with on each GPU, in this process.
_warm: dict[tuple[Form, str], set[int]] = {}


@dataclass(frozen=True, eq=False)
class Stack:
    form: Form
    members: np.ndarray = field(repr=False)

    def terms(self) -> tuple[Any, Any, Any]:
        return *costs.shape_terms(np.array(self.form.architecture.widths)), np.float64(
            self.form.batch
        )

    def step(self, kind: str) -> float:
        return float(costs.stacked_step(kind, *self.terms()))

    def latency(self, kind: str) -> float:
        return costs.stacked_latency(kind, len(self.form.architecture.widths) - 1)

    @property
    def member_bytes(self) -> float:
        return float(costs.stacked_bytes(*self.terms()))

    def cpu_form(self) -> Form:
        architecture = self.form.architecture
        narrow = architecture.size <= _LANEWISE_SIZE and self.form.batch <= _LANEWISE_BATCH
        many = len(self.members) >= _LANEWISE_MEMBERS
        return self.form._replace(lanewise=narrow and many and not architecture.is_custom)

    def cpu_tile(self, threads: int, memory: float) -> int:
        size, units, batch = self.terms()
        fits = min(_TILE_BYTES / (4 * (5 * size + 3 * batch * units)), memory / self.member_bytes)
        largest = min(2 ** int(np.log2(max(fits, 1))), _LARGEST_TILE)
        return min(largest, max(bucket(-(-len(self.members) // threads), 1), min(largest, 4)))

    def gpu_tile(self, name: str, members: int, steps: int, memory: float) -> int:
        """A round size for this many members, or one that is compiled already and wastes less."""
        fits = max(members, int(memory / self.member_bytes))
        own, ready = min(bucket(members), fits), [t for t in self.warm_tiles(name) if t <= fits]
        if members == len(self.members) and len(ready) <= 2:
            # A whole stack is likely to come again, so it deserves a size that suits it.
            ready = [tile for tile in ready if members <= tile <= 2 * own]

        def seconds(tile: int) -> float:
            step = -(-members // tile) * (self.latency("gpu") + tile * self.step("gpu"))
            return steps * step + (tile not in ready) * costs.COMPILE_SECONDS["gpu"]

        return min([*sorted(ready), own], key=seconds)

    def warm_tiles(self, name: str) -> set[int]:
        return _warm.get((self.form, name), set())

    def note_warm(self, name: str, tile: int) -> None:
        _warm[self.form, name] = self.warm_tiles(name) | {tile}


def any_warm() -> bool:
    return bool(_warm)


def make_stacks(recipes: Recipes, members: np.ndarray, kind: str) -> list[Stack]:
    """Group `members` by what cannot be padded, then split each group while that pays."""
    families = distinct(
        [
            # A user's optimizer may depend on shapes, so its networks are never padded.
            a if callable(a.optimizer) else a._replace(widths=(len(a.widths), a.widths[-1]))
            for a in recipes.architectures
        ]
    )[1]
    stacks = []
    for group in groups(families[recipes["architecture"][members]]):
        table = recipes.table[members[group]]
        first, kinds = combinations(table["architecture"], table["batch_size"], table["batches"])
        steps = (table["last_epoch"] - table["first_epoch"]) * table["batches"].astype(float)
        longest = np.zeros(len(first))
        np.maximum.at(longest, kinds, steps)
        widths = [recipes.architectures[a].widths for a in table["architecture"][first]]
        extents = np.column_stack([widths, table["batch_size"][first], longest])
        loads = np.column_stack([np.bincount(kinds), np.bincount(kinds, steps)])
        for part in _partition(extents, loads, kind):
            stacks.append(_stack(recipes, members[group[np.isin(kinds, part)]], extents[part]))
    return stacks


def _partition(extents: np.ndarray, loads: np.ndarray, kind: str) -> list[np.ndarray]:
    """`extents` has widths, batch size and steps; `loads` has members and their sum of steps."""

    def prefix_costs(order: np.ndarray) -> np.ndarray:
        top, load = np.maximum.accumulate(extents[order]), np.cumsum(loads[order], axis=0)
        step = costs.stacked_step(kind, *costs.shape_terms(top[:, :-2]), top[:, -2])
        if kind == "gpu":  # every member is carried along for as long as the longest
            return top[:, -1] * (costs.stacked_latency(kind, top.shape[1] - 3) + load[:, 0] * step)
        return load[:, 1] * step

    done, todo = [], [np.arange(len(extents))]
    while todo:
        part = todo.pop()
        best, halves = costs.COMPILE_SECONDS[kind], None
        for axis in range(extents.shape[1] if len(part) > 1 else 0):
            order = part[np.argsort(extents[part, axis], kind="stable")]
            below, above = prefix_costs(order), prefix_costs(order[::-1])[::-1]
            saved = below[-1] - below[:-1] - above[1:]
            if saved.max() > best:
                best, halves = saved.max(), np.split(order, [saved.argmax() + 1])
        if halves:
            todo += halves
        else:
            done.append(part)
    return done


def _stack(recipes: Recipes, members: np.ndarray, extents: np.ndarray) -> Stack:
    table, top = recipes.table[members], extents.max(axis=0).astype(int).tolist()
    form = Form(
        recipes.architectures[table["architecture"][0]]._replace(widths=tuple(top[:-2])),
        batch=bucket(top[-2] + top[-2] % 2),
        lanewise=False,
        padded=bool((extents[:, :-2] != top[:-2]).any()),
        shuffled=bool((table["batches"] > 1).any()),
        dropout=bool(table["drop_below"].any()),
        clipped=bool(np.isfinite(table["clip"]).any()),
        bootstrap=bool(table["bootstrap"].any()),
        validates=bool(table["val_rows"].any()),
        patient=bool(table["patience"].any()),
    )
    return Stack(form, members)
