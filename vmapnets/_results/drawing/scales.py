"""Axes, limits and labels that both figures use."""

from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from vmapnets._arrays import Floats, N

_LONGEST_LABEL = 30


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # not at the top: a figure of the user's own may do without it

    return pyplot.subplots(layout="constrained")[1]


def ceiling(values: Floats[N], typical: float) -> float:
    """The highest of `values` that is in scale with `typical`, measured from the lowest.

    Members on their way to diverging would otherwise flatten all the rest.
    """
    low = values.min()
    highest = values[values <= low + 3 * (typical - low)].max()
    return float(highest if highest > low else values.max())


def logarithmic_ticks(low: float, high: float) -> tuple[ticker.Locator, ticker.Formatter]:
    """Plain numbers, and enough of them where the range is only a decade or two."""
    decades = np.log10(high / low)
    steps = (1, 2, 3, 5) if decades < 1.5 else (1, 3) if decades < 3.5 else (1,)
    return ticker.LogLocator(subs=steps), ticker.StrMethodFormatter("{x:g}")


def labels(values: Sequence[object]) -> list[str]:
    """Short texts, with as many digits as it takes to tell different numbers apart."""
    numbers = {value for value in values if isinstance(value, float)}
    digits = next(d for d in range(3, 18) if len({f"{n:.{d}g}" for n in numbers}) == len(numbers))
    return [f"{v:.{digits}g}" if isinstance(v, float) else _shortened(str(v)) for v in values]


def _shortened(text: str) -> str:
    # From the middle, since long names tend to differ at one end or the other.
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"
