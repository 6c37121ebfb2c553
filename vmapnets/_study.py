"""Defines `Study`, which is what `train` returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from vmapnets._analysis import held_out
from vmapnets._analysis.greedy import greedy_shares
from vmapnets._analysis.importance import importance
from vmapnets._analysis.score_gaps import gaps
from vmapnets._data.read.datasets import by_dataset
from vmapnets._data.read.targets import Targets
from vmapnets._display import tables, views
from vmapnets._display.plots import Plots
from vmapnets._ensemble import Ensemble, ensemble_from
from vmapnets._io import archive
from vmapnets._io.archive import Path
from vmapnets._io.format import dump_study, restore_study, save_study
from vmapnets._learner import Learner
from vmapnets._model.fitted import FittedModel
from vmapnets._model.host import predict_each
from vmapnets._model.params import stacked_params, stacked_weights
from vmapnets._model.vectors import Vectors
from vmapnets._net import Net
from vmapnets._operations.custom_checks import check_losses_on_y
from vmapnets._operations.follow_ups import warn_if_worse
from vmapnets._operations.new_study import for_refit
from vmapnets._operations.revisions import checked_changes, with_weights
from vmapnets._operations.train_more import for_more_epochs, for_this_machine
from vmapnets._predictor import Fallback, fallback, require_made_here, routed
from vmapnets._rules.losses import TaskName
from vmapnets._run import driver
from vmapnets._scoring.evaluation import evaluate_each
from vmapnets._scoring.pooling import has_several_problems, mlp_scores, pooled_leaderboard
from vmapnets._scoring.ranking import Leaderboard, healthy, leading, report_unranked
from vmapnets._settings.functions import Function
from vmapnets._settings.mlp import MLP
from vmapnets._settings.options import (
    EACH,
    DataArguments,
    Devices,
    Keys,
    Per,
    RunOptions,
    Validation,
)
from vmapnets._state.member_rows import MemberRows, member_rows
from vmapnets._state.record import Record
from vmapnets._state.seen_rows import Origin
from vmapnets._util import checks, interrupts
from vmapnets._util.arrays import (
    EPOCHS,
    KEYS,
    LEVELS,
    MEMBERS,
    Data,
    Floats,
    HasArray,
    Ints,
    Predicted,
    Pytree,
    Values,
)

if TYPE_CHECKING:
    import pandas as pd


_ONE_SHAPE = "Select one shape first, as in study[study.table()['hidden'] == (32, 32)]."


class Study:
    """The members that one call trained, with their scores. It comes from `train` or `load`.

    A member is one MLP trained on one key, target and fold, and members are in that order. A
    configuration is an MLP apart from its seed. Each key and target has its own ranking of them.
    `len(study)` is the number of members.

    >>> study = vn.train(vn.grid(lr=[0.01, 0.1], seed=range(3), epochs=5), X, y, progress=False)
    >>> len(study), len(study.summary()), study.best().predict(X).shape
    (6, 2, (100,))
    """

    def __init__(self, record: Record) -> None:
        require_made_here(self, record, Record)
        self._record = record

    def __len__(self) -> int:
        return len(self._record.roster)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Net: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: slice | Sequence[int] | HasArray) -> "Study": ...
    def __getitem__(self, index: Any) -> "Net | Study":
        """Return one member as a Net, or a smaller Study if `index` is a mask, slice or list.

        A mask that was made from a sorted `table()` goes by its index.
        """
        if isinstance(index, Integral) and not isinstance(index, bool):
            member = self._position(index)
            return Net(FittedModel.single(self._record.roster, self._kept, member))
        if isinstance(index, slice):
            return Study(self._record.take(np.arange(len(self))[index]))
        chosen: Any = np.asarray(index)
        if chosen.ndim != 1 or chosen.dtype.kind not in "biu":
            if chosen.size:
                raise TypeError(
                    f"A Study takes a position, a slice, a mask or a list of positions; "
                    f"got {index!r}."
                )
            chosen = slice(0)
        elif chosen.dtype == bool:
            chosen = tables.member_mask(index, len(self))
        return Study(self._record.take(np.arange(len(self))[chosen]))

    def __iter__(self) -> Iterator[Net]:
        return (self[member] for member in range(len(self)))

    def table(self) -> "pd.DataFrame":
        """Return a row for each member: its settings, how it ended, where it ran, its scores."""
        return tables.member_table(self._record)

    def summary(self, by: str | None = None, pool: bool = False) -> "pd.DataFrame":
        """Return a row for each configuration, key and target, best first, with its mean scores.

        The columns that end in `_std` have the scores' standard deviations. Configurations with
        unfinished or diverged members, which `failures` counts, come last. The column `gap` says
        how far the score is behind the best configuration's. `gap_se` is its standard error, paired
        over folds and seeds, and is NaN where there is nothing to pair.

        Args:
            by: The numeric column of `table()` to rank by. The default is `metric`. Without one it
                is the loss, if all members share Poisson's, quantiles or a custom loss, and else
                the RMSE or the log loss. It is taken on test, else validation, else training rows.
            pool: Whether to make one ranking for all keys and targets, which count alike. Scores in
                y's units are then divided by y's standard deviation, and `gap_se` is paired over
                the keys and targets.
        """
        leaderboard = self._leaderboard(by, pool)
        report_unranked(self._record, leaderboard.is_unranked, by, strict=False)
        if (case := (by, pool)) not in self._gaps:
            self._gaps[case] = gaps(self._record, leaderboard)
        gap, error = self._gaps[case]
        return tables.summary_table(self._record, leaderboard, gap=gap, gap_se=error)

    def top(self, k: int, pool: bool = False) -> list[MLP]:
        """Return the best `k` configurations, best first, each as the first MLP that has it.

        With keys or targets this needs `pool`, which is as in `summary`.
        """
        k, roster = checks.integer("k", k, 1), self._record.roster
        if not pool and (roster.schema.keys is not None or has_several_problems(roster)):
            raise ValueError(
                "top needs one ranking, and with per or per_target each key or target has its own. "
                "Pass pool=True for one over them all, or see summary() for each."
            )
        leaderboard = self._leaderboard(None, pool)
        report_unranked(self._record, leaderboard.is_unranked, None)
        leaders = leaderboard.first[np.argsort(leaderboard.place)[:k]]
        return list(map(roster.mlp, leaders))

    def scores(self) -> "pd.Series":
        """Return the score that ranks for each MLP, in their order, as the mean over its folds.

        The Series is named after the score, and its index is the table's column `mlp`. Higher is
        better for a `metric`, and otherwise lower. Keys and targets are pooled, as in `summary`.
        An MLP that diverged has NaN, and one that was pruned has the score at which it stopped.
        """
        import pandas as pd

        name, numbers, values = mlp_scores(self._record)
        return pd.Series(values, pd.Index(numbers, name="mlp"), name=name)

    def rows(self, member: int) -> MemberRows:
        """Return the row numbers that a member used, as a tuple `(train, validation, test)`.

        With `vn.EACH` they count within its dataset, and with `bootstrap`, `train` is the resample.
        After `train_more` on other data, they are rows of that data.
        """
        return member_rows(self._record, self._position(member))

    def importance(self, by: str | None = None) -> "pd.Series":
        """Return how much of the score each varied field explains. `by` is as in `summary`.

        The shares hold for the ranges that were searched. They come largest first, and sum to one.
        """
        import pandas as pd

        return pd.Series(importance(self._record, by), name="importance")

    def evaluate(
        self,
        X: Data,
        y: Data,
        per: Keys = None,
        sample_weight: Data | None = None,
        metric: str | Function | None = None,
    ) -> "pd.DataFrame":
        """Return a row for each member, with its scores on the rows `X` and their targets `y`.

        With `per`, as in `predict`, a member is scored on the rows of its key. `sample_weight`
        weighs the rows. `metric` is a scorer of scikit-learn, and by default the study's.
        """
        given = routed(self._record.roster, DataArguments(X, y, per, sample_weight))
        return tables.frame(evaluate_each(self._record, self._kept, given, metric))

    @cached_property
    def history(self) -> dict[Literal["train_loss", "val_loss"], Floats[MEMBERS, EPOCHS]]:
        """The "train_loss" and "val_loss" as (members, epochs), with NaN after a member's end."""
        state, epochs = self._record.state, int(self._record.epochs.max(initial=0))
        size = 8.0 * len(self) * epochs
        checks.require_memory("The history", size, "Take it from a slice of the study.")
        return {
            "train_loss": state.train_losses.padded(epochs, np.nan),
            "val_loss": state.val_losses.padded(epochs, np.nan),
        }

    @property
    def task(self) -> TaskName:
        """The task that was trained: "regression", "classification" or "multilabel"."""
        return self._targets.task

    @property
    def classes(self) -> Values[LEVELS] | None:
        """The labels along the last axis of `predict_proba`, or None for regression."""
        return self._targets.classes

    @property
    def keys(self) -> Values[KEYS] | None:
        """The keys of `per` that have members, in sorted order, or None if there was no `per`."""
        return self._record.roster.keys()

    @property
    def params(self) -> Pytree:
        """A copy of the weights, like `Net.params` with a leading axis of members.

        The members must have one shape. One that failed has NaN.
        """
        return stacked_params(self._record.roster, self._kept, _ONE_SHAPE)

    def with_params(self, params: Pytree) -> "Study":
        """Return a new Study with a copy of the weights `params`, which are shaped like its own.

        Its members keep their settings, scaling and rows, and start again from epoch 0, with a
        fresh optimizer and no scores. They can predict, `evaluate` and `train_more`.
        """
        had_none = self._kept.lengths == 0
        weights = stacked_weights(self._record.roster, params, had_none, _ONE_SHAPE)
        return Study(with_weights(self._record, weights))

    @property
    def plot(self) -> Plots:
        """The study's figures: `plot.curves()`, `plot.heatmap(x, y)` and `plot.slices()`."""
        return Plots(self._record)

    def predict(self, X: Data, per: Keys = None, unknown: Fallback = "error") -> Predicted:
        """Return every network's values or labels: (networks, rows), or (networks, rows, targets).

        The first axis has each MLP and fold. A failed or absent member gives NaN or the label None.

        Args:
            X: Raw rows, with the columns of training.
            per: A key for each row, if the study has keys. A row goes to the network of its key.
                With `vn.EACH`, X has a dataset for each key: an array gives (networks, keys, rows),
                and a list or a dict gives one of (networks, rows). With `vn.ALL`, every key
                predicts all of X, which gives (networks, keys, rows) in the order of `keys`.
            unknown: What becomes of rows with a new key: "error", "nan", or a Net or an Ensemble
                that predicts them.
        """
        return self._each(X, per, unknown, self._record.roster.decode, "values")

    def predict_proba(self, X: Data, per: Keys = None, unknown: Fallback = "error") -> Predicted:
        """Return (networks, rows, classes). `X`, `per` and `unknown` are as in `predict`."""
        self._targets.require_classes()
        return self._each(X, per, unknown, np.asarray, "values")

    def predict_quantiles(
        self, X: Data, per: Keys = None, unknown: Fallback = "error"
    ) -> Predicted:
        """Return what `predict(X, per, unknown)` does, with a last axis for the levels."""
        return self._each(X, per, unknown, self._targets.decode_quantiles, "quantiles")

    def predict_held_out(
        self, X: Data, per: Per | None = None, quantiles: bool = False
    ) -> Predicted:
        """Return out-of-sample values or probabilities for the training `X`, by configuration.

        The shape is (configurations, rows, ...). Each is the mean over the members for which the
        row was a test row or out of bag, and is NaN if there is none. With `per=vn.EACH`, X and the
        result have datasets, as in `predict`. Other keys need not be passed again. With
        `quantiles`, the result has a last axis for the levels of `vn.Quantiles`.
        """
        if (
            per is None
            and len(self._record.splits.first_rows)
            and len(getattr(X, "shape", ())) != 2
        ):
            per = EACH
        if per is not None and per is not EACH:
            raise ValueError(
                "predict_held_out knows the keys of its rows, so per must be None or vn.EACH."
            )
        given = routed(self._record.roster, DataArguments(X, per=per), takes_all=False)
        field = "quantiles" if checks.flag("quantiles", quantiles) else "values"
        found = held_out.predict_held_out(self._weighted, given.X, field)
        return by_dataset(given.per, found, axis=1)

    def best(self, by: str | None = None) -> Ensemble:
        """Return the members of the best configuration of each key and target, as an Ensemble.

        `by` is as in `summary`. The winner's score there is optimistic: the same rows chose it.
        """
        return self._ensemble(healthy(self._weighted, leading(self._record, by, 1)))

    def ensemble(self, top: int | None = None, greedy: bool = False) -> Ensemble:
        """Return an Ensemble of all the members that finished training.

        Args:
            top: Take only the best so many configurations of each key and target.
            greedy: Select and weigh the members so that their mean does best on held-out rows.
        """
        chosen = np.ones(len(self), bool)
        if top is not None:
            chosen = leading(self._record, None, checks.integer("top", top, 1))
        members = healthy(self._weighted, chosen)
        if checks.flag("greedy", greedy):
            return self._ensemble(*greedy_shares(self._record, members))
        return self._ensemble(members)

    def refit(
        self,
        X: Data,
        y: Data,
        *,
        per: Keys = None,
        sample_weight: Data | None = None,
        groups: Data | None = None,
    ) -> Ensemble:
        """Train the best configuration anew on all of `X` and `y`, with a member for each seed.

        It trains for the median of its best epochs. `per`, `sample_weight` and `groups` are as in
        `train`. The study remembers the groups of its own rows.
        """
        given = DataArguments(X, y, per, sample_weight, groups=groups)
        given = routed(self._record.roster, given, takes_all=False)
        record, data = for_refit(for_this_machine(self._record), given)
        check_losses_on_y(record, data)
        with interrupts.deferred():
            driver.run(record, driver.prepare(record, data))
        return Study(record).ensemble()

    def train_more(
        self,
        X: Data,
        y: Data,
        *,
        epochs: int,
        per: Keys = None,
        sample_weight: Data | None = None,
        validation: Validation = None,
        device: Devices | None = None,
        progress: bool | None = None,
        groups: Data | None = None,
        lr: float | Data | Literal["same"] = "same",
        weight_decay: float | Data | Literal["same"] = "same",
        dropout: float | Data | Literal["same"] = "same",
        batch_size: int | Data | Literal["same"] | None = "same",
    ) -> "Study":
        """Return a new Study that has continued from the last weights and optimizer state.

        The scaling is kept, except for columns that were constant and now vary. A warm-up or a
        cosine schedule starts again. Diverged and pruned members stay as they are. Copies of a
        member, as from `study[[0, 0, 1]]`, become MLPs of their own.

        Args:
            X, y, per, sample_weight: As in `train`. The same data keeps its splits and its count
                towards patience, and new data resets patience.
            epochs: How many more epochs to train.
            validation: As in `train`. New data has no validation rows unless this is given.
            device, progress: As in `train`. They default to those of the call that made this study.
            groups: As in `train`. The study remembers the groups of its own rows.
            lr, weight_decay, dropout, batch_size: A new value of this field of `MLP`, or one for
                each member. The optimizer's state is kept, and patience starts again.
        """
        epochs = checks.integer("epochs", epochs, 0)
        given = DataArguments(X, y, per, sample_weight, validation, groups)
        given = routed(self._record.roster, given, takes_all=False)
        settings = {
            "lr": lr,
            "weight_decay": weight_decay,
            "dropout": dropout,
            "batch_size": batch_size,
        }
        changes = checked_changes(settings, len(self))
        with interrupts.deferred():
            earlier = for_this_machine(self._record, device, progress)
            record, data = for_more_epochs(earlier, given, epochs, changes)
            check_losses_on_y(record, data)
            driver.run(record, driver.prepare(record, data))
            # In a search, members are picked for their lucky rounds, and so often fall back.
            if all(len(values) == 1 for values, _ in changes.values()):
                warn_if_worse(record, data, earlier.roster, self._kept)
            return Study(record)

    def learner(self, device: Devices | None = None) -> Learner:
        """Return a Learner, which trains a copy of the members on rows as they come.

        It starts from the weights that they predict with and their optimizer state, and keeps their
        scaling. For untrained members, make the study with `epochs=0` on some sample rows.

        `device` is as in `train`, and defaults to that of the call that made this study. "auto"
        means the CPU here.
        """
        return Learner(for_this_machine(self._record, device), Study)

    def save(self, path: Path) -> None:
        """Write the study to `path`, as one .npz file that `vn.load` reads. The write is atomic."""
        save_study(path, self._record)

    def __getstate__(self) -> tuple[archive.Contents, dict[str, object]]:
        """A pickle holds what a file does, and also the live functions and how the call ran."""
        run = self._record.run
        portable = run if isinstance(run.device, str) else run._replace(device="auto")
        return dump_study(self._record), portable._asdict()

    def __setstate__(self, state: tuple[archive.Contents, dict[str, Any]]) -> None:
        with archive.upgraded(state[0]) as (header, arrays):
            self._record = replace(restore_study(header, arrays), run=RunOptions(**state[1]))

    def __repr__(self) -> str:
        return views.as_text(*views.of_study(self._record))

    def _repr_html_(self) -> str:
        return views.as_html(*views.of_study(self._record))

    @property
    def _targets(self) -> Targets:
        return self._record.roster.schema.targets

    @property
    def _weighted(self) -> Record:
        if self._record.options.keep == "scores":
            raise ValueError(
                "This study was trained with keep='scores', so it has no weights. "
                "Use refit, or train with keep='weights'."
            )
        return self._record

    @cached_property
    def _gaps(self) -> dict[tuple[str | None, bool], tuple[Floats, Floats]]:
        """The gaps and their errors in each ranking so far. They may take many scorer calls."""
        return {}

    @cached_property
    def _kept(self) -> Vectors:
        return self._weighted.state.kept()

    def _position(self, member: object) -> int:
        position = checks.integer("A member's position", member, -(2**63), 2**63)
        if not -len(self) <= position < len(self):
            raise IndexError(f"The study has {len(self)} members; got the position {position}.")
        return position

    def _leaderboard(self, by: str | None, pool: bool) -> Leaderboard:
        if checks.flag("pool", pool) and has_several_problems(self._record.roster):
            return pooled_leaderboard(self._record, by)
        return Leaderboard.of(self._record, by)

    def _ensemble(self, members: Ints[MEMBERS], shares: Floats[MEMBERS] | None = None) -> Ensemble:
        shares = np.ones(len(members)) if shares is None else shares
        record = self._record
        held_out.warn_of_folds_in_time(record, members)
        model = FittedModel.mean_of(record.roster, self._kept, members, shares)
        return ensemble_from(model, [Origin.of(record, members)])

    def _each(
        self, X: Data, per: Keys, unknown: Fallback, decode: Callable[[Floats], Values], field: str
    ) -> Predicted:
        roster = self._record.roster
        given = routed(roster, DataArguments(X, per=per))
        found = predict_each(
            roster, self._kept, given.X, given.per, fallback(unknown, roster), field
        )
        return by_dataset(given.per, decode(found), axis=1)
