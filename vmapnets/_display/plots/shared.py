"""Holds what the figures share: the column to show, and their axes, limits and labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis

from vmapnets._rules.stopping import DIVERGED
from vmapnets._scoring.ranking import default_column, measures
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, Floats, Mask, N, Values

_LONGEST_LABEL = 30


def chosen(record: Record, value: str | None) -> tuple[str, Values[MEMBERS], Mask[MEMBERS]]:
    """Return the name and values of the column to show, and a mask of the diverged members."""
    if not len(record.roster):
        raise ValueError("This study has no members to draw.")
    scores, value = measures(record), default_column(record) if value is None else value
    found = scores[checks.choice("value", value, scores)]
    # Weights can stay finite while a score overflows.
    return value, found, (record.state.status == DIVERGED) | np.isinf(found)


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # It is imported late, since a user's figure may not need it.

    return pyplot.subplots(layout="constrained")[1]


def ceiling(values: Floats[N], typical: float) -> float:
    """Return the highest of `values` that is in scale with `typical`, measured from the lowest.

    Members on their way to diverging would otherwise flatten all the rest.
    """
    low = values.min()
    highest = values[values <= low + 3 * (typical - low)].max()
    return float(highest if highest > low else values.max())


def worst_shown(losses: Floats[N]) -> float:
    return ceiling(losses, float(np.quantile(losses, 0.75, method="higher")))


def least_for_a_logarithm(values: Floats[N], factor: float) -> float | None:
    """Return the least value above zero, if none is negative and those span over `factor`."""
    least = values.min(initial=np.inf, where=values > 0)
    return float(least) if values.min() >= 0 and factor * least < values.max() else None


def fit_height(ax: Axes, values: Floats[N], margin: float = 0.05) -> None:
    """Fit the y axis to the values, with a logarithmic scale if they are far apart."""
    low, high = values.min(), values.max()
    if least := least_for_a_logarithm(values, 5):
        factor = (high / least) ** margin
        if low == 0:  # The scale is linear only up to the least other value.
            ax.set_yscale("symlog", linthresh=least, linscale=0.5)
            ax.set_ylim(-2 * margin * least, high * factor)
            return
        ax.set(yscale="log", ylim=(low / factor, high * factor))
        locator, formatter = logarithmic_ticks(low, high)
        ax.yaxis.set(major_locator=locator, major_formatter=formatter, minor_formatter="")
    elif low < high:
        ax.set_ylim(low - margin * (high - low), high + margin * (high - low))


def set_ticks(
    axis: XAxis | YAxis, name: str, positions: Values[N], texts: list[str], characters: int
) -> None:
    """Label an axis. Horizontal labels slant if they are wider than `characters` in all."""
    slant: dict[str, Any] = {}
    if axis.axis_name == "x" and len(texts) * max(map(len, texts)) > characters:
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(positions, texts, parse_math=False, **slant)
    axis.set_label_text(name)


def logarithmic_ticks(low: float, high: float) -> tuple[ticker.Locator, ticker.Formatter]:
    """Return ticks with plain numbers, and more of them if the range is only a decade or two."""
    decades = np.log10(high / low)
    steps = (1, 2, 3, 5) if decades < 1.5 else (1, 3) if decades < 3.5 else (1,)
    return ticker.LogLocator(subs=steps), ticker.StrMethodFormatter("{x:g}")


def labels(values: Sequence[object], digits: int = 3) -> list[str]:
    """Return short texts, with as many digits as it takes to tell different numbers apart."""
    numbers = {value for value in values if isinstance(value, float) and value == value}
    while len({f"{number:.{digits}g}" for number in numbers}) < len(numbers):
        digits += 1
    return [f"{v:.{digits}g}" if isinstance(v, float) else _shortened(str(v)) for v in values]


def _shortened(text: str) -> str:
    # Cut out the middle, since long names tend to differ at one end or the other.
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"
