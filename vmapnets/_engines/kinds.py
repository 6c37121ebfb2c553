"""Numbers an architecture's choices, for the engines that have one kernel for all of them."""

from typing import NamedTuple, get_args

from vmapnets._model.architecture import Architecture, DenseArchitecture
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.losses import LINKS, RULES, TaskName
from vmapnets._settings.functions import function_name

TASKS = get_args(TaskName)
ADAM_EPSILON = 1e-8


class Kinds(NamedTuple):
    activation: int  # an index of ACTIVATIONS
    task: int  # an index of TASKS
    form: int  # a LossKind
    rule: int  # an index of RULES[form]
    link: int  # an index of LINKS
    copies: int  # the number of outputs for each target
    middle: int  # which of those outputs is the prediction
    sorts: bool  # whether the outputs are quantiles, which are sorted
    is_judged: bool  # whether scores need the sum of the loss itself
    sgd: bool

    @classmethod
    def of(cls, architecture: Architecture) -> "Kinds":
        assert isinstance(architecture, DenseArchitecture)
        loss = architecture.loss
        return cls(
            list(ACTIVATIONS).index(architecture.activation),
            TASKS.index(loss.task),
            loss.kind,
            RULES[loss.kind].index(loss.rule) if loss.rule else 0,
            LINKS.index(loss.link.value),
            loss.copies,
            loss.middle,
            bool(loss.levels),
            loss.is_judged,
            architecture.optimizer == "sgd",
        )


def custom_function_refusal(architecture: Architecture) -> str | None:
    """Return why a kernel cannot train this architecture, or None if it has no custom function."""
    for field, function in architecture.functions.items():
        if field == "network":
            return f"has only MLPs, and cannot run the network {function.name!r}"
        name = function_name(function)
        return f"has only the built-in settings, and cannot run the {field} {name!r}"
    return None
