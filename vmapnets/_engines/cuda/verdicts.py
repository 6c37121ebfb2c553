"""What `python -m vmapnets check` found, kept on disk by kernel source, card and driver."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from vmapnets._atomic import replacing
from vmapnets._engines.cuda.card import Card
from vmapnets._engines.cuda.costs import Paces
from vmapnets._engines.cuda.source import OPTIONS, source
from vmapnets._engines.host import cache_folder


class Verdict(NamedTuple):
    passed: bool
    paces: Paces = Paces()


def any_is_kept() -> bool:
    """Whether there is one for this kernel on some card. To know which card takes CuPy's import."""
    return any(cache_folder().glob(f"{_stem()}-*.json"))


def of(card: Card) -> Verdict | None:
    """None too if the file is damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        kept = json.loads(_path(card).read_bytes())
        paces = Paces(*(float(kept["paces"][name]) for name in Paces._fields))
        if all(0 < pace < float("inf") for pace in paces):
            return Verdict(kept["passed"] is True, paces)
    return None


def keep(card: Card, verdict: Verdict) -> Path:
    kept = {"card": card.name, "driver": card.driver, "passed": verdict.passed}
    (path := _path(card)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(kept | {"paces": verdict.paces._asdict()}).encode())
    return path


def _path(card: Card) -> Path:
    return cache_folder() / f"{_stem()}-{_digest(card.name, card.driver)}.json"


def _stem() -> str:
    return f"check-{_digest(source(), *OPTIONS)}"


def _digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
