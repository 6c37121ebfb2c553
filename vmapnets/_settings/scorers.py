"""The argument `metric`: a scorer of scikit-learn's by name, or one from `make_scorer`.

Only this file reads a scorer's attributes, which scikit-learn does not make public.
"""

from typing import Any

from vmapnets._rules.losses import SCORE_NAMES
from vmapnets._settings.checks import suggest
from vmapnets._settings.functions import Function, SavedFunction, function_name

_COLUMNS = ("loss", "rmse", "r2", "log_loss", "accuracy", *SCORE_NAMES)  # of a table anyway


def checked_metric(metric: Any) -> tuple[str | None, Function | None]:
    """What it is called in a table, and the scorer if it is the user's own."""
    if metric is None:
        return None, None
    from sklearn.metrics import get_scorer_names

    if is_scorer(metric):
        name = _name(metric)
        return "own_" * (name in _COLUMNS) + name, metric
    if callable(metric):
        raise ValueError(
            f"metric must be a scorer, which knows whether higher is better; got the function "
            f"{function_name(metric)!r}. For a function of (y_true, y_pred), pass "
            f"sklearn.metrics.make_scorer({function_name(metric)}), with greater_is_better=False "
            "if it is an error."
        )
    if not isinstance(metric, str) or metric not in get_scorer_names():
        meant = (name for name in get_scorer_names() if str(metric) in _short_forms(name))
        hint = suggest(next(meant, metric), get_scorer_names())
        raise ValueError(
            f"metric must be the name of a scikit-learn scorer; got {metric!r}.{hint} "
            "sklearn.metrics.get_scorer_names() lists them, and make_scorer makes others."
        )
    return metric, None


def is_scorer(value: object) -> bool:
    return hasattr(value, "_score_func")


def description_of(scorer: Any) -> str:
    """Its name and arguments, which is all that a file holds of it."""
    if isinstance(scorer, SavedFunction):
        return scorer.name
    given = getattr(scorer._score_func, "keywords", {}) | scorer._kwargs  # a partial has keywords
    if scorer._response_method != "predict":
        given["response_method"] = scorer._response_method
    shown = {n: function_name(v) if callable(v) else repr(v) for n, v in sorted(given.items())}
    return f"{_name(scorer)}({', '.join(f'{name}={text}' for name, text in shown.items())})"


def function_of(scorer: Any) -> Function:
    return scorer._score_func


def _name(scorer: Any) -> str:
    return "neg_" * (scorer._sign < 0) + function_name(scorer._score_func).strip("<>")


def _short_forms(name: str) -> tuple[str, str]:
    """Its initials and its last word, as in rmse and auc."""
    words = name.removeprefix("neg_").split("_")
    return "".join(word[0] for word in words), words[-1]
