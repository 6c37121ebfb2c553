"""Checks the counters and lengths that engines trust, since a file can hold any numbers."""

import numpy as np

from vmapnets._model.roster import Roster
from vmapnets._rules.stopping import RUNNING
from vmapnets._state.recipes import MOST_EPOCHS, Recipes
from vmapnets._state.state import State, has_best
from vmapnets._util.arrays import MEMBERS, Ints


class Damage(ValueError):
    """A file's contents contradict each other."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise Damage(f"{what} is not consistent")


def within(numbers: Ints, limit: int) -> bool:
    """Return whether all the numbers are in `range(limit)`."""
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
    """Refuse to continue training members whose state does not fit their recipes."""
    try:
        check_state(roster, state)
        running = state.status == RUNNING
        progress, recipe = state.progress[running], recipes.table[running]
        require((progress["batch"] <= recipe["batches"]).all(), "the counter batch")
        require((recipe["first_epoch"] <= progress["epoch"]).all(), "the counter epoch")
        require(within(recipe["last_epoch"], MOST_EPOCHS + 1), "the counter epoch")
        has_trained = (progress["updates"] > 0) | has_best(progress)
        require((state.weights.lengths[running] > 0)[has_trained].all(), "the length of weights")
    except Damage as damage:
        raise ValueError(f"This study is corrupt ({damage}), so it cannot train.") from None
