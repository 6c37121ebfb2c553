"""Shows the progress bar in a terminal, a notebook or a log."""

import sys
import time

from vmapnets._run.run_state import RunState

_BAR = "Training {percentage:3.0f}%|{bar}| {elapsed}{desc}"
# A notice takes the bar's place, since the two would not fit on a line of 80 columns.
_NOTICE = "{desc} {elapsed}, {percentage:.0f}%"
_NOTEBOOK_COLUMNS = 88
_LOG_SECONDS = 10.0  # between updates in a log, which keeps every line that a screen overwrites
_NOTICE_SECONDS = 2.0  # the same during a compile, when only the clock shows that the call is alive


class ProgressBar:
    """A plain-text bar. Unlike a widget, it needs no extension and survives in a saved notebook."""

    def __init__(self, run_state: RunState) -> None:
        from tqdm import tqdm

        self._run_state, self._whole = run_state, float(run_state.seconds_left.sum()) or 1.0
        self._bar = tqdm(total=1.0, bar_format=_BAR, miniters=0, **_destination())
        self._notice, self._clock, self._seconds_training = "", time.monotonic(), 0.0
        self._seconds_compiling, self._interval = 0.0, self._bar.mininterval

    def show(self) -> None:
        bar, left = self._bar, self._run_state.seconds_left
        done = min(1.0, max(bar.n, 1 - float(left.sum()) / self._whole))
        notice, now = next(iter(self._run_state.notices), ""), time.monotonic()
        if done > bar.n or not self._notice:  # Time spent compiling says nothing of the pace.
            self._seconds_training += now - self._clock
        else:
            self._seconds_compiling += now - self._clock
        bar.mininterval = min(self._interval, _NOTICE_SECONDS) if notice else self._interval
        bar.n, bar.bar_format = done, _NOTICE if notice else _BAR
        bar.desc = notice[:1].upper() + notice[1:] or self._outlook(done)
        if notice != self._notice:
            bar.refresh()
        else:
            bar.update(0)  # This redraws the bar only if its interval has passed.
        self._notice, self._clock = notice, now

    def close(self) -> None:
        bar, left = self._bar, self._run_state.seconds_left
        bar.n = max(bar.n, 1 - float(left.sum()) / self._whole)
        bar.bar_format, bar.desc = _BAR, self._count()
        if self._seconds_compiling >= _NOTICE_SECONDS:
            bar.desc = f" ({bar.format_interval(self._seconds_compiling)} compiling){bar.desc}"
        bar.close()

    def _outlook(self, done: float) -> str:
        if not 0 < done < 1:
            return self._count()
        seconds = self._seconds_training * (1 - done) / done
        return f", {self._bar.format_interval(seconds)} left{self._count()}"

    def _count(self) -> str:
        left = self._run_state.seconds_left
        return f", {int((left == 0).sum()):,}/{len(left):,} networks"


def _destination() -> dict[str, object]:
    if type(sys.stdout).__module__.startswith("ipykernel"):
        # Notebooks paint standard error red, as if something had gone wrong.
        return {"file": sys.stdout, "ncols": _NOTEBOOK_COLUMNS}
    if getattr(sys.stderr, "isatty", bool)():
        return {"dynamic_ncols": True}
    return {"mininterval": _LOG_SECONDS}
