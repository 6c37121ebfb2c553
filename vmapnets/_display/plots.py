"""`study.plot`. Matplotlib is imported on first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from vmapnets._state.record import Record
from vmapnets._util.arrays import N, Values

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plots:
    """Each method draws on `ax`, or else on a new figure, and returns the Matplotlib axes."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def curves(
        self, ax: "Axes | None" = None, *, loss: Literal["train_loss", "val_loss"] | None = None
    ) -> "Axes":
        """The members' loss by epoch in grey, and the best configurations' in colour.

        `loss` is "val_loss", the default where there are validation rows, or "train_loss". A
        coloured line is its configuration's longest run, with a dot at the epoch that was kept.
        With several keys or targets, the colours are for the best of up to five of them, from the
        lowest loss to the highest. Of more than 2,000 members, a sample is drawn.
        """
        _require_matplotlib()
        from vmapnets._display.figures import curves

        return curves.draw(self._record, ax, loss)

    def heatmap(
        self, x: str, y: str, ax: "Axes | None" = None, *, value: str | None = None
    ) -> "Axes":
        """A cell for each pair of values of the columns `x` and `y` of `table()`.

        It shows the mean of the column `value` over the members there that have one: by default
        the score that ranks them, on test, else validation, else training rows. Brighter is
        better. A cell is grey if its members diverged, and blank if it has none. The values of a
        random search are put in bins.
        """
        _require_matplotlib()
        from vmapnets._display.figures import heatmap

        return heatmap.draw(self._record, x, y, ax, value)

    def slices(
        self, axes: "Sequence[Axes] | None" = None, *, value: str | None = None
    ) -> Values[N]:
        """The score against each field that varies, in a panel each. Returns an array of axes.

        A dot is a configuration's mean over its members, of `value` as in `heatmap`, and a line
        follows the medians.
        """
        _require_matplotlib()
        from vmapnets._display.figures import slices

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
