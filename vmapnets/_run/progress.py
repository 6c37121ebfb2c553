"""The progress bar, for a terminal or a notebook."""

import importlib.util
import sys
from typing import Any

from vmapnets._run.board import Board

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class Progress:
    def __init__(self, board: Board) -> None:
        self.board, self.whole = board, float(board.seconds_left.sum()) or 1.0
        self.bar = _bar_class()(
            total=1.0, desc="Training", bar_format=_FORMAT, miniters=0, smoothing=0
        )
        self._notice = ""

    def show(self) -> None:
        left, notice = self.board.seconds_left, next(iter(self.board.notices), "")
        ended = f"{int((left == 0).sum()):,}/{len(left):,} networks"
        self.bar.set_postfix_str(
            f"{ended}, {notice}" if notice else ended, refresh=notice != self._notice
        )
        self._notice = notice
        self.bar.update(max(0.0, 1 - float(left.sum()) / self.whole - self.bar.n - 1e-9))

    def close(self) -> None:
        self.show()
        if not self.board.seconds_left.any():
            self.bar.n = 1.0
        self.bar.close()


def _bar_class() -> Any:
    if "ipykernel" in sys.modules and importlib.util.find_spec("ipywidgets"):
        from tqdm.auto import tqdm as chosen

        return chosen
    from tqdm import tqdm

    return tqdm
