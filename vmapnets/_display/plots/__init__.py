"""Defines `study.plot`, which imports Matplotlib on first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from vmapnets._state.record import Record
from vmapnets._util.arrays import N, Values

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plots:
    """The plots of a study. Each method returns the Matplotlib axes that it has drawn on."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def curves(
        self, ax: "Axes | None" = None, *, loss: Literal["train_loss", "val_loss"] | None = None
    ) -> "Axes":
        """Draw every member's loss by epoch in grey, and the best configurations' in colour.

        A coloured line is the median of its configuration's members, until over half have stopped.
        Its dot is at their median kept epoch.

        With several keys or targets, the colours show the best of up to five of them, which range
        from the lowest loss to the highest. Of more than 2,000 members, a sample is drawn.

        `ax` is the axes to draw on, by default those of a new figure. `loss` is "train_loss" or
        "val_loss", which is the default where there are validation rows.
        """
        _require_matplotlib()
        from vmapnets._display.plots import curves

        return curves.draw(self._record, ax, loss)

    def heatmap(
        self, x: str, y: str, ax: "Axes | None" = None, *, value: str | None = None
    ) -> "Axes":
        """Draw the members' mean score for each pair of values of two columns of `table()`.

        Brighter is better. A cell is grey if its members diverged, and blank if it has no members.
        The values of a random search are put in bins.

        Args:
            x: The column along the horizontal axis, such as "lr".
            y: The column along the vertical axis.
            ax: The axes to draw on. By default a new figure is made.
            value: The column to average, over the members that have a value in it. By default it
                is the score that ranks them, on test rows, else validation, else training rows.
        """
        _require_matplotlib()
        from vmapnets._display.plots import heatmap

        return heatmap.draw(self._record, x, y, ax, value)

    def slices(
        self, axes: "Sequence[Axes] | None" = None, *, value: str | None = None
    ) -> Values[N]:
        """Draw the score against each field that varies, and return an array of the panels' axes.

        A dot is the mean over a configuration's members, and a line follows the medians. `axes` has
        one Axes for each such field, and by default a new figure is made. `value` is the column of
        `table()` to show, by default the score that ranks the members.

        If `hidden` has over 12 shapes, it is shown as their depth and their mean width, unless
        `axes` has just one Axes for it.
        """
        _require_matplotlib()
        from vmapnets._display.plots import slices

        return slices.draw(self._record, axes, value)

    def __repr__(self) -> str:
        return "<Plots of a study: call .curves(), .heatmap(x, y) or .slices()>"


def _require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "Plots need Matplotlib: pip install matplotlib (the extra `plot`)."
        ) from error
