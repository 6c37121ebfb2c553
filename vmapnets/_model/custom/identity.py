"""A user's functions as names in a file."""

import numpy as np

from vmapnets._settings.functions import (
    Function,
    SavedFunction,
    description_of,
    digest,
    function_name,
    function_of,
)
from vmapnets._settings.table import Settings
from vmapnets._util.arrays import Ints, N

SAVED_FIELDS = ("loss", "optimizer")  # which a Net holds by name only
CUSTOM_FIELDS = (*SAVED_FIELDS, "network")  # which may hold a user's code


def saved_function(function: Function) -> SavedFunction:
    if isinstance(function, SavedFunction):
        return function
    return SavedFunction(function_name(function), digest(function))


def saved_scorer(scorer: Function) -> SavedFunction:
    if isinstance(scorer, SavedFunction):
        return scorer
    return SavedFunction(description_of(scorer), digest(function_of(scorer)))


def without_functions(settings: Settings) -> Settings:
    """Networks stay, since a prediction needs them."""
    for name in SAVED_FIELDS:
        settings = settings.with_values(name, lambda v: saved_function(v) if callable(v) else v)
    return settings


def require_live(settings: Settings, rows: Ints[N] | slice = slice(None)) -> None:
    for name in CUSTOM_FIELDS:
        for code in np.unique(settings.codes[name][rows]):
            if isinstance(function := settings.values[name][code], SavedFunction):
                raise ValueError(f"These members cannot train: their {name} {function.lack()}")
