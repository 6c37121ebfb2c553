"""An architecture's choices as numbers, for the engines that have one kernel for all of them."""

from typing import NamedTuple, get_args

from vmapnets._model.architecture import Architecture, DenseArchitecture
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.losses import LINKS, RULES, TaskName
from vmapnets._settings.functions import function_name

TASKS = get_args(TaskName)
ADAM_EPSILON = 1e-8


class Kinds(NamedTuple):
    activation: int
    task: int  # this and the following are of its Loss
    form: int
    rule: int
    link: int
    copies: int
    middle: int
    sorts: bool  # it has levels
    is_judged: bool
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
    """Say why a kernel cannot train this architecture: a custom function has no number."""
    for field, function in architecture.functions.items():
        if field == "network":
            return f"has only MLPs, and cannot run the network {function.name!r}"
        name = function_name(function)
        return f"has only the built-in settings, and cannot run the {field} {name!r}"
    return None
