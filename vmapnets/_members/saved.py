"""A user's functions as names in a file, and those names as functions again."""

from collections.abc import Iterable

from vmapnets._members.digests import digest
from vmapnets._settings.functions import Function, SavedFunction, function_name
from vmapnets._settings.scorers import description_of, function_of
from vmapnets._settings.table import Settings

_FIELDS = ("loss", "optimizer")


def saved_function(function: Function) -> SavedFunction:
    if isinstance(function, SavedFunction):
        return function
    return SavedFunction(function_name(function), digest(function))


def saved_scorer(scorer: Function) -> SavedFunction:
    if isinstance(scorer, SavedFunction):
        return scorer
    return SavedFunction(description_of(scorer), digest(function_of(scorer)))


def without_functions(settings: Settings) -> Settings:
    named = {
        name: [saved_function(v) if callable(v) else v for v in settings.values[name]]
        for name in _FIELDS
    }
    return Settings(settings.values | named, settings.codes)


def live_functions(settings: Settings) -> list[Function]:
    values = (value for name in _FIELDS for value in settings.values[name])
    return [value for value in values if callable(value) and not isinstance(value, SavedFunction)]


def revived(settings: Settings, functions: Iterable[Function]) -> Settings:
    """Each saved function becomes the one of these that may be it, if there is just one."""
    live = {function: saved_function(function) for function in functions}

    def match(value: object) -> object:
        if not isinstance(value, SavedFunction):
            return value
        found = [function for function, saved in live.items() if value.may_be(saved)]
        return found[0] if len(found) == 1 else value

    found = {name: list(map(match, settings.values[name])) for name in _FIELDS}
    return Settings(settings.values | found, settings.codes)
