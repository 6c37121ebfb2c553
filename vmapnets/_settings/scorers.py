"""Reads the attributes of scikit-learn's scorers, which are not public. No other file does."""

from typing import Any

from vmapnets._settings.functions import Function, function_name


def is_scorer(value: object) -> bool:
    return hasattr(value, "_score_func")


def function_of(scorer: Any) -> Function:
    return scorer._score_func


def name_of(scorer: Any) -> str:
    return "neg_" * (scorer._sign < 0) + function_name(scorer._score_func).strip("<>")


def description_of(scorer: Any) -> str:
    """Return the scorer's name with its arguments, as in "neg_mean_pinball_loss(alpha=0.9)"."""
    given = getattr(scorer._score_func, "keywords", {}) | scorer._kwargs  # a partial has keywords
    if scorer._response_method != "predict":
        given["response_method"] = scorer._response_method
    shown = {n: function_name(v) if callable(v) else repr(v) for n, v in sorted(given.items())}
    return f"{name_of(scorer)}({', '.join(f'{name}={text}' for name, text in shown.items())})"
