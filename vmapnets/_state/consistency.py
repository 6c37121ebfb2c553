"""What engines take on trust. A file can hold any numbers, so they are checked first."""

import numpy as np

from vmapnets._model.roster import Roster
from vmapnets._rules.stopping import RUNNING
from vmapnets._state.recipes import MOST_EPOCHS, Recipes
from vmapnets._state.state import State, has_best
from vmapnets._util.arrays import MEMBERS, Ints


class Damage(ValueError):
    """What is wrong with a file's contents."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise Damage(f"{what} is not consistent")


def within(numbers: Ints, limit: int) -> bool:
    return not numbers.size or (int(numbers.min()) >= 0 and int(numbers.max()) < limit)


def check_lengths(name: str, lengths: Ints[MEMBERS], expected: Ints[MEMBERS]) -> None:
    require(((lengths == 0) | (lengths == expected)).all(), f"the length of {name}")


def check_state(roster: Roster, state: State) -> None:
    sizes, progress, built_in = roster.sizes(), state.progress, ~roster.field("optimizer", callable)
    check_lengths("weights", state.weights.lengths, sizes)
    check_lengths("best", state.best.lengths, sizes)
    check_lengths("moments", state.moments.lengths * built_in, 2 * sizes)
    epoch = progress["epoch"]
    require((state.train_losses.lengths == epoch).all(), "the history")
    require((state.val_losses.lengths <= epoch).all(), "the history")
    for name in ("stale", "kept_epoch"):
        require((progress[name] <= epoch).all(), f"the counter {name}")
    has_weights = state.weights.lengths > 0
    require((state.best.lengths > 0)[has_weights & has_best(progress)].all(), "the best loss")
    require((progress["best_loss"] > -np.inf).all(), "the best loss")


def check_run(roster: Roster, state: State, recipes: Recipes) -> None:
    """Of members that have trained before, against the rows that they are to go on with."""
    try:
        check_state(roster, state)
        goes_on = state.status == RUNNING
        progress, recipe = state.progress[goes_on], recipes.table[goes_on]
        require((progress["batch"] <= recipe["batches"]).all(), "the counter batch")
        require((recipe["first_epoch"] <= progress["epoch"]).all(), "the counter epoch")
        require(within(recipe["last_epoch"], MOST_EPOCHS + 1), "the counter epoch")
        has_trained = (progress["updates"] > 0) | has_best(progress)
        require((state.weights.lengths[goes_on] > 0)[has_trained].all(), "the length of weights")
    except Damage as damage:
        raise ValueError(f"This study cannot train on, since it is corrupt ({damage}).") from None
