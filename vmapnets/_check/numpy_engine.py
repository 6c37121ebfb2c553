"""An engine in plain NumPy, one member at a time, with which a GPU's results are compared.

It is slow and needs no compile, so a self-test does not have to wait for the CPU's kernel. It runs
the package's rules with NumPy as their `xp`, and is also the smallest example of an engine.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.encode.target_means import INNER_FOLDS, NO_INNER_FOLD
from vmapnets._data.read.inputs import IS_MISSING, MEAN, RAMP, ROBUST, is_flag
from vmapnets._data.splits import TRAIN, VALIDATION, spaced
from vmapnets._engines.contract import (
    CPU,
    ERROR,
    LOSS,
    RIGHT,
    SUMS,
    Batch,
    Cost,
    Description,
    Device,
    Feed,
    Found,
    Group,
    JobSpec,
    Judged,
    Request,
    Rows,
    Trainer,
    VectorName,
)
from vmapnets._engines.inputs import member_inputs
from vmapnets._engines.kinds import ADAM_EPSILON
from vmapnets._engines.startup import Startup
from vmapnets._model.vectors import Vectors
from vmapnets._rules import hashing, stopping
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.losses import DEFAULT_LOSSES, LOSSES, LossKind, LossSpec
from vmapnets._rules.schedules import SCHEDULES, stage
from vmapnets._rules.stopping import DIVERGED, RUNNING
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, OUTPUTS, ROWS, Floats, Ints

STEP_SECONDS = 1e-4


@dataclass(frozen=True)
class NumpyEngine:
    """The engine is its own only `Group`, so this class implements both protocols."""

    device: Device = CPU
    step_seconds: float = STEP_SECONDS
    name: ClassVar[str] = "numpy"
    engine: ClassVar[str] = name
    grain: ClassVar[int] = 1
    start_seconds: ClassVar[float] = 0.0

    def devices(self, request: Request) -> Found:
        if request.kind == self.device.kind:
            return Found([self.device])
        return Found([], f"the {self.name} engine has no GPU")

    def refusals(self, recipes: Recipes, device: Device) -> list[str | None]:
        elsewhere = None if device == self.device else f"runs on {self.device.name} only"
        return ["takes no functions" if a.functions else elsewhere for a in recipes.architectures]

    def groups(
        self, recipes: Recipes, data: Dataset, device: Device
    ) -> list[tuple[Group, Ints[MEMBERS]]]:
        return [(self, np.arange(len(recipes)))]

    def cost(
        self, recipes: Recipes, steps: Ints[MEMBERS] | Floats[MEMBERS], device: Device
    ) -> Cost:
        return Cost(0.0, 0.0, steps * self.step_seconds, 32.0 * recipes.sizes())

    def describe(self, device: Device) -> Description:
        return Description("plain NumPy")

    def start(self, device: Device, needs_test: bool) -> list[Startup]:
        return []

    def warm_up(self, members: int, data: Dataset, device: Device) -> None:
        """There is nothing to compile."""

    def open(self, job_spec: JobSpec) -> Trainer:
        return NumpyTrainer(job_spec)


class NumpyTrainer(Trainer):
    def __init__(self, job_spec: JobSpec) -> None:
        super().__init__(job_spec)
        self.inputs = member_inputs(self.recipes, self.data)
        self.limits = self.recipes.init_limits()
        self.members = [Member(self, number) for number in range(len(self.recipes))]

    def advance(self) -> None:
        with np.errstate(all="ignore"):
            for _ in range(1 + int(self.job_spec.round_seconds / STEP_SECONDS)):
                if self.signals.stop[0] or not self.active.any():
                    return
                for number in np.flatnonzero(self.active):
                    self.members[number].step()

    def judge(self, members: Ints[MEMBERS], rows: Rows) -> Judged:
        with np.errstate(all="ignore"):
            sums, outputs = zip(*(self.members[m].judge(rows) for m in members), strict=True)
        return Judged(np.array(sums), Vectors.of(outputs) if rows.wants_outputs else None)

    def vectors(self, name: VectorName, final: bool) -> Vectors:
        return Vectors.of(getattr(member, name) for member in self.members)

    def feed(self) -> Feed:
        return self

    @np.errstate(all="ignore")
    def step(self, batch: Batch) -> Floats[MEMBERS]:
        self.recipes["mean_weight"][:] = batch.mean_weight
        for member in self.members:
            progress, rows = member.progress, np.arange(batch.x.shape[-2])
            progress["epoch"], progress["loss_sum"], progress["weight_sum"] = (
                progress["updates"],
                0,
                0,
            )
            if progress["status"] == RUNNING:
                member.learn(*member.encoded(member.own_rows(*batch[:3]), rows), rows)
        losses = self.progress["loss_sum"] / self.progress["weight_sum"]
        return np.where(self.progress["status"] == RUNNING, losses, np.nan)

    @np.errstate(all="ignore")
    def outputs(self, x: Floats) -> Floats[MEMBERS, OUTPUTS, ROWS]:
        rows, y = np.arange(x.shape[-2]), np.zeros((x.shape[-2], self.data.table.y.shape[1]))
        inputs = (member.encoded(member.own_rows(x, y, None), rows)[0] for member in self.members)
        each = zip(self.members, inputs, strict=True)
        return np.array([member.forward(member.weights, own)[2].T for member, own in each], "f4")


def losses_and_slopes(loss: LossSpec, outputs: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return the losses, (rows, targets), and their slopes, (rows, outputs)."""
    if loss.kind == LossKind.SOFTMAX:
        shifted = outputs - outputs.max(axis=1, keepdims=True)
        is_label = y == np.arange(outputs.shape[1])
        logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        return -(logs * is_label).sum(axis=1, keepdims=True), np.exp(logs) - is_label
    assert loss.rule  # Only the softmax and a custom loss have none.
    copies = np.split(outputs, loss.copies, axis=1)
    if loss.kind == LossKind.PAIRED:
        losses, *slopes = loss.rule(*copies, y, np)
        return losses, np.hstack(slopes)
    losses, slopes = loss.rule(np.array(copies), y, np.reshape(loss.levels or 0, (-1, 1, 1)), np)
    return losses.mean(axis=0), np.hstack(slopes) / loss.copies


