"""A user's own loss or optimizer, and what stands for it in a file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

Function = Callable[..., Any]


@dataclass(frozen=True)
class SavedFunction:
    """Stands for a user's function in a file, which holds its name and never its code."""

    name: str
    digest: str = ""  # of its code, after a Python version and a colon. The first release had none

    def is_namesake(self, other: object) -> bool:
        return isinstance(other, SavedFunction) and self.name == other.name

    def may_be(self, other: "SavedFunction") -> bool:
        return self.is_namesake(other) and may_match(self.digest, other.digest)

    def __call__(self, *args: object) -> NoReturn:
        raise ValueError(self.lack())

    def lack(self) -> str:
        return f"{self.name!r} was saved by name only. Pass it in vn.load(path, functions=[...])."


def may_match(digest: str, other: str) -> bool:
    """Only digests with one version before their colon compare."""
    return digest == other or digest.partition(":")[0] != other.partition(":")[0]


def function_name(function: Function) -> str:
    if isinstance(function, SavedFunction):
        return function.name
    if isinstance(function, partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)
