"""A user's functions as names in a file."""

from vmapnets._settings.digests import digest
from vmapnets._settings.functions import Function, SavedFunction, function_name
from vmapnets._settings.scorers import description_of, function_of
from vmapnets._settings.table import Settings

SAVED_FIELDS = ("loss", "optimizer")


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
