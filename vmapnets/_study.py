"""What `train` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from vmapnets._analysis import held_out
from vmapnets._analysis.greedy import greedy_shares
from vmapnets._analysis.importance import importance
from vmapnets._analysis.score_gaps import gaps
from vmapnets._display import tables, views
from vmapnets._display.plots import Plots
from vmapnets._engines.table import runs_here, runs_on_the_cpu
from vmapnets._ensemble import Ensemble
from vmapnets._io import archive, format
from vmapnets._io.archive import Path
from vmapnets._model import host
from vmapnets._model.vectors import Vectors
from vmapnets._net import Net
from vmapnets._operations.refit import refit
from vmapnets._operations.train_more import further
from vmapnets._predictor import Fallback, PassedOn, Predictor, require_made_here, rule_of
from vmapnets._rules.losses import TaskName
from vmapnets._rules.stopping import RUNNING
from vmapnets._run import driver
from vmapnets._scoring import evaluation
from vmapnets._scoring.leaderboard import Leaderboard, healthy, leading, report_unranked
from vmapnets._settings.functions import Function
from vmapnets._settings.mlp import MLP
from vmapnets._settings.options import (
    Devices,
    RunOptions,
    Validation,
)
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import EPOCHS, LEVELS, MEMBERS, Data, Floats, HasArray, Ints, Values
from vmapnets._util.grouping import combinations
from vmapnets._util.memory import require_memory

if TYPE_CHECKING:
    import pandas as pd


class Study:
    """Trained members, in the order MLP × key × target × fold, with their scores."""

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
        """One member as a Net; or, for a mask, slice or list of positions, a smaller Study."""
        if isinstance(index, Integral) and not isinstance(index, bool):
            if not -len(self) <= int(index) < len(self):
                raise IndexError(f"The study has {len(self)} members; got the position {index}.")
            return Net._of(self._record.roster, self._kept, int(index))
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
        """A row for each member: its settings, how it ended, where it ran, and its scores."""
        return tables.member_table(self._record)

    def summary(self, by: str | None = None) -> "pd.DataFrame":
        """A row for each configuration and problem, best first, with means and spreads.

        `by` is a numeric column of `table()`. By default it is `metric`; else the loss, if all
        members share Poisson's, quantiles or one of your own; else RMSE (each target over its
        spread) or log loss. It is taken on test rows, else validation rows, else training rows.
        Configurations with unfinished or diverged members come last.

        `gap` is how far that score is behind the best configuration's, and `gap_se` the standard
        error of this, paired over folds and seeds. It is NaN where there is nothing to pair.
        """
        leaderboard = Leaderboard.of(self._record, by)
        report_unranked(self._record, leaderboard.is_unranked, by, strict=False)
        gap, error = gaps(self._record, leaderboard)
        return tables.summary_table(self._record, leaderboard, gap=gap, gap_se=error)

    def top(self, k: int) -> list[MLP]:
        """The best `k` configurations, best first, each as the first MLP that has it."""
        k, roster = checks.integer("k", k, 1), self._record.roster
        if roster.schema.keys is not None or len(np.unique(roster.problem)) > 1:
            raise ValueError(
                "top needs one ranking, and with per or per_target each key or target has its own. "
                "See summary() for them all, or take the MLPs of best().nets."
            )
        leaderboard = Leaderboard.of(self._record, None)
        report_unranked(self._record, leaderboard.is_unranked, None)
        leaders = leaderboard.first[np.argsort(leaderboard.place)[:k]]
        return [roster.settings.mlp(row) for row in roster.members["settings"][leaders]]

    def importance(self, by: str | None = None) -> "pd.Series":
        """For each field that varies, its share in explaining the score. `by` is as in `summary`.

        The shares are of the ranges that were searched. They come largest first, and sum to one.
        """
        import pandas as pd

        return pd.Series(importance(self._record, by), name="importance")

    def evaluate(
        self,
        X: Data,
        y: Data,
        per: Data | None = None,
        sample_weight: Data | None = None,
        metric: str | Function | None = None,
    ) -> "pd.DataFrame":
        """A row for each member, as in `table()`, with its scores on these rows.

        With `per`, a member is scored on the rows of its key. `metric` is the study's by default.
        """
        arguments = X, y, per, sample_weight, metric
        return tables.frame(evaluation.of_members(self._record, self._kept, *arguments))

    @cached_property
    def history(self) -> dict[Literal["train_loss", "val_loss"], Floats[MEMBERS, EPOCHS]]:
        """For "train_loss" and "val_loss", (members, epochs), NaN after a member ends."""
        state, epochs = self._record.state, int(self._record.epochs.max(initial=0))
        require_memory(
            "The history", 8.0 * len(self) * epochs, "Take it from a slice of the study."
        )
        return {
            "train_loss": state.train_losses.padded(epochs, np.nan),
            "val_loss": state.val_losses.padded(epochs, np.nan),
        }

    @property
    def task(self) -> TaskName:
        """Which of "regression", "classification" and "multilabel" was trained."""
        return self._record.roster.schema.targets.task

    @property
    def classes(self) -> Values[LEVELS] | None:
        """What the last axis of `predict_proba` stands for; None for regression."""
        return self._record.roster.schema.targets.classes

    @property
    def plot(self) -> Plots:
        """`plot.curves()`, `plot.heatmap(x, y)` and `plot.slices()`."""
        return Plots(self._record)

    def predict(self, X: Data, per: Data | None = None, unknown: Fallback = "error") -> Values:
        """(networks, rows), or (networks, rows, targets) if y was 2-D.

        There is a slot for each MLP and fold. With `per`, each row goes to the network of its own
        key. New keys are an error, unless `unknown` is "nan", or a Net or Ensemble to predict them.
        Failed or absent members give NaN, or None for labels.
        """
        return host.as_predictions(self._record.roster.schema, self._values(X, per, unknown))

    def predict_proba(
        self, X: Data, per: Data | None = None, unknown: Fallback = "error"
    ) -> Floats:
        """(networks, rows, classes)."""
        host.require_classes(self._record.roster.schema)
        return self._values(X, per, unknown)

    def predict_quantiles(
        self, X: Data, per: Data | None = None, unknown: Fallback = "error"
    ) -> Floats:
        """Shaped like `predict`, with a last axis of the levels of `vn.Quantiles`."""
        roster = self._record.roster
        levels = len(host.require_levels(roster))
        return host.as_quantiles(roster.schema, self._values(X, per, unknown, levels))

    def predict_held_out(self, X: Data) -> Floats:
        """For the training X, (configurations, rows, ...): values, or probabilities for classes.

        Each is the mean over the members that had the row as a test or out-of-bag row, else NaN.
        """
        return held_out.predict_held_out(self._weighted, X)

    def best(self, by: str | None = None) -> Ensemble:
        """The members of the best configuration, for each problem.

        Its score in `summary()` is optimistic, since the same rows chose it.
        """
        return self._ensemble(healthy(self._weighted, leading(self._record, by, 1)))

    def ensemble(self, top: int | None = None, greedy: bool = False) -> Ensemble:
        """All healthy members, or those of each problem's best `top` configurations.

        With `greedy`, a weighted selection from them that does best on held-out rows.
        """
        chosen = np.ones(len(self), bool)
        if top is not None:
            chosen = leading(self._record, None, checks.integer("top", top, 1))
        members = healthy(self._weighted, chosen)
        if checks.flag("greedy", greedy):
            return self._ensemble(*greedy_shares(self._record, members))
        return self._ensemble(members)

    def refit(
        self, X: Data, y: Data, *, per: Data | None = None, sample_weight: Data | None = None
    ) -> Ensemble:
        """The best configuration on all rows: a member for each seed, for its median best epoch."""
        return Study(refit(self._for_this_machine(), X, y, per, sample_weight)).ensemble()

    def train_more(
        self,
        X: Data,
        y: Data,
        *,
        epochs: int,
        per: Data | None = None,
        sample_weight: Data | None = None,
        validation: Validation = None,
        device: Devices | None = None,
        progress: bool | None = None,
    ) -> "Study":
        """A new Study, `epochs` further on from the last weights and optimizer state.

        The scaling is kept, except for columns that were constant and now vary, and a
        warm-up or a cosine schedule restarts. Diverged and pruned members stay ended.
        The same data keeps its splits and its count towards patience. New data has no validation
        rows unless they are given, and resets patience. `device` and `progress` default to those
        of the call that made this study.
        """
        epochs = checks.integer("epochs", epochs, 0)
        record, data = further(
            self._for_this_machine(), X, y, epochs, per, sample_weight, validation
        )
        run = record.run
        if progress is not None:
            run = run._replace(progress=checks.flag("progress", progress))
        if device is not None:
            # The engine may not run on any other.
            keeps_engine = device in (run.device, "auto") or (
                device == "cpu" and runs_on_the_cpu(run.engine)
            )
            run = run._replace(device=device, engine=run.engine if keeps_engine else "auto")
        record = replace(record, run=run)
        if not (record.state.status == RUNNING).any():
            checks.warn(
                "No member trains on: each has run out of patience, diverged or been pruned. "
                "Passing validation starts patience again."
            )
        driver.run(record, driver.prepare(record, data))
        return Study(record)

    def _for_this_machine(self) -> Record:
        """The call may have used a card elsewhere: on an executor, or before a pickle."""
        run = self._record.run
        if runs_here(run.engine):
            return self._record
        return replace(self._record, run=run._replace(engine="auto", device="auto"))

    def save(self, path: Path) -> None:
        """Write one .npz file, which `vn.load` reads. An earlier one stands until it is whole."""
        format.save_study(path, self._record)

    def __getstate__(self) -> tuple[archive.Contents, dict[str, object]]:
        """What a file holds, and what it leaves out: the user's functions and how the call ran."""
        run = self._record.run
        portable = run if isinstance(run.device, str) else run._replace(device="auto")
        return format.dump_study(self._record), portable._asdict()

    def __setstate__(self, state: tuple[archive.Contents, dict[str, Any]]) -> None:
        with archive.upgraded(state[0]) as (header, arrays):
            self._record = replace(format.restore_study(header, arrays), run=RunOptions(**state[1]))

    def __repr__(self) -> str:
        return views.as_text(*views.of_study(self._record))

    def _repr_html_(self) -> str:
        return views.as_html(*views.of_study(self._record))

    @property
    def _weighted(self) -> Record:
        if self._record.options.keep == "scores":
            raise ValueError(
                "This study was trained with keep='scores', so it has no weights. "
                "Use refit, or train with keep='weights'."
            )
        return self._record

    @cached_property
    def _kept(self) -> Vectors:
        return self._weighted.state.kept()

    def _ensemble(self, members: Ints[MEMBERS], shares: Floats[MEMBERS] | None = None) -> Ensemble:
        shares = np.ones(len(members)) if shares is None else shares
        record = self._record
        ensemble = Ensemble._of(record.roster, self._kept, members, shares)
        # The members of one fold have not seen its test rows.
        if len(np.unique(record.roster.members["fold"][members])) >= record.options.folds:
            ensemble._seen = record.seen
        return ensemble

    def _values(self, X: Data, per: Data | None, unknown: Fallback, levels: int = 0) -> Floats:
        roster = self._record.roster
        first, slot = combinations(roster.members["mlp"], roster.members["fold"])
        rows, pieces = host.routed(roster, self._kept, X, per, rule_of(unknown, roster))
        shape = len(first), rows, host.result_width(roster.schema), *[levels] * bool(levels)
        require_memory(
            "The predictions",
            8.0 * np.prod(shape, dtype=float),
            "Use best() or ensemble(), or fewer rows at a time.",
        )
        values = np.full(shape, np.nan)
        for piece in pieces:
            found = piece.quantiles() if levels else piece.values
            values[slot[piece.members, None], piece.rows, piece.columns] = found
        if isinstance(unknown, Predictor):
            passed = PassedOn.of(roster, self._kept, X, per)
            answer = unknown._quantiles if levels else unknown._means
            passed.fill(values, answer(passed.X, None, "error"))
        return values