class Member:
    """One member's weights and training step, written for clarity and not for speed."""

    def __init__(self, trainer: NumpyTrainer, number: int) -> None:
        self.trainer, self.number, start = trainer, number, trainer.start
        self.recipe, self.progress = trainer.recipes.table[number], trainer.progress[number]
        self.architecture = trainer.recipes.architectures[self.recipe["architecture"]]
        self.key = trainer.recipes["rng_key"][number : number + 1]
        self.weights, self.best = start.weights[number], start.best[number]
        self.moments, self.ordered_epoch = start.moments[number], None
        if not len(self.weights):
            self.weights = np.zeros(self.architecture.size, "f4")
            for layer, (W, _) in enumerate(self.architecture.params(self.weights)):
                unit = hashing.initial_weight(self.key, layer, np.arange(W.size, dtype="u4"))
                W[:] = unit.reshape(W.shape) * trainer.limits[number, layer]
        if not len(self.moments):
            self.moments = np.zeros(2 * len(self.weights), "f4")

    def read(self, part: int, slots: Ints | slice = slice(None)) -> tuple[Floats, Floats, Floats]:
        data, split = self.trainer.data, self.recipe["split"]
        table, rows = data.table_of(part), data.splits.of(split, part)[slots]
        if data.inner_folds is None:
            return self.encoded(table, rows)
        inner_folds = replace(data.splits, rows=data.inner_folds).of(split, part)
        return self.encoded(table, rows, inner_folds[slots, None])

    def own_rows(self, x: Floats, y: Floats, weight: Floats | None) -> Table:
        """Return this member's part of the arrays of a `Batch`."""
        x, y = (array[self.number] if array.ndim == 3 else array for array in (x, y))
        return Table(
            x, y, weight[self.number] if weight is not None and weight.ndim == 2 else weight
        )

    def encoded(
        self, table: Table, rows: Ints, inner_folds: Ints | int = NO_INNER_FOLD
    ) -> tuple[Floats, Floats, Floats]:
        """Return scaled inputs and targets, and a weight for each target."""
        data, how = self.trainer.data, self.trainer.inputs
        own = how.row[self.number], slice(self.architecture.widths[0])
        x, level, factor = table.x[rows][:, how.source[own]], how.level[own], how.x_factor[own]
        scaled = np.where(np.isnan(x), how.x_fill[own], (x - how.x_mean[own]) * factor)
        scaled = np.where(level == RAMP, ramp(scaled, np), scaled)
        scaled = np.where(level == ROBUST, squash(scaled, np), scaled)
        if (is_mean := level == MEAN).any():
            starts = how.means[own][is_mean] + scaled[:, is_mean].astype(int) * (INNER_FOLDS + 1)
            scaled[:, is_mean] = data.scaling.level_means.flat[starts + inner_folds]
        is_on = np.where(level == IS_MISSING, np.isnan(x), x == level)
        columns = self.recipe["target"] + np.arange(self.architecture.targets)
        at = own[0], columns
        y = (table.y[rows][:, columns] - how.y_mean[at]) * how.y_factor[at]
        weight = ~np.isnan(y) * (1.0 if table.weight is None else table.weight[rows, None])
        return np.where(is_flag(level), is_on * factor, scaled), np.nan_to_num(y), weight

    def forward(
        self, weights: Floats, x: Floats, row_keys: Ints | None = None
    ) -> tuple[list[Floats], list[Floats], Floats]:
        """Return the values before each layer, the slopes of the hidden ones, and the outputs."""
        *hidden, (W, b) = self.architecture.params(weights)
        activation, values, slopes = ACTIVATIONS[self.architecture.activation], [x], []
        for layer, (hidden_W, hidden_b) in enumerate(hidden):
            z, kept = values[-1] @ hidden_W + hidden_b, 1
            if row_keys is not None:
                units = np.arange(z.shape[1], dtype="u4")
                unit_keys = hashing.dropout_unit_key(np.array([layer], "u4"), units)
                draw = hashing.dropout_draw(row_keys[:, None], unit_keys)
                kept = (draw >= self.recipe["drop_below"]) * self.recipe["keep_scale"]
            value, slope = activation(z, np)
            values.append(value * kept)
            slopes.append(slope * kept)
        return values, slopes, values[-1] @ W + b

    def step(self) -> None:
        recipe, progress = self.recipe, self.progress
        if progress["batch"] == recipe["batches"]:
            self.close_epoch()
            return
        first = progress["batch"] * recipe["batch_size"]
        slots = positions = np.arange(first, min(first + recipe["batch_size"], recipe["rows"]))
        if recipe["batches"] > 1:
            slots = self.row_order()[positions]
        if recipe["bootstrap"]:
            slots = hashing.resampled(self.key, slots.astype("u4"), recipe["rows"])
        self.learn(*self.read(TRAIN, slots), positions)
        progress["batch"] += 1

    def learn(self, x: Floats, y: Floats, weight: Floats, positions: Ints) -> None:
        recipe, progress = self.recipe, self.progress
        if weight.any():
            row_keys = hashing.dropout_row_key(self.key, progress["epoch"], positions.astype("u4"))
            loss, gradient = self.loss_and_gradient(x, y, weight.astype(float), row_keys)
            self.update(gradient / (np.count_nonzero(weight) * float(recipe["mean_weight"])))
            progress["loss_sum"] += loss
            progress["weight_sum"] += weight.sum()
            if not np.isfinite(progress["loss_sum"] + self.weights.sum()):
                progress["status"] = DIVERGED

    def row_order(self) -> Ints:
        epoch = self.progress["epoch"]
        if self.ordered_epoch != epoch:
            self.order = hashing.row_order(self.key, epoch, self.recipe["rows"])[0]
            self.ordered_epoch = epoch
        return self.order

    def loss_and_gradient(
        self, x: Floats, y: Floats, share: Floats, row_keys: Ints
    ) -> tuple[float, Floats]:
        values, slopes, outputs = self.forward(self.weights, x, row_keys)
        losses, delta = losses_and_slopes(self.architecture.loss, outputs, y)
        shares, parts = np.tile(share, delta.shape[1] // share.shape[1]), list[Floats]()
        delta = np.where(shares > 0, delta, 0) * shares  # A slope of no weight may be infinite.
        for layer, (W, _) in reversed(list(enumerate(self.architecture.params(self.weights)))):
            parts = [(values[layer].T @ delta).ravel(), delta.sum(axis=0), *parts]
            delta = delta @ W.T * (slopes[layer - 1] if layer else 0)
        return (np.where(share > 0, losses, 0) * share).sum(), np.concatenate(parts)

    def update(self, gradient: Floats) -> None:
        recipe, progress = self.recipe, self.progress
        progress["updates"] += 1
        span = recipe["first_epoch"], recipe["last_epoch"], recipe["batches"]
        rise, left = stage(progress["epoch"], progress["batch"], *span, recipe["warmup"], np)
        rate = recipe["lr"] * rise * list(SCHEDULES.values())[recipe["schedule"]](left, np)
        decayed = self.weights.astype(float)
        for block in self.architecture.blocks:
            block.view(decayed)[:] *= block.decays
        gradient = gradient * min(1, recipe["clip"] / np.linalg.norm(gradient))
        gradient += recipe["penalty"] * decayed
        first, second = np.split(self.moments, 2)
        beta1, beta2, count = float(recipe["beta1"]), float(recipe["beta2"]), progress["updates"]
        if self.architecture.optimizer == "sgd":
            first = change = beta1 * first + gradient
        else:
            first = beta1 * first + (1 - beta1) * gradient
            second = beta2 * second + (1 - beta2) * gradient**2
            change = (
                first / (1 - beta1**count) / (np.sqrt(second / (1 - beta2**count)) + ADAM_EPSILON)
            )
        self.weights = (self.weights - rate * (change + recipe["decay"] * decayed)).astype("f4")
        self.moments = np.concatenate([first, second], dtype="f4")

    def close_epoch(self) -> None:
        recipe, progress, val_loss = self.recipe, self.progress, np.float32("nan")
        if recipe["val_rows"]:
            x, y, weight = self.read(VALIDATION)
            outputs = self.forward(self.weights, x)[2]
            losses = losses_and_slopes(self.architecture.loss, outputs, y)[0]
            val_loss = np.float32((losses * weight).sum() / weight.sum())
        limits = recipe["patience"], recipe["last_epoch"]
        before = stopping.Progress(*progress)
        after, train_loss, is_best = stopping.close_epoch(before, True, val_loss, *limits, np)
        since_start = before.epoch - self.trainer.start.progress["epoch"][self.number]
        self.trainer.losses[:, self.number, since_start] = train_loss, val_loss
        self.trainer.progress[self.number] = after
        self.best = self.weights if is_best else self.best

    def judge(self, rows: Rows) -> tuple[Floats, Floats]:
        count = self.trainer.data.splits.count[self.recipe["split"], rows.part]
        x, y, weight = self.read(rows.part, spaced(count, rows.most))
        kept = self.best if np.isfinite(self.progress["best_loss"]) else self.weights
        outputs, loss = self.forward(kept, x)[2], self.architecture.loss
        sums, ordered = np.zeros((len(SUMS), y.shape[1])), outputs
        if loss.levels:
            ordered = np.hstack([*np.sort(np.split(outputs, loss.copies, axis=1), axis=0)])
        sums[LOSS] = (losses_and_slopes(loss, ordered, y)[0] * weight).sum(0, where=weight > 0)
        if loss.task == "regression":
            predicted = loss.link.value(np.split(ordered, loss.copies, axis=1)[loss.middle], np)
            errors = (predicted - y) ** 2
        else:
            errors = losses_and_slopes(LOSSES[DEFAULT_LOSSES[loss.task]], outputs, y)[0]
            chosen = outputs > 0 if loss.task == "multilabel" else outputs.argmax(axis=1)[:, None]
            sums[RIGHT, 0] = ((chosen == y) | (weight == 0)).all(axis=1) @ weight.max(axis=1)
        sums[ERROR] = (errors * weight).sum(axis=0, where=weight > 0)
        return sums.astype("f4").astype(float), outputs.T.ravel()
