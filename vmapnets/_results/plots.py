"""`study.plot`. Matplotlib is imported on first use."""

from typing import Any

import numpy as np

from vmapnets._members.record import Record
from vmapnets._members.state import lengths
from vmapnets._results import tables
from vmapnets._results.standings import Standings, higher_is_better, measures
from vmapnets._settings import checks

_HIGHLIGHTED, _MOST_LINES, _MOST_TICKS, _MOST_LABELLED_CELLS = 5, 2000, 12, 100


class Plots:
    def __init__(self, record: Record) -> None:
        self._record = record

    def curves(self, ax: Any = None, *, loss: str | None = None) -> Any:
        """Every member's loss by epoch in grey, and the best configurations' in colour.

        `loss` is "val_loss", the default where there are validation rows, or "train_loss".
        """
        ax, record, state = _axes(ax), self._record, self._record.state
        from matplotlib.collections import LineCollection
        from matplotlib.ticker import MaxNLocator

        loss = loss or ("val_loss" if lengths(state.val_losses).any() else "train_loss")
        curves = getattr(state, checks.choice("loss", loss, ["train_loss", "val_loss"]) + "es")
        if not (drawn := np.flatnonzero(lengths(curves))).size:
            raise ValueError(f"No member of this study has a {loss} to draw.")
        drawn = drawn[:: -(-len(drawn) // _MOST_LINES)]
        lines = [np.column_stack([np.arange(1, len(c) + 1), c]) for c in curves[drawn]]
        alpha = float(np.clip(2.5 / np.sqrt(len(lines)), 0.05, 0.6))
        ax.add_collection(LineCollection(lines, colors="0.45", linewidths=0.6, alpha=alpha))

        standings, roster = Standings.of(record, None, warn=False), record.roster
        described = tables.problem_columns(roster) | tables.field_columns(roster)
        varied = [
            n
            for n, v in described.items()
            if n != "seed" and len(set(v[standings.first].tolist())) > 1
        ]
        leaders = []
        for entry in np.argsort(standings.place, kind="stable")[:_HIGHLIGHTED]:
            # The longest run stands for its configuration: a mean would jump as members stop.
            members = np.flatnonzero(standings.entry == entry)
            member = members[lengths(curves[members]).argmax()]
            label = (
                ", ".join(f"{name}={_tick(described[name][member])}" for name in varied[:4])
                or "longest run"
            )
            leaders += ax.plot(
                np.arange(1, len(curves[member]) + 1), curves[member], linewidth=1.8, label=label
            )
        legend = ax.legend(
            leaders,
            [line.get_label() for line in leaders],
            title="Best configurations",
            fontsize="small",
            loc="upper right",
        )
        _as_plain_text(*legend.get_texts())

        values = np.concatenate([*curves[drawn], *(line.get_ydata() for line in leaders)])
        starts = np.array([curve[0] for curve in curves[drawn]])
        if np.isfinite(starts).any():
            # Members that blow up would flatten the rest, so the top follows the typical start.
            low = float(values[np.isfinite(values)].min())
            high = float(max(np.quantile(starts[np.isfinite(starts)], 0.9), np.nanmedian(values)))
            if 0 < 5 * low < high:
                ax.set(yscale="log", ylim=(low / 1.2, high * 1.5))
            elif low < high:
                ax.set_ylim(low - 0.05 * (high - low), high + 0.2 * (high - low))
        ax.set(
            xlabel="epoch", ylabel=loss.replace("_", " "), xlim=(1, max(2, lengths(curves).max()))
        )
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        return ax

    def heatmap(self, x: str, y: str, ax: Any = None, *, value: str | None = None) -> Any:
        """A cell for each pair of values of the columns `x` and `y` of `table()`.

        It shows the mean of the column `value` over the members there: by default the score that
        configurations are ranked by. Cells where every member failed are grey.
        """
        record, table = self._record, tables.member_table(self._record)
        scores = measures(record)
        value = checks.choice("value", value or _default_value(record, scores), scores)
        (columns, across), (rows, up) = (
            _levels(table[checks.choice(n, c, table.columns)]) for n, c in (("x", x), ("y", y))
        )
        checks.require_memory(
            "The map", 32.0 * len(rows) * len(columns), "A heatmap needs a grid of settings."
        )
        known, cell = np.isfinite(scores[value]), up * len(columns) + across
        sums, counts = (
            np.bincount(cell[known], w, len(rows) * len(columns))
            for w in (scores[value][known], None)
        )
        means = (sums / np.where(counts > 0, counts, np.nan)).reshape(len(rows), len(columns))

        ax = _axes(ax)
        from matplotlib import colormaps, colors

        norm, shown, is_gain = (
            colors.Normalize(),
            means[np.isfinite(means)],
            higher_is_better(record, value),
        )
        extend = "neither"
        if shown.size:
            low, high = shown.min(), shown.max()
            if not is_gain and low > 0:
                # Runs on their way to diverging would take up the whole scale.
                typical = np.median(shown)
                top = min(high, typical * max(typical / low, 10))
                high, extend = top, "max" if top < high else "neither"
            norm = (colors.LogNorm if 0 < 20 * low < high else colors.Normalize)(low, high)
        palette = colormaps["viridis" if is_gain else "viridis_r"].with_extremes(bad="0.85")
        image = ax.imshow(
            means, origin="lower", aspect="auto", cmap=palette, norm=norm, interpolation="nearest"
        )
        ax.figure.colorbar(image, ax=ax, label=value, extend=extend)
        for axis, name, levels in ((ax.xaxis, x, columns), (ax.yaxis, y, rows)):
            ticks = np.unique(
                np.linspace(0, len(levels) - 1, len(levels) if len(levels) <= _MOST_TICKS else 7)
                .round()
                .astype(int)
            )
            axis.set_ticks(ticks, [_tick(levels[i]) for i in ticks], parse_math=False)
            axis.set_label_text(name)
        if sum(len(label.get_text()) for label in ax.get_xticklabels()) > 50:
            ax.set_xticks(
                ax.get_xticks(),
                [t.get_text() for t in ax.get_xticklabels()],
                rotation=30,
                ha="right",
                parse_math=False,
            )
        for row, column in (
            np.argwhere(np.isfinite(means)) if means.size <= _MOST_LABELLED_CELLS else ()
        ):
            is_light = sum(image.to_rgba(means[row, column])[:3]) > 1.45
            style = {
                "ha": "center",
                "va": "center",
                "fontsize": "small",
                "color": "black" if is_light else "white",
            }
            ax.text(column, row, f"{means[row, column]:.3g}", **style)
        return ax


def _axes(ax: Any) -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plots need Matplotlib: pip install matplotlib (the extra `plot`)."
        ) from error
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _default_value(record: Record, scores: dict[str, np.ndarray]) -> str:
    name = record.terms.metric or ("rmse" if "val_rmse" in scores else "log_loss")
    columns = (f"{part}_{name}" for part in ("test", "val", "train"))
    return next((c for c in columns if c in scores and np.isfinite(scores[c]).any()), "train_loss")


def _levels(column: Any) -> tuple[list[Any], np.ndarray]:
    """The distinct values in a natural order, and each row's position among them."""
    codes, found = column.factorize(use_na_sentinel=False)
    values = list(found)

    def rank(i: int) -> tuple[Any, ...]:
        value = values[i]
        if isinstance(value, tuple) and all(isinstance(item, int | float) for item in value):
            return 0, len(value), value
        return (1, value) if isinstance(value, int | float) and value == value else (2, str(value))

    order = sorted(range(len(values)), key=rank)
    return [None if values[i] != values[i] else values[i] for i in order], np.argsort(order)[codes]


def _tick(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _as_plain_text(*texts: Any) -> None:
    for text in texts:
        text.set_parse_math(False)
