"""`study.plot`. Matplotlib is imported on first use."""

from typing import TYPE_CHECKING, Literal

from vmapnets._members.record import Record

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
        Of more than 2,000 members, a sample is drawn.
        """
        _require_matplotlib()
        from vmapnets._results.drawing import curves

        return curves.draw(self._record, ax, loss)

    def heatmap(
        self, x: str, y: str, ax: "Axes | None" = None, *, value: str | None = None
    ) -> "Axes":
        """A cell for each pair of values of the columns `x` and `y` of `table()`.

        It shows the mean of the column `value` over the members there that have one: by default
        the score that ranks them, on test, else validation, else training rows. Brighter is
        better, and cells without a value are grey.
        """
        _require_matplotlib()
        from vmapnets._results.drawing import heatmap

        return heatmap.draw(self._record, x, y, ax, value)

    def __repr__(self) -> str:
        return "<Plots of a study: call .curves() or .heatmap(x, y)>"


def _require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "Plots need Matplotlib: pip install matplotlib (the extra `plot`)."
        ) from error
